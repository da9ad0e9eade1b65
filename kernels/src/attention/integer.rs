//! Attention with both products in int8, for a tile of queries.
//!
//! Keys and values are signed bytes in panels, with their means removed: the keys' mean cancels in
//! the softmax, and the values' is added back. Keys have a scale each, and values one for each
//! column. Queries and softmax weights are unsigned bytes, broadcast four at a time.

use super::softmax::{ROWS, mask_scores, visible_keys};
use super::{Attention, Task};
use crate::buffer::Scratch;
use crate::math::{ROUGH, decay};

use crate::simd::{Job, MAX_LANES, Simd};
use crate::tile::Strided;

/// Keys whose softmax weights share a scale.
const RUN: usize = 64;

/// The RMS rounding error of a score, in nats, past which a tile is left to the float path. Most
/// heads lie under 0.05; a few in some models have scores in the hundreds.
const TOLERABLE_NOISE: f32 = 0.1;

/// The largest code of a key or value. Where sums saturate at 16 bits, both operands give up a bit,
/// so that four products fit before they are widened.
const fn limit<S: Simd>() -> f32 {
    if S::SATURATES { 64.0 } else { 127.0 }
}

/// The middle of the unsigned codes.
const fn middle<S: Simd>() -> i32 {
    if S::SIGNED { 64 } else { 128 }
}

/// The largest unsigned code.
const fn top<S: Simd>() -> f32 {
    (2 * middle::<S>() - 1) as f32
}

/// Depths and numbers of keys are padded to a multiple of this.
const PAD: usize = 8;

#[derive(Default)]
pub struct Panels {
    /// `[panel of keys][depth / 4][lane][4]`
    keys: Scratch,
    key_scales: Scratch,
    /// What takes the queries' middle code out of each key's scores.
    key_seeds: Scratch,
    /// `[panel of depth][key / 4][lane][4]`
    values: Scratch,
    value_scales: Scratch,
    value_means: Scratch,
    /// The mean squares of the keys' scales and of their lengths. NaN if anything is not finite.
    key_step: f32,
    key_length: f32,
    row: Scratch,
    bytes: Scratch,
    run_scales: Scratch,
}

pub struct Pack<'a> {
    pub task: &'a Task<'a>,
    pub panels: &'a mut Panels,
}

impl Job for Pack<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        self.panels.pack_keys(s, self.task);
        self.panels.pack_values(s, self.task);
    }
}

impl Panels {
    #[inline(always)]
    fn pack_keys<S: Simd>(&mut self, s: S, task: &Task) {
        let Attention { keys, depth, .. } = *task.attention;
        let (padded, quads) = (keys.next_multiple_of(S::PANEL), depth.next_multiple_of(PAD) / 4);
        let (scales, seeds) = (self.key_scales.take::<f32>(padded), self.key_seeds.take::<i32>(padded));
        let packed = self.keys.take::<u8>(padded * quads * 4).as_chunks_mut::<4>().0;
        let (mean, centred) = self.row.take(2 * depth).split_at_mut(depth);
        let bytes = self.bytes.take(depth.next_multiple_of(S::BYTES));
        column_means(s, task.k, keys, mean);
        (self.key_step, self.key_length) = (0.0, 0.0);
        for key in 0..keys {
            let k = task.k.row(key, depth);
            for at in (0..depth).step_by(S::LANES) {
                s.write(centred, at, s.read(k, at) - s.read(mean, at));
            }
            let row = round_row(s, centred, limit::<S>(), None, bytes);
            (scales[key], seeds[key]) = (row.scale, row.sum.wrapping_mul(-middle::<S>()));
            self.key_step += row.scale * row.scale / keys as f32;
            self.key_length += row.square / keys as f32;
            let lines = packed[key / S::PANEL * S::PANEL * quads..].chunks_exact_mut(S::PANEL);
            lines.zip(&bytes.as_chunks().0[..quads]).for_each(|(line, &quad)| line[key % S::PANEL] = quad);
        }
    }

