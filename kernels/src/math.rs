//! Functions of one vector.

use crate::simd::Simd;
use std::f32::consts::LOG2_E;

/// A function applied to each output of a product.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Activation {
    #[default]
    Identity,
    /// ReLU is `Clamp(0.0, f32::INFINITY)`.
    Clamp(f32, f32),
    Gelu,
    /// GELU's approximation by `tanh`.
    GeluTanh,
    Silu,
    HardSwish,
}

impl Activation {
    /// NaN stays NaN.
    #[inline(always)]
    pub(crate) fn apply<S: Simd>(self, s: S, x: S::F) -> S::F {
        match self {
            Activation::Identity => x,
            Activation::Clamp(low, high) => clamp(s, x, low, high),
            Activation::Gelu => gelu(s, x),
            Activation::GeluTanh => {
                const FACTOR: f32 = 2.0 * 0.797_884_6;
                let slope = s.mul_add(x * x, s.splat(FACTOR * 0.044715), s.splat(FACTOR));
                times_sigmoid(s, x, x * slope)
            }
            Activation::Silu => times_sigmoid(s, x, x),
            Activation::HardSwish => x * clamp(s, s.mul_add(x, s.splat(1.0 / 6.0), s.splat(0.5)), 0.0, 1.0),
        }
    }
}

#[inline(always)]
fn clamp<S: Simd>(s: S, x: S::F, low: f32, high: f32) -> S::F {
    s.min(s.splat(high), s.max(s.splat(low), x))
}

/// Coefficients run from the constant term up.
#[inline(always)]
fn polynomial<S: Simd, const N: usize>(s: S, x: S::F, coefficients: [f32; N]) -> S::F {
    let mut y = s.splat(coefficients[N - 1]);
    for i in (0..N - 1).rev() {
        y = s.mul_add(y, x, s.splat(coefficients[i]));
    }
    y
}

/// Minimax fits of `2^x` on [-0.5, 0.5], with relative errors of 7e-8 and 2e-3.
pub const PRECISE: [f32; 6] = [1.0, 0.693_146_9, 0.240_221_2, 0.055_507_135, 0.009_675_549, 0.001_327_649_5];
pub const ROUGH: [f32; 3] = [1.000_443, 0.703_448, 0.238_429];

/// `2^x` for `x` in [-127, 127]. The lower end gives exactly zero.
#[inline(always)]
fn exp2<S: Simd, const N: usize>(s: S, x: S::F, fit: [f32; N]) -> S::F {
    // Adding 1.5 * 2^23 rounds, and leaves the biased exponent in the low bits.
    let shift = s.splat(12_582_912.0 + 127.0);
    let shifted = x + shift;
    polynomial(s, x - (shifted - shift), fit) * s.reinterpret(s.shift_left(s.bits(shifted), 23))
}

/// `2^x` for `x <= 0`.
#[inline(always)]
pub fn halving<S: Simd, const N: usize>(s: S, x: S::F, fit: [f32; N]) -> S::F {
    exp2(s, s.max(s.splat(-127.0), x), fit)
}

/// `e^x` for `x <= 0`.
#[inline(always)]
pub fn decay<S: Simd>(s: S, x: S::F) -> S::F {
    halving(s, x * s.splat(LOG2_E), PRECISE)
}

#[inline(always)]
fn times_sigmoid<S: Simd>(s: S, x: S::F, argument: S::F) -> S::F {
    x / (s.splat(1.0) + exp2(s, clamp(s, argument * s.splat(-LOG2_E), -100.0, 100.0), PRECISE))
}

/// `max(x, 0) - |x| Φ(-|x|)`, with `log2 Φ` fitted to an absolute error of 6e-7 in the result.
#[inline(always)]
fn gelu<S: Simd>(s: S, x: S::F) -> S::F {
    const LOG_TAIL: [f32; 6] =
        [-1.000_005_1, -1.150_982_3, -0.459_620_2, -0.052_131_504, 0.007_194_301, -0.000_487_614_5];
    let distance = s.min(s.splat(7.0), s.reinterpret(s.magnitude(x)));
    s.max(s.splat(0.0), x) - distance * exp2(s, polynomial(s, distance, LOG_TAIL), PRECISE)
}
