//! Whether a checkpoint has the tensors that its config calls for, found without loading them.

use std::path::Path;

use shardfleet_checkpoint::{DType, ModelConfig, Slice, Task};

use crate::{
    Failure,
    assignment::PictureRoom,
    loader::{Checker, NoDevice, PipelineLoader},
    models::{
        Decoder, Encoder, Tower,
        flux::{Layout, Pipeline},
    },
};

/// Fails as a shard would while loading, short of what only the weights' values or a device can show.
pub fn check_weights(dir: &Path, config: &ModelConfig) -> Result<(), Failure> {
    let (mut checker, whole) = (Checker::new(dir, config)?, Slice::of(config, 0, 1)?);
    match &config.task {
        Task::Generate(spec) => Decoder::build(&mut checker, config, spec, &whole).map(drop),
        Task::Encode(spec) => Encoder::build(&mut checker, config, spec, &whole).map(drop),
        Task::Image(spec) => {
            let mut slice = whole;
            // No table need be copied to see its shape.
            slice.vocab = 0..1;
            let layout = Layout { config, spec, slice: &slice, text_tokens: 1, image_tokens: 1 };
            return Pipeline::build(&mut PipelineLoader::new(NoDevice, dir, DType::F32), layout, true, 1).map(drop);
        }
    }?;
    if let Some(spec) = config.vision() {
        let (mut loader, least) =
            (PipelineLoader::of_tower(NoDevice, dir, config, DType::F32)?, PictureRoom { tile: 1, rows: 1 });
        Tower::build(&mut loader, &spec.tower, config.hidden_size, least)?;
    }
    checker.check_unread()
}
