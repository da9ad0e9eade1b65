//! Plain arrays, for any processor. The compiler vectorizes what it can.

use super::{Job, ROUNDER, Simd};
use half::f16;
use std::array::from_fn;

/// Built with `--cfg portable_lanes="16"`, this takes the shape of AVX-512, so that any processor can test the
/// loops as they run there.
const LANES: usize = if cfg!(portable_lanes = "16") { 16 } else { 4 };

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Portable(());

#[derive(Clone, Copy)]
pub struct F([f32; LANES]);

type I = [i32; LANES];

macro_rules! operators {
    ($($trait:ident $method:ident),*) => {$(
        impl std::ops::$trait for F {
            type Output = F;
            #[inline(always)]
            fn $method(self, other: F) -> F {
                F(from_fn(|i| self.0[i].$method(other.0[i])))
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div);

macro_rules! inline {
    ($(fn $name:ident($($arg:ident: $type:ty),*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($arg: $type),*) -> $result $body
    )*};
}

impl Simd for Portable {
    const LANES: usize = LANES;
    // Every build carries this kernel, and each height of tile is code of its own.
    const ROWS: usize = if LANES == 4 { 2 } else { 6 };
    const SATURATES: bool = false;
    const SIGNED: bool = false;

    type F = F;
    type I = I;

    fn detect() -> Option<Self> {
        Some(Portable(()))
    }

    #[inline(never)]
    fn enter<J: Job>(self, job: J) -> J::Output {
        job.run(self)
    }

    inline! {
        fn splat(x: f32) -> F { F([x; LANES]) }
        fn mul_add(a: F, b: F, c: F) -> F { a * b + c }
        fn max(a: F, b: F) -> F { F(from_fn(|i| if a.0[i] > b.0[i] { a.0[i] } else { b.0[i] })) }
        fn min(a: F, b: F) -> F { F(from_fn(|i| if a.0[i] < b.0[i] { a.0[i] } else { b.0[i] })) }
        fn sum(a: F) -> f32 { a.0.iter().sum() }
        fn largest(a: F) -> f32 { a.0.into_iter().fold(f32::NEG_INFINITY, f32::max) }
        fn zip(a: F, b: F) -> [F; 2] { from_fn(|half| F(from_fn(|i| [a, b][i % 2].0[(half * LANES + i) / 2]))) }
        fn round(a: F) -> I { from_fn(|i| (a.0[i] + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32) }
        fn float(a: I) -> F { F(from_fn(|i| a[i] as f32)) }
        fn bits(a: F) -> I { from_fn(|i| a.0[i].to_bits() as i32) }
        fn reinterpret(a: I) -> F { F(from_fn(|i| f32::from_bits(a[i] as u32))) }

        fn isplat(x: i32) -> I { [x; LANES] }
        fn iadd(a: I, b: I) -> I { from_fn(|i| a[i].wrapping_add(b[i])) }
        fn imul(a: I, b: I) -> I { from_fn(|i| a[i].wrapping_mul(b[i])) }
        fn imax(a: I, b: I) -> I { from_fn(|i| a[i].max(b[i])) }
        fn and(a: I, b: I) -> I { from_fn(|i| a[i] & b[i]) }
        fn xor(a: I, b: I) -> I { from_fn(|i| a[i] ^ b[i]) }
        fn shift_left(a: I, bits: i32) -> I { from_fn(|i| a[i] << bits) }
        fn shift_right(a: I, bits: i32) -> I { from_fn(|i| a[i] >> bits) }
        fn ilargest(a: I) -> i32 { a.into_iter().fold(i32::MIN, i32::max) }
        fn narrow(a: [I; 4]) -> I { from_fn(|i| i32::from_le_bytes(from_fn(|j| a[(4 * i + j) / LANES][(4 * i + j) % LANES] as u8))) }
        fn dot(acc: I, unsigned: I, signed: I) -> I {
            from_fn(|i| {
                let (u, s) = (unsigned[i].to_le_bytes(), signed[i].to_le_bytes());
                (0..4).fold(acc[i], |sum, j| sum.wrapping_add(i32::from(u[j]) * i32::from(s[j] as i8)))
            })
        }
    }

    #[inline(always)]
    unsafe fn iload(self, at: *const u8) -> I {
        // SAFETY: the caller vouches for the memory.
        unsafe { at.cast::<I>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn istore(self, at: *mut u8, a: I) {
        // SAFETY: the caller vouches for the memory.
        unsafe { at.cast::<I>().write_unaligned(a) }
    }

    #[inline(always)]
    unsafe fn load_f16(self, at: *const u8) -> F {
        // SAFETY: the caller vouches for the memory.
        F(unsafe { at.cast::<[f16; LANES]>().read_unaligned() }.map(f16::to_f32))
    }
}
