//! Attention for a panel of queries, with both products in int8.
//!
//! Scores are logarithms to base 2. Each value's scale is added to its key's score as a logarithm, so that a
//! rounded weight holds that scale too, and the finest steps go to the keys that add most to the output.

use super::rounded::{Rounded, Run, bytes, limit, middle, round_queries};
use super::tiled::{Factors, Lines, RUN, Softmax, Tile, Tiles, fill_scores, lanes, load_queries, tile_lines};
use super::{Attention, PAD, Task, mask};
use crate::math::{ROUGH, halving};
use crate::simd::{Job, MAX_LANES, Simd};
use std::f32::consts::LOG2_E;

/// The RMS rounding error of a score, in nats, past which a query is left to the float path. It is that of the
/// largest key that the query sees. Most heads lie under it; a few in some models have scores in the hundreds.
const TOLERABLE_NOISE: f32 = 0.2;

/// The share of a query's weight that rounding a run may lose or add, before its weights get a second byte.
/// Beside one dominant key, all the others can round to zero. Real models pass this in about one run of ten.
const TOLERABLE_LOSS: f32 = 0.04;

/// The code of a run's largest weight.
const fn top<S: Simd>() -> f32 {
    (2 * middle::<S>() - 1) as f32
}

pub struct Attend<'a> {
    /// Up to a panel of queries.
    pub task: &'a Task<'a>,
    pub rounded: &'a mut Rounded,
    pub lines: &'a mut Lines,
    /// Gets the rows that are left to the float path.
    pub declined: &'a mut Vec<usize>,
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
        let Attend { task, rounded, lines: Lines { queries, scores, weights, sums, turned }, declined } = self;
        let queries = load_queries::<S, N>(s, task, queries);
        let mut factors = round_queries(s, queries);
        let mut guard = NoiseGuard::new(s, task, factors);
        for factor in &mut factors {
            *factor = *factor * s.splat(task.attention.scale * LOG2_E);
        }
        let (mut softmax, end) = (Softmax::<S, N>::new(s, task, 1.0, sums), mask::visible_keys(s, task));
        let mut masses = [s.splat(0.0); N];
        for first in (0..end).step_by(RUN) {
            let (keys, run) = (first..end.min(first + RUN), rounded.run(s, task, first / RUN));
            if !guard.admits_any(task, run, keys.clone()) {
                return declined.extend(task.rows);
            }
            let scores = scores.lines::<S, N>(s, keys.len().next_multiple_of(PAD));
            let peaks = fill_scores(s, &Scores { run, keys: run.keys.get(), queries, factors }, scores);
            let peaks = mask::apply(s, task, keys, LOG2_E, scores, turned).unwrap_or(peaks);
            let (coarse, fine) = weights.lines::<S, N>(s, scores.len() / 2).split_at_mut(scores.len() / 4);
            let weighed = weigh(s, scores, peaks, run, coarse);
            let mut factors = softmax.advance(s, peaks, weighed.totals);
            let lossy = weighed.lossy(s, factors, &mut masses);
            if let Some(lossy) = lossy {
                weigh_finely(s, scores, peaks, lossy, coarse, fine);
            }
            for weights in [coarse, fine].into_iter().take(1 + usize::from(lossy.is_some())) {
                softmax.mix(s, &Mix { values: run.values.get(), weights }, factors);
                for half in 0..N {
                    (factors.old[half], factors.new[half]) =
                        (s.splat(1.0), factors.new[half] * s.splat(top::<S>().recip()));
                }
            }
        }
        for ((&row, noisy), (sums, total)) in task.rows.iter().zip(guard.noisy).zip(softmax.rows(s, task, turned)) {
            // A key or value that is not finite makes the total NaN.
            if noisy || total.is_nan() { declined.push(row) } else { task.finish(s, row, sums, total) }
        }
    }
}

/// Finds the queries that see a key too large to be rounded.
struct NoiseGuard {
    /// Each query's rounding error for a key whose scale is 1, as a share of what is tolerable.
    noises: [f32; 2 * MAX_LANES],
    largest: f32,
    noisy: [bool; 2 * MAX_LANES],
}

