//! Plain arrays, for every other processor. The compiler vectorises what it can.

use std::array::from_fn;

use shardfleet_backend::{fp4, fp8};

use super::{Simd, exp2_in_parts};

const LANES: usize = 8;
type Floats = [f32; LANES];
type Ints = [i32; LANES];
type Pairs = [i16; 2 * LANES];

#[derive(Clone, Copy, Debug)]
pub struct Portable;

#[inline(always)]
fn zip(a: Floats, b: Floats, operation: impl Fn(f32, f32) -> f32) -> Floats {
    from_fn(|lane| operation(a[lane], b[lane]))
}

#[inline(always)]
fn joined(pairs: Pairs) -> Ints {
    // SAFETY: both types are plain integers, and of one size.
    unsafe { std::mem::transmute::<Pairs, Ints>(pairs) }
}

/// Rounds by pushing the fraction off the end of the mantissa; baseline x86-64 has no instruction for it.
#[inline(always)]
fn nearest(x: f32) -> f32 {
    const SHIFT: f32 = 12_582_912.0;
    (x + SHIFT) - SHIFT
}

impl Simd for Portable {
    const LANES: usize = LANES;
    const TILE_ROWS: usize = 2;
    const REGISTERS: usize = 8;
    type Floats = Floats;
    type Ints = Ints;

    #[inline(never)]
    fn enable<T>(self, body: impl FnOnce() -> T) -> T {
        body()
    }

    #[inline(always)]
    unsafe fn read(self, from: *const f32) -> Floats {
        // SAFETY: the caller vouches for the pointer.
        unsafe { from.cast::<Floats>().read() }
    }

    #[inline(always)]
    unsafe fn read_fp8(self, from: *const u8) -> Floats {
        // SAFETY: the caller vouches for the pointer, and the halves are as many.
        unsafe { self.read_f16(from.cast::<[u8; LANES]>().read().map(fp8::to_f16_bits).as_ptr()) }
    }

