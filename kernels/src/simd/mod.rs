//! The vector operations that every algorithm is written over.
//!
//! Code that is generic over [`Simd`] must be `#[inline(always)]` all the way up to a [`Job`], and
//! must keep vector operations out of closures: only what is inlined into [`Simd::enter`] is
//! compiled with the instruction set switched on.

#[cfg(target_arch = "x86_64")]
pub mod avx2;
#[cfg(target_arch = "x86_64")]
pub mod avx512;
#[cfg(target_arch = "aarch64")]
pub mod neon;
pub mod portable;
#[cfg(all(target_arch = "wasm32", target_feature = "simd128"))]
pub mod wasm;

use std::ops::{Add, Div, Mul, Sub};

/// The most lanes that any instruction set has.
pub const MAX_LANES: usize = 16;

/// Adding this, 1.5 * 2^23, rounds a small float to an integer, and leaves that in the low bits.
pub const ROUNDER: f32 = 12_582_912.0;

/// Work that can run on any instruction set.
pub trait Job {
    type Output;
    fn run<S: Simd>(self, s: S) -> Self::Output;
}

/// The weight codes of one step of a panel.
pub trait Codes: Copy {
    /// Whether they come from scratch, where they are [arranged](Simd::arrange), rather than from memory.
    const DECODED: bool;
    /// Whether they are all under 16.
    const NIBBLES: bool;

    /// A byte for each of the four weights from `4 * quad` on, for both halves of the panel.
    ///
    /// # Safety
    /// The step must be part of a panel that was packed for `S`, and must have that quad.
    unsafe fn quad<S: Simd>(self, s: S, quad: usize) -> [S::I; 2];
}

/// Repeats `$body` for each quad of the first `$blocks` blocks of a step, unrolled a block at a time.
macro_rules! each_quad {
    ($span:expr, $blocks:expr, $quad:ident => $body:block) => {
        for block in 0..if $span > crate::BLOCK { $blocks } else { 1 } {
            each_quad!(block; $span, $quad => $body; 0 1 2 3 4 5 6 7);
        }
    };
    ($block:ident; $span:expr, $quad:ident => $body:block; $($index:literal)*) => {$(
        if const { $span / 4 > $index } {
            let $quad: usize = 8 * $block + $index;
            $body
        }
    )*};
}

/// An instruction set. A value of the type proves that the processor has it.
pub trait Simd: Copy + Send + Sync {
    /// 32-bit lanes in a vector.
    const LANES: usize;
    /// Output columns in a panel: a tile is two vectors wide.
    const PANEL: usize = 2 * Self::LANES;
    /// Bytes in a vector.
    const BYTES: usize = 4 * Self::LANES;
    /// Rows in a tile of the quantized product, at most 6.
    const ROWS: usize;
    /// Whether byte products are summed in pairs to 16 bits, which full-range bytes overflow.
    const SATURATES: bool;
    /// Whether the "unsigned" bytes of [`Self::dot`] must be under 128. Whole-byte weight codes are then
    /// made signed.
    const SIGNED: bool;

    /// Lanes of `f32`.
    type F: Copy + Add<Output = Self::F> + Sub<Output = Self::F> + Mul<Output = Self::F> + Div<Output = Self::F>;
    /// Lanes of `i32`, or of four bytes each.
    type I: Copy;

    fn detect() -> Option<Self>;
    /// Runs `job` in a function of its own, compiled for this instruction set.
    fn enter<J: Job>(self, job: J) -> J::Output;

    fn splat(self, x: f32) -> Self::F;
    fn mul_add(self, a: Self::F, b: Self::F, c: Self::F) -> Self::F;
    /// The larger, or `b` if either is NaN.
    fn max(self, a: Self::F, b: Self::F) -> Self::F;
    /// The smaller, or `b` if either is NaN.
    fn min(self, a: Self::F, b: Self::F) -> Self::F;
    fn sum(self, a: Self::F) -> f32;
    fn largest(self, a: Self::F) -> f32;
    /// The sum of each vector's lanes.
    #[inline(always)]
    fn sums(self, a: [Self::F; 4]) -> [f32; 4] {
        [self.sum(a[0]), self.sum(a[1]), self.sum(a[2]), self.sum(a[3])]
    }
    /// The lanes of `a` and `b` in turns.
    fn zip(self, a: Self::F, b: Self::F) -> [Self::F; 2];
    /// The entries of `table` that the low four bits of each lane pick.
    #[inline(always)]
    fn look_up(self, table: &[f32; 16], index: Self::I) -> Self::F {
        let mut lanes = [0.0; MAX_LANES];
        self.write(&mut lanes, 0, self.reinterpret(index));
        self.read(&lanes.map(|lane| table[lane.to_bits() as usize % 16]), 0)
    }
    /// Rounds to nearest, ties to even.
    fn round(self, a: Self::F) -> Self::I;
    fn float(self, a: Self::I) -> Self::F;
    fn bits(self, a: Self::F) -> Self::I;
    fn reinterpret(self, a: Self::I) -> Self::F;

