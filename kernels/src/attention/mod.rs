//! `softmax(scale * Q Kᵀ + mask) V`, read in place and tiled so that the scores stay in cache.
//!
//! A query's output depends on nothing but that query and the keys that it sees, to the last bit. So no scale or
//! mean is shared between keys, and each query has its own choice between int8 and float.

mod direct;
mod float;
mod integer;
mod mask;
mod rounded;
mod tiled;

use crate::buffer::{Disjoint, Scratch};
use crate::simd::{Job, Simd};
use crate::team::Tasks;
use crate::tile::Strided;
use crate::{Kernel, Team};
use std::cell::RefCell;
use std::ops::Range;

/// Up to this many queries, most lanes of a panel would be idle.
const FEW_QUERIES: usize = 4;

static FIRST_ROWS: [usize; FEW_QUERIES] = [0, 1, 2, 3];

/// From this many queries and keys on, rounding them to int8 pays.
const MANY: usize = 33;

/// Depths and numbers of keys are padded to a multiple of this.
const PAD: usize = 8;

/// A tensor whose rows are contiguous and lie `stride` values apart.
#[derive(Clone, Copy, Debug)]
pub struct Operand<'a> {
    pub values: &'a [f32],
    pub stride: usize,
}

/// Where one head's first row starts, in each tensor.
#[derive(Clone, Copy, Debug, Default)]
pub struct Head {
    pub q: usize,
    pub k: usize,
    pub v: usize,
    pub mask: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Attention<'a> {
    pub q: Operand<'a>,
    pub k: Operand<'a>,
    pub v: Operand<'a>,
    /// A row for each query, added to its scores. A stride of 0 shares one row.
    pub mask: Option<Operand<'a>>,
    /// The heads of every batch entry. Heads that share keys should be neighbours.
    pub heads: &'a [Head],
    /// The output is `[heads / interleaved][query][interleaved][value_depth]`.
    pub interleaved: usize,
    pub queries: usize,
    pub keys: usize,
    pub depth: usize,
    pub value_depth: usize,
    pub scale: f32,
    /// If set, a scaled score `x` becomes `softcap * tanh(x / softcap)` before the mask is added.
    pub softcap: Option<f32>,
    /// Whether a query whose softmax is NaN gives zeros.
    pub zero_nan: bool,
    /// Whether both products may be done in int8.
    pub int8: bool,
}

impl Attention<'_> {
    pub fn run(&self, kernel: Kernel, team: &Team, out: &mut [f32]) {
        assert!(out.len() == self.heads.len() * self.queries * self.value_depth);
        if out.is_empty() || self.keys == 0 {
            return out.fill(0.0);
        }
        assert!(self.depth > 0 && self.heads.len().is_multiple_of(self.interleaved));
        let work =
            (4 * self.heads.len() * (self.depth + self.value_depth)).saturating_mul((self.queries + 4) * self.keys);
        let out = Disjoint::new(out);
        // A very short sequence takes the path that it would take if it were padded.
        if self.queries <= FEW_QUERIES && self.keys > FEW_QUERIES {
            let sharing =
                self.heads.iter().take_while(|head| (head.k, head.v) == (self.heads[0].k, self.heads[0].v)).count();
            let rows = sharing * self.queries;
            return team.run((self.heads.len() * self.queries).div_ceil(rows), work, &|tasks| {
                WORKSPACE.with_borrow_mut(|space| {
                    tasks.for_each(|task| self.directly(kernel, task * rows..(task + 1) * rows, space, &out))
                });
            });
        }
        // Threads that share a head each round its keys, so heads are split only to even out the load.
        let threads = team.threads(work);
        let splits = if threads > 1 { (8 * threads).div_ceil(self.heads.len()) } else { 1 };
        let run = self.queries.div_ceil(splits).max(MANY).next_multiple_of(kernel.panel());
        team.run(self.heads.len() * self.queries.div_ceil(run), work, &|tasks| {
            WORKSPACE.with_borrow_mut(|space| kernel.run(Worker { attention: self, run, tasks, space, out: &out }));
        });
    }

    /// `rows` counts through the queries of one head after another.
    fn directly(
        &self,
        kernel: Kernel,
        mut rows: Range<usize>,
        Workspace { scores, sums, .. }: &mut Workspace,
        out: &Disjoint<f32>,
    ) {
        rows.end = rows.end.min(self.heads.len() * self.queries);
        let source = |row: usize| (self.heads[row / self.queries].k, self.heads[row / self.queries].v);
        while !rows.is_empty() {
            let len = rows.clone().take(direct::BUNDLE).take_while(|&row| source(row) == source(rows.start)).count();
            let tasks: [Task; direct::BUNDLE] = std::array::from_fn(|index| {
                let row = rows.start + index.min(len - 1);
                self.task(row / self.queries, &FIRST_ROWS[row % self.queries..][..1], out)
            });
            kernel.run(direct::Attend { tasks: &tasks[..len], scores, sums });
            rows.start += len;
        }
    }

    fn task<'a>(&'a self, index: usize, rows: &'a [usize], out: &'a Disjoint<'a, f32>) -> Task<'a> {
        let (head, Attention { queries, interleaved, value_depth, .. }) = (self.heads[index], *self);
        Task {
            attention: self,
            rows,
            q: self.q.from(head.q),
            k: self.k.from(head.k),
            v: self.v.from(head.v),
            mask: self.mask.map(|mask| mask.from(head.mask)),
            out,
            out_start: (index / interleaved * queries * interleaved + index % interleaved) * value_depth,
        }
    }
}