    #[inline(always)]
    fn pack_values<S: Simd>(&mut self, s: S, task: &Task) {
        let Attention { keys, value_depth, .. } = *task.attention;
        let (width, padded) = (value_depth.next_multiple_of(S::PANEL), keys.next_multiple_of(PAD));
        let (scales, means) = (self.value_scales.take(width), self.value_means.take(value_depth));
        let packed = self.values.take::<u8>(width * padded);
        column_means(s, task.v, keys, means);
        for at in (0..width).step_by(S::LANES) {
            let (mean, mut largest) = (s.read(means, at), s.bits(s.splat(1e-30)));
            for key in 0..keys {
                largest = s.imax(largest, s.magnitude(s.read(task.v.row(key, value_depth), at) - mean));
            }
            let largest = s.reinterpret(largest);
            s.write(scales, at, largest / s.splat(limit::<S>()));
            self.key_length += 0.0 * s.sum(largest);
            let inverse = s.splat(limit::<S>()) / largest;
            for first in (0..padded).step_by(4) {
                let mut quad = s.isplat(0);
                for byte in 0..4 {
                    // Keys past the end have no weight, so any value will do.
                    let value = s.read(task.v.row((first + byte).min(keys - 1), value_depth), at);
                    let code = s.and(s.round((value - mean) * inverse), s.isplat(255));
                    quad = s.xor(quad, s.shift_left(code, 8 * byte as i32));
                }
                let place = (at / S::PANEL * padded + first) * S::PANEL + at % S::PANEL * 4;
                store_bytes(s, &mut packed[place..], quad);
            }
        }
    }
}

#[inline(always)]
fn store_bytes<S: Simd>(s: S, to: &mut [u8], bytes: S::I) {
    // SAFETY: the slice is a vector long.
    unsafe { s.istore(to[..S::BYTES].as_mut_ptr(), bytes) }
}

#[inline(always)]
fn column_means<S: Simd>(s: S, x: Strided<f32>, rows: usize, means: &mut [f32]) {
    means.fill(0.0);
    for row in 0..rows {
        let x = x.row(row, means.len());
        for at in (0..means.len()).step_by(S::LANES) {
            let mean = s.mul_add(s.read(x, at), s.splat(1.0 / rows as f32), s.read(means, at));
            s.write(means, at, mean);
        }
    }
}

struct RoundedRow {
    scale: f32,
    /// Of the codes.
    sum: i32,
    /// The squared length of the row.
    square: f32,
}

/// Rounds `x` to codes of at most `limit`, and writes them signed, or unsigned about `middle`.
#[inline(always)]
fn round_row<S: Simd>(s: S, x: &[f32], limit: f32, middle: Option<i32>, out: &mut [u8]) -> RoundedRow {
    let (mut largest, mut square) = (s.bits(s.splat(1e-15)), s.splat(0.0));
    for at in (0..x.len()).step_by(S::LANES) {
        let x = s.read(x, at);
        (largest, square) = (s.imax(largest, s.magnitude(x)), s.mul_add(x, x, square));
    }
    let largest = f32::from_bits(s.ilargest(largest) as u32);
    let (inverse, mut sum) = (s.splat(limit / largest), s.isplat(0));
    for first in (0..x.len()).step_by(S::BYTES) {
        let mut codes = [s.isplat(0); 4];
        for (index, code) in codes.iter_mut().enumerate() {
            if first + index * S::LANES < x.len() {
                *code = s.round(s.read(x, first + index * S::LANES) * inverse);
                sum = s.iadd(sum, *code);
            }
            *code = s.iadd(*code, s.isplat(middle.map_or(0, |middle| middle - 128)));
        }
        store_bytes(s, &mut out[first..], if middle.is_some() { unsigned(s, codes) } else { s.narrow(codes) });
    }
    RoundedRow { scale: largest * limit.recip(), sum: s.isum(sum), square: s.sum(square) }
}

