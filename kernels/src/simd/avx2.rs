//! 256-bit x86 vectors: AVX2, and AVX-VNNI, which adds a dot product to it.

use super::{Job, Simd, intrinsics, operators};
use std::arch::x86_64::*;

pub type Avx2 = Ymm<false>;
pub type AvxVnni = Ymm<true>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ymm<const VNNI: bool>(());

#[derive(Clone, Copy)]
pub struct F(__m256);

operators!(F: Add add _mm256_add_ps, Sub sub _mm256_sub_ps, Mul mul _mm256_mul_ps, Div div _mm256_div_ps);

#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c")]
fn with_avx2<S: Simd, J: Job>(s: S, job: J) -> J::Output {
    job.run(s)
}

#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c,avxvnni")]
fn with_vnni<S: Simd, J: Job>(s: S, job: J) -> J::Output {
    job.run(s)
}

impl<const VNNI: bool> Simd for Ymm<VNNI> {
    const LANES: usize = 8;
    // `vpdpbusd` needs ten sums in flight to hide its latency. AVX2 needs the registers instead.
    const ROWS: usize = if VNNI { 6 } else { 4 };
    const SATURATES: bool = !VNNI;
    const SIGNED: bool = !VNNI;

    type F = F;
    type I = __m256i;

    fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
            && (!VNNI || is_x86_feature_detected!("avxvnni"));
        found.then_some(Ymm(()))
    }

    #[inline(always)]
    fn enter<J: Job>(self, job: J) -> J::Output {
        // SAFETY: `detect` made `self`, having found these features.
        unsafe { if VNNI { with_vnni(self, job) } else { with_avx2(self, job) } }
    }

    intrinsics! {
        fn splat(x: f32) -> F { F(_mm256_set1_ps(x)) }
        fn mul_add(a: F, b: F, c: F) -> F { F(_mm256_fmadd_ps(a.0, b.0, c.0)) }
        fn max(a: F, b: F) -> F { F(_mm256_max_ps(a.0, b.0)) }
        fn min(a: F, b: F) -> F { F(_mm256_min_ps(a.0, b.0)) }
        fn sum(a: F) -> f32 {
            let x = _mm_add_ps(_mm256_castps256_ps128(a.0), _mm256_extractf128_ps::<1>(a.0));
            let x = _mm_add_ps(x, _mm_movehl_ps(x, x));
            _mm_cvtss_f32(_mm_add_ss(x, _mm_movehdup_ps(x)))
        }
        fn sums(a: [F; 4]) -> [f32; 4] {
            let x = _mm256_hadd_ps(_mm256_hadd_ps(a[0].0, a[1].0), _mm256_hadd_ps(a[2].0, a[3].0));
            std::mem::transmute::<__m128, [f32; 4]>(_mm_add_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps::<1>(x)))
        }
        fn largest(a: F) -> f32 {
            let x = _mm_max_ps(_mm256_castps256_ps128(a.0), _mm256_extractf128_ps::<1>(a.0));
            let x = _mm_max_ps(x, _mm_movehl_ps(x, x));
            _mm_cvtss_f32(_mm_max_ss(x, _mm_movehdup_ps(x)))
        }
        fn zip(a: F, b: F) -> [F; 2] {
            let (low, high) = (_mm256_unpacklo_ps(a.0, b.0), _mm256_unpackhi_ps(a.0, b.0));
            [F(_mm256_permute2f128_ps::<0x20>(low, high)), F(_mm256_permute2f128_ps::<0x31>(low, high))]
        }
        fn round(a: F) -> __m256i { _mm256_cvtps_epi32(a.0) }
        fn float(a: __m256i) -> F { F(_mm256_cvtepi32_ps(a)) }
        fn bits(a: F) -> __m256i { _mm256_castps_si256(a.0) }
        fn reinterpret(a: __m256i) -> F { F(_mm256_castsi256_ps(a)) }

        fn isplat(x: i32) -> __m256i { _mm256_set1_epi32(x) }
        fn iadd(a: __m256i, b: __m256i) -> __m256i { _mm256_add_epi32(a, b) }
        fn imul(a: __m256i, b: __m256i) -> __m256i { _mm256_mullo_epi32(a, b) }
        fn imax(a: __m256i, b: __m256i) -> __m256i { _mm256_max_epi32(a, b) }
        fn and(a: __m256i, b: __m256i) -> __m256i { _mm256_and_si256(a, b) }
        fn xor(a: __m256i, b: __m256i) -> __m256i { _mm256_xor_si256(a, b) }
        fn shift_left(a: __m256i, bits: i32) -> __m256i { _mm256_sll_epi32(a, _mm_cvtsi32_si128(bits)) }
        fn shift_right(a: __m256i, bits: i32) -> __m256i { _mm256_sra_epi32(a, _mm_cvtsi32_si128(bits)) }
        fn ilargest(a: __m256i) -> i32 {
            let x = _mm_max_epi32(_mm256_castsi256_si128(a), _mm256_extracti128_si256::<1>(a));
            let x = _mm_max_epi32(x, _mm_unpackhi_epi64(x, x));
            _mm_cvtsi128_si32(_mm_max_epi32(x, _mm_shuffle_epi32::<1>(x)))
        }
        fn narrow(a: [__m256i; 4]) -> __m256i {
            let bytes = _mm256_packs_epi16(_mm256_packs_epi32(a[0], a[1]), _mm256_packs_epi32(a[2], a[3]));
            // The packs work within each 128-bit half.
            _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7))
        }
        fn dot(acc: __m256i, unsigned: __m256i, signed: __m256i) -> __m256i {
            if VNNI {
                _mm256_dpbusd_avx_epi32(acc, unsigned, signed)
            } else {
                let pairs = _mm256_maddubs_epi16(unsigned, signed);
                in_order(_mm256_add_epi32(acc, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1))))
            }
        }

    }

    #[inline(always)]
    fn short_dot(self, acc: __m256i, unsigned: __m256i, signed: __m256i) -> __m256i {
        if VNNI {
            return self.dot(acc, unsigned, signed);
        }
        // SAFETY: `self` proves that the processor has these instructions.
        unsafe { in_order(_mm256_add_epi16(acc, _mm256_maddubs_epi16(unsigned, signed))) }
    }

    #[inline(always)]
    fn widen(self, short: __m256i) -> __m256i {
        // SAFETY: `self` proves that the processor has these instructions.
        if VNNI { short } else { unsafe { _mm256_madd_epi16(short, _mm256_set1_epi16(1)) } }
    }

    #[inline(always)]
    fn byte_dot(self, acc: __m256i, codes: __m256i, x: __m256i) -> __m256i {
        if VNNI {
            return self.dot(acc, codes, x);
        }
        // With the weight's sign moved to the activation, a pair is at most 2 * 128 * 127.
        // SAFETY: `self` proves that the processor has these instructions.
        unsafe { self.dot(acc, _mm256_abs_epi8(codes), _mm256_sign_epi8(x, codes)) }
    }

    #[inline(always)]
    unsafe fn broadcast(self, at: *const u8) -> __m256i {
        // SAFETY: the caller vouches for the memory, and `self` for the instructions.
        unsafe { _mm256_castps_si256(as_floats(_mm256_set1_ps(at.cast::<f32>().read_unaligned()))) }
    }

    #[inline(always)]
    unsafe fn iload(self, at: *const u8) -> __m256i {
        // SAFETY: the caller vouches for the memory, and `self` for the instruction.
        unsafe { _mm256_loadu_si256(at.cast()) }
    }

    #[inline(always)]
    unsafe fn istore(self, at: *mut u8, a: __m256i) {
        // SAFETY: the caller vouches for the memory, and `self` for the instruction.
        unsafe { _mm256_storeu_si256(at.cast(), a) }
    }

    #[inline(always)]
    unsafe fn load_f16(self, at: *const u8) -> F {
        // SAFETY: the caller vouches for the memory, and `self` for the instructions.
        F(unsafe { _mm256_cvtph_ps(_mm_loadu_si128(at.cast())) })
    }
}

/// Hides a running sum from the compiler, which would otherwise regroup a tile's integer additions
/// into a tree that needs more registers than there are.
#[inline]
#[target_feature(enable = "avx2")]
fn in_order(mut sum: __m256i) -> __m256i {
    // SAFETY: the template is a comment, so nothing runs.
    unsafe { std::arch::asm!("/* {0} */", inout(ymm_reg) sum, options(nomem, nostack, preserves_flags)) };
    sum
}

/// Keeps a broadcast from becoming `vpbroadcastd`, which takes an arithmetic port on Zen 3.
#[inline]
#[target_feature(enable = "avx2")]
fn as_floats(mut x: __m256) -> __m256 {
    // SAFETY: the template is a comment, so nothing runs.
    unsafe { std::arch::asm!("/* {0} */", inout(ymm_reg) x, options(pure, nomem, nostack, preserves_flags)) };
    x
}
