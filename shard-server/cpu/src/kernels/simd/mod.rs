//! One set of vector operations over several instruction sets, so that each kernel is written once.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod portable;

pub use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub use {avx2::Avx2, avx512::Avx512};

/// The most rows in any instruction set's tile.
pub const MAX_TILE_ROWS: usize = 12;

/// Vector operations. A value of the type is proof that the processor has them.
pub trait Simd: Copy {
    /// 32-bit lanes in a vector.
    const LANES: usize;
    /// Rows in a tile two vectors wide, which then fills the registers.
    const TILE_ROWS: usize;
    /// Vector registers.
    const REGISTERS: usize;
    /// Panels in the tile of a [blocked](super::blocked) product, which has that many times fewer rows.
    const TILE_PANELS: usize = 1;
    /// Whether it has [`Self::read_compact`].
    const READS_COMPACT: bool = false;
    type Floats: Copy;
    /// A lane holds one `i32`, a pair of `i16` or four bytes.
    type Ints: Copy;

    /// Runs `body` as a function of its own, compiled with these instructions.
    fn enable<T>(self, body: impl FnOnce() -> T) -> T;

    /// # Safety
    /// `LANES` values must be readable.
    unsafe fn read(self, from: *const f32) -> Self::Floats;
    /// # Safety
    /// `LANES` values must be readable.
    unsafe fn read_f16(self, from: *const u16) -> Self::Floats;
    /// Gives FP8 values divided by [`shardfleet_backend::fp8::F16_FACTOR`].
    ///
    /// # Safety
    /// `LANES` values must be readable.
    unsafe fn read_fp8(self, from: *const u8) -> Self::Floats;
    /// # Safety
    /// `2 * LANES` values must be readable.
    unsafe fn read_pairs(self, from: *const i16) -> Self::Ints;
    /// Widens unsigned bytes to pairs.
    ///
    /// # Safety
    /// `2 * LANES` values must be readable.
    unsafe fn read_bytes(self, from: *const u8) -> Self::Ints;
    /// Expands three vectors of [compact](super::compact) weights to four of pairs.
    ///
    /// # Safety
    /// `6 * LANES` values must be readable.
    unsafe fn read_compact(self, _from: *const i16) -> [Self::Ints; 4] {
        unreachable!("weights are compact only where pairs can be shifted each by its own count")
    }
    /// # Safety
    /// Two values must be readable.
    unsafe fn splat_pair(self, from: *const i16) -> Self::Ints;
    fn store(self, x: Self::Floats, to: &mut [f32]);
    /// Rounds to the nearest integer, ties to even.
    fn store_i16(self, x: Self::Floats, to: &mut [i16]);
    /// Takes whole numbers.
    fn store_i8(self, x: Self::Floats, to: &mut [i8]);

