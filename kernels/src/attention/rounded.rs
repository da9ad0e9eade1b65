//! Queries, keys and values as int8. Each has a scale of its own, and shares nothing with the others.
//!
//! Keys and softmax weights are the unsigned operands.

use super::tiled::RUN;
use super::{Attention, PAD, Task};
use crate::buffer::Scratch;
use crate::lanes::{across, transpose};
use crate::math::{PRECISE, exp2, log2_above};
use crate::simd::{Job, MAX_LANES, Simd};

/// The largest signed code. Where sums saturate at 16 bits, both operands give up a bit, so that four
/// products fit before they are widened.
pub const fn limit<S: Simd>() -> f32 {
    if S::SATURATES { 64.0 } else { 127.0 }
}

/// The middle of the unsigned codes.
pub const fn middle<S: Simd>() -> i32 {
    if S::SIGNED { 64 } else { 128 }
}

/// Keeps the reciprocal of a largest magnitude finite.
const TINY: f32 = 1e-15;

/// One head's keys and values, rounded a run at a time as queries come to need them.
#[derive(Default)]
pub struct Rounded {
    runs: Vec<Run>,
    ready: usize,
    lines: Scratch,
}

pub struct Run {
    /// `[panel of keys][depth / 4][lane][4]`
    pub keys: Scratch,
    /// `[panel of columns][key / 4][lane][4]`
    pub values: Scratch,
    pub key_scales: [f32; RUN],
    pub largest_key_scale: f32,
    /// The logarithm to base 2 of each value's scale, and the scale's reciprocal.
    pub value_logs: [f32; RUN],
    pub value_inverses: [f32; RUN],
}

impl Rounded {
    pub fn clear(&mut self) {
        self.ready = 0;
    }

    /// Runs must be asked for in order.
    #[inline(always)]
    pub fn run<S: Simd>(&mut self, s: S, task: &Task, index: usize) -> &Run {
        if index == self.runs.len() {
            self.runs.push(Run {
                keys: Scratch::default(),
                values: Scratch::default(),
                key_scales: [0.0; RUN],
                largest_key_scale: 0.0,
                value_logs: [0.0; RUN],
                value_inverses: [0.0; RUN],
            });
        }
        if index == self.ready {
            s.enter(Round { task, first: index * RUN, run: &mut self.runs[index], lines: &mut self.lines });
            self.ready += 1;
        }
        &self.runs[index]
    }
}

struct Round<'a> {
    task: &'a Task<'a>,
    first: usize,
    run: &'a mut Run,
    lines: &'a mut Scratch,
}

impl Job for Round<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(mut self, s: S) {
        let count = RUN.min(self.task.attention.keys - self.first);
        self.round_keys(s, count);
        self.scale_values(s, count);
        self.round_values(s, count);
        // The keys that pad the run get no weight.
        self.run.value_logs[count..].fill(f32::NEG_INFINITY);
    }
}

impl Round<'_> {
    #[inline(always)]
    fn round_keys<S: Simd>(&mut self, s: S, count: usize) {
        let (depth, mut largest) = (self.task.attention.depth, s.splat(0.0));
        let quads = depth.next_multiple_of(PAD) / 4;
        let panels = self.run.keys.lines::<S, 2>(s, count.div_ceil(S::PANEL) * quads).chunks_exact_mut(quads);
        for (key, panel) in (0..count).step_by(S::PANEL).zip(panels) {
            let keys = self.task.k.skip(self.first + key, 0);
            transpose(s, keys, [S::PANEL.min(count - key), depth], S::PANEL, self.lines);
            let (lines, middle) = (self.lines.lines::<S, 2>(s, 4 * quads), middle::<S>() as f32);
            for (half, peak) in rotate(s, lines).into_iter().enumerate() {
                let scale = peak * s.splat((middle - 1.0).recip());
                s.write(&mut self.run.key_scales, key + half * S::LANES, scale);
                largest = s.max(scale, largest);
                let inverse = s.splat(1.0) / scale;
                for (quad, [a, b, c, d]) in panel.iter_mut().zip(lines.as_chunks().0) {
                    quad[half] =
                        s.reinterpret(scaled_bytes(s, [a[half], b[half], c[half], d[half]], [inverse; 4], middle));
                }
            }
        }
        self.run.largest_key_scale = s.largest(largest);
    }

    #[inline(always)]
    fn scale_values<S: Simd>(&mut self, s: S, count: usize) {
        let depth = self.task.attention.value_depth;
        for key in (0..count.next_multiple_of(PAD)).step_by(S::LANES) {
            let mut peaks = [s.splat(TINY); MAX_LANES];
            for (key, peak) in (key..count).zip(&mut peaks[..S::LANES]) {
                let row = self.task.v.row(self.first + key, depth);
                for at in (0..depth).step_by(S::LANES) {
                    *peak = s.reinterpret(s.imax(s.bits(*peak), s.magnitude(s.read(row, at))));
                }
            }
            let log = log2_above(s, across::<S, true>(s, &peaks[..S::LANES]) * s.splat(limit::<S>().recip()));
            s.write(&mut self.run.value_logs, key, log);
            s.write(&mut self.run.value_inverses, key, exp2(s, s.splat(0.0) - log, PRECISE));
        }
    }

    #[inline(always)]
    fn round_values<S: Simd>(&mut self, s: S, count: usize) {
        let Attention { value_depth, .. } = *self.task.attention;
        let panels = self.run.values.lines::<S, 2>(s, value_depth.div_ceil(S::PANEL) * RUN / 4);
        for quad in 0..count.next_multiple_of(PAD) / 4 {
            let keys: [usize; 4] = std::array::from_fn(|key| (4 * quad + key).min(count - 1));
            let (rows, mut inverses) =
                (keys.map(|key| self.task.v.row(self.first + key, value_depth)), [s.splat(0.0); 4]);
            for (inverse, key) in inverses.iter_mut().zip(keys) {
                *inverse = s.splat(self.run.value_inverses[key]);
            }
            for (index, at) in (0..value_depth.next_multiple_of(PAD)).step_by(S::LANES).enumerate() {
                let four = [s.read(rows[0], at), s.read(rows[1], at), s.read(rows[2], at), s.read(rows[3], at)];
                panels[index / 2 * RUN / 4 + quad][index % 2] = s.reinterpret(signed_bytes(s, four, inverses));
            }
        }
    }
}

