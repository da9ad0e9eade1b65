//! Attention's products in int8.
//!
//! Keys and values have their means removed: the keys' mean cancels in the softmax, and the values' is
//! added back. Each query and key has a scale, and so has each column of the values. Keys and softmax
//! weights are the unsigned operands.

use super::tiled::{Products, Tile, tile_lines};
use super::{Attention, PAD, Task};
use crate::buffer::Scratch;
use crate::lanes::across;
use crate::math::{ROUGH, halving};
use crate::simd::{Job, Simd};
use crate::tile::Strided;
use std::ops::Range;

/// The RMS rounding error of a score, in nats, past which queries are left to the float path. Most
/// heads lie under 0.05; a few in some models have scores in the hundreds.
const TOLERABLE_NOISE: f32 = 0.1;

/// The largest signed code. Where sums saturate at 16 bits, both operands give up a bit, so that four
/// products fit before they are widened.
const fn limit<S: Simd>() -> f32 {
    if S::SATURATES { 64.0 } else { 127.0 }
}

/// The middle of the unsigned codes.
const fn middle<S: Simd>() -> i32 {
    if S::SIGNED { 64 } else { 128 }
}

/// Keeps the reciprocal of a largest magnitude finite.
const TINY: f32 = 1e-15;

const SIGN_BITS: i32 = 0x8080_8080_u32 as i32;

/// One head's keys and values.
#[derive(Default)]
pub struct Rounded {
    /// `[key][depth]`
    keys: Scratch,
    key_scales: Scratch,
    /// `[panel of columns][key / 4][lane][4]`
    values: Scratch,
    value_scales: Scratch,
    value_means: Scratch,
    /// The number of keys, padded.
    len: usize,
    /// The mean squares of the keys' scales and of their lengths. NaN if anything is not finite.
    key_step: f32,
    key_length: f32,
    key_means: Scratch,
    peaks: Scratch,
    inverses: Scratch,
}

pub struct Round<'a> {
    pub task: &'a Task<'a>,
    pub rounded: &'a mut Rounded,
}

impl Job for Round<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        self.rounded.len = self.task.attention.keys.next_multiple_of(PAD);
        self.rounded.round_keys(s, self.task);
        self.rounded.round_values(s, self.task);
    }
}

impl Rounded {
    /// All the scales are found first. A key's codes would otherwise wait for its own.
    #[inline(always)]
    fn round_keys<S: Simd>(&mut self, s: S, task: &Task) {
        let Attention { keys, depth, .. } = *task.attention;
        let room = self.len.next_multiple_of(S::LANES);
        let (means, peaks) = (self.key_means.take(depth), self.peaks.lines::<S, 1>(s, room).as_flattened_mut());
        let (mut squares, mut steps) = (s.splat(0.0), s.splat(0.0));
        peaks.fill(s.splat(TINY));
        for at in (0..depth).step_by(S::PANEL) {
            let (k, len) = (task.k.skip(0, at), S::PANEL.min(depth - at));
            let [mean, _] = columns(s, k, keys, len);
            s.write(means, at, mean[0]);
            s.write(means, at + S::LANES, mean[1]);
            for (key, peak) in peaks[..keys].iter_mut().enumerate() {
                let [a, b] = centred(s, k.row(key, len), mean);
                *peak = s.reinterpret(s.imax(s.bits(*peak), s.imax(s.magnitude(a), s.magnitude(b))));
                squares = squares + s.mul_add(a, a, b * b);
            }
        }
        let (scales, inverses) = (self.key_scales.take(room), self.inverses.take(room));
        for (index, peaks) in peaks.chunks_exact(S::LANES).enumerate() {
            let scale = across::<S, true>(s, peaks) / s.splat((middle::<S>() - 1) as f32);
            s.write(scales, index * S::LANES, scale);
            s.write(inverses, index * S::LANES, s.splat(1.0) / scale);
            steps = s.mul_add(scale, scale, steps);
        }
        (self.key_step, self.key_length) = (s.sum(steps) / keys as f32, s.sum(squares) / keys as f32);

        // The last vector of a key runs on into the keys after it, so it is written first.
        let stride = depth.next_multiple_of(PAD);
        let bytes = self.keys.take::<u8>(self.len * stride + S::BYTES);
        for at in (0..depth).step_by(S::BYTES).rev() {
            let (k, len) = (task.k.skip(0, at), S::BYTES.min(depth - at));
            let mut mean = [s.splat(0.0); 4];
            for (index, mean) in mean.iter_mut().enumerate() {
                *mean = s.read(means, at + index * S::LANES);
            }
            for (key, &inverse) in inverses[..keys].iter().enumerate() {
                let mut codes = [s.isplat(0); 4];
                for (code, x) in codes.iter_mut().zip(centred(s, k.row(key, len), mean)) {
                    *code = s.round(s.mul_add(x, s.splat(inverse), s.splat((middle::<S>() - 128) as f32)));
                }
                s.write_bytes(&mut bytes[key * stride + at..], s.xor(s.narrow(codes), s.isplat(SIGN_BITS)));
            }
        }
        for key in keys..self.len {
            bytes.copy_within((keys - 1) * stride..keys * stride, key * stride);
            scales[key] = scales[keys - 1];
        }
    }

