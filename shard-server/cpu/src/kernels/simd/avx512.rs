//! AVX-512: Intel's servers from Skylake. With VNNI: Intel from Cascade Lake, AMD from Zen 4.

use std::arch::{asm, x86_64::*};

use shardfleet_backend::fp4;

use super::{Simd, exp2_of_fraction, intrinsics, reads, stores};

const NEAREST: i32 = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;

#[derive(Clone, Copy, Debug)]
pub struct Avx512<const VNNI: bool>(());

impl<const VNNI: bool> Avx512<VNNI> {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512cd")
            && (!VNNI || is_x86_feature_detected!("avx512vnni"));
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

/// The intrinsic loads a register first, and converting from a register also takes the shuffle port.
///
/// # Safety
/// Sixteen values must be readable.
#[inline]
#[target_feature(enable = "avx512f")]
unsafe fn vcvtph2ps(from: *const u16) -> __m512 {
    let floats;
    // SAFETY: one instruction of an enabled feature, and the caller vouches for the pointer.
    unsafe {
        asm!("vcvtph2ps {}, ymmword ptr [{}]", lateout(zmm_reg) floats, in(reg) from,
            options(pure, readonly, nostack, preserves_flags));
    }
    floats
}

impl<const VNNI: bool> Simd for Avx512<VNNI> {
    const LANES: usize = 16;
    const TILE_ROWS: usize = 12;
    const REGISTERS: usize = 32;
    const TILE_PANELS: usize = 2;
    const READS_COMPACT: bool = true;
    type Floats = __m512;
    type Ints = __m512i;

    #[inline(always)]
    fn enable<T>(self, body: impl FnOnce() -> T) -> T {
        #[inline(never)]
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512cd,avx512vnni")]
        fn with_vnni<T>(body: impl FnOnce() -> T) -> T {
            body()
        }
        #[inline(never)]
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512cd")]
        fn without_vnni<T>(body: impl FnOnce() -> T) -> T {
            body()
        }
        // SAFETY: `detect` found each of these features.
        unsafe { if VNNI { with_vnni(body) } else { without_vnni(body) } }
    }

    #[inline(always)]
    fn exp2(self, x: __m512) -> __m512 {
        // SAFETY: `self` proves that the processor has the instructions, and they touch no memory.
        unsafe {
            // A subnormal result would take the processor a hundred cycles.
            let normal = _mm512_cmp_ps_mask::<_CMP_GT_OQ>(x, _mm512_set1_ps(-125.0));
            let fraction = _mm512_reduce_ps::<NEAREST>(x);
            _mm512_maskz_scalef_ps(normal, exp2_of_fraction(self, fraction), _mm512_sub_ps(x, fraction))
        }
    }

    #[inline(always)]
    fn dot_nibbles(self, codes: &[__m512i; 8], inputs: &[__m512i; 8]) -> __m512i {
        if VNNI {
            let mut sum = self.zero_ints();
            for quad in 0..8 {
                sum = self.dot_bytes(sum, codes[quad], inputs[quad]);
            }
            return sum;
        }
        // SAFETY: `self` proves that the processor has the instructions, and they touch no memory.
        unsafe {
            // Sixteen such products fit an `i16`, so they are widened only once.
            let mut sum = _mm512_maddubs_epi16(codes[0], inputs[0]);
            for quad in 1..8 {
                sum = _mm512_add_epi16(sum, _mm512_maddubs_epi16(codes[quad], inputs[quad]));
            }
            _mm512_madd_epi16(sum, _mm512_set1_epi16(1))
        }
    }