    fn splat(self, x: f32) -> Self::Floats;
    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn sub(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn div(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a * b + c`.
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    /// Gives `b` where either is NaN.
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// Gives `b` where either is NaN.
    fn min(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn abs(self, x: Self::Floats) -> Self::Floats;
    fn round(self, x: Self::Floats) -> Self::Floats;
    /// Two to the power `x`, to about one part in five million, and exactly zero from -127 down.
    fn exp2(self, x: Self::Floats) -> Self::Floats;
    /// Exchanges the lanes whose indices differ in the one bit of `distance`.
    fn swap_lanes(self, x: Self::Floats, distance: usize) -> Self::Floats;
    fn sum(self, x: Self::Floats) -> f32;
    fn largest(self, x: Self::Floats) -> f32;

    fn zero_ints(self) -> Self::Ints;
    /// Adds to each lane the dot product of its pair in `a` and its pair in `b`, wrapping.
    fn dot_pairs(self, sum: Self::Ints, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    /// The same with nothing to add to.
    #[inline(always)]
    fn multiply_pairs(self, a: Self::Ints, b: Self::Ints) -> Self::Ints {
        self.dot_pairs(self.zero_ints(), a, b)
    }
    /// Adds to each lane the dot product of its four unsigned `codes` and its four signed `inputs`. The first two
    /// products must add up to an `i16`, and so must the last two.
    fn dot_bytes(self, sum: Self::Ints, codes: Self::Ints, inputs: Self::Ints) -> Self::Ints;
    fn sub_pairs(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    /// Makes each lane's low `i16` its high one too. The high one must be zero.
    fn double_low(self, x: Self::Ints) -> Self::Ints;
    /// For each lane, the dot product of its 32 `codes`, which are bytes below 16, and its 32 signed `inputs`.
    fn dot_nibbles(self, codes: &[Self::Ints; 8], inputs: &[Self::Ints; 8]) -> Self::Ints;
    fn mask(self, x: Self::Ints, bits: u32) -> Self::Ints;
    /// Shifts each lane down by four bits.
    fn shift_nibble(self, x: Self::Ints) -> Self::Ints;
    /// The value of the [FP4](shardfleet_backend::fp4) code in each lane's lowest four bits.
    fn fp4(self, x: Self::Ints) -> Self::Floats;
    fn to_floats(self, x: Self::Ints) -> Self::Floats;
    /// The same bits.
    fn reinterpret(self, x: Self::Ints) -> Self::Floats;

    /// Asks for a cache line. Any address will do.
    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch never faults, and every x86-64 processor has it.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
        }
        #[cfg(not(target_arch = "x86_64"))]
        let _ = address;
    }

    /// Asks for a line in the second cache, which can have more of them on the way than the first.
    #[inline(always)]
    fn prefetch_far(self, address: *const u8) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: as in `prefetch`.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
        }
        #[cfg(not(target_arch = "x86_64"))]
        let _ = address;
    }

    #[inline(always)]
    fn load(self, from: &[f32]) -> Self::Floats {
        // SAFETY: the slicing checks the length.
        unsafe { self.read(from[..Self::LANES].as_ptr()) }
    }
}

/// Two to a power within a half of zero.
#[inline(always)]
fn exp2_of_fraction<S: Simd>(simd: S, fraction: S::Floats) -> S::Floats {
    // The Taylor series of 2^f: (ln 2)^n / n!, from n = 6 down.
    const SERIES: [f32; 7] =
        [1.540_353e-4, 1.333_355_8e-3, 9.618_129e-3, 5.550_411e-2, 0.240_226_5, std::f32::consts::LN_2, 1.0];
    let mut series = simd.splat(SERIES[0]);
    for term in 1..SERIES.len() {
        series = simd.mul_add(series, fraction, simd.splat(SERIES[term]));
    }
    series
}

/// Two to the power `x`, as a factor and a whole exponent from -127 to 127.
#[inline(always)]
fn exp2_in_parts<S: Simd>(simd: S, x: S::Floats) -> (S::Floats, S::Floats) {
    let x = simd.min(simd.max(x, simd.splat(-127.0)), simd.splat(127.0));
    let whole = simd.round(x);
    (exp2_of_fraction(simd, simd.sub(x, whole)), whole)
}

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug)]
pub enum Isa {
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni(Avx512<true>),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512<false>),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    Portable(Portable),
}

/// Evaluates `$body` with `$simd` bound to the instruction set `$isa`, compiled for that set.
///
/// Whatever the body calls must be `#[inline(always)]`, closures too, or it is compiled without the instructions.
macro_rules! vectorised {
    ($isa:expr, |$simd:ident| $body:expr) => {
        match $isa {
            #[cfg(target_arch = "x86_64")]
            $crate::kernels::simd::Isa::Avx512Vnni($simd) => $crate::kernels::simd::Simd::enable(
                $simd,
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "x86_64")]
            $crate::kernels::simd::Isa::Avx512($simd) => $crate::kernels::simd::Simd::enable(
                $simd,
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "x86_64")]
            $crate::kernels::simd::Isa::Avx2($simd) => $crate::kernels::simd::Simd::enable(
                $simd,
                #[inline(always)]
                || $body,
            ),
            $crate::kernels::simd::Isa::Portable($simd) => $body,
        }
    };
}
pub(crate) use vectorised;

impl Isa {
    /// The sets that this processor has, fastest first.
    pub fn available() -> Vec<Self> {
        #[cfg(target_arch = "x86_64")]
        let native = [
            Avx512::detect().map(Self::Avx512Vnni),
            Avx512::detect().map(Self::Avx512),
            Avx2::detect().map(Self::Avx2),
        ];
        #[cfg(not(target_arch = "x86_64"))]
        let native = [None];
        native.into_iter().flatten().chain([Self::Portable(Portable)]).collect()
    }

    pub fn name(self) -> &'static str {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Vnni(_) => "avx512-vnni",
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "avx2",
            Self::Portable(_) => "portable",
        }
    }

    /// Whether it holds bfloat16 weights in 12 bits.
    pub fn has_compact_weights(self) -> bool {
        self.shape().reads_compact
    }

    pub(crate) fn lanes(self) -> usize {
        self.shape().lanes
    }

    pub(crate) fn shape(self) -> Shape {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Vnni(simd) => Shape::of(simd),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(simd) => Shape::of(simd),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(simd) => Shape::of(simd),
            Self::Portable(simd) => Shape::of(simd),
        }
    }
}

/// The constants of [`Simd`], for code that is not compiled for each set.
pub(crate) struct Shape {
    pub lanes: usize,
    pub tile_rows: usize,
    pub tile_panels: usize,
    reads_compact: bool,
}

impl Shape {
    fn of<S: Simd>(_: S) -> Self {
        Self { lanes: S::LANES, tile_rows: S::TILE_ROWS, tile_panels: S::TILE_PANELS, reads_compact: S::READS_COMPACT }
    }
}

/// Defines methods that are one expression of intrinsics on registers alone.
#[cfg(target_arch = "x86_64")]
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $kind),*) -> $result {
            // SAFETY: `self` proves that the processor has the instructions, and they touch no memory.
            unsafe { $body }
        }
    )*};
}
#[cfg(target_arch = "x86_64")]
use intrinsics;

/// Defines the methods that read through a pointer.
#[cfg(target_arch = "x86_64")]
macro_rules! reads {
    ($(fn $name:ident($from:ident: $kind:ty) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        unsafe fn $name(self, $from: $kind) -> $result {
            // SAFETY: `self` proves that the processor has the instructions, and the caller vouches for the pointer.
            unsafe { $body }
        }
    )*};
}
#[cfg(target_arch = "x86_64")]
use reads;

/// Defines the methods that write `LANES` elements, given a pointer to them.
#[cfg(target_arch = "x86_64")]
macro_rules! stores {
    ($(fn $name:ident($x:ident, $to:ident: $element:ty) = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $x: Self::Floats, $to: &mut [$element]) {
            let $to = $to[..Self::LANES].as_mut_ptr();
            // SAFETY: `self` proves that the processor has the instructions, and the slicing checks the length.
            unsafe { $body }
        }
    )*};
}
#[cfg(target_arch = "x86_64")]
use stores;