thread_local! {
    static WORKSPACE: RefCell<Workspace> = RefCell::default();
}

#[derive(Default)]
struct Workspace {
    rounded: rounded::Rounded,
    integer_rows: Vec<usize>,
    float_rows: Vec<usize>,
    lines: tiled::Lines,
    scores: Scratch,
    sums: Scratch,
}

/// Some queries of one head.
struct Task<'a> {
    attention: &'a Attention<'a>,
    rows: &'a [usize],
    q: Strided<'a, f32>,
    k: Strided<'a, f32>,
    v: Strided<'a, f32>,
    mask: Option<Strided<'a, f32>>,
    out: &'a Disjoint<'a, f32>,
    out_start: usize,
}

impl Task<'_> {
    /// Writes `sums / total` as the output of `row`.
    #[inline(always)]
    fn finish<S: Simd>(&self, s: S, row: usize, sums: &[f32], total: f32) {
        let Attention { interleaved, value_depth, zero_nan, .. } = *self.attention;
        debug_assert!(self.rows.contains(&row));
        let start = self.out_start + row * interleaved * value_depth;
        // SAFETY: no other task has this row of this head.
        let out = unsafe { self.out.part(start..start + value_depth) };
        if zero_nan && (total == 0.0 || total.is_nan()) {
            return out.fill(0.0);
        }
        for at in (0..value_depth).step_by(S::LANES) {
            s.write(out, at, s.read(sums, at) * s.splat(total.recip()));
        }
    }
}

struct Worker<'a, 'b> {
    attention: &'a Attention<'a>,
    run: usize,
    tasks: &'a mut Tasks<'b>,
    space: &'a mut Workspace,
    out: &'a Disjoint<'a, f32>,
}

impl Job for Worker<'_, '_> {
    type Output = ();

    fn run<S: Simd>(self, s: S) {
        let Worker { attention, run, tasks, space, out } = self;
        let Workspace { rounded, integer_rows, float_rows, lines, .. } = space;
        let Attention { queries, keys, softcap, .. } = *attention;
        let (per_head, int8) =
            (queries.div_ceil(run), attention.int8 && softcap.is_none() && queries.min(keys) >= MANY);
        // The keys and values that `rounded` holds.
        let mut source = None;
        for task in tasks {
            let (index, first) = (task / per_head, task % per_head * run);
            let (Head { k, v, .. }, head) = (attention.heads[index], attention.task(index, &[], out));
            if source.replace((k, v)) != Some((k, v)) {
                rounded.clear();
            }
            integer_rows.clear();
            float_rows.clear();
            // A query that sees only the first few keys is treated as if the others were not there.
            for row in first..queries.min(first + run) {
                let long = int8 && mask::visible(&head, row, MANY - 1..keys).next().is_some();
                if long { &mut *integer_rows } else { &mut *float_rows }.push(row);
            }
            for rows in integer_rows.chunks(S::PANEL) {
                s.enter(integer::Attend { task: &Task { rows, ..head }, rounded, lines, declined: float_rows });
            }
            for rows in float_rows.chunks(S::PANEL) {
                s.enter(float::Attend { task: &Task { rows, ..head }, lines });
            }
        }
    }
}

impl<'a> Operand<'a> {
    fn from(self, start: usize) -> Strided<'a, f32> {
        Strided { values: &self.values[start..], stride: self.stride }
    }
}
