//! Attention for a few queries, straight from the keys and values: a step of decoding.
//!
//! The time goes to reading the cache, so heads that share it read it together.

use super::{Attention, Task};
use crate::buffer::Scratch;
use crate::math::soft_clamp;
use crate::rows::exponentiate;
use crate::simd::{Job, Simd, prefetch};

/// Queries that go over the keys together. With four keys or vectors, their sums fill twelve registers.
pub const BUNDLE: usize = 3;

/// Keys between the one being read and the one being fetched.
const AHEAD: usize = 16;

pub struct Attend<'a> {
    /// Up to [`BUNDLE`] tasks of one row each, with the same keys and values.
    pub tasks: &'a [Task<'a>],
    pub scores: &'a mut Scratch,
    pub sums: &'a mut Scratch,
}

impl Job for Attend<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        match self.tasks.len() {
            1 => self.bundle::<S, 1>(s),
            2 => self.bundle::<S, 2>(s),
            _ => self.bundle::<S, BUNDLE>(s),
        }
    }
}

impl Attend<'_> {
    #[inline(always)]
    fn bundle<S: Simd, const Q: usize>(self, s: S) {
        let tasks: &[Task; Q] = self.tasks.try_into().expect("a bundle has at most three tasks");
        let Attention { keys, value_depth, .. } = *tasks[0].attention;
        let width = keys.next_multiple_of(S::PANEL);
        let (scores, sums) = (self.scores.take(Q * width), self.sums.take(Q * value_depth));
        score(s, tasks, scores);
        let mut totals = [0.0; Q];
        for ((task, scores), total) in tasks.iter().zip(scores.chunks_exact_mut(width)).zip(&mut totals) {
            *total = weigh(s, task, &mut scores[..keys]);
        }
        let wide = value_depth - value_depth % (4 * S::LANES);
        for at in (0..wide).step_by(4 * S::LANES) {
            mix::<S, Q, 4>(s, &tasks[0], scores, at, 4 * S::LANES, sums);
        }
        for at in (wide..value_depth).step_by(S::LANES) {
            mix::<S, Q, 1>(s, &tasks[0], scores, at, S::LANES.min(value_depth - at), sums);
        }
        for ((task, sums), total) in tasks.iter().zip(sums.chunks_exact(value_depth)).zip(totals) {
            task.finish(s, task.rows[0], sums, total);
        }
    }
}

/// Fills a row of `scores` for each task, four keys at a time, and asks for their values meanwhile.
#[inline(always)]
fn score<S: Simd, const Q: usize>(s: S, tasks: &[Task; Q], scores: &mut [f32]) {
    let (Attention { keys, depth, value_depth, .. }, Task { k, v, .. }) = (*tasks[0].attention, &tasks[0]);
    let (queries, width) = (tasks.each_ref().map(|task| task.q.row(task.rows[0], depth)), scores.len() / Q);
    for first in (0..keys).step_by(4) {
        let rows: [&[f32]; 4] = std::array::from_fn(|key| k.row((first + key).min(keys - 1), depth));
        for key in first..first + 4 {
            (0..depth)
                .step_by(16)
                .for_each(|at| prefetch(k.values.as_ptr().wrapping_add((key + AHEAD) * k.stride + at).cast()));
            (0..value_depth)
                .step_by(16)
                .for_each(|at| prefetch(v.values.as_ptr().wrapping_add(key * v.stride + at).cast()));
        }
        let mut sums = [[s.splat(0.0); 4]; Q];
        macro_rules! multiply {
            ($values:ident => $read:expr) => {
                for (key, $values) in rows.into_iter().enumerate() {
                    let k = $read;
                    for (sums, $values) in sums.iter_mut().zip(queries) {
                        sums[key] = s.mul_add($read, k, sums[key]);
                    }
                }
            };
        }
        let whole = depth - depth % S::LANES;
        for at in (0..whole).step_by(S::LANES) {
            // SAFETY: every row is `depth` long.
            multiply!(values => unsafe { s.load(values.as_ptr().add(at)) });
        }
        if whole < depth {
            multiply!(values => s.read(values, whole));
        }
        for (query, sums) in sums.into_iter().enumerate() {
            scores[query * width + first..][..4].copy_from_slice(&s.sums(sums));
        }
    }
}

/// Turns a row of scores into weights, and returns their total.
#[inline(always)]
fn weigh<S: Simd>(s: S, task: &Task, scores: &mut [f32]) -> f32 {
    let mask = task.mask.map(|mask| mask.row(task.rows[0], scores.len()));
    for at in (0..scores.len()).step_by(S::LANES) {
        let mut score = s.read(scores, at) * s.splat(task.attention.scale);
        if let Some(limit) = task.attention.softcap {
            score = soft_clamp(s, score, limit);
        }
        if let Some(mask) = mask {
            score = score + s.read(mask, at);
        }
        s.write(scores, at, score);
    }
    exponentiate(s, scores, 1.0)
}

/// For each query, the weighted sum of `len` of the values' columns from `at` on, in `N` vectors.
#[inline(always)]
fn mix<S: Simd, const Q: usize, const N: usize>(
    s: S,
    task: &Task,
    weights: &[f32],
    at: usize,
    len: usize,
    out: &mut [f32],
) {
    let (Attention { keys, value_depth, .. }, values) = (*task.attention, task.v.skip(0, at));
    let weights: [&[f32]; Q] = std::array::from_fn(|query| &weights[query * weights.len() / Q..][..keys]);
    let mut sums = [[s.splat(0.0); N]; Q];
    for key in 0..keys {
        let row = values.row(key, len);
        for index in 0..N {
            let value = s.read(row, index * S::LANES);
            for (sums, weights) in sums.iter_mut().zip(weights) {
                sums[index] = s.mul_add(s.splat(weights[key]), value, sums[index]);
            }
        }
    }
    for (sums, out) in sums.into_iter().zip(out.chunks_exact_mut(value_depth)) {
        for (index, sum) in sums.into_iter().enumerate() {
            s.write(out, at + index * S::LANES, sum);
        }
    }
}