/// `seed + x · panel` for a whole tile of rows.
#[inline(always)]
fn tile<S: Simd>(s: S, x: Strided<u8>, panel: &[u8], seed: [S::I; 2]) -> [[S::I; 2]; ROWS] {
    let quads = panel.len() / (2 * S::BYTES);
    let rows = x.row(0, (ROWS - 1) * x.stride + 4 * quads).as_ptr();
    let mut sums = [seed; ROWS];
    // SAFETY: `quads` comes from the panel's length, and `rows` was sliced to match.
    unsafe {
        if S::SATURATES {
            // Sixteen registers hold half the rows, and two quads of the panel.
            for (part, sums) in sums.as_chunks_mut::<{ ROWS / 2 }>().0.iter_mut().enumerate() {
                for pair in 0..quads / 2 {
                    let mut codes = [seed[0]; 4];
                    for (index, codes) in codes.iter_mut().enumerate() {
                        *codes = s.iload(panel.as_ptr().add((4 * pair + index) * S::BYTES));
                    }
                    for (row, sums) in sums.iter_mut().enumerate() {
                        let x = rows.add((part * ROWS / 2 + row) * x.stride + 8 * pair);
                        let (x0, x1) = (s.broadcast(x), s.broadcast(x.add(4)));
                        for half in 0..2 {
                            let short = s.short_dot(s.short_dot(s.isplat(0), x0, codes[half]), x1, codes[2 + half]);
                            sums[half] = s.iadd(sums[half], s.widen(short));
                        }
                    }
                }
            }
            return sums;
        }
        for quad in 0..quads {
            let line = panel.as_ptr().add(quad * 2 * S::BYTES);
            let codes = [s.iload(line), s.iload(line.add(S::BYTES))];
            for (row, sums) in sums.iter_mut().enumerate() {
                let x = s.broadcast(rows.add(row * x.stride + 4 * quad));
                *sums = [s.dot(sums[0], x, codes[0]), s.dot(sums[1], x, codes[1])];
            }
        }
    }
    sums
}

/// Bytes that are 128 more than the lanes.
#[inline(always)]
fn unsigned<S: Simd>(s: S, lanes: [S::I; 4]) -> S::I {
    s.xor(s.narrow(lanes), s.isplat(0x8080_8080_u32 as i32))
}

/// Says whether it did the task. It declines where rounding would disturb the scores too much.
pub struct Attend<'a> {
    pub task: &'a Task<'a>,
    pub panels: &'a mut Panels,
    pub scores: &'a mut Scratch,
    pub sums: &'a mut Scratch,
}

impl Job for Attend<'_> {
    type Output = bool;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) -> bool {
        let Attend { task, panels, .. } = self;
        let visible = visible_keys(s, task);
        let width = visible.next_multiple_of(RUN);
        let scores = self.scores.take(ROWS * width);
        let Some(scales) = panels.score(s, task, visible, scores) else { return false };

        let runs = width / RUN;

        let (weights, run_scales) = (panels.bytes.take(ROWS * width), panels.run_scales.take(ROWS * runs));
        let (mut totals, run_sums) = ([0.0; ROWS], panels.row.take(runs * S::LANES));
        for (index, row) in task.rows.clone().enumerate() {
            let row = Row {
                scores: &mut scores[index * width..][..width],
                visible,
                scale: scales[index],
                mask: task.mask(row),
            };
            totals[index] =
                row.weigh(s, &mut weights[index * width..], &mut run_scales[index * runs..][..runs], run_sums);
        }

        let Attention { keys, value_depth, .. } = *task.attention;
        let out_width = value_depth.next_multiple_of(S::PANEL);
        let sums = self.sums.take::<f32>(ROWS * out_width);
        sums.fill(0.0);
        for (run, first) in (0..visible).step_by(RUN).enumerate() {
            let x = Strided { values: &weights[first..], stride: width };
            let len = RUN.min(visible - first).next_multiple_of(PAD) * S::PANEL;
            for col in (0..out_width).step_by(S::PANEL) {
                let panel = &panels.values.get()[col * keys.next_multiple_of(PAD) + first * S::PANEL..][..len];
                for (index, part) in tile(s, x, panel, [s.isplat(0); 2]).into_iter().enumerate() {
                    let sums = &mut sums[index * out_width + col..][..S::PANEL];
                    let scale = s.splat(run_scales[index * runs + run] * top::<S>().recip());
                    for (half, part) in part.into_iter().enumerate() {
                        let sum = s.mul_add(s.float(part), scale, s.read(sums, half * S::LANES));
                        s.write(sums, half * S::LANES, sum);
                    }
                }
            }
        }
        for ((row, sums), total) in task.rows.clone().zip(sums.chunks_exact_mut(out_width)).zip(totals) {
            for at in (0..value_depth).step_by(S::LANES) {
                let mean = s.read(panels.value_means.get(), at) * s.splat(total);
                let sum = s.mul_add(s.read(sums, at), s.read(panels.value_scales.get(), at), mean);
                s.write(sums, at, sum);
            }
            task.finish(s, row, sums, total);
        }
        true
    }
}

