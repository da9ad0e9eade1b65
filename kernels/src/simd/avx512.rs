//! 512-bit x86 vectors with the VNNI dot product.

use super::{Job, Simd, intrinsics, operators};
use std::arch::x86_64::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Avx512Vnni(());

#[derive(Clone, Copy)]
pub struct F(__m512);

operators!(F: Add add _mm512_add_ps, Sub sub _mm512_sub_ps, Mul mul _mm512_mul_ps, Div div _mm512_div_ps);

#[inline(never)]
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
fn with_avx512<J: Job>(s: Avx512Vnni, job: J) -> J::Output {
    job.run(s)
}

#[inline(always)]
fn first_lanes(count: usize) -> __mmask16 {
    (1 << (count % 16)) - 1
}

impl Simd for Avx512Vnni {
    const LANES: usize = 16;
    const ROWS: usize = 6;
    const SATURATES: bool = false;
    const SIGNED: bool = false;

    type F = F;
    type I = __m512i;

    fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        found.then_some(Avx512Vnni(()))
    }

    #[inline(always)]
    fn enter<J: Job>(self, job: J) -> J::Output {
        // SAFETY: `detect` made `self`, having found these features.
        unsafe { with_avx512(self, job) }
    }

    intrinsics! {
        fn splat(x: f32) -> F { F(_mm512_set1_ps(x)) }
        fn mul_add(a: F, b: F, c: F) -> F { F(_mm512_fmadd_ps(a.0, b.0, c.0)) }
        fn max(a: F, b: F) -> F { F(_mm512_max_ps(a.0, b.0)) }
        fn min(a: F, b: F) -> F { F(_mm512_min_ps(a.0, b.0)) }
        fn sum(a: F) -> f32 { _mm512_reduce_add_ps(a.0) }
        fn sums(a: [F; 4]) -> [f32; 4] {
            let x = _mm512_add_ps(_mm512_unpacklo_ps(a[0].0, a[1].0), _mm512_unpackhi_ps(a[0].0, a[1].0));
            let y = _mm512_add_ps(_mm512_unpacklo_ps(a[2].0, a[3].0), _mm512_unpackhi_ps(a[2].0, a[3].0));
            let x = _mm512_add_ps(_mm512_shuffle_ps::<0x44>(x, y), _mm512_shuffle_ps::<0xee>(x, y));
            let x = _mm256_add_ps(_mm512_castps512_ps256(x), _mm512_extractf32x8_ps::<1>(x));
            std::mem::transmute::<__m128, [f32; 4]>(_mm_add_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps::<1>(x)))
        }
        fn largest(a: F) -> f32 { _mm512_reduce_max_ps(a.0) }
        fn zip(a: F, b: F) -> [F; 2] {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            [F(_mm512_permutex2var_ps(a.0, low, b.0)), F(_mm512_permutex2var_ps(a.0, high, b.0))]
        }
        fn look_up(table: &[f32; 16], index: __m512i) -> F { F(_mm512_permutexvar_ps(index, std::mem::transmute::<[f32; 16], __m512>(*table))) }
        fn round(a: F) -> __m512i { _mm512_cvtps_epi32(a.0) }
        fn float(a: __m512i) -> F { F(_mm512_cvtepi32_ps(a)) }
        fn bits(a: F) -> __m512i { _mm512_castps_si512(a.0) }
        fn reinterpret(a: __m512i) -> F { F(_mm512_castsi512_ps(a)) }

        fn isplat(x: i32) -> __m512i { _mm512_set1_epi32(x) }
        fn iadd(a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi32(a, b) }
        fn imul(a: __m512i, b: __m512i) -> __m512i { _mm512_mullo_epi32(a, b) }
        fn imax(a: __m512i, b: __m512i) -> __m512i { _mm512_max_epi32(a, b) }
        fn and(a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
        fn xor(a: __m512i, b: __m512i) -> __m512i { _mm512_xor_si512(a, b) }
        fn shift_left(a: __m512i, bits: i32) -> __m512i { _mm512_sll_epi32(a, _mm_cvtsi32_si128(bits)) }
        fn shift_right(a: __m512i, bits: i32) -> __m512i { _mm512_sra_epi32(a, _mm_cvtsi32_si128(bits)) }
        fn ilargest(a: __m512i) -> i32 { _mm512_reduce_max_epi32(a) }
        fn narrow(a: [__m512i; 4]) -> __m512i {
            let bytes = _mm512_packs_epi16(_mm512_packs_epi32(a[0], a[1]), _mm512_packs_epi32(a[2], a[3]));
            // The packs work within each 128-bit quarter.
            let order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
            _mm512_permutexvar_epi32(order, bytes)
        }
        fn dot(acc: __m512i, unsigned: __m512i, signed: __m512i) -> __m512i {
            _mm512_dpbusd_epi32(acc, unsigned, signed)
        }
    }

    #[inline(always)]
    fn read_part(self, from: &[f32], fill: f32) -> F {
        // SAFETY: only the slice's lanes are touched, and `self` proves the instructions.
        F(unsafe { _mm512_mask_loadu_ps(_mm512_set1_ps(fill), first_lanes(from.len()), from.as_ptr()) })
    }

    #[inline(always)]
    fn write_part(self, to: &mut [f32], a: F) {
        // SAFETY: as in `read_part`.
        unsafe { _mm512_mask_storeu_ps(to.as_mut_ptr(), first_lanes(to.len()), a.0) }
    }

    #[inline(always)]
    unsafe fn iload(self, at: *const u8) -> __m512i {
        // SAFETY: the caller vouches for the memory, and `self` for the instruction.
        unsafe { _mm512_loadu_si512(at.cast()) }
    }

    #[inline(always)]
    unsafe fn istore(self, at: *mut u8, a: __m512i) {
        // SAFETY: the caller vouches for the memory, and `self` for the instruction.
        unsafe { _mm512_storeu_si512(at.cast(), a) }
    }

    #[inline(always)]
    unsafe fn load_f16(self, at: *const u8) -> F {
        // SAFETY: the caller vouches for the memory, and `self` for the instructions.
        F(unsafe { _mm512_cvtph_ps(_mm256_loadu_si256(at.cast())) })
    }
}
