//! Attention for a panel of queries, each in a lane of its own.
//!
//! The softmax then never looks across lanes, and keys and values are broadcast in the order that they
//! have. Keys are taken a run at a time, whose scores stay in the first cache. A *line* is one value
//! for each query: `N` vectors.

use super::mask::{self, HIDDEN};
use super::{Attention, PAD, Task};
use crate::buffer::Scratch;
use crate::lanes::transpose;
use crate::math::decay;
use crate::simd::{Job, MAX_LANES, Simd};
use crate::tile::Strided;
use std::f32::consts::LOG2_E;
use std::ops::Range;

/// Keys whose softmax weights are relative to one peak.
const RUN: usize = 128;

/// The lines of a tile that are in use: AVX-512 has the registers for all.
pub const fn tile_lines<S: Simd>() -> usize {
    if S::LANES == 16 { PAD } else { PAD / 2 }
}

pub type Tile<T, const N: usize> = [[T; N]; PAD];

/// The arithmetic of attention's two products.
pub trait Products {
    /// `2^x` for `x <= 0`, times any constant.
    fn weight<S: Simd>(s: S, x: S::F) -> S::F;

    /// Puts scaled queries in the form that [`Self::scores`] reads, and returns the positive factors that
    /// their scores will lack. `None` declines them.
    fn prepare<S: Simd, const N: usize>(&self, s: S, queries: &mut [[S::F; N]]) -> Option<[S::F; N]>;

    /// The scores of the keys from `first` on. The last key stands in for any past it.
    fn scores<S: Simd, const N: usize>(&self, s: S, queries: &[[S::F; N]], first: usize) -> Tile<S::F, N>;

    /// Stores the weights of the four keys from `4 * quad` on, in the form that [`Self::mix`] reads. Later
    /// lines are left alone.
    fn keep<S: Simd, const N: usize>(s: S, four: [[S::F; N]; 4], quad: usize, weights: &mut [[S::F; N]]);

    /// The weighted sums of the values of `keys`, for the columns from `first` on.
    fn mix<S: Simd, const N: usize>(
        &self,
        s: S,
        weights: &[[S::F; N]],
        keys: Range<usize>,
        first: usize,
    ) -> Tile<S::F, N>;

    /// Puts back into the sums whatever the values lacked.
    #[inline(always)]
    fn restore<S: Simd, const N: usize>(&self, _: S, _sums: &mut [[S::F; N]], _totals: [S::F; N]) {}
}

#[derive(Default)]
pub struct Lines {
    queries: Scratch,
    scores: Scratch,
    sums: Scratch,
    turned: Scratch,
}

/// Says whether it did the task, which has up to a panel of queries.
pub struct Attend<'a, P> {
    pub task: &'a Task<'a>,
    pub products: &'a P,
    pub lines: &'a mut Lines,
}

impl<P: Products> Job for Attend<'_, P> {
    type Output = bool;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) -> bool {
        if self.task.rows.len() > S::LANES { self.panel::<S, 2>(s) } else { self.panel::<S, 1>(s) }
    }
}

impl<P: Products> Attend<'_, P> {
    #[inline(always)]
    fn panel<S: Simd, const N: usize>(self, s: S) -> bool {
        let Attend { task, products, lines: Lines { queries, scores, sums, turned } } = self;
        let Attention { keys, depth, value_depth, scale, .. } = *task.attention;
        let (count, lanes) = (task.rows.len(), N * S::LANES);
        transpose(s, task.q.skip(task.rows.start, 0), [count, depth], lanes, queries);
        let queries = queries.lines::<S, N>(s, depth.next_multiple_of(PAD));
        for query in queries.as_flattened_mut() {
            *query = *query * s.splat(scale);
        }
        let Some(factors) = products.prepare(s, queries) else { return false };

        let mut softmax = Softmax {
            peaks: [s.splat(f32::MIN); N],
            totals: [s.splat(0.0); N],
            sums: sums.lines::<S, N>(s, value_depth.next_multiple_of(PAD)),
        };
        softmax.sums.fill(softmax.totals);
        let (mut first, mut end) = (0, mask::visible_keys(s, task));
        while first < end {
            let run = first..end.min(first + RUN);
            let scores = scores.lines::<S, N>(s, run.len().next_multiple_of(PAD));
            let mut peaks = score(s, products, queries, run.start, scores);
            let mut factors = factors;
            if let Some(masked) = mask::apply(s, task, run.clone(), factors, scores, turned) {
                (peaks, factors) = (masked, [s.splat(1.0); N]);
            }
            scores[run.len()..].fill([s.splat(f32::NEG_INFINITY); N]);
            let totals = weigh::<S, N, P>(s, scores, peaks, factors);
            for (peak, factor) in peaks.iter_mut().zip(factors) {
                *peak = *peak * factor;
            }
            first = run.end;
            softmax.add(s, products, scores, run, peaks, totals);
            // A query that sees no key spreads its weight over them all.
            if first == end && softmax.lowest_peak(s) < HIDDEN / 2.0 {
                end = keys;
            }
        }

        products.restore(s, softmax.sums, softmax.totals);
        let mut totals = [0.0; 2 * MAX_LANES];
        for (half, total) in softmax.totals.into_iter().enumerate() {
            s.write(&mut totals, half * S::LANES, total);
        }
        let stride = value_depth.next_multiple_of(S::LANES);
        transpose(s, Strided { values: sums.get(), stride: lanes }, [value_depth, count], stride, turned);
        for ((row, sums), &total) in task.rows.clone().zip(turned.get().chunks_exact(stride)).zip(&totals) {
            task.finish(s, row, sums, total);
        }
        true
    }
}