    #[inline(always)]
    unsafe fn read_f16(self, from: *const u16) -> Floats {
        // SAFETY: the caller vouches for the pointer.
        let halves = unsafe { from.cast::<[u16; LANES]>().read() };
        // Moving the bits and then rescaling the exponent has no branch, and is exact for every finite value.
        let rescale = f32::from_bits((127 + 112) << 23);
        halves.map(u32::from).map(|bits| f32::from_bits((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * rescale)
    }

    #[inline(always)]
    unsafe fn read_pairs(self, from: *const i16) -> Ints {
        // SAFETY: the caller vouches for the pointer.
        unsafe { from.cast::<Ints>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn read_bytes(self, from: *const u8) -> Ints {
        // SAFETY: the caller vouches for the pointer.
        joined(unsafe { from.cast::<[u8; 2 * LANES]>().read() }.map(i16::from))
    }

    #[inline(always)]
    unsafe fn splat_pair(self, from: *const i16) -> Ints {
        // SAFETY: the caller vouches for the pointer.
        [unsafe { from.cast::<i32>().read_unaligned() }; LANES]
    }

    #[inline(always)]
    fn store(self, x: Floats, to: &mut [f32]) {
        to[..LANES].copy_from_slice(&x);
    }

    #[inline(always)]
    fn store_i16(self, x: Floats, to: &mut [i16]) {
        to[..LANES].copy_from_slice(&x.map(|x| nearest(x) as i16));
    }

    #[inline(always)]
    fn store_i8(self, x: Floats, to: &mut [i8]) {
        to[..LANES].copy_from_slice(&x.map(|x| x as i8));
    }

    #[inline(always)]
    fn splat(self, x: f32) -> Floats {
        [x; LANES]
    }

    #[inline(always)]
    fn add(self, a: Floats, b: Floats) -> Floats {
        zip(a, b, |a, b| a + b)
    }

    #[inline(always)]
    fn sub(self, a: Floats, b: Floats) -> Floats {
        zip(a, b, |a, b| a - b)
    }

    #[inline(always)]
    fn mul(self, a: Floats, b: Floats) -> Floats {
        zip(a, b, |a, b| a * b)
    }

    #[inline(always)]
    fn div(self, a: Floats, b: Floats) -> Floats {
        zip(a, b, |a, b| a / b)
    }

    /// Not fused: without the instruction, a fused multiply-add is a slow library call.
    #[inline(always)]
    fn mul_add(self, a: Floats, b: Floats, c: Floats) -> Floats {
        self.add(self.mul(a, b), c)
    }

    #[inline(always)]
    fn max(self, a: Floats, b: Floats) -> Floats {
        zip(a, b, |a, b| if a > b { a } else { b })
    }

    #[inline(always)]
    fn min(self, a: Floats, b: Floats) -> Floats {
        zip(a, b, |a, b| if a < b { a } else { b })
    }

    #[inline(always)]
    fn round(self, x: Floats) -> Floats {
        x.map(nearest)
    }

    #[inline(always)]
    fn exp2(self, x: Floats) -> Floats {
        let (factor, exponent) = exp2_in_parts(self, x);
        self.mul(factor, exponent.map(|exponent| f32::from_bits(((exponent as i32 + 127) as u32) << 23)))
    }

    #[inline(always)]
    fn abs(self, x: Floats) -> Floats {
        x.map(f32::abs)
    }

    #[inline(always)]
    fn sub_pairs(self, a: Ints, b: Ints) -> Ints {
        // SAFETY: both types are plain integers, and of one size.
        let [a, b] = unsafe { std::mem::transmute::<[Ints; 2], [Pairs; 2]>([a, b]) };
        joined(from_fn(|index| a[index].wrapping_sub(b[index])))
    }

    #[inline(always)]
    fn double_low(self, x: Ints) -> Ints {
        x.map(|x| x | x << 16)
    }

    #[inline(always)]
    fn sum(self, x: Floats) -> f32 {
        x.iter().sum()
    }

    #[inline(always)]
    fn largest(self, x: Floats) -> f32 {
        x.into_iter().fold(f32::NEG_INFINITY, f32::max)
    }

    #[inline(always)]
    fn zero_ints(self) -> Ints {
        [0; LANES]
    }

    #[inline(always)]
    fn dot_pairs(self, sum: Ints, a: Ints, b: Ints) -> Ints {
        // SAFETY: both types are plain integers, and of one size.
        let [a, b] = unsafe { std::mem::transmute::<[Ints; 2], [Pairs; 2]>([a, b]) };
        let products: [i32; 2 * LANES] = from_fn(|index| i32::from(a[index]) * i32::from(b[index]));
        from_fn(|lane| sum[lane].wrapping_add(products[2 * lane].wrapping_add(products[2 * lane + 1])))
    }

    #[inline(always)]
    fn dot_bytes(self, sum: Ints, codes: Ints, inputs: Ints) -> Ints {
        // SAFETY: both types are plain integers, and of one size.
        let [codes, inputs] = unsafe { std::mem::transmute::<[Ints; 2], [Pairs; 2]>([codes, inputs]) };
        let pairs: Pairs = from_fn(|index| {
            let (code, input) = (codes[index], inputs[index]);
            ((code & 0xff) * (input << 8 >> 8)).wrapping_add((code >> 8 & 0xff) * (input >> 8))
        });
        from_fn(|lane| sum[lane].wrapping_add(i32::from(pairs[2 * lane]) + i32::from(pairs[2 * lane + 1])))
    }

    #[inline(always)]
    fn dot_nibbles(self, codes: &[Ints; 8], inputs: &[Ints; 8]) -> Ints {
        let mut sum = self.zero_ints();
        for quad in 0..8 {
            sum = self.dot_bytes(sum, codes[quad], inputs[quad]);
        }
        sum
    }

    #[inline(always)]
    fn swap_lanes(self, x: Floats, distance: usize) -> Floats {
        from_fn(|lane| x[lane ^ distance])
    }

    #[inline(always)]
    fn mask(self, x: Ints, bits: u32) -> Ints {
        x.map(|x| x & bits as i32)
    }

    #[inline(always)]
    fn shift_nibble(self, x: Ints) -> Ints {
        x.map(|x| (x as u32 >> 4) as i32)
    }

    #[inline(always)]
    fn reinterpret(self, x: Ints) -> Floats {
        x.map(|x| f32::from_bits(x as u32))
    }

    #[inline(always)]
    fn fp4(self, x: Ints) -> Floats {
        self.reinterpret(x).map(|lane| fp4::VALUES[lane.to_bits() as usize & 15])
    }

    #[inline(always)]
    fn to_floats(self, x: Ints) -> Floats {
        x.map(|x| x as f32)
    }
}
