//! The register tile that matrix products and attention share: a few rows by two vectors.

use super::simd::Simd;

pub type Tile<S, const ROWS: usize> = [[<S as Simd>::Floats; 2]; ROWS];

/// Adds `left(row, k) * right(k)` to each row for `k` in `0..depth`, in that order.
#[inline(always)]
pub fn accumulate<S: Simd, const ROWS: usize>(
    simd: S,
    tile: &mut Tile<S, ROWS>,
    depth: usize,
    left: impl Fn(usize, usize) -> f32,
    right: impl Fn(usize) -> [S::Floats; 2],
) {
    for k in 0..depth {
        let [low, high] = right(k);
        for row in 0..ROWS {
            let factor = simd.splat(left(row, k));
            tile[row] = [simd.mul_add(factor, low, tile[row][0]), simd.mul_add(factor, high, tile[row][1])];
        }
    }
}

/// Evaluates `$body` with the constant `$name` equal to `$rows`, so that the tile's loops unroll into registers.
///
/// Each count gets a function of its own: inlined into one, they take minutes to compile.
macro_rules! with_rows {
    ($simd:ident: $kind:ty, $rows:expr, |$name:ident| $body:expr) => {
        with_rows!($simd: $kind, $rows, at most <$kind>::TILE_ROWS, |$name| $body)
    };
    ($simd:ident: $kind:ty, $rows:expr, at most $most:expr, |$name:ident| $body:expr) => {
        with_rows!(@each $simd, $most, $rows, $name, $body, 1 2 3 4 5 6 7 8 9 10 11 12)
    };
    (@each $simd:ident, $most:expr, $rows:expr, $name:ident, $body:expr, $($count:literal)*) => {
        match $rows {
            $($count => {
                const $name: usize = $count;
                if const { $count <= $most } {
                    $simd.enable(#[inline(always)] || $body)
                } else {
                    unreachable!("a tile of {} rows", $count)
                }
            })*
            rows => unreachable!("a tile of {rows} rows"),
        }
    };
}
pub(super) use with_rows;

/// Part `index` of `0..total` cut into `parts` that differ by at most one.
#[inline(always)]
pub fn share(total: usize, parts: usize, index: usize) -> std::ops::Range<usize> {
    total * index / parts..total * (index + 1) / parts
}

/// Weights to ask for while a tile works: `step` bytes for each line of its panel.
#[derive(Clone, Copy)]
pub struct Prefetch {
    pub from: *const u8,
    pub step: usize,
}

impl Prefetch {
    /// For a line of two vectors.
    #[inline(always)]
    pub fn next_line<S: Simd>(&mut self, simd: S) {
        simd.prefetch(self.from);
        if S::LANES > 8 {
            simd.prefetch(self.from.wrapping_add(64));
        }
        self.from = self.from.wrapping_add(self.step);
    }
}

#[inline(always)]
pub fn add_scaled<S: Simd, const ROWS: usize>(
    simd: S,
    totals: &mut Tile<S, ROWS>,
    sums: &[[S::Ints; 2]; ROWS],
    row_scales: &[f32],
    output_scales: [S::Floats; 2],
) {
    for row in 0..ROWS {
        for half in 0..2 {
            let scale = simd.mul(output_scales[half], simd.splat(row_scales[row]));
            totals[row][half] = simd.mul_add(simd.to_floats(sums[row][half]), scale, totals[row][half]);
        }
    }
}
