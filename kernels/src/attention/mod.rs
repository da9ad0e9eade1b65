//! `softmax(scale * Q Kᵀ + mask) V`, read in place and tiled so that the scores stay in cache.

mod direct;
mod float;
mod integer;
mod softmax;

use crate::buffer::{Disjoint, Scratch};
use crate::simd::{Job, Simd};
use crate::team::Tasks;
use crate::tile::Strided;
use crate::{Kernel, Team};
use std::cell::RefCell;
use std::ops::Range;

/// Up to this many queries, packing the keys costs more than it saves.
const FEW_QUERIES: usize = 4;

/// From this many queries and keys on, rounding them to int8 pays.
const MANY: usize = 48;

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
        // Threads that share a head each pack its keys, so heads are split only to even out the load.
        let threads = team.threads(work);
        let splits = if threads > 1 { (8 * threads).div_ceil(self.heads.len()) } else { 1 };
        let run = self.queries.div_ceil(splits).max(MANY).next_multiple_of(softmax::ROWS);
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
    floats: float::Panels,
    integers: integer::Panels,
    scores: Scratch,
    sums: Scratch,
}

/// Some queries of one head.
#[derive(Clone)]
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
    #[inline(always)]
    fn mask(&self, row: usize) -> Option<&[f32]> {
        self.mask.map(|mask| mask.row(row, self.attention.keys))
    }

    /// Writes `sums / total` as the output of `row`.
    #[inline(always)]
    fn finish<S: Simd>(&self, s: S, row: usize, sums: &[f32], total: f32) {
        let Attention { interleaved, value_depth, zero_nan, .. } = *self.attention;
        assert!(self.rows.contains(&row));
        let start = self.out_start + row * interleaved * value_depth;
        // SAFETY: no other task has this row of this head.
        let out = unsafe { self.out.part(start..start + value_depth) };
        if zero_nan && total.is_nan() {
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
        let Worker { attention, run, tasks, space: Workspace { floats, integers, scores, sums }, out } = self;
        let Attention { queries, keys, .. } = *attention;
        let per_head = queries.div_ceil(run);
        // The keys and values that each kind of panels holds.
        let (mut float_source, mut integer_source) = (None, None);
        for task in tasks {
            let (index, first) = (task / per_head, task % per_head * run);
            let head = attention.heads[index];
            let task = attention.task(index, first..queries.min(first + run), out);
            let source = (head.k, head.v);
            let rounded = attention.int8 && queries.min(keys) >= MANY;
            if rounded && integer_source.replace(source) != Some(source) {
                s.enter(integer::Pack { task: &task, panels: integers });
            }
            for first in task.rows.clone().step_by(softmax::ROWS) {
                let task = &Task { rows: first..task.rows.end.min(first + softmax::ROWS), ..task.clone() };
                if rounded && s.enter(integer::Attend { task, panels: integers, scores, sums }) {
                    continue;
                }
                if float_source.replace(source) != Some(source) {
                    s.enter(float::Pack { task, panels: floats });
                }
                s.enter(float::Attend { task, panels: floats, scores, sums });
            }
        }
    }
}

impl<'a> Operand<'a> {
    fn from(self, start: usize) -> Strided<'a, f32> {
        Strided { values: &self.values[start..], stride: self.stride }
    }
}
