//! Attention for a few queries, straight from the keys and values: a step of decoding.

use super::softmax::weigh;
use super::{Attention, Task};
use crate::buffer::Scratch;
use crate::simd::{Job, Simd};

pub struct Attend<'a> {
    pub task: &'a Task<'a>,
    pub scores: &'a mut Scratch,
    pub sums: &'a mut Scratch,
}

impl Job for Attend<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let task = self.task;
        let Attention { keys, depth, value_depth, .. } = *task.attention;
        let (scores, sums) = (self.scores.take(keys.next_multiple_of(S::PANEL)), self.sums.take(value_depth));
        for row in task.rows.clone() {
            let q = task.q.row(row, depth);
            for (key, score) in scores[..keys].iter_mut().enumerate() {
                *score = dot(s, q, task.k.row(key, depth));
            }
            let total = weigh(s, task, row, scores, keys);
            let wide = value_depth - value_depth % (4 * S::LANES);
            for at in (0..wide).step_by(4 * S::LANES) {
                mix::<S, 4>(s, task, &scores[..keys], at, &mut sums[at..at + 4 * S::LANES]);
            }
            for at in (wide..value_depth).step_by(S::LANES) {
                mix::<S, 1>(s, task, &scores[..keys], at, &mut sums[at..value_depth.min(at + S::LANES)]);
            }
            task.finish(s, row, sums, total);
        }
    }
}

#[inline(always)]
fn dot<S: Simd>(s: S, a: &[f32], b: &[f32]) -> f32 {
    let (mut a, mut b) = (a.chunks_exact(4 * S::LANES), b.chunks_exact(4 * S::LANES));
    let mut sum = s.splat(0.0);
    for (a, b) in (&mut a).zip(&mut b) {
        for at in (0..4 * S::LANES).step_by(S::LANES) {
            sum = s.mul_add(s.read(a, at), s.read(b, at), sum);
        }
    }
    for at in (0..a.remainder().len()).step_by(S::LANES) {
        sum = s.mul_add(s.read(a.remainder(), at), s.read(b.remainder(), at), sum);
    }
    s.sum(sum)
}

/// The weighted sum of the values' columns from `at` on, in `N` vectors.
#[inline(always)]
fn mix<S: Simd, const N: usize>(s: S, task: &Task, weights: &[f32], at: usize, out: &mut [f32]) {
    let (values, mut sums) = (task.v.skip(0, at), [s.splat(0.0); N]);
    for (key, &weight) in weights.iter().enumerate() {
        let value = values.row(key, out.len());
        for (index, sum) in sums.iter_mut().enumerate() {
            *sum = s.mul_add(s.splat(weight), s.read(value, index * S::LANES), *sum);
        }
    }
    for (index, sum) in sums.into_iter().enumerate() {
        s.write(out, index * S::LANES, sum);
    }
}
