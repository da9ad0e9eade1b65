//! The search for blocks' best scales, with one candidate to a lane.

use crate::simd::{Job, Simd};
use crate::{BLOCK, Bits, GROUP, Kernel};

const CANDIDATES: usize = 16;

/// The codes, less the middle one, that a block's largest weight is tried on. The end at -8 is the
/// roomier, so most candidates put it there.
const FOUR_BITS: [f32; CANDIDATES] =
    [-8.0, -7.0, -7.2, -7.4, -7.6, -7.8, -8.2, -8.4, -8.6, -8.85, -9.15, -9.5, -6.7, 6.8, 7.1, 7.45];
const EIGHT_BITS: [f32; CANDIDATES] =
    [127.0, 126.6, 126.2, 125.8, 125.4, 125.0, 124.5, 124.0, 123.5, 123.0, 122.4, 121.8, 121.2, 120.6, 120.0, 127.4];

impl Bits {
    /// The lowest and highest code that an encoder uses, less the middle one.
    pub fn range(self) -> (f32, f32) {
        if self == Bits::Four { (-8.0, 7.0) } else { (-127.0, 127.0) }
    }
}

/// For each block of `weights`, the scale with the least squared error, weighted by `importance`.
/// Each candidate is refitted by least squares to the codes that it gives.
pub fn best_scales(
    kernel: Kernel,
    bits: Bits,
    weights: &[[f32; BLOCK]],
    importance: &[[f32; BLOCK]],
    scales: &mut [f32],
) {
    assert!(weights.len() == importance.len() && weights.len() == scales.len());
    kernel.run(Search { bits, weights, importance, scales });
}

struct Search<'a> {
    bits: Bits,
    weights: &'a [[f32; BLOCK]],
    importance: &'a [[f32; BLOCK]],
    scales: &'a mut [f32],
}

impl Job for Search<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let targets = if self.bits == Bits::Four { &FOUR_BITS } else { &EIGHT_BITS };
        let (low, high) = (s.splat(self.bits.range().0), s.splat(self.bits.range().1));
        for ((block, importance), scale) in self.weights.iter().zip(self.importance).zip(self.scales) {
            let (mut top, mut bottom) = (s.splat(0.0), s.splat(0.0));
            for at in (0..BLOCK).step_by(S::LANES) {
                let x = s.read(block, at);
                (top, bottom) = (s.max(top, x), s.max(bottom, s.splat(0.0) - x));
            }
            let (top, bottom) = (s.largest(top), s.largest(bottom));
            let peak = if top >= bottom { top } else { -bottom };
            if peak.abs() < 1e-20 {
                *scale = 0.0;
                continue;
            }
            let unit = block.map(|weight| weight * peak.recip());
            let (mut errors, mut steps) = ([0.0; CANDIDATES], [0.0; CANDIDATES]);
            for at in (0..CANDIDATES).step_by(S::LANES) {
                let target = s.read(targets, at);
                // Sums over the rounding errors lose less to cancellation than sums over the weights.
                let (mut ee, mut eq, mut qq) = (s.splat(0.0), s.splat(0.0), s.splat(1e-20));
                for (&x, &importance) in unit.iter().zip(importance) {
                    let exact = s.splat(x) * target;
                    let code = s.float(s.round(s.min(high, s.max(low, exact))));
                    let (error, weight) = (exact - code, s.splat(importance));
                    let weighted = error * weight;
                    (ee, eq, qq) = (
                        s.mul_add(weighted, error, ee),
                        s.mul_add(weighted, code, eq),
                        s.mul_add(code * weight, code, qq),
                    );
                }
                let stretch = eq / qq;
                s.write(&mut errors, at, (ee - eq * stretch) / (target * target));
                s.write(&mut steps, at, (s.splat(1.0) + stretch) / target);
            }
            let best = (1..CANDIDATES).fold(0, |best, index| if errors[index] < errors[best] { index } else { best });
            *scale = steps[best] * peak;
        }
    }
}

/// The units that [`best_multiples`] chooses among.
pub const UNITS: usize = 32;

/// Moves the 4-bit `scales` of up to a group of blocks to nearby multiples, from 1 to 15, of one of the positive
/// `units`: those with the least squared error, weighted by `importance`.
///
/// The nearest multiples would often be worse. Where a few columns matter far more than the rest, a good scale is one
/// that happens to put their weights on codes.
pub fn best_multiples(
    kernel: Kernel,
    weights: &[[f32; BLOCK]],
    importance: &[[f32; BLOCK]],
    units: &[f32; UNITS],
    scales: &mut [f32],
) {
    assert!(weights.len() == importance.len() && weights.len() == scales.len() && scales.len() <= GROUP / BLOCK);
    kernel.run(Multiples { search: Search { bits: Bits::Four, weights, importance, scales }, units });
}

struct Multiples<'a> {
    search: Search<'a>,
    units: &'a [f32; UNITS],
}

impl Job for Multiples<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Multiples { search: Search { bits, weights, importance, scales }, units } = self;
        let (low, high) = (s.splat(bits.range().0), s.splat(bits.range().1));
        // An error's low four bits hold its factor.
        let (mut errors, mut totals) = ([[0.0; UNITS]; GROUP / BLOCK], [0.0; UNITS]);
        for at in (0..UNITS).step_by(S::LANES) {
            let (unit, mut total) = (s.read(units, at), s.splat(0.0));
            for (((block, importance), scale), errors) in weights.iter().zip(importance).zip(&*scales).zip(&mut errors)
            {
                let nearest = s.float(s.round(s.min(s.splat(15.0), s.splat(scale.abs()) / unit)));
                let mut least = s.splat(f32::MAX);
                for offset in [-1.0, 0.0, 1.0, 2.0] {
                    let factor = s.min(s.splat(15.0), s.max(s.splat(1.0), nearest + s.splat(offset)));
                    let (inverse, mut sum) = (s.splat(1f32.copysign(*scale)) / (factor * unit), s.splat(1e-20));
                    for (&x, &importance) in block.iter().zip(importance) {
                        let exact = s.splat(x) * inverse;
                        let error = exact - s.float(s.round(s.min(high, s.max(low, exact))));
                        sum = s.mul_add(error * error, s.splat(importance), sum);
                    }
                    let step = factor * unit * s.splat(units[0].recip());
                    let tagged = s.xor(s.and(s.bits(sum * step * step), s.isplat(!15)), s.round(factor));
                    least = s.min(s.reinterpret(tagged), least);
                }
                s.write(errors, at, least);
                total = total + least;
            }
            s.write(&mut totals, at, total);
        }
        let best = (1..UNITS).fold(0, |best, index| if totals[index] < totals[best] { index } else { best });
        for (scale, errors) in scales.iter_mut().zip(errors).filter(|(scale, _)| **scale != 0.0) {
            *scale = ((errors[best].to_bits() & 15) as f32 * units[best]).copysign(*scale);
        }
    }
}
