//! Choosing a row's f16 scales, and rounding weights to the codes that they allow.

use half::f16;
use tract_quant_kernels::{BLOCK, Bits, GROUP, Kernel, Precision, ROUNDER, UNITS, best_multiples, best_scales};

/// The smallest positive f16.
const TINY: f32 = 5.960_464_5e-8;

pub struct Chooser {
    kernel: Kernel,
    bits: Bits,
    /// Whether the scales of each group must fold into one, as [`Precision::Per128`] describes.
    fold: bool,
    importance: Vec<[f32; BLOCK]>,
}

impl Chooser {
    /// `importance` weighs each column's error.
    pub fn new(bits: Bits, activations: Precision, importance: &[f32]) -> Chooser {
        let mut padded = vec![[0.0; BLOCK]; importance.len().div_ceil(BLOCK)];
        padded.as_flattened_mut()[..importance.len()].copy_from_slice(importance);
        Chooser { kernel: Kernel::best(), bits, fold: activations == Precision::Per128, importance: padded }
    }

    pub fn choose(&self, weights: &[[f32; BLOCK]], scales: &mut [f16]) {
        const RUN: usize = 64;
        for ((weights, importance), scales) in
            weights.chunks(RUN).zip(self.importance.chunks(RUN)).zip(scales.chunks_mut(RUN))
        {
            let best = &mut [0.0; RUN][..scales.len()];
            best_scales(self.kernel, self.bits, weights, importance, best);
            if self.fold {
                let groups = weights.chunks(GROUP / BLOCK).zip(importance.chunks(GROUP / BLOCK));
                for ((weights, importance), best) in groups.zip(best.chunks_mut(GROUP / BLOCK)) {
                    self.fold(weights, importance, best);
                }
            }
            scales.iter_mut().zip(best).for_each(|(scale, best)| *scale = to_f16(*best));
        }
    }

    /// Moves a group's scales to multiples of one unit.
    fn fold(&self, weights: &[[f32; BLOCK]], importance: &[[f32; BLOCK]], scales: &mut [f32]) {
        let largest = scales.iter().fold(0.0f32, |max, scale| max.max(scale.abs()));
        if self.bits == Bits::Eight {
            return scales.fill(largest);
        }
        // A unit of 7 significant bits, times a factor of 4 bits, is exactly an f16.
        let units: [f32; UNITS] = std::array::from_fn(|step| {
            let unit = (largest / (15.6 - step as f32 * 0.18)).min(4352.0);
            let unit = f32::from_bits((unit.to_bits() + (1 << 16)) & !((1 << 17) - 1));
            (unit / TINY).ceil().max(1.0) * TINY
        });
        best_multiples(self.kernel, weights, importance, &units, scales);
    }
}

/// Among subnormals it rounds outwards, since a scale a third too small would clip the block.
fn to_f16(scale: f32) -> f16 {
    let steps = scale.abs() / TINY;
    let scale = if (0.01..1024.0).contains(&steps) { (steps.ceil() * TINY).copysign(scale) } else { scale };
    f16::from_f32(scale.clamp(f16::MIN.to_f32(), f16::MAX.to_f32()))
}

#[inline(always)]
pub fn inverse(scale: f32) -> f32 {
    if scale == 0.0 { 0.0 } else { scale.recip() }
}

/// The integer nearest to `steps` that a code can stand for.
#[inline(always)]
pub fn level(bits: Bits, steps: f32) -> f32 {
    let (low, high) = bits.range();
    (steps.clamp(low, high) + ROUNDER) - ROUNDER
}

#[inline(always)]
pub fn code(bits: Bits, level: f32) -> u8 {
    ((level + ROUNDER).to_bits() as u8).wrapping_add(bits.middle())
}

/// Rounds values that share a scale as a kernel would.
pub fn round_activations(values: &mut [f32]) {
    let step = values.iter().fold(0.0f32, |largest, value| largest.max(value.abs())) / 127.0;
    values.iter_mut().for_each(|value| *value = level(Bits::Eight, *value * inverse(step)) * step);
}
