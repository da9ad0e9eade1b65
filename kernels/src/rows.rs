//! Operations on whole rows: norms, rotary embedding, joins and softmax.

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

/// `x * cos + [-x₂, x₁] * sin`, where `x₁` and `x₂` are the halves of `x`.
#[inline]
pub fn rotate(x: &[f32], cos: &[f32], sin: &[f32], out: &mut [f32]) {
    let half = x.len() / 2;
    let ((x1, x2), (out1, out2)) = (x.split_at(half), out.split_at_mut(half));
    let (x2, out2, cos1, cos2) = (&x2[..half], &mut out2[..half], &cos[..half], &cos[half..2 * half]);
    let (sin1, sin2) = (&sin[..half], &sin[half..2 * half]);
    for i in 0..half {
        out1[i] = x1[i] * cos1[i] - x2[i] * sin1[i];
        out2[i] = x2[i] * cos2[i] + x1[i] * sin2[i];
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