impl NoiseGuard {
    #[inline(always)]
    fn new<S: Simd, const N: usize>(s: S, task: &Task, mut scales: [S::F; N]) -> NoiseGuard {
        let (Attention { scale, .. }, depth) = (*task.attention, task.attention.depth.next_multiple_of(PAD));
        // Each operand's codes meet the other's rounding errors, whose variance is a twelfth. The largest of `n`
        // normal values has about `log2(n)` times their mean square.
        let squares = (limit::<S>().powi(2) + (middle::<S>() as f32).powi(2)) / depth.ilog2() as f32;
        let noise = scale.abs() * (depth as f32 * squares / 12.0).sqrt() / TOLERABLE_NOISE;
        for scale in &mut scales {
            *scale = s.min(*scale * s.splat(noise), s.splat(f32::INFINITY));
        }
        let largest = s.largest(s.max(scales[0], scales[N - 1]));
        NoiseGuard { noises: lanes(s, scales), largest, noisy: [false; 2 * MAX_LANES] }
    }

    #[inline(always)]
    fn admits_any(&mut self, task: &Task, run: &Run, keys: std::ops::Range<usize>) -> bool {
        if self.largest * run.largest_key_scale <= 1.0 {
            return true;
        }
        for ((&row, noisy), noise) in task.rows.iter().zip(&mut self.noisy).zip(self.noises) {
            if !*noisy && noise * run.largest_key_scale > 1.0 {
                *noisy = mask::visible(task, row, keys.clone()).any(|key| noise * run.key_scales[key % RUN] > 1.0);
            }
        }
        self.noisy[..task.rows.len()].contains(&false)
    }
}

/// The weight of a score, in codes.
#[inline(always)]
fn weight<S: Simd>(s: S, score: S::F, peak: S::F) -> S::F {
    halving(s, score - peak, [ROUGH[0] * top::<S>(), ROUGH[1] * top::<S>(), ROUGH[2] * top::<S>()])
}

/// Sums over a run's weights.
struct Weighed<S: Simd, const N: usize> {
    /// Without the values' scales: what the softmax divides by.
    totals: [S::F; N],
    exact: [S::F; N],
    rounded: [S::I; N],
}

/// Fills `codes` with a line for each quad of weights.
#[inline(always)]
fn weigh<S: Simd, const N: usize>(
    s: S,
    scores: &[[S::F; N]],
    peaks: [S::F; N],
    run: &Run,
    codes: &mut [[S::F; N]],
) -> Weighed<S, N> {
    let (mut totals, mut exact, mut rounded) = ([s.splat(0.0); N], [s.splat(0.0); N], [s.isplat(0); N]);
    // One half at a time, with two totals that take turns, fits the registers of AVX2 and waits on no sum.
    for half in 0..N {
        let mut sums = [s.splat(0.0); 2];
        let quads = scores.as_chunks::<4>().0.iter().zip(run.value_inverses.as_chunks::<4>().0);
        for ((scores, inverses), codes) in quads.zip(&mut *codes) {
            let mut four = [s.splat(0.0); 4];
            for key in 0..4 {
                four[key] = weight(s, scores[key][half], peaks[half]);
                sums[key % 2] = s.mul_add(four[key], s.splat(inverses[key]), sums[key % 2]);
            }
            exact[half] = exact[half] + ((four[0] + four[1]) + (four[2] + four[3]));
            let quad = bytes(s, four);
            (codes[half], rounded[half]) =
                (s.reinterpret(quad), s.short_dot(rounded[half], quad, s.isplat(0x0101_0101)));
        }
        totals[half] = sums[0] + sums[1];
    }
    Weighed { totals, exact, rounded }
}

impl<S: Simd, const N: usize> Weighed<S, N> {
    /// Adds the run's weights to `masses`. If rounding them cost any query too much, returns all ones in the lanes
    /// of those.
    #[inline(always)]
    fn lossy(&self, s: S, Factors { old, new }: Factors<S::F, N>, masses: &mut [S::F; N]) -> Option<[S::I; N]> {
        let (mut lossy, mut any) = ([s.isplat(0); N], s.isplat(0));
        for half in 0..N {
            masses[half] = s.mul_add(masses[half], old[half], self.exact[half] * new[half]);
            let lost = s.reinterpret(s.magnitude(self.exact[half] - s.float(s.widen(self.rounded[half])))) * new[half];
            lossy[half] = s.shift_right(s.bits(masses[half] * s.splat(TOLERABLE_LOSS) - lost), 31);
            any = s.imax(any, s.and(lossy[half], s.isplat(1)));
        }
        (s.ilargest(any) > 0).then_some(lossy)
    }
}