/// Fills the lines of `scores` for the keys from `first` on, and returns their peaks.
#[inline(always)]
fn score<S: Simd, const N: usize>(
    s: S,
    products: &impl Products,
    queries: &[[S::F; N]],
    first: usize,
    scores: &mut [[S::F; N]],
) -> [S::F; N] {
    let mut peaks = [s.splat(f32::MIN); N];
    for (index, lines) in scores.chunks_exact_mut(tile_lines::<S>()).enumerate() {
        let tile = products.scores(s, queries, first + index * tile_lines::<S>());
        for line in 0..tile_lines::<S>() {
            lines[line] = tile[line];
            for (peak, score) in peaks.iter_mut().zip(tile[line]) {
                *peak = s.max(score, *peak);
            }
        }
    }
    peaks
}

/// Turns scores that lack `factors` into weights, in place, and returns their totals.
#[inline(always)]
fn weigh<S: Simd, const N: usize, P: Products>(
    s: S,
    scores: &mut [[S::F; N]],
    peaks: [S::F; N],
    factors: [S::F; N],
) -> [S::F; N] {
    let mut totals = [s.splat(0.0); N];
    for quad in 0..scores.len() / 4 {
        let mut four = scores.as_chunks::<4>().0[quad];
        for half in 0..N {
            for line in &mut four {
                line[half] = P::weight(s, (line[half] - peaks[half]) * (factors[half] * s.splat(LOG2_E)));
            }
            totals[half] = totals[half] + ((four[0][half] + four[1][half]) + (four[2][half] + four[3][half]));
        }
        P::keep(s, four, quad, scores);
    }
    totals
}

/// The runs so far. The totals and sums are relative to the peaks.
struct Softmax<'a, S: Simd, const N: usize> {
    peaks: [S::F; N],
    totals: [S::F; N],
    /// A line for each column of the values.
    sums: &'a mut [[S::F; N]],
}

impl<S: Simd, const N: usize> Softmax<'_, S, N> {
    #[inline(always)]
    fn add(
        &mut self,
        s: S,
        products: &impl Products,
        weights: &[[S::F; N]],
        keys: Range<usize>,
        peaks: [S::F; N],
        totals: [S::F; N],
    ) {
        let (mut old, mut new) = (peaks, peaks);
        for half in 0..N {
            let peak = s.max(peaks[half], self.peaks[half]);
            (old[half], new[half]) = (decay(s, self.peaks[half] - peak), decay(s, peaks[half] - peak));
            self.peaks[half] = peak;
            self.totals[half] = s.mul_add(self.totals[half], old[half], totals[half] * new[half]);
        }
        for (index, sums) in self.sums.chunks_exact_mut(tile_lines::<S>()).enumerate() {
            let tile = products.mix(s, weights, keys.clone(), index * tile_lines::<S>());
            for line in 0..tile_lines::<S>() {
                for half in 0..N {
                    sums[line][half] = s.mul_add(tile[line][half], new[half], sums[line][half] * old[half]);
                }
            }
        }
    }

    #[inline(always)]
    fn lowest_peak(&self, s: S) -> f32 {
        -s.largest(s.splat(0.0) - s.min(self.peaks[0], self.peaks[N - 1]))
    }
}