    #[inline(always)]
    unsafe fn read_compact(self, from: *const i16) -> [__m512i; 4] {
        /// The bits of the second operand where the first has ones, and of the third elsewhere.
        const SELECT: i32 = 0xca;
        // SAFETY: `self` proves that the processor has the instructions, and the caller vouches for the pointer.
        unsafe {
            let [a, b, c] = [self.read_pairs(from), self.read_pairs(from.add(32)), self.read_pairs(from.add(64))];
            let (top, count) = (_mm512_set1_epi16(!0x7f), _mm512_set1_epi16(7));
            let last = _mm512_and_si512(_mm512_add_epi16(c, c), _mm512_set1_epi16(0x80));
            let last = _mm512_ternarylogic_epi32::<SELECT>(_mm512_set1_epi16(0xf00), _mm512_slli_epi16::<5>(b), last);
            let last = _mm512_ternarylogic_epi32::<SELECT>(_mm512_set1_epi16(!0xfff), _mm512_slli_epi16::<9>(a), last);
            [
                _mm512_srav_epi16(_mm512_and_si512(a, top), _mm512_and_si512(a, count)),
                _mm512_srav_epi16(_mm512_and_si512(b, top), _mm512_and_si512(b, count)),
                _mm512_srav_epi16(_mm512_and_si512(c, top), _mm512_and_si512(c, count)),
                _mm512_srav_epi16(last, _mm512_and_si512(_mm512_srli_epi16::<3>(c), count)),
            ]
        }
    }

    reads! {
        fn read(from: *const f32) -> __m512 = _mm512_loadu_ps(from);
        fn read_f16(from: *const u16) -> __m512 = vcvtph2ps(from);
        fn read_fp8(from: *const u8) -> __m512 = {
            let shifted = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(_mm_loadu_si128(from.cast())));
            _mm512_cvtph_ps(_mm256_andnot_si256(_mm256_set1_epi16(0x4000), shifted))
        };
        fn read_pairs(from: *const i16) -> __m512i = _mm512_loadu_si512(from.cast());
        fn read_bytes(from: *const u8) -> __m512i = _mm512_cvtepu8_epi16(_mm256_loadu_si256(from.cast()));
        fn splat_pair(from: *const i16) -> __m512i = _mm512_set1_epi32(from.cast::<i32>().read_unaligned());
    }

    stores! {
        fn store(x, to: f32) = _mm512_storeu_ps(to, x);
        fn store_i16(x, to: i16) = _mm256_storeu_si256(to.cast(), _mm512_cvtsepi32_epi16(_mm512_cvtps_epi32(x)));
        fn store_i8(x, to: i8) = _mm_storeu_si128(to.cast(), _mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(x)));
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
        fn abs(x: __m512) -> __m512 = _mm512_abs_ps(x);
        fn sub_pairs(a: __m512i, b: __m512i) -> __m512i = _mm512_sub_epi16(a, b);
        fn double_low(x: __m512i) -> __m512i = _mm512_or_si512(x, _mm512_slli_epi32::<16>(x));
        fn mask(x: __m512i, bits: u32) -> __m512i = _mm512_and_si512(x, _mm512_set1_epi32(bits as i32));
        fn shift_nibble(x: __m512i) -> __m512i = _mm512_srli_epi32::<4>(x);
        fn reinterpret(x: __m512i) -> __m512 = _mm512_castsi512_ps(x);
        fn sum(x: __m512) -> f32 = _mm512_reduce_add_ps(x);
        fn largest(x: __m512) -> f32 = _mm512_reduce_max_ps(x);
        fn zero_ints() -> __m512i = _mm512_setzero_si512();
        fn dot_pairs(sum: __m512i, a: __m512i, b: __m512i) -> __m512i =
            if VNNI { vpdpwssd(sum, a, b) } else { _mm512_add_epi32(sum, _mm512_madd_epi16(a, b)) };
        fn multiply_pairs(a: __m512i, b: __m512i) -> __m512i = _mm512_madd_epi16(a, b);
        fn dot_bytes(sum: __m512i, codes: __m512i, inputs: __m512i) -> __m512i = if VNNI {
            _mm512_dpbusd_epi32(sum, codes, inputs)
        } else {
            _mm512_add_epi32(sum, _mm512_madd_epi16(_mm512_maddubs_epi16(codes, inputs), _mm512_set1_epi16(1)))
        };
        fn swap_lanes(x: __m512, distance: usize) -> __m512 = {
            let lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
            _mm512_permutexvar_ps(_mm512_xor_si512(lanes, _mm512_set1_epi32(distance as i32)), x)
        };
        fn fp4(x: __m512i) -> __m512 = _mm512_permutexvar_ps(x, _mm512_loadu_ps(fp4::VALUES.as_ptr()));
        fn to_floats(x: __m512i) -> __m512 = _mm512_cvtepi32_ps(x);
    }
}