    fn isplat(self, x: i32) -> Self::I;
    fn iadd(self, a: Self::I, b: Self::I) -> Self::I;
    fn imul(self, a: Self::I, b: Self::I) -> Self::I;
    fn imax(self, a: Self::I, b: Self::I) -> Self::I;
    fn and(self, a: Self::I, b: Self::I) -> Self::I;
    fn xor(self, a: Self::I, b: Self::I) -> Self::I;
    fn shift_left(self, a: Self::I, bits: i32) -> Self::I;
    /// Shifts the sign bit in.
    fn shift_right(self, a: Self::I, bits: i32) -> Self::I;
    fn ilargest(self, a: Self::I) -> i32;
    /// The low byte of every lane of `a[0]`, then of `a[1]`, and so on. Lanes must fit an `i8`.
    fn narrow(self, a: [Self::I; 4]) -> Self::I;

    /// Adds to each lane the dot product of four unsigned and four signed bytes. Where
    /// [`Self::SATURATES`], no product may pass 16,383 in magnitude.
    fn dot(self, acc: Self::I, unsigned: Self::I, signed: Self::I) -> Self::I;

    /// As [`Self::dot`], for a sum that starts at zero and that fits 16 bits in each pair of bytes, as eight
    /// calls with nibbles do. Only [`Self::widen`] can read the result.
    #[inline(always)]
    fn short_dot(self, acc: Self::I, unsigned: Self::I, signed: Self::I) -> Self::I {
        self.dot(acc, unsigned, signed)
    }

    #[inline(always)]
    fn widen(self, short: Self::I) -> Self::I {
        short
    }

    /// Adds to each lane the dot product of four whole-byte weight codes and four activations.
    #[inline(always)]
    fn byte_dot(self, acc: Self::I, codes: Self::I, x: Self::I) -> Self::I {
        self.dot(acc, codes, x)
    }

    /// The low or the high nibble of every byte.
    #[inline(always)]
    fn nibbles(self, a: Self::I, high: bool) -> Self::I {
        self.and(self.shift_right(a, 4 * i32::from(high)), self.isplat(0x0f0f_0f0f))
    }

    /// Two quads of codes, in the order in which [`Self::step`] wants them once they are decoded.
    #[inline(always)]
    fn arrange(self, quads: [[Self::I; 2]; 2]) -> [[Self::I; 2]; 2] {
        quads
    }

    /// The products of one step's codes with `R` rows of activations. A step that is longer than a block ends
    /// after `blocks` of them.
    ///
    /// # Safety
    /// `codes` must be at a step of `SPAN` weights that was packed for this instruction set and has that many
    /// blocks, and each row must be readable for `SPAN` bytes.
    #[inline(always)]
    unsafe fn step<C: Codes, const R: usize, const SPAN: usize>(
        self,
        codes: C,
        x: [*const u8; R],
        blocks: usize,
    ) -> [[Self::I; 2]; R] {
        // With few rows, a long step's sums would wait on each other, so quads take turns at several.
        let ways = if SPAN > crate::BLOCK && R < 4 { 4 / R.min(2) } else { 1 };
        let mut sums = [[[self.isplat(0); 2]; R]; 4];
        each_quad!(SPAN, blocks, quad => {
            // SAFETY: the quad lies within the step.
            let codes = unsafe { codes.quad(self, quad) };
            for (sums, x) in sums[quad % ways].iter_mut().zip(x) {
                // SAFETY: as above.
                let x = unsafe { self.broadcast(x.add(4 * quad)) };
                for (sum, codes) in sums.iter_mut().zip(codes) {
                    *sum = if C::NIBBLES { self.short_dot(*sum, codes, x) } else { self.byte_dot(*sum, codes, x) };
                }
            }
        });
        let [mut sums, others @ ..] = sums;
        for (index, sum) in sums.as_flattened_mut().iter_mut().enumerate() {
            for other in &others[..ways - 1] {
                *sum = self.iadd(*sum, other.as_flattened()[index]);
            }
            if C::NIBBLES {
                *sum = self.widen(*sum);
            }
        }
        sums
    }

    /// # Safety
    /// `at` must be readable for four bytes, which go to every lane.
    #[inline(always)]
    unsafe fn broadcast(self, at: *const u8) -> Self::I {
        // SAFETY: the caller's promise.
        self.isplat(unsafe { at.cast::<i32>().read_unaligned() })
    }
    /// # Safety
    /// `at` must be readable for [`Self::BYTES`]. It need not be aligned.
    unsafe fn iload(self, at: *const u8) -> Self::I;
    /// # Safety
    /// `at` must be writable for [`Self::BYTES`]. It need not be aligned.
    unsafe fn istore(self, at: *mut u8, a: Self::I);
    /// # Safety
    /// `at` must be readable for [`Self::LANES`] half-precision floats.
    unsafe fn load_f16(self, at: *const u8) -> Self::F;

