//! WebAssembly's 128-bit vectors. A module cannot ask what its engine has, so the build decides
//! whether the relaxed instructions are used.

use super::{Job, ROUNDER, Simd, intrinsics, operators};
use std::arch::wasm32::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wasm(());

#[derive(Clone, Copy)]
pub struct F(v128);

operators!(F: Add add f32x4_add, Sub sub f32x4_sub, Mul mul f32x4_mul, Div div f32x4_div);

/// `$op` of all four lanes, in each lane.
macro_rules! across {
    ($op:ident, $a:expr) => {{
        let pairs = $op($a, i32x4_shuffle::<2, 3, 0, 1>($a, $a));
        $op(pairs, i32x4_shuffle::<1, 0, 3, 2>(pairs, pairs))
    }};
}

/// The even bytes and the odd ones, as signed 16-bit lanes.
#[inline(always)]
fn split(bytes: v128) -> [v128; 2] {
    [i16x8_shr(i16x8_shl(bytes, 8), 8), i16x8_shr(bytes, 8)]
}

impl Simd for Wasm {
    const LANES: usize = 4;
    // An engine on x86 has about thirteen registers to give.
    const ROWS: usize = 4;
    const SATURATES: bool = cfg!(target_feature = "relaxed-simd");
    const SIGNED: bool = true;
    type F = F;
    type I = v128;

    fn detect() -> Option<Self> {
        Some(Wasm(()))
    }

    #[inline(never)]
    fn enter<J: Job>(self, job: J) -> J::Output {
        job.run(self)
    }

    #[cfg(target_feature = "relaxed-simd")]
    intrinsics! {
        fn mul_add(a: F, b: F, c: F) -> F { F(f32x4_relaxed_madd(a.0, b.0, c.0)) }
        fn short_dot(acc: v128, unsigned: v128, signed: v128) -> v128 {
            i16x8_add(acc, i16x8_relaxed_dot_i8x16_i7x16(signed, unsigned))
        }
        fn widen(short: v128) -> v128 { i32x4_extadd_pairwise_i16x8(short) }
    }

    #[cfg(not(target_feature = "relaxed-simd"))]
    intrinsics! {
        fn mul_add(a: F, b: F, c: F) -> F { a * b + c }
    }

    intrinsics! {
        fn splat(x: f32) -> F { F(f32x4_splat(x)) }
        fn max(a: F, b: F) -> F { F(f32x4_pmax(b.0, a.0)) }
        fn min(a: F, b: F) -> F { F(f32x4_pmin(b.0, a.0)) }
        fn sum(a: F) -> f32 { f32x4_extract_lane::<0>(across!(f32x4_add, a.0)) }
        fn largest(a: F) -> f32 { f32x4_extract_lane::<0>(across!(f32x4_pmax, a.0)) }
        fn zip(a: F, b: F) -> [F; 2] {
            [F(i32x4_shuffle::<0, 4, 1, 5>(a.0, b.0)), F(i32x4_shuffle::<2, 6, 3, 7>(a.0, b.0))]
        }
        fn round(a: F) -> v128 {
            // The conversion would take several instructions to saturate.
            let shift = f32x4_splat(ROUNDER);
            i32x4_sub(f32x4_add(a.0, shift), shift)
        }
        fn float(a: v128) -> F { F(f32x4_convert_i32x4(a)) }
        fn bits(a: F) -> v128 { a.0 }
        fn reinterpret(a: v128) -> F { F(a) }
        fn isplat(x: i32) -> v128 { i32x4_splat(x) }
        fn iadd(a: v128, b: v128) -> v128 { i32x4_add(a, b) }
        fn imul(a: v128, b: v128) -> v128 { i32x4_mul(a, b) }
        fn imax(a: v128, b: v128) -> v128 { i32x4_max(a, b) }
        fn and(a: v128, b: v128) -> v128 { v128_and(a, b) }
        fn xor(a: v128, b: v128) -> v128 { v128_xor(a, b) }
        fn shift_left(a: v128, bits: i32) -> v128 { i32x4_shl(a, bits as u32) }
        fn shift_right(a: v128, bits: i32) -> v128 { i32x4_shr(a, bits as u32) }
        fn ilargest(a: v128) -> i32 { i32x4_extract_lane::<0>(across!(i32x4_max, a)) }
        fn narrow(a: [v128; 4]) -> v128 {
            i8x16_narrow_i16x8(i16x8_narrow_i32x4(a[0], a[1]), i16x8_narrow_i32x4(a[2], a[3]))
        }
        fn dot(acc: v128, unsigned: v128, signed: v128) -> v128 {
            let ([a, b], [c, d]) = (split(unsigned), split(signed));
            i32x4_add(acc, i32x4_add(i32x4_dot_i16x8(a, c), i32x4_dot_i16x8(b, d)))
        }
    }

    #[inline(always)]
    unsafe fn iload(self, at: *const u8) -> v128 {
        // SAFETY: the caller vouches for the memory.
        unsafe { v128_load(at.cast()) }
    }

    #[inline(always)]
    unsafe fn istore(self, at: *mut u8, a: v128) {
        // SAFETY: the caller vouches for the memory.
        unsafe { v128_store(at.cast(), a) }
    }

    #[inline(always)]
    unsafe fn load_f16(self, at: *const u8) -> F {
        // SAFETY: the caller vouches for the memory.
        let halves = unsafe { i32x4_load_extend_i16x4(at.cast()) };
        let (sign, magnitude) = (v128_and(halves, i32x4_splat(i32::MIN)), v128_and(halves, i32x4_splat(0x7fff)));
        let normal = i32x4_add(i32x4_shl(magnitude, 13), i32x4_splat(112 << 23));
        let normal = v128_or(normal, v128_and(i32x4_gt(magnitude, i32x4_splat(0x7bff)), i32x4_splat(255 << 23)));
        let subnormal = f32x4_mul(f32x4_convert_i32x4(magnitude), f32x4_splat(1.0 / 16_777_216.0));
        F(v128_or(sign, v128_bitselect(subnormal, normal, i32x4_lt(magnitude, i32x4_splat(0x400)))))
    }
}