impl Panels {
    /// Fills the rows of `scores`, and returns the factor that each still lacks.
    #[inline(always)]
    fn score<S: Simd>(&mut self, s: S, task: &Task, visible: usize, scores: &mut [f32]) -> Option<[f32; ROWS]> {
        let Attention { depth, scale, .. } = *task.attention;
        let (stride, width) = (depth.next_multiple_of(S::BYTES), scores.len() / ROWS);
        let (queries, mut scales) = (self.bytes.take(ROWS * stride), [0.0; ROWS]);
        for (index, row) in task.rows.clone().enumerate() {
            let q = round_row(
                s,
                task.q.row(row, depth),
                (middle::<S>() - 1) as f32,
                Some(middle::<S>()),
                &mut queries[index * stride..],
            );
            let variance = (q.square * self.key_step + q.scale * q.scale * self.key_length) / 12.0;
            if variance.is_nan() || variance * scale * scale > TOLERABLE_NOISE * TOLERABLE_NOISE {
                return None;
            }
            scales[index] = q.scale * scale;
        }
        let (x, depth) = (Strided { values: queries, stride }, depth.next_multiple_of(PAD));
        for key in (0..visible).step_by(S::PANEL) {
            let (seeds, key_scales) = (self.key_seeds.get(), self.key_scales.get());
            let seed = [s.bits(s.read(seeds, key)), s.bits(s.read(seeds, key + S::LANES))];
            let key_scales = [s.read(key_scales, key), s.read(key_scales, key + S::LANES)];
            let panel = &self.keys.get()[key * depth..][..S::PANEL * depth];
            for (index, sums) in tile(s, x, panel, seed).into_iter().enumerate() {
                let scores = &mut scores[index * width + key..][..S::PANEL];
                s.write(scores, 0, s.float(sums[0]) * key_scales[0]);
                s.write(scores, S::LANES, s.float(sums[1]) * key_scales[1]);
            }
        }
        Some(scales)
    }
}

/// One query's scores, in whole runs, before they are scaled and masked.
struct Row<'a> {
    scores: &'a mut [f32],
    visible: usize,
    scale: f32,
    mask: Option<&'a [f32]>,
}

impl Row<'_> {
    /// Turns the scores into bytes, of which the largest stands for its run's entry in `run_scales`. Returns
    /// the weights' total.
    #[inline(always)]
    fn weigh<S: Simd>(self, s: S, weights: &mut [u8], run_scales: &mut [f32], run_sums: &mut [f32]) -> f32 {
        let whole = self.visible / RUN;
        let (scores, weights) = (self.scores.as_chunks_mut::<RUN>().0, weights.as_chunks_mut::<RUN>().0);
        let masks = self.mask.map(|mask| mask.as_chunks::<RUN>().0);
        // All the peaks are found first. A run's weights would otherwise wait for its own.
        for (run, (scores, peak)) in scores.iter_mut().zip(&mut *run_scales).enumerate() {
            *peak = match masks {
                _ if run == whole => {
                    mask_scores(s, scores, self.visible % RUN, self.scale, self.mask.map(|mask| &mask[run * RUN..]))
                }
                Some(masks) => mask_scores(s, scores, RUN, self.scale, Some(&masks[run])),
                None => mask_scores(s, scores, RUN, self.scale, None),
            };
        }
        let largest =
            run_scales.iter().fold(f32::NEG_INFINITY, |largest, &peak| if peak > largest { peak } else { largest });
        for (((scores, weights), peak), sums) in
            scores.iter().zip(weights).zip(&mut *run_scales).zip(run_sums.chunks_exact_mut(S::LANES))
        {
            *peak = if *peak > largest - 40.0 { *peak } else { largest - 40.0 };
            let mut sum = s.splat(0.0);
            for first in (0..RUN).step_by(S::BYTES) {
                let mut codes = [s.isplat(0); 4];
                for (index, code) in codes.iter_mut().enumerate() {
                    let weight = decay(s, s.read(scores, first + index * S::LANES) - s.splat(*peak), ROUGH);
                    sum = sum + weight;
                    *code = s.round(s.mul_add(weight, s.splat(top::<S>()), s.splat(-128.0)));
                }
                store_bytes(s, &mut weights[first..], unsigned(s, codes));
            }
            s.write(sums, 0, sum);
        }
        let mut total = s.splat(0.0);
        for (scale, sums) in run_scales.iter_mut().zip(run_sums.chunks_exact(S::LANES)) {
            let (share, mut lanes) = (decay(s, s.splat(*scale - largest), ROUGH), [0.0; MAX_LANES]);
            total = s.mul_add(s.read(sums, 0), share, total);
            s.write(&mut lanes, 0, share);
            *scale = lanes[0];
        }
        s.sum(total)
    }
}
