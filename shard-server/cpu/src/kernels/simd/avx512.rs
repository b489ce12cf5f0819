//! AVX-512 with VNNI: Intel from Cascade Lake, AMD from Zen 4.

use std::arch::{asm, x86_64::*};

use super::{Simd, intrinsics, reads, stores};

const NEAREST: i32 = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;

#[derive(Clone, Copy, Debug)]
pub struct Avx512(());

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512cd")
            && is_x86_feature_detected!("avx512vnni");
        present.then_some(Self(()))
    }
}

/// LLVM splits the intrinsic into a multiply and an add, which costs a tile its spare registers.
#[inline]
#[target_feature(enable = "avx512f,avx512vnni")]
fn vpdpwssd(mut sum: __m512i, a: __m512i, b: __m512i) -> __m512i {
    // SAFETY: one instruction of an enabled feature, on registers alone.
    unsafe {
        asm!("vpdpwssd {}, {}, {}", inout(zmm_reg) sum, in(zmm_reg) a, in(zmm_reg) b,
            options(pure, nomem, nostack, preserves_flags));
    }
    sum
}

impl Simd for Avx512 {
    const LANES: usize = 16;
    const TILE_ROWS: usize = 12;
    type Floats = __m512;
    type Ints = __m512i;

    #[inline(always)]
    fn enable<T>(self, body: impl FnOnce() -> T) -> T {
        #[inline(never)]
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512cd,avx512vnni")]
        fn enabled<T>(body: impl FnOnce() -> T) -> T {
            body()
        }
        // SAFETY: `detect` found each of these features.
        unsafe { enabled(body) }
    }

    reads! {
        fn read(from: *const f32) -> __m512 = _mm512_loadu_ps(from);
        fn read_f16(from: *const u16) -> __m512 = _mm512_cvtph_ps(_mm256_loadu_si256(from.cast()));
        fn read_pairs(from: *const i16) -> __m512i = _mm512_loadu_si512(from.cast());
        fn splat_pair(from: *const i16) -> __m512i = _mm512_set1_epi32(from.cast::<i32>().read_unaligned());
    }

    stores! {
        fn store(x, to: f32) = _mm512_storeu_ps(to, x);
        fn store_f16(x, to: u16) = _mm256_storeu_si256(to.cast(), _mm512_cvtps_ph::<NEAREST>(x));
        fn store_i16(x, to: i16) = _mm256_storeu_si256(to.cast(), _mm512_cvtsepi32_epi16(_mm512_cvtps_epi32(x)));
    }

    intrinsics! {
        fn splat(x: f32) -> __m512 = _mm512_set1_ps(x);
        fn add(a: __m512, b: __m512) -> __m512 = _mm512_add_ps(a, b);
        fn sub(a: __m512, b: __m512) -> __m512 = _mm512_sub_ps(a, b);
        fn mul(a: __m512, b: __m512) -> __m512 = _mm512_mul_ps(a, b);
        fn div(a: __m512, b: __m512) -> __m512 = _mm512_div_ps(a, b);
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 = _mm512_fmadd_ps(a, b, c);
        fn max(a: __m512, b: __m512) -> __m512 = _mm512_max_ps(a, b);
        fn min(a: __m512, b: __m512) -> __m512 = _mm512_min_ps(a, b);
        fn round(x: __m512) -> __m512 = _mm512_roundscale_ps::<NEAREST>(x);
        fn power_of_two(exponent: __m512) -> __m512 = {
            let biased = _mm512_add_epi32(_mm512_cvtps_epi32(exponent), _mm512_set1_epi32(127));
            _mm512_castsi512_ps(_mm512_slli_epi32::<23>(biased))
        };
        fn sum(x: __m512) -> f32 = _mm512_reduce_add_ps(x);
        fn largest(x: __m512) -> f32 = _mm512_reduce_max_ps(x);
        fn zero_ints() -> __m512i = _mm512_setzero_si512();
        fn dot_pairs(sum: __m512i, a: __m512i, b: __m512i) -> __m512i = vpdpwssd(sum, a, b);
        fn to_floats(x: __m512i) -> __m512 = _mm512_cvtepi32_ps(x);
    }
}
