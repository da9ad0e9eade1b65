//! Operations on whole rows: norms, rotary embedding, sums, joins and softmax.

use crate::math::decay;
use crate::simd::{Job, Simd};
use crate::{Kernel, Team};

/// LayerNorm, or RMSNorm if not `centred`, over rows as long as `scale`.
#[derive(Clone, Copy, Debug)]
pub struct Norm<'a> {
    pub centred: bool,
    pub epsilon: f32,
    pub scale: &'a [f32],
    pub bias: &'a [f32],
}

impl Norm<'_> {
    pub fn run(&self, kernel: Kernel, team: &Team, x: &[f32], out: &mut [f32]) {
        let width = self.scale.len();
        team.rows(out, width, 24, &|first, out| kernel.run(NormRows { norm: self, x: &x[first * width..], out }));
    }

    #[inline(always)]
    pub(crate) fn row<S: Simd>(&self, s: S, x: &[f32], out: &mut [f32]) {
        let mean = if self.centred { moment::<S, false>(s, x, 0.0) } else { 0.0 };
        let inverse = s.splat((moment::<S, true>(s, x, mean) + self.epsilon).sqrt().recip());
        for at in (0..x.len()).step_by(S::LANES) {
            let unit = (s.read(x, at) - s.splat(mean)) * inverse;
            s.write(out, at, s.mul_add(unit, s.read(self.scale, at), s.read(self.bias, at)));
        }
    }
}

struct NormRows<'a> {
    norm: &'a Norm<'a>,
    x: &'a [f32],
    out: &'a mut [f32],
}

impl Job for NormRows<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let width = self.norm.scale.len();
        for (x, out) in self.x.chunks_exact(width).zip(self.out.chunks_exact_mut(width)) {
            self.norm.row(s, x, out);
        }
    }
}

/// The mean of `x - centre`, or of its square.
#[inline(always)]
fn moment<S: Simd, const SQUARE: bool>(s: S, x: &[f32], centre: f32) -> f32 {
    let mut sums = [s.splat(0.0); 4];
    let mut runs = x.chunks_exact(4 * S::LANES);
    for run in &mut runs {
        for (index, sum) in sums.iter_mut().enumerate() {
            let d = s.read(run, index * S::LANES) - s.splat(centre);
            *sum = if SQUARE { s.mul_add(d, d, *sum) } else { *sum + d };
        }
    }
    let tail: f32 = runs.remainder().iter().map(|x| (x - centre).powi(1 + i32::from(SQUARE))).sum();
    (s.sum((sums[0] + sums[1]) + (sums[2] + sums[3])) + tail) / x.len() as f32
}

/// For each row of `out`, `x * cos + [-x₂, x₁] * sin`, where `x₁` and `x₂` are the halves of `x`. `rows` gives
/// `[x, cos, sin]`.
pub fn rotate<'a>(kernel: Kernel, rows: impl Iterator<Item = [&'a [f32]; 3]>, depth: usize, out: &mut [f32]) {
    kernel.run(Rotate { rows, depth, out });
}

struct Rotate<'a, Rows> {
    rows: Rows,
    depth: usize,
    out: &'a mut [f32],
}

impl<'a, Rows: Iterator<Item = [&'a [f32]; 3]>> Job for Rotate<'_, Rows> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let half = self.depth / 2;
        for (out, inputs) in self.out.chunks_exact_mut(self.depth).zip(self.rows) {
            let [(x1, x2), (cos1, cos2), (sin1, sin2)] = inputs.map(|row| (&row[..half], &row[half..][..half]));
            let (out1, out2) = out[..2 * half].split_at_mut(half);
            for at in (0..half).step_by(S::LANES) {
                let (x1, x2) = (s.read(x1, at), s.read(x2, at));
                s.write(out1, at, x1 * s.read(cos1, at) - x2 * s.read(sin1, at));
                s.write(out2, at, x2 * s.read(cos2, at) + x1 * s.read(sin2, at));
            }
        }
    }
}

/// Adds `other` to `out`, or multiplies by it, with `other` repeated to the length of `out`.
pub fn combine(kernel: Kernel, team: &Team, multiply: bool, other: &[f32], out: &mut [f32]) {
    assert!(out.len().is_multiple_of(other.len()));
    // A lone value is spread out first, so that its repeats are whole vectors.
    let spread = if let [value] = other { Some([*value; 256]) } else { None };
    let other = spread.as_ref().map_or(other, |spread| spread);
    team.rows(out, 1, 16, &|first, out| kernel.run(Combine { multiply, other, first: first % other.len(), out }));
}