    #[inline(always)]
    fn round_values<S: Simd>(&mut self, s: S, task: &Task) {
        let Attention { keys, value_depth, .. } = *task.attention;
        let width = value_depth.next_multiple_of(S::PANEL);
        let (scales, means) = (self.value_scales.take(width), self.value_means.take(width));
        let quads = self.values.lines::<S, 2>(s, width / S::PANEL * self.len / 4);
        for (at, quads) in (0..width).step_by(S::PANEL).zip(quads.chunks_exact_mut(self.len / 4)) {
            let (v, len) = (task.v.skip(0, at), S::PANEL.min(value_depth - at));
            let [mean, mut inverse] = columns(s, v, keys, len);
            for half in 0..2 {
                let scale = s.max(s.splat(TINY), inverse[half]) / s.splat(limit::<S>());
                s.write(means, at + half * S::LANES, mean[half]);
                s.write(scales, at + half * S::LANES, scale);
                self.key_length += 0.0 * s.sum(mean[half] + scale);
                inverse[half] = s.splat(1.0) / scale;
            }
            for (index, quad) in quads.iter_mut().enumerate() {
                let mut four = [mean; 4];
                for (key, line) in (4 * index..).zip(&mut four) {
                    *line = centred(s, v.row(key.min(keys - 1), len), mean);
                }
                for half in 0..2 {
                    quad[half] = s.reinterpret(signed_bytes(s, four.map(|line| line[half]), inverse[half]));
                }
            }
        }
    }
}

/// The means of up to a panel of columns, and how far their values stray from them.
#[inline(always)]
fn columns<S: Simd>(s: S, x: Strided<f32>, rows: usize, len: usize) -> [[S::F; 2]; 2] {
    let [zero, mut low, mut high] = [[s.splat(0.0); 2], [s.splat(f32::MAX); 2], [s.splat(f32::MIN); 2]];
    let mut mean = zero;
    for row in 0..rows {
        for (half, x) in centred(s, x.row(row, len), zero).into_iter().enumerate() {
            (mean[half], low[half], high[half]) = (mean[half] + x, s.min(x, low[half]), s.max(x, high[half]));
        }
    }
    for half in 0..2 {
        mean[half] = mean[half] / s.splat(rows as f32);
        high[half] = s.max(high[half] - mean[half], mean[half] - low[half]);
    }
    [mean, high]
}

/// The first vectors of `x`, less the means.
#[inline(always)]
fn centred<S: Simd, const N: usize>(s: S, x: &[f32], mut means: [S::F; N]) -> [S::F; N] {
    for (index, mean) in means.iter_mut().enumerate() {
        *mean = if index * S::LANES < x.len() { s.read(x, index * S::LANES) - *mean } else { s.splat(0.0) };
    }
    means
}

/// Rounds four vectors of 0 to 255, into the four bytes of each lane.
#[inline(always)]
fn bytes<S: Simd>(s: S, four: [S::F; 4]) -> S::I {
    let mut bytes = s.round(four[0]);
    for (index, &x) in four.iter().enumerate().skip(1) {
        bytes = s.xor(bytes, s.shift_left(s.round(x), 8 * index as i32));
    }
    bytes
}

/// As [`bytes`], for vectors that `factor` brings to between -127 and 127.
#[inline(always)]
fn signed_bytes<S: Simd>(s: S, mut four: [S::F; 4], factor: S::F) -> S::I {
    for x in &mut four {
        *x = s.mul_add(*x, factor, s.splat(128.0));
    }
    s.xor(bytes(s, four), s.isplat(SIGN_BITS))
}

