//! The operations of a model that makes images.
//!
//! Such a model works on one image at a time and keeps no KV cache. So it says itself how many rows the operations of
//! [`crate::Operations`] work on, and it may wait for the device in the middle of a step.

use std::ops::Range;

use crate::{Norm, Result, Tensors};

/// The rows that [`ImageOperations::channel_moments`] writes.
pub const MOMENT_PARTS: usize = 128;

pub trait ImageOperations: Tensors {
    /// How many values of [`Self::patches`] it best makes at a time.
    const BAND_VALUES: usize;

    /// Makes ready to attend over up to `rows`, with heads of this size.
    fn prepare_attention(&mut self, rows: usize, head_dim: usize) -> Result<()>;
    /// Room for a [`FeatureMap`].
    fn zeros(&mut self, len: usize) -> Result<Self::Vector>;

    /// Has the operations that follow work on the first `rows` of `buffer`, and of what they make from it.
    fn select_rows(&mut self, buffer: &mut Self::Buffer, rows: usize);
    /// Fills the first rows of `out`, and selects them.
    fn write_rows(&mut self, values: &[f32], out: &mut Self::Buffer) -> Result<()>;
    /// Waits for the device, and appends the selected rows of `sums` to `out`.
    fn read_rows(&mut self, sums: &Self::Buffer, out: &mut Vec<f32>) -> Result<()>;
    /// Copies `rows` to those of `out` from `first` on, and selects the rows of `out` up to the last of them.
    fn copy_rows(
        &mut self,
        input: &Self::Buffer,
        rows: Range<usize>,
        out: &mut Self::Buffer,
        first: usize,
    ) -> Result<()>;

    /// Writes `layer_norm(sums) * (1 + scale) + shift`. The norm has no weights of its own.
    fn modulated_norm(
        &mut self,
        sums: &Self::Buffer,
        shift_and_scale: [Factors<'_, Self::Buffer>; 2],
        epsilon: f32,
        out: &mut Self::Buffer,
    ) -> Result<()>;
    /// Adds `gate * delta` to `sums`.
    fn add_gated(
        &mut self,
        sums: &mut Self::Buffer,
        delta: &Self::Buffer,
        gate: Factors<'_, Self::Buffer>,
    ) -> Result<()>;
    /// Gives the queries and keys of `qkv`, `[rows, 3, heads, head_dim]`, their RMS norms. Then it turns each pair of
    /// neighbouring columns by the cosine and sine that `turns`, `[rows, head_dim]`, has in the same place.
    fn norm_and_rotate(
        &mut self,
        qkv: &mut Self::Buffer,
        head_dim: usize,
        norms: &[Norm<Self::Vector>; 2],
        turns: Option<&Self::Buffer>,
    ) -> Result<()>;
    /// Attention of every row of `qkv`, `[rows, 3, heads, head_dim]`, over every row.
    fn attend_all(
        &mut self,
        qkv: &Self::Buffer,
        attention: &FullAttention<'_, Self::Vector>,
        out: &mut Self::Buffer,
    ) -> Result<()>;

    /// Writes `[MOMENT_PARTS, 2, channels]`: for each part of the pixels, the sums of their values and of their squares.
    fn channel_moments(&mut self, map: (&Self::Vector, FeatureMap), out: &mut Self::Buffer) -> Result<()>;
    /// Writes and selects a row for each of a convolution's output `pixels`: all that it reads, as `[y, x, channel]`.
    fn patches(
        &mut self,
        map: (&Self::Vector, FeatureMap),
        window: &Window<'_, Self::Buffer>,
        pixels: Range<usize>,
        out: &mut Self::Buffer,
    ) -> Result<()>;
    /// Writes each selected row of `sums` to a pixel of `map`, which has as many channels as they have columns.
    fn place(
        &mut self,
        sums: &Self::Buffer,
        placement: &Placement<'_, Self::Vector>,
        map: &mut Self::Vector,
    ) -> Result<()>;
}

/// A factor for each column of some buffer: the part of this index of a single row of sums.
pub struct Factors<'a, B>(pub &'a B, pub usize);

pub struct FullAttention<'a, V> {
    pub head_dim: usize,
    /// Multiplies the scores.
    pub scale: f32,
    /// `[heads, 2 * reach + 1]`, and the reach: what is then added to a score, by its key's row less its query's.
    pub bias: Option<(&'a V, usize)>,
}

/// The shape of values that lie `[height, width, channels]` at the start of a vector.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FeatureMap {
    pub width: usize,
    pub height: usize,
    pub channels: usize,
}

impl FeatureMap {
    pub fn pixels(self) -> usize {
        self.width * self.height
    }

    pub fn values(self) -> usize {
        self.pixels() * self.channels
    }
}

/// How a convolution sees its input. Outside the map it sees zeros.
pub struct Window<'a, B> {
    /// 1 or 3 pixels.
    pub size: usize,
    /// Whether each pixel first becomes two by two.
    pub doubled: bool,
    /// Two rows of sums: what multiplies each channel, and what is then added to it.
    pub affine: &'a B,
    /// Whether SiLU follows that.
    pub silu: bool,
}

/// A pixel becomes `row * factor + bias`, plus what it was if `accumulate`.
pub struct Placement<'a, V> {
    pub first_pixel: usize,
    pub factor: f32,
    pub bias: Option<&'a V>,
    pub accumulate: bool,
}
