//! Functions of one vector.

use crate::simd::{ROUNDER, Simd};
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
    pub(crate) fn apply<S: Simd>(self, s: S, vectors: &mut [S::F]) {
        macro_rules! each {
            ($x:ident => $y:expr) => {
                for vector in vectors {
                    let $x = *vector;
                    *vector = $y;
                }
            };
        }
        const FACTOR: f32 = 2.0 * 0.797_884_6;
        match self {
            Activation::Identity => {}
            Activation::Clamp(low, high) => each!(x => clamp(s, x, low, high)),
            Activation::Gelu => each!(x => gelu(s, x)),
            Activation::GeluTanh => {
                each!(x => times_sigmoid(s, x, x * s.mul_add(x * x, s.splat(FACTOR * 0.044715), s.splat(FACTOR))))
            }
            Activation::Silu => each!(x => times_sigmoid(s, x, x)),
            Activation::HardSwish => {
                each!(x => x * clamp(s, s.mul_add(x, s.splat(1.0 / 6.0), s.splat(0.5)), 0.0, 1.0))
            }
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
pub fn exp2<S: Simd, const N: usize>(s: S, x: S::F, fit: [f32; N]) -> S::F {
    // This leaves the biased exponent in the low bits.
    let shift = s.splat(ROUNDER + 127.0);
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

/// A number from `log2(x)` to 0.016 above it, for a positive `x` that is not subnormal. NaN if `x` is not finite.
#[inline(always)]
pub fn log2_above<S: Simd>(s: S, x: S::F) -> S::F {
    // A float's bits are its logarithm, but for a straight line where each octave should bulge.
    let unit = s.splat(1.0 / (1 << 23) as f32);
    let straight = s.float(s.iadd(s.bits(x), s.isplat(-127 << 23))) * unit;
    let fraction = s.float(s.and(s.bits(x), s.isplat((1 << 23) - 1))) * unit;
    s.mul_add(x, s.splat(0.0), straight + polynomial(s, fraction, [0.008, 0.3466, -0.3466]))
}

/// `limit * tanh(x / limit)`.
#[inline(always)]
pub fn soft_clamp<S: Simd>(s: S, x: S::F, limit: f32) -> S::F {
    s.splat(limit) - times_sigmoid(s, s.splat(2.0 * limit), x * s.splat(-2.0 / limit))
}

#[inline(always)]
fn times_sigmoid<S: Simd>(s: S, x: S::F, argument: S::F) -> S::F {
    x / (s.splat(1.0) + exp2(s, clamp(s, argument * s.splat(-LOG2_E), -100.0, 100.0), PRECISE))
}

/// `max(x, 0) - |x| Φ(-|x|)`.
///
/// Where a table fits a vector, `Φ` is sixteen cubic pieces, with an absolute error of 3e-6 in the result.
/// Elsewhere `log2 Φ` is one fit, which takes twice the arithmetic and gives 6e-7.
#[inline(always)]
fn gelu<S: Simd>(s: S, x: S::F) -> S::F {
    const LOG_TAIL: [f32; 6] =
        [-1.000_005_1, -1.150_982_3, -0.459_620_2, -0.052_131_504, 0.007_194_301, -0.000_487_614_5];
    const PIECES_PER_UNIT: f32 = 2.9;
    /// By power, and then by piece.
    const PIECES: [[f32; 16]; 4] = [
        [
            5.0e-1,
            5.001384e-1,
            5.0436515e-1,
            5.2369225e-1,
            5.583052e-1,
            5.8037454e-1,
            5.5145615e-1,
            4.5883617e-1,
            3.2792407e-1,
            2.001959e-1,
            1.0447146e-1,
            4.674203e-2,
            1.7995218e-2,
            5.9824865e-3,
            1.722949e-3,
            0.0,
        ],
        [
            -3.989469e-1,
            -4.0069765e-1,
            -4.2399347e-1,
            -4.9070412e-1,
            -5.7745314e-1,
            -6.215741e-1,
            -5.77071e-1,
            -4.5358163e-1,
            -3.0152732e-1,
            -1.7031418e-1,
            -8.2209274e-2,
            -3.4093563e-2,
            -1.2204482e-2,
            -3.7857203e-3,
            -1.020847e-3,
            0.0,
        ],
        [
            1.1910087e-4,
            7.522298e-3,
            5.0981626e-2,
            1.2823664e-1,
            2.0095026e-1,
            2.3038392e-1,
            2.0754404e-1,
            1.5260983e-1,
            9.369637e-2,
            4.873987e-2,
            2.1697208e-2,
            8.324798e-3,
            2.7674304e-3,
            8.002878e-4,
            2.0194317e-4,
            0.0,
        ],
        [
            6.566062e-2,
            5.4935817e-2,
            2.7450094e-2,
            -2.5679937e-3,
            -2.2950357e-2,
            -2.9501839e-2,
            -2.5592515e-2,
            -1.7438943e-2,
            -9.824723e-3,
            -4.6874825e-3,
            -1.919469e-3,
            -6.8020646e-4,
            -2.097576e-4,
            -5.650679e-5,
            -1.33360645e-5,
            0.0,
        ],
    ];
    let (magnitude, rectified) = (s.reinterpret(s.magnitude(x)), s.max(s.splat(0.0), x));
    if S::LANES < 16 {
        let distance = s.min(s.splat(7.0), magnitude);
        return rectified - distance * exp2(s, polynomial(s, distance, LOG_TAIL), PRECISE);
    }
    let distance = s.min(s.splat(15.0 / PIECES_PER_UNIT), magnitude);
    let piece = s.bits(s.mul_add(distance, s.splat(PIECES_PER_UNIT), s.splat(ROUNDER)));
    let mut tail = s.look_up(&PIECES[3], piece);
    for coefficients in PIECES[..3].iter().rev() {
        tail = s.mul_add(tail, distance, s.look_up(coefficients, piece));
    }
    rectified - distance * tail
}
