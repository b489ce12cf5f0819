//! AVX2 with FMA and F16C: Intel from Haswell, AMD from Zen.

use std::arch::x86_64::*;

use shardfleet_backend::fp4;

use super::{Simd, exp2_in_parts, intrinsics, reads, stores};

#[derive(Clone, Copy, Debug)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let present =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }
}

impl Simd for Avx2 {
    const LANES: usize = 8;
    const TILE_ROWS: usize = 6;
    const REGISTERS: usize = 16;
    type Floats = __m256;
    type Ints = __m256i;

    #[inline(always)]
    fn enable<T>(self, body: impl FnOnce() -> T) -> T {
        #[inline(never)]
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled<T>(body: impl FnOnce() -> T) -> T {
            body()
        }
        // SAFETY: `detect` found each of these features.
        unsafe { enabled(body) }
    }

    #[inline(always)]
    fn exp2(self, x: __m256) -> __m256 {
        let (factor, exponent) = exp2_in_parts(self, x);
        // SAFETY: `self` proves that the processor has the instructions, and they touch no memory.
        unsafe {
            let biased = _mm256_add_epi32(_mm256_cvtps_epi32(exponent), _mm256_set1_epi32(127));
            _mm256_mul_ps(factor, _mm256_castsi256_ps(_mm256_slli_epi32::<23>(biased)))
        }
    }

    #[inline(always)]
    fn dot_nibbles(self, codes: &[__m256i; 8], inputs: &[__m256i; 8]) -> __m256i {
        // SAFETY: `self` proves that the processor has the instructions, and they touch no memory.
        unsafe {
            // Sixteen such products fit an `i16`, so they are widened only once.
            let mut sum = _mm256_maddubs_epi16(codes[0], inputs[0]);
            for quad in 1..8 {
                sum = _mm256_add_epi16(sum, _mm256_maddubs_epi16(codes[quad], inputs[quad]));
            }
            _mm256_madd_epi16(sum, _mm256_set1_epi16(1))
        }
    }

    reads! {
        fn read(from: *const f32) -> __m256 = _mm256_loadu_ps(from);
        fn read_f16(from: *const u16) -> __m256 = _mm256_cvtph_ps(_mm_loadu_si128(from.cast()));
        fn read_fp8(from: *const u8) -> __m256 = {
            let shifted = _mm_slli_epi16::<7>(_mm_cvtepi8_epi16(_mm_loadl_epi64(from.cast())));
            _mm256_cvtph_ps(_mm_andnot_si128(_mm_set1_epi16(0x4000), shifted))
        };
        fn read_pairs(from: *const i16) -> __m256i = _mm256_loadu_si256(from.cast());
        fn read_bytes(from: *const u8) -> __m256i = _mm256_cvtepu8_epi16(_mm_loadu_si128(from.cast()));
        fn splat_pair(from: *const i16) -> __m256i = _mm256_set1_epi32(from.cast::<i32>().read_unaligned());
    }

    stores! {
        fn store(x, to: f32) = _mm256_storeu_ps(to, x);
        fn store_i16(x, to: i16) = {
            let ints = _mm256_cvtps_epi32(x);
            let packed = _mm_packs_epi32(_mm256_castsi256_si128(ints), _mm256_extracti128_si256::<1>(ints));
            _mm_storeu_si128(to.cast(), packed)
        };
        fn store_i8(x, to: i8) = {
            let ints = _mm256_cvtps_epi32(x);
            let words = _mm_packs_epi32(_mm256_castsi256_si128(ints), _mm256_extracti128_si256::<1>(ints));
            _mm_storel_epi64(to.cast(), _mm_packs_epi16(words, words))
        };
    }

    intrinsics! {
        fn splat(x: f32) -> __m256 = _mm256_set1_ps(x);
        fn add(a: __m256, b: __m256) -> __m256 = _mm256_add_ps(a, b);
        fn sub(a: __m256, b: __m256) -> __m256 = _mm256_sub_ps(a, b);
        fn mul(a: __m256, b: __m256) -> __m256 = _mm256_mul_ps(a, b);
        fn div(a: __m256, b: __m256) -> __m256 = _mm256_div_ps(a, b);
        fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 = _mm256_fmadd_ps(a, b, c);
        fn max(a: __m256, b: __m256) -> __m256 = _mm256_max_ps(a, b);
        fn min(a: __m256, b: __m256) -> __m256 = _mm256_min_ps(a, b);
        fn round(x: __m256) -> __m256 = _mm256_round_ps::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(x);
        fn abs(x: __m256) -> __m256 = _mm256_andnot_ps(_mm256_set1_ps(-0.0), x);
        fn sub_pairs(a: __m256i, b: __m256i) -> __m256i = _mm256_sub_epi16(a, b);
        fn double_low(x: __m256i) -> __m256i = _mm256_or_si256(x, _mm256_slli_epi32::<16>(x));
        fn mask(x: __m256i, bits: u32) -> __m256i = _mm256_and_si256(x, _mm256_set1_epi32(bits as i32));
        fn shift_nibble(x: __m256i) -> __m256i = _mm256_srli_epi32::<4>(x);
        fn reinterpret(x: __m256i) -> __m256 = _mm256_castsi256_ps(x);
        fn sum(x: __m256) -> f32 = {
            let four = _mm_add_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps::<1>(x));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        };
        fn largest(x: __m256) -> f32 = {
            let four = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps::<1>(x));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        };
        fn zero_ints() -> __m256i = _mm256_setzero_si256();
        fn dot_pairs(sum: __m256i, a: __m256i, b: __m256i) -> __m256i = _mm256_add_epi32(sum, _mm256_madd_epi16(a, b));
        fn dot_bytes(sum: __m256i, codes: __m256i, inputs: __m256i) -> __m256i =
            _mm256_add_epi32(sum, _mm256_madd_epi16(_mm256_maddubs_epi16(codes, inputs), _mm256_set1_epi16(1)));
        fn swap_lanes(x: __m256, distance: usize) -> __m256 = {
            let lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
            _mm256_permutevar8x32_ps(x, _mm256_xor_si256(lanes, _mm256_set1_epi32(distance as i32)))
        };
        fn fp4(x: __m256i) -> __m256 = {
            // The table has each code's own bits folded in, so that one exclusive or undoes them and sets the sign.
            let codes = _mm256_slli_epi32::<28>(_mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
            let table = _mm256_xor_ps(_mm256_loadu_ps(fp4::VALUES.as_ptr()), _mm256_castsi256_ps(codes));
            _mm256_xor_ps(_mm256_permutevar8x32_ps(table, x), _mm256_castsi256_ps(_mm256_slli_epi32::<28>(x)))
        };
        fn to_floats(x: __m256i) -> __m256 = _mm256_cvtepi32_ps(x);
    }
}
