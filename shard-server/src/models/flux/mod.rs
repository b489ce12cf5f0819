//! FLUX.1: text encoders turn a prompt into states, a transformer denoises a latent by them, and a VAE decodes it.
//!
//! T5 and the transformer are divided among the ranks by heads and MLP columns. CLIP and the VAE are small, and are
//! whole on rank 0. What passes from one part to the next, and from step to step, is on the host.

mod noise;
mod schedule;
mod text_encoder;
mod transformer;
mod vae;

pub use noise::noise;
pub use schedule::sigmas;
use shardfleet_backend::{ImageOperations, Operations, Tensors};
use shardfleet_checkpoint::{ImageSpec, ModelConfig, Slice};
pub use text_encoder::{EncodedText, TextEncoders};
pub use transformer::{Conditioning, Transformer};
pub use vae::Vae;

use crate::{Budgets, Failure, loader::PipelineBuilder};

/// What a pipeline needs of a device.
pub trait PipelineOperations: Operations + ImageOperations {}

impl<B: Operations + ImageOperations> PipelineOperations for B {}

/// An image's size in tokens of the latent.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    pub columns: usize,
    pub rows: usize,
}

impl Grid {
    pub fn tokens(self) -> usize {
        self.columns * self.rows
    }
}

/// One rank's part of a pipeline, and the largest request that it sets memory aside for.
#[derive(Clone, Copy)]
pub struct Layout<'a> {
    pub config: &'a ModelConfig,
    pub spec: &'a ImageSpec,
    pub slice: &'a Slice,
    pub text_tokens: usize,
    pub image_tokens: usize,
}

impl<'a> Layout<'a> {
    /// `config` must be a pipeline's.
    pub fn of(config: &'a ModelConfig, slice: &'a Slice, budgets: &Budgets) -> Self {
        let spec = config.image().expect("the model is a pipeline");
        Self { config, spec, slice, text_tokens: budgets.max_input_tokens, image_tokens: budgets.image_tokens() }
    }
}

/// What one rank has on its device.
pub struct Pipeline<B: Tensors> {
    /// Absent where they are on the host, beside a GPU.
    pub text_encoders: Option<TextEncoders<B>>,
    pub transformer: Transformer<B>,
    /// On rank 0.
    pub vae: Option<Vae<B>>,
}

impl<B: Tensors> Pipeline<B> {
    /// `band_values` is the back end's.
    pub fn build(
        builder: &mut impl PipelineBuilder<B>,
        layout: Layout<'_>,
        with_text_encoders: bool,
        band_values: usize,
    ) -> Result<Self, Failure> {
        Ok(Self {
            text_encoders: with_text_encoders.then(|| TextEncoders::build(builder, layout)).transpose()?,
            transformer: Transformer::build(builder, layout)?,
            vae: (layout.slice.rank() == 0).then(|| Vae::build(builder, layout, band_values)).transpose()?,
        })
    }
}
