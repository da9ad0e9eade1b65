//! 64-bit Arm: plain NEON, and NEON with `sdot`, or with `smmla` too.

use super::{Codes, Job, Simd, each_quad, intrinsics, operators};
use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

pub type Plain = Neon<false, false>;
pub type Dot = Neon<true, false>;
pub type I8mm = Neon<true, true>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Neon<const DOT: bool, const MMLA: bool>(());

#[derive(Clone, Copy)]
pub struct F(float32x4_t);

type I = int32x4_t;

operators!(F: Add add vaddq_f32, Sub sub vsubq_f32, Mul mul vmulq_f32, Div div vdivq_f32);

/// An instruction that adds to `$acc`, and that stable Rust has no intrinsic for.
macro_rules! accumulate {
    ($extension:literal, $instruction:literal, $acc:expr, $a:expr, $b:expr) => {{
        let mut acc: I = $acc;
        asm!(
            concat!(".arch_extension ", $extension), $instruction,
            inout(vreg) acc, in(vreg) $a, in(vreg) $b, options(pure, nomem, nostack, preserves_flags)
        );
        acc
    }};
}

impl<const DOT: bool, const MMLA: bool> Simd for Neon<DOT, MMLA> {
    const LANES: usize = 4;
    const ROWS: usize = 4;
    const SATURATES: bool = !DOT;
    const SIGNED: bool = true;
    type F = F;
    type I = I;

    fn detect() -> Option<Self> {
        let found =
            (!DOT || is_aarch64_feature_detected!("dotprod")) && (!MMLA || is_aarch64_feature_detected!("i8mm"));
        found.then_some(Neon(()))
    }

    #[inline(never)]
    fn enter<J: Job>(self, job: J) -> J::Output {
        job.run(self)
    }

    intrinsics! {
        fn splat(x: f32) -> F { F(vdupq_n_f32(x)) }
        fn mul_add(a: F, b: F, c: F) -> F { F(vfmaq_f32(c.0, a.0, b.0)) }
        fn max(a: F, b: F) -> F { F(vbslq_f32(vcgtq_f32(a.0, b.0), a.0, b.0)) }
        fn min(a: F, b: F) -> F { F(vbslq_f32(vcltq_f32(a.0, b.0), a.0, b.0)) }
        fn sum(a: F) -> f32 { vaddvq_f32(a.0) }
        fn largest(a: F) -> f32 { vmaxvq_f32(a.0) }
        fn zip(a: F, b: F) -> [F; 2] { [F(vzip1q_f32(a.0, b.0)), F(vzip2q_f32(a.0, b.0))] }
        fn round(a: F) -> I { vcvtnq_s32_f32(a.0) }
        fn float(a: I) -> F { F(vcvtq_f32_s32(a)) }
        fn bits(a: F) -> I { vreinterpretq_s32_f32(a.0) }
        fn reinterpret(a: I) -> F { F(vreinterpretq_f32_s32(a)) }
        fn isplat(x: i32) -> I { vdupq_n_s32(x) }
        fn iadd(a: I, b: I) -> I { vaddq_s32(a, b) }
        fn imul(a: I, b: I) -> I { vmulq_s32(a, b) }
        fn imax(a: I, b: I) -> I { vmaxq_s32(a, b) }
        fn and(a: I, b: I) -> I { vandq_s32(a, b) }
        fn xor(a: I, b: I) -> I { veorq_s32(a, b) }
        fn shift_left(a: I, bits: i32) -> I { vshlq_s32(a, vdupq_n_s32(bits)) }
        fn shift_right(a: I, bits: i32) -> I { vshlq_s32(a, vdupq_n_s32(-bits)) }
        fn ilargest(a: I) -> i32 { vmaxvq_s32(a) }
        fn nibbles(a: I, high: bool) -> I {
            let bytes = vreinterpretq_u8_s32(a);
            vreinterpretq_s32_u8(if high { vshrq_n_u8::<4>(bytes) } else { vandq_u8(bytes, vdupq_n_u8(15)) })
        }
        fn narrow(a: [I; 4]) -> I {
            let low = vuzp1q_s16(vreinterpretq_s16_s32(a[0]), vreinterpretq_s16_s32(a[1]));
            let high = vuzp1q_s16(vreinterpretq_s16_s32(a[2]), vreinterpretq_s16_s32(a[3]));
            vreinterpretq_s32_s8(vuzp1q_s8(vreinterpretq_s8_s16(low), vreinterpretq_s8_s16(high)))
        }
        fn dot(acc: I, unsigned: I, signed: I) -> I {
            if DOT {
                accumulate!("dotprod", "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b", acc, unsigned, signed)
            } else {
                let [low, high] = long_products([vdupq_n_s16(0); 2], unsigned, signed);
                vpadalq_s16(acc, vpaddq_s16(low, high))
            }
        }
        fn arrange(quads: [[I; 2]; 2]) -> [[I; 2]; 2] {
            // `smmla` takes eight weights of each of two rows.
            let [[a, b], [c, d]] = quads;
            if MMLA { [[vzip1q_s32(a, c), vzip2q_s32(a, c)], [vzip1q_s32(b, d), vzip2q_s32(b, d)]] } else { quads }
        }
    }