/// Rounds queries in place, to a line for each quad of their depth and then one that takes the keys' middle code
/// out of the scores. Returns what their products with keys must be multiplied by, besides the keys' scales.
#[inline(always)]
pub fn round_queries<S: Simd, const N: usize>(s: S, queries: &mut [[S::F; N]]) -> [S::F; N] {
    let (mut scales, quads) = (rotate(s, queries), queries.len() / 4);
    for (half, scale) in scales.iter_mut().enumerate() {
        let (inverse, mut sum) = (s.splat(limit::<S>()) / *scale, s.isplat(0));
        for quad in 0..quads {
            let [a, b, c, d] = &queries.as_chunks().0[quad];
            let codes = signed_bytes(s, [a[half], b[half], c[half], d[half]], [inverse; 4]);
            (queries[quad][half], sum) = (s.reinterpret(codes), s.dot(sum, s.isplat(0x0101_0101), codes));
        }
        queries[quads][half] = s.reinterpret(s.imul(sum, s.isplat(-middle::<S>())));
        *scale = *scale * s.splat((PAD as f32 * limit::<S>()).recip());
    }
    scales
}

/// A Hadamard transform of each [`PAD`] lines, which spreads out the few large columns that would set the scale.
/// Done to both queries and keys, it multiplies their products by `PAD`. Returns each lane's largest magnitude.
#[inline(always)]
fn rotate<S: Simd, const N: usize>(s: S, lines: &mut [[S::F; N]]) -> [S::F; N] {
    let mut peaks = [s.splat(TINY); N];
    for block in lines.as_chunks_mut::<PAD>().0 {
        for (half, peak) in peaks.iter_mut().enumerate() {
            let mut x = block.map(|line| line[half]);
            for _ in 0..PAD.ilog2() {
                let before = x;
                for pair in 0..PAD / 2 {
                    let (a, b) = (before[pair], before[pair + PAD / 2]);
                    (x[2 * pair], x[2 * pair + 1]) = (a + b, a - b);
                }
            }
            for (line, x) in block.iter_mut().zip(x) {
                (line[half], *peak) = (x, s.reinterpret(s.imax(s.bits(*peak), s.magnitude(x))));
            }
        }
    }
    peaks
}

/// Rounds four vectors of 0 to 255, into the four bytes of each lane.
#[inline(always)]
pub fn bytes<S: Simd>(s: S, four: [S::F; 4]) -> S::I {
    let mut bytes = s.round(four[0]);
    for (index, &x) in four.iter().enumerate().skip(1) {
        bytes = s.xor(bytes, s.shift_left(s.round(x), 8 * index as i32));
    }
    bytes
}

#[inline(always)]
fn scaled_bytes<S: Simd>(s: S, mut four: [S::F; 4], factors: [S::F; 4], middle: f32) -> S::I {
    for (x, factor) in four.iter_mut().zip(factors) {
        *x = s.mul_add(*x, factor, s.splat(middle));
    }
    bytes(s, four)
}

/// As [`bytes`], for vectors that `factors` bring to between -127 and 127.
#[inline(always)]
fn signed_bytes<S: Simd>(s: S, four: [S::F; 4], factors: [S::F; 4]) -> S::I {
    s.xor(scaled_bytes(s, four, factors, 128.0), s.isplat(0x8080_8080_u32 as i32))
}
