//! `softmax(scale * Q Kᵀ + mask) V`, read in place and tiled so that the scores stay in cache.

mod direct;
mod float;
mod integer;
mod mask;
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
        if self.queries <= FEW_QUERIES {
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
                self.task(row / self.queries, row % self.queries..row % self.queries + 1, out)
            });
            kernel.run(direct::Attend { tasks: &tasks[..len], scores, sums });
            rows.start += len;
        }
    }

    fn task<'a>(&'a self, index: usize, rows: Range<usize>, out: &'a Disjoint<'a, f32>) -> Task<'a> {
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
    rounded: integer::Rounded,
    lines: tiled::Lines,
    scores: Scratch,
    sums: Scratch,
}

/// Some queries of one head.
struct Task<'a> {
    attention: &'a Attention<'a>,
    rows: Range<usize>,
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
        assert!(self.rows.contains(&row));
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
        let Worker { attention, run, tasks, space: Workspace { rounded, lines, .. }, out } = self;
        let Attention { queries, keys, .. } = *attention;
        let (per_head, int8) = (queries.div_ceil(run), attention.int8 && queries.min(keys) >= MANY);
        // The keys and values that `rounded` holds.
        let mut source = None;
        for task in tasks {
            let (index, first) = (task / per_head, task % per_head * run);
            let (Head { k, v, .. }, end) = (attention.heads[index], queries.min(first + run));
            for first in (first..end).step_by(S::PANEL) {
                let task = &attention.task(index, first..end.min(first + S::PANEL), out);
                if int8 && source.replace((k, v)) != Some((k, v)) {
                    s.enter(integer::Round { task, rounded });
                }
                if !(int8 && s.enter(tiled::Attend { task, products: rounded, lines })) {
                    s.enter(tiled::Attend { task, products: task, lines });
                }
            }
        }
    }
}

impl<'a> Operand<'a> {
    fn from(self, start: usize) -> Strided<'a, f32> {
        Strided { values: &self.values[start..], stride: self.stride }
    }
}