    #[inline(always)]
    unsafe fn step<C: Codes, const R: usize, const SPAN: usize>(
        self,
        codes: C,
        x: [*const u8; R],
        blocks: usize,
    ) -> [[I; 2]; R] {
        // SAFETY: the caller's promises are the ones that these need.
        unsafe {
            match (DOT, MMLA && C::DECODED) {
                (false, _) => self.long_step::<C, R, SPAN>(codes, x, blocks),
                (true, false) => self.dot_step::<C, R, SPAN>(codes, x, blocks),
                (true, true) => self.matrix_step::<C, R, SPAN>(codes, x, blocks),
            }
        }
    }

    #[inline(always)]
    unsafe fn iload(self, at: *const u8) -> I {
        // SAFETY: the caller vouches for the memory.
        unsafe { vreinterpretq_s32_u8(vld1q_u8(at)) }
    }

    #[inline(always)]
    unsafe fn istore(self, at: *mut u8, a: I) {
        // SAFETY: the caller vouches for the memory.
        unsafe { vst1q_u8(at, vreinterpretq_u8_s32(a)) }
    }

    #[inline(always)]
    unsafe fn load_f16(self, at: *const u8) -> F {
        let floats;
        // SAFETY: the caller vouches for the memory, and every Arm64 processor has the conversion.
        unsafe {
            asm!(
                "fcvtl {0:v}.4s, {1:v}.4h",
                lateout(vreg) floats, in(vreg) vld1_u8(at), options(pure, nomem, nostack, preserves_flags)
            );
        }
        F(floats)
    }
}

/// Adds the products of the low bytes, and of the high ones, to 16-bit sums.
#[inline(always)]
fn long_products(sums: [int16x8_t; 2], a: I, b: I) -> [int16x8_t; 2] {
    // SAFETY: NEON is part of Arm64.
    unsafe {
        let (a, b) = (vreinterpretq_s8_s32(a), vreinterpretq_s8_s32(b));
        [vmlal_s8(sums[0], vget_low_s8(a), vget_low_s8(b)), vmlal_high_s8(sums[1], a, b)]
    }
}

/// Keeps the compiler from loading all of a step's activations first, into more registers than there are.
#[inline(always)]
fn in_order([[a, b], [c, d]]: &mut [[int16x8_t; 2]; 2]) {
    // SAFETY: the template is a comment, so nothing runs.
    unsafe {
        asm!(
            "/* {0:v} {1:v} {2:v} {3:v} */",
            inout(vreg) * a,
            inout(vreg) * b,
            inout(vreg) * c,
            inout(vreg) * d,
            options(nomem, nostack, preserves_flags)
        );
    }
}

/// The first 64 bits of both vectors, or the second.
#[inline(always)]
fn halves(a: I, b: I, second: bool) -> I {
    // SAFETY: NEON is part of Arm64.
    unsafe {
        let (a, b) = (vreinterpretq_s64_s32(a), vreinterpretq_s64_s32(b));
        vreinterpretq_s32_s64(if second { vzip2q_s64(a, b) } else { vzip1q_s64(a, b) })
    }
}