    /// # Safety
    /// `at` must be readable for [`Self::LANES`] floats.
    #[inline(always)]
    unsafe fn load(self, at: *const f32) -> Self::F {
        // SAFETY: the caller's promise is the one that `iload` needs.
        self.reinterpret(unsafe { self.iload(at.cast()) })
    }
    /// # Safety
    /// `at` must be writable for [`Self::LANES`] floats.
    #[inline(always)]
    unsafe fn store(self, at: *mut f32, a: Self::F) {
        // SAFETY: the caller's promise is the one that `istore` needs.
        unsafe { self.istore(at.cast(), self.bits(a)) }
    }

    /// The vector of `from` that starts at `at`, with zeros past the end.
    #[inline(always)]
    fn read(self, from: &[f32], at: usize) -> Self::F {
        self.read_or(from, at, 0.0)
    }
    /// The vector of `from` that starts at `at`, with `fill` past the end.
    #[inline(always)]
    fn read_or(self, from: &[f32], at: usize, fill: f32) -> Self::F {
        if let Some(whole) = from.get(at..at + Self::LANES) {
            // SAFETY: `whole` is a vector long.
            unsafe { self.load(whole.as_ptr()) }
        } else {
            self.read_part(from.get(at..).unwrap_or_default(), fill)
        }
    }
    /// Reads less than a vector, with `fill` after it.
    #[inline(always)]
    fn read_part(self, from: &[f32], fill: f32) -> Self::F {
        // SAFETY: the array is at least a vector long.
        unsafe { self.load(padded(from, fill).as_ptr()) }
    }
    /// Writes as much of `a` as fits in `to` from `at` on.
    #[inline(always)]
    fn write(self, to: &mut [f32], at: usize, a: Self::F) {
        if let Some(whole) = to.get_mut(at..at + Self::LANES) {
            // SAFETY: `whole` is a vector long.
            unsafe { self.store(whole.as_mut_ptr(), a) }
        } else {
            self.write_part(to.get_mut(at..).unwrap_or_default(), a);
        }
    }
    /// Writes `a` to the start of `to`, which must have room for it.
    #[inline(always)]
    fn write_bytes(self, to: &mut [u8], a: Self::I) {
        // SAFETY: the slice is a vector long.
        unsafe { self.istore(to[..Self::BYTES].as_mut_ptr(), a) }
    }
    /// Writes less than a vector.
    #[inline(always)]
    fn write_part(self, to: &mut [f32], a: Self::F) {
        let mut lanes = [0.0; MAX_LANES];
        // SAFETY: the array is at least a vector long.
        unsafe { self.store(lanes.as_mut_ptr(), a) };
        write_tail(to, &lanes);
    }
    /// The bits of `|a|`. They order as the magnitudes do, with NaN above infinity.
    #[inline(always)]
    fn magnitude(self, a: Self::F) -> Self::I {
        self.and(self.bits(a), self.isplat(i32::MAX))
    }
}

#[cold]
fn padded(from: &[f32], fill: f32) -> [f32; MAX_LANES] {
    let mut lanes = [fill; MAX_LANES];
    lanes[..from.len()].copy_from_slice(from);
    lanes
}

#[cold]
fn write_tail(to: &mut [f32], lanes: &[f32]) {
    to.copy_from_slice(&lanes[..to.len()]);
}

/// Asks for the cache line at `at`, which may be any address.
#[inline(always)]
pub fn prefetch(at: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(at.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{0}]", in(reg) at, options(readonly, nostack, preserves_flags));
    }
    let _ = at;
}

/// Defines safe methods whose bodies are intrinsics that touch no memory.
#[allow(unused_macros, reason = "some processors have only the portable kernel")]
macro_rules! intrinsics {
    ($(fn $name:ident($($arg:ident: $type:ty),*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        #[allow(unused_unsafe, reason = "some intrinsics are safe")]
        fn $name(self, $($arg: $type),*) -> $result {
            // SAFETY: `self` proves that the processor has these instructions.
            unsafe { $body }
        }
    )*};
}

/// Gives a vector of floats its operators.
#[allow(unused_macros, reason = "some processors have only the portable kernel")]
macro_rules! operators {
    ($vector:ident: $($trait:ident $method:ident $intrinsic:ident),*) => {$(
        impl std::ops::$trait for $vector {
            type Output = $vector;

            #[inline(always)]
            #[allow(unused_unsafe, reason = "some intrinsics are safe")]
            fn $method(self, other: $vector) -> $vector {
                // SAFETY: only an instruction set's token makes such a vector.
                $vector(unsafe { $intrinsic(self.0, other.0) })
            }
        }
    )*};
}

#[allow(unused_imports, reason = "not every instruction set needs each")]
use {each_quad, intrinsics, operators};
