//! Attention for a panel of queries in float, with the keys and values read where they lie.

use super::tiled::{Lines, RUN, Softmax, Tile, Tiles, fill_scores, load_queries, tile_lines};
use super::{Attention, PAD, Task, mask};
use crate::math::{decay, soft_clamp};
use crate::simd::{Job, Simd};
use std::f32::consts::LOG2_E;

pub struct Attend<'a> {
    /// Up to a panel of queries.
    pub task: &'a Task<'a>,
    pub lines: &'a mut Lines,
}

impl Job for Attend<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        if self.task.rows.len() > S::LANES { self.panel::<S, 2>(s) } else { self.panel::<S, 1>(s) }
    }
}

impl Attend<'_> {
    #[inline(always)]
    fn panel<S: Simd, const N: usize>(self, s: S) {
        let Attend { task, lines: Lines { queries, scores, sums, turned, .. } } = self;
        let Attention { keys, depth, scale, softcap, .. } = *task.attention;
        let queries = &mut load_queries::<S, N>(s, task, queries)[..depth];
        for query in queries.as_flattened_mut() {
            *query = *query * s.splat(scale);
        }
        let mut softmax = Softmax::<S, N>::new(s, task, LOG2_E, sums);
        let (mut first, mut end) = (0, mask::visible_keys(s, task));
        while first < end {
            let run = first..end.min(first + RUN);
            let scores = scores.lines::<S, N>(s, run.len().next_multiple_of(PAD));
            let mut peaks = fill_scores(s, &Scores { task, queries, first }, scores);
            if let Some(limit) = softcap {
                for score in scores.as_flattened_mut().iter_mut().chain(&mut peaks) {
                    *score = soft_clamp(s, *score, limit);
                }
            }
            peaks = mask::apply(s, task, run.clone(), 1.0, scores, turned).unwrap_or(peaks);
            scores[run.len()..].fill([s.splat(f32::NEG_INFINITY); N]);
            let totals = weigh(s, scores, peaks);
            let factors = softmax.advance(s, peaks, totals);
            softmax.mix(s, &Mix { task, weights: &scores[..run.len()], first }, factors);
            first = run.end;
            // A query that sees no key spreads its weight over them all.
            if first == end && softmax.lowest_peak(s) < mask::hidden(task) / 2.0 {
                end = keys;
            }
        }
        for (&row, (sums, total)) in task.rows.iter().zip(softmax.rows(s, task, turned)) {
            task.finish(s, row, sums, total);
        }
    }
}

/// Turns scores into weights, in place, and returns their totals.
#[inline(always)]
fn weigh<S: Simd, const N: usize>(s: S, scores: &mut [[S::F; N]], peaks: [S::F; N]) -> [S::F; N] {
    let mut totals = [s.splat(0.0); N];
    for four in scores.as_chunks_mut::<4>().0 {
        for half in 0..N {
            for line in &mut *four {
                line[half] = decay(s, line[half] - peaks[half]);
            }
            totals[half] = totals[half] + ((four[0][half] + four[1][half]) + (four[2][half] + four[3][half]));
        }
    }
    totals
}

/// The scores of the keys from `first` on. The last key stands in for any past it.
struct Scores<'a, F, const N: usize> {
    task: &'a Task<'a>,
    queries: &'a [[F; N]],
    first: usize,
}

impl<S: Simd, const N: usize> Tiles<S, N> for Scores<'_, S::F, N> {
    #[inline(always)]
    fn tile(&self, s: S, key: usize) -> Tile<S::F, N> {
        let Task { attention, k, .. } = self.task;
        let starts = std::array::from_fn(|line| (self.first + key + line).min(attention.keys - 1) * k.stride);
        tile(s, k.values, starts, 1, self.queries)
    }
}

/// The weighted sums of the values from `first` on, with a line for each column.
struct Mix<'a, F, const N: usize> {
    task: &'a Task<'a>,
    weights: &'a [[F; N]],
    first: usize,
}

impl<S: Simd, const N: usize> Tiles<S, N> for Mix<'_, S::F, N> {
    #[inline(always)]
    fn tile(&self, s: S, col: usize) -> Tile<S::F, N> {
        let Task { attention, v, .. } = self.task;
        let starts = std::array::from_fn(|line| (col + line).min(attention.value_depth - 1));
        tile(s, v.skip(self.first, 0).values, starts, v.stride, self.weights)
    }
}

/// For each of the rising `starts`, the sum over `k` of `x[start + k * stride] * lines[k]`.
#[inline(always)]
fn tile<S: Simd, const N: usize>(
    s: S,
    x: &[f32],
    starts: [usize; PAD],
    stride: usize,
    lines: &[[S::F; N]],
) -> Tile<S::F, N> {
    assert!(starts[PAD - 1] + lines.len().saturating_sub(1) * stride < x.len());
    let mut sums = [[s.splat(0.0); N]; PAD];
    for (k, line) in lines.iter().enumerate() {
        for index in 0..tile_lines::<S>() {
            // SAFETY: the last start is the largest, and was checked.
            let x = s.splat(unsafe { *x.as_ptr().add(k * stride).add(starts[index]) });
            for half in 0..N {
                sums[index][half] = s.mul_add(x, line[half], sums[index][half]);
            }
        }
    }
    sums
}
