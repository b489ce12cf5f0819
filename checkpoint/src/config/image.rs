//! A pipeline that makes images: two text encoders, a diffusion transformer, its schedule, and a VAE's decoder.

use super::Quantize;

#[derive(Clone, Debug, PartialEq)]
pub struct ImageSpec {
    pub clip: ClipSpec,
    pub t5: T5Spec,
    pub transformer: TransformerSpec,
    pub schedule: Shift,
    pub vae: VaeSpec,
    /// What T5 is rounded to, where a flag has set it apart from the transformer.
    pub t5_quantize: Option<Option<Quantize>>,
}

/// What the two text encoders have in common.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TextEncoderShape {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub layers: usize,
    pub heads: usize,
    pub head_dim: usize,
    pub epsilon: f32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ClipSpec {
    pub shape: TextEncoderShape,
    pub positions: usize,
    /// The token whose state stands for the text. With none, it is the text's highest.
    pub end_token: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct T5Spec {
    pub shape: TextEncoderShape,
    /// Distances between tokens share a bias in so many buckets, which end at `max_distance`.
    pub buckets: usize,
    pub max_distance: usize,
    pub pad_token: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TransformerSpec {
    pub double_blocks: usize,
    pub single_blocks: usize,
    pub heads: usize,
    pub head_dim: usize,
    /// The columns of a head that RoPE turns by nothing, by a token's row, and by its column.
    pub rope_axes: [usize; 3],
    /// Whether the guidance scale is one of its inputs, as in FLUX.1-dev.
    pub guidance: bool,
}

/// How far the schedule leans towards the noisy end.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shift {
    Fixed(f32),
    /// Its logarithm lies on the line through these two points, each a count of an image's tokens and a value.
    Dynamic([(usize, f32); 2]),
}

#[derive(Clone, Debug, PartialEq)]
pub struct VaeSpec {
    pub latent_channels: usize,
    /// In the decoder's order. The image doubles in size between each two.
    pub widths: Vec<usize>,
    /// For each width.
    pub residual_blocks: usize,
    pub norm_groups: usize,
    /// It decodes `latent / scale + shift`.
    pub scale: f32,
    pub shift: f32,
}

impl ImageSpec {
    /// The most of T5's tokens that FLUX.1 was trained with.
    pub const TEXT_TOKENS: usize = 512;

    /// The side of the square of pixels that is one token.
    pub fn token_pixels(&self) -> usize {
        1 << self.vae.widths.len()
    }

    /// The values in a token of the latent, which is two by two of its pixels.
    pub fn token_values(&self) -> usize {
        4 * self.vae.latent_channels
    }
}

impl TransformerSpec {
    pub fn hidden_size(&self) -> usize {
        self.heads * self.head_dim
    }

    pub fn intermediate_size(&self) -> usize {
        4 * self.hidden_size()
    }
}
