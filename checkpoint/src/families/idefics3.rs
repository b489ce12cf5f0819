//! Idefics3 and SmolVLM: Llama, with a SigLIP tower that sees a picture as a grid of tiles and then as a whole.

use super::{
    Classes, Family, llama,
    reader::{MAX_COUNT, Reader},
    vision::{self, MAX_SIDE, Siglip},
};
use crate::{
    Error,
    config::{Connector, Filter, Markup, ModelConfig, Preprocessing, Sizing, VisionSpec},
    json::Settings,
};

pub const FAMILY: Family = Family {
    name: "Idefics3",
    classes: Classes::Decoder(&[
        ("Idefics3ForConditionalGeneration", "idefics3"),
        ("SmolVLMForConditionalGeneration", "smolvlm"),
    ]),
    read,
};

const MARKUP: Markup = Markup {
    placeholder: "<image>",
    token: "<image>",
    whole: ["<fake_token_around_image><global-img>", "<fake_token_around_image>"],
    tile: "<fake_token_around_image><row_{row}_col_{column}>",
};

/// transformers scales no picture beyond this.
const LONGEST_EDGE: usize = 4096;

fn read(config: &Reader<'_>) -> Result<ModelConfig, Error> {
    let model = llama::read(config)?.skipping(["vision_model.", "connector."]);
    let vision = vision::read(config, model.vocab_size, |tower, processor| pictures(config, tower, processor))?;
    Ok(ModelConfig { vision, ..model })
}

fn pictures(config: &Reader<'_>, tower: Settings<'_>, processor: Settings<'_>) -> Result<VisionSpec, Error> {
    let tile = vision::edge(processor, ["max_image_size", "longest_edge"], MAX_SIDE, 364)?;
    let merge = config.size("scale_factor", MAX_COUNT, Some(2))?;
    let siglip = Siglip {
        width_and_heads: [1152, 16],
        patch_size: 32,
        side: tile,
        roots: [&["model.vision_model.", "vision_model."], &["model.connector.", "connector."]],
        connector: Connector::Linear("modality_projection.proj"),
    };
    let tower = siglip.read([tower, processor], |_| merge)?;
    let preprocessing = Preprocessing {
        sizing: Sizing::Grid {
            longest_edge: vision::edge(processor, ["size", "longest_edge"], LONGEST_EDGE, 4 * 364)?,
            split: processor.get("do_image_splitting")?.unwrap_or(true),
            tile,
        },
        filter: vision::filter(processor, Filter::Lanczos)?,
        token_pixels: tower.patch_size * merge,
        token: config.get("image_token_id")?.unwrap_or(128_257),
        markup: MARKUP,
    };
    Ok(VisionSpec { preprocessing, tower, bidirectional: false, mrope_section: None })
}