/// Splits the weights of the `lossy` lanes into whole codes and fractions. The other lanes get the codes that they
/// had and no fractions, so that their results do not depend on their neighbours.
#[inline(always)]
fn weigh_finely<S: Simd, const N: usize>(
    s: S,
    scores: &[[S::F; N]],
    peaks: [S::F; N],
    lossy: [S::I; N],
    coarse: &mut [[S::F; N]],
    fine: &mut [[S::F; N]],
) {
    for half in 0..N {
        let down = s.reinterpret(s.and(lossy[half], s.bits(s.splat(0.5))));
        let gain = s.reinterpret(s.and(lossy[half], s.bits(s.splat(top::<S>()))));
        for ((scores, coarse), fine) in scores.as_chunks::<4>().0.iter().zip(&mut *coarse).zip(&mut *fine) {
            let [mut wholes, mut fractions] = [[s.splat(0.0); 4]; 2];
            for key in 0..4 {
                let weight = weight(s, scores[key][half], peaks[half]);
                wholes[key] = weight - down;
                fractions[key] = (weight - s.float(s.round(wholes[key]))) * gain;
            }
            (coarse[half], fine[half]) = (s.reinterpret(bytes(s, wholes)), s.reinterpret(bytes(s, fractions)));
        }
    }
}

/// The scores of a run's keys.
struct Scores<'a, F, const N: usize> {
    run: &'a Run,
    keys: &'a [u8],
    /// As [`round_queries`] leaves them.
    queries: &'a [[F; N]],
    factors: [F; N],
}

impl<S: Simd, const N: usize> Tiles<S, N> for Scores<'_, S::F, N> {
    #[inline(always)]
    fn tile(&self, s: S, key: usize) -> Tile<S::F, N> {
        let (&Scores { run, keys, queries, factors }, quads) = (self, self.queries.len() / 4);
        let mut scores = tile::<S, N, true>(s, keys, quads, key, &queries[..quads], queries[quads]);
        let (scales, logs) = (&run.key_scales[key..][..tile_lines::<S>()], &run.value_logs[key..][..tile_lines::<S>()]);
        for line in 0..tile_lines::<S>() {
            for (score, factor) in scores[line].iter_mut().zip(factors) {
                *score = s.mul_add(*score * s.splat(scales[line]), factor, s.splat(logs[line]));
            }
        }
        scores
    }
}

/// The weighted sums of a run's values, with a line for each column.
struct Mix<'a, F, const N: usize> {
    values: &'a [u8],
    weights: &'a [[F; N]],
}

impl<S: Simd, const N: usize> Tiles<S, N> for Mix<'_, S::F, N> {
    #[inline(always)]
    fn tile(&self, s: S, col: usize) -> Tile<S::F, N> {
        tile::<S, N, false>(s, self.values, RUN / 4, col, self.weights, [s.splat(0.0); N])
    }
}

/// `seed` plus the products of an even number of lines of quads with the rows from `first` on of `panels`, which
/// is `[panel][quads][lane][4]`. The panels' bytes are `UNSIGNED`, or else the lines' are.
#[inline(always)]
fn tile<S: Simd, const N: usize, const UNSIGNED: bool>(
    s: S,
    panels: &[u8],
    quads: usize,
    first: usize,
    lines: &[[S::F; N]],
    seed: [S::F; N],
) -> Tile<S::F, N> {
    let (x, strides) = (&panels[4 * (first / S::PANEL * quads * S::PANEL + first % S::PANEL)..], [4, 2 * S::BYTES]);
    assert!((tile_lines::<S>() - 1) * strides[0] + lines.len().saturating_sub(1) * strides[1] + 4 <= x.len());
    let mut sums = [[s.isplat(0); N]; PAD];
    for line in &mut sums {
        for (sum, seed) in line.iter_mut().zip(seed) {
            *sum = s.bits(seed);
        }
    }
    for (index, pair) in lines.as_chunks::<2>().0.iter().enumerate() {
        for (row, sums) in sums.iter_mut().enumerate().take(tile_lines::<S>()) {
            let mut shorts = [s.isplat(0); N];
            for (quad, line) in (2 * index..).zip(pair) {
                // SAFETY: the last row's last quad was checked.
                let x = unsafe { s.broadcast(x.as_ptr().add(row * strides[0] + quad * strides[1])) };
                for half in 0..N {
                    let (unsigned, signed) = if UNSIGNED { (x, s.bits(line[half])) } else { (s.bits(line[half]), x) };
                    if S::SATURATES {
                        shorts[half] = s.short_dot(shorts[half], unsigned, signed);
                    } else {
                        sums[half] = s.dot(sums[half], unsigned, signed);
                    }
                }
            }
            for (sum, short) in sums.iter_mut().zip(shorts).filter(|_| S::SATURATES) {
                *sum = s.iadd(*sum, s.widen(short));
            }
        }
    }
    let mut floats = [seed; PAD];
    for (float, &sum) in floats.as_flattened_mut().iter_mut().zip(sums.as_flattened()) {
        *float = s.float(sum);
    }
    floats
}