struct Combine<'a> {
    multiply: bool,
    other: &'a [f32],
    /// Where in `other` the first value of `out` finds its own.
    first: usize,
    out: &'a mut [f32],
}

impl Job for Combine<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Combine { multiply, other, mut first, mut out } = self;
        while let Some(run) = out.split_off_mut(..out.len().min(other.len() - first)).filter(|run| !run.is_empty()) {
            let other = &other[std::mem::take(&mut first)..][..run.len()];
            for at in (0..run.len()).step_by(S::LANES) {
                let (a, b) = (s.read(run, at), s.read(other, at));
                s.write(run, at, if multiply { a * b } else { a + b });
            }
        }
    }
}

/// Fills each row of `out` with that row of `first`, and then that row of `second`.
pub fn concatenate(team: &Team, rows: usize, first: &[f32], second: &[f32], out: &mut [f32]) {
    assert!(out.len() == first.len() + second.len());
    let [a, b] = [first, second].map(|part| part.len() / rows.max(1));
    team.rows(out, a + b, 32, &|start, out| {
        for (row, out) in (start..).zip(out.chunks_exact_mut(a + b)) {
            out[..a].copy_from_slice(&first[row * a..][..a]);
            out[a..].copy_from_slice(&second[row * b..][..b]);
        }
    });
}

/// The KL divergence of `softmax(other)` from `softmax(reference)`, in nats.
pub fn divergence(kernel: Kernel, reference: &[f32], other: &[f32]) -> f64 {
    assert!(reference.len() == other.len());
    kernel.run(Divergence([reference, other]))
}

/// Replaces `logits` with `exp((logits - largest) / temperature)`.
pub fn softmax_weights(kernel: Kernel, logits: &mut [f32], temperature: f32) {
    kernel.run(SoftmaxWeights(logits, temperature));
}

#[inline(always)]
fn largest<S: Simd>(s: S, x: &[f32]) -> S::F {
    let mut largest = s.splat(f32::NEG_INFINITY);
    for at in (0..x.len()).step_by(S::LANES) {
        largest = s.max(largest, s.read_or(x, at, f32::NEG_INFINITY));
    }
    s.splat(s.largest(largest))
}

struct SoftmaxWeights<'a>(&'a mut [f32], f32);

impl Job for SoftmaxWeights<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        exponentiate(s, self.0, self.1.recip());
    }
}

/// Replaces `x` with `exp((x - largest) * sharpness)`, and returns the sum.
#[inline(always)]
pub(crate) fn exponentiate<S: Simd>(s: S, x: &mut [f32], sharpness: f32) -> f32 {
    let (largest, mut total) = (largest(s, x), s.splat(0.0));
    for at in (0..x.len()).step_by(S::LANES) {
        let weight = decay(s, (s.read_or(x, at, f32::NEG_INFINITY) - largest) * s.splat(sharpness));
        s.write(x, at, weight);
        total = total + weight;
    }
    s.sum(total)
}

struct Divergence<'a>([&'a [f32]; 2]);

impl Job for Divergence<'_> {
    type Output = f64;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) -> f64 {
        let [a, b] = self.0;
        let (tops, floor, mut totals) = ([largest(s, a), largest(s, b)], s.splat(-1e6), [0.0f64; 3]);
        // Short runs keep the float sums accurate.
        for (a, b) in a.chunks(256).zip(b.chunks(256)) {
            let mut sums = [s.splat(0.0); 3];
            for at in (0..a.len()).step_by(S::LANES) {
                let x = s.max(floor, s.read_or(a, at, f32::NEG_INFINITY) - tops[0]);
                let y = s.max(floor, s.read_or(b, at, f32::NEG_INFINITY) - tops[1]);
                let p = decay(s, x);
                sums = [sums[0] + p, sums[1] + decay(s, y), s.mul_add(p, x - y, sums[2])];
            }
            for (total, sum) in totals.iter_mut().zip(sums) {
                *total += f64::from(s.sum(sum));
            }
        }
        totals[2] / totals[0] + (totals[1] / totals[0]).ln()
    }
}