/// Prepared queries are a line for each quad of their depth, and then one that takes the keys' middle
/// code out of the scores.
impl Products for Rounded {
    /// The peak gets the largest code.
    #[inline(always)]
    fn weight<S: Simd>(s: S, x: S::F) -> S::F {
        let top = (2 * middle::<S>() - 1) as f32;
        halving(s, x, [ROUGH[0] * top, ROUGH[1] * top, ROUGH[2] * top])
    }

    #[inline(always)]
    fn prepare<S: Simd, const N: usize>(&self, s: S, queries: &mut [[S::F; N]]) -> Option<[S::F; N]> {
        let (mut scales, quads) = ([s.splat(0.0); N], queries.len() / 4);
        for (half, scale) in scales.iter_mut().enumerate() {
            let (mut largest, mut square) = (s.bits(s.splat(TINY)), s.splat(0.0));
            for [a, b] in queries.as_chunks().0 {
                largest = s.imax(largest, s.imax(s.magnitude(a[half]), s.magnitude(b[half])));
                square = square + s.mul_add(a[half], a[half], b[half] * b[half]);
            }
            *scale = s.reinterpret(largest) * s.splat(limit::<S>().recip());
            let noise = s.mul_add(square, s.splat(self.key_step), *scale * *scale * s.splat(self.key_length));
            if s.ilargest(s.magnitude(noise)) > (12.0 * TOLERABLE_NOISE * TOLERABLE_NOISE).to_bits() as i32 {
                return None;
            }
            let (inverse, mut sum) = (s.splat(1.0) / *scale, s.isplat(0));
            for quad in 0..quads {
                let [a, b, c, d] = &queries.as_chunks().0[quad];
                let codes = signed_bytes(s, [a[half], b[half], c[half], d[half]], inverse);
                (queries[quad][half], sum) = (s.reinterpret(codes), s.dot(sum, s.isplat(0x0101_0101), codes));
            }
            queries[quads][half] = s.reinterpret(s.imul(sum, s.isplat(-middle::<S>())));
        }
        Some(scales)
    }

    #[inline(always)]
    fn scores<S: Simd, const N: usize>(&self, s: S, queries: &[[S::F; N]], first: usize) -> Tile<S::F, N> {
        let (depth, scales) = (queries.len(), &self.key_scales.get()[first..][..tile_lines::<S>()]);
        let keys = &self.keys.get()[first * depth..];
        let mut scores = tile::<S, N, true>(s, keys, [depth, 4], &queries[..depth / 4], queries[depth / 4]);
        for (line, &scale) in scores.iter_mut().zip(scales) {
            for score in line {
                *score = *score * s.splat(scale);
            }
        }
        scores
    }

    #[inline(always)]
    fn keep<S: Simd, const N: usize>(s: S, [a, b, c, d]: [[S::F; N]; 4], quad: usize, weights: &mut [[S::F; N]]) {
        for (half, weights) in weights[quad].iter_mut().enumerate() {
            *weights = s.reinterpret(bytes(s, [a[half], b[half], c[half], d[half]]));
        }
    }

    #[inline(always)]
    fn mix<S: Simd, const N: usize>(
        &self,
        s: S,
        weights: &[[S::F; N]],
        keys: Range<usize>,
        first: usize,
    ) -> Tile<S::F, N> {
        let values = &self.values.get()[(first / S::PANEL * self.len + keys.start) * S::PANEL + first % S::PANEL * 4..];
        tile::<S, N, false>(s, values, [4, 2 * S::BYTES], &weights[..weights.len() / 4], [s.splat(0.0); N])
    }

    #[inline(always)]
    fn restore<S: Simd, const N: usize>(&self, s: S, sums: &mut [[S::F; N]], totals: [S::F; N]) {
        for ((line, &scale), &mean) in sums.iter_mut().zip(self.value_scales.get()).zip(self.value_means.get()) {
            for (sum, total) in line.iter_mut().zip(totals) {
                *sum = s.mul_add(*sum, s.splat(scale), total * s.splat(mean));
            }
        }
    }
}

/// `seed` plus the products of rows of bytes with an even number of lines of quads. The bytes are
/// `UNSIGNED` or else the lines are, and `strides` leads from row to row and from quad to quad.
#[inline(always)]
fn tile<S: Simd, const N: usize, const UNSIGNED: bool>(
    s: S,
    x: &[u8],
    strides: [usize; 2],
    lines: &[[S::F; N]],
    seed: [S::F; N],
) -> Tile<S::F, N> {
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