/// The three forms of [`Simd::step`], with its safety conditions.
impl<const DOT: bool, const MMLA: bool> Neon<DOT, MMLA> {
    /// A step's products with nibbles fit 16 bits. Those with bytes are widened every two quads.
    #[inline(always)]
    unsafe fn long_step<C: Codes, const R: usize, const SPAN: usize>(
        self,
        codes: C,
        x: [*const u8; R],
        blocks: usize,
    ) -> [[I; 2]; R] {
        // SAFETY: every quad lies within the step, and NEON is part of Arm64.
        unsafe {
            let (zero, mut sums) = ([vdupq_n_s16(0); 2], [[self.isplat(0); 2]; R]);
            if C::NIBBLES {
                let mut shorts = [[zero; 2]; R];
                each_quad!(SPAN, blocks, quad => {
                    let codes = codes.quad(self, quad);
                    for (row, shorts) in shorts.iter_mut().enumerate() {
                        let x = self.broadcast(x[row].add(4 * quad));
                        *shorts = [long_products(shorts[0], codes[0], x), long_products(shorts[1], codes[1], x)];
                        if R > 2 {
                            in_order(shorts);
                        }
                    }
                });
                for (sum, &[low, high]) in sums.as_flattened_mut().iter_mut().zip(shorts.as_flattened()) {
                    *sum = vpaddlq_s16(vpaddq_s16(low, high));
                }
                return sums;
            }
            let mut longs = [[[self.isplat(0); 2]; 2]; R];
            for quad in (0..SPAN.min(crate::BLOCK * blocks) / 4).step_by(2) {
                let (first, second) = (codes.quad(self, quad), codes.quad(self, quad + 1));
                for (row, longs) in longs.iter_mut().enumerate() {
                    let x = x[row].add(4 * quad);
                    let x = [self.broadcast(x), self.broadcast(x.add(4))];
                    for (half, longs) in longs.iter_mut().enumerate() {
                        let [low, high] = long_products(long_products(zero, first[half], x[0]), second[half], x[1]);
                        *longs = [vpadalq_s16(longs[0], low), vpadalq_s16(longs[1], high)];
                    }
                }
            }
            for (sum, &[low, high]) in sums.as_flattened_mut().iter_mut().zip(longs.as_flattened()) {
                *sum = vpaddq_s32(low, high);
            }
            sums
        }
    }

    /// One load brings four quads of a row, and `sdot` picks each by its lane.
    #[inline(always)]
    unsafe fn dot_step<C: Codes, const R: usize, const SPAN: usize>(
        self,
        codes: C,
        x: [*const u8; R],
        blocks: usize,
    ) -> [[I; 2]; R] {
        let mut sums = [[self.isplat(0); 2]; R];
        // SAFETY: every quad lies within the step, and `self` proves that there is `sdot`.
        unsafe {
            each_quad!(SPAN, blocks, quad => {
                let codes = codes.quad(self, quad);
                for (row, sums) in sums.iter_mut().enumerate() {
                    let x = self.iload(x[row].add(quad / 4 * 16));
                    for (sum, codes) in sums.iter_mut().zip(codes) {
                        *sum = match quad % 4 {
                            0 => accumulate!("dotprod", "sdot {0:v}.4s, {1:v}.16b, {2:v}.4b[0]", *sum, codes, x),
                            1 => accumulate!("dotprod", "sdot {0:v}.4s, {1:v}.16b, {2:v}.4b[1]", *sum, codes, x),
                            2 => accumulate!("dotprod", "sdot {0:v}.4s, {1:v}.16b, {2:v}.4b[2]", *sum, codes, x),
                            _ => accumulate!("dotprod", "sdot {0:v}.4s, {1:v}.16b, {2:v}.4b[3]", *sum, codes, x),
                        };
                    }
                }
            });
        }
        sums
    }

    /// Each sum is two rows by two columns until the end. An odd last row is paired with itself.
    #[inline(always)]
    unsafe fn matrix_step<C: Codes, const R: usize, const SPAN: usize>(
        self,
        codes: C,
        x: [*const u8; R],
        blocks: usize,
    ) -> [[I; 2]; R] {
        // By pair of rows, half of the panel, and pair of columns.
        let mut squares = [[[self.isplat(0); 2]; 2]; R];
        // SAFETY: every quad lies within the step, and `self` proves that there is `smmla`.
        unsafe {
            each_quad!(SPAN, blocks, quad => {
                let codes = codes.quad(self, quad);
                for (pair, squares) in squares.iter_mut().enumerate().take(R.div_ceil(2)) {
                    let [x, other] = [2 * pair, (2 * pair + 1).min(R - 1)].map(|row| x[row].add(quad / 4 * 16));
                    let x = halves(self.iload(x), self.iload(other), quad % 4 >= 2);
                    for (square, codes) in squares[quad % 2].iter_mut().zip(codes) {
                        *square = accumulate!("i8mm", "smmla {0:v}.4s, {1:v}.16b, {2:v}.16b", *square, x, codes);
                    }
                }
            });
        }
        std::array::from_fn(|row| squares[row / 2].map(|[left, right]| halves(left, right, row % 2 == 1)))
    }
}
