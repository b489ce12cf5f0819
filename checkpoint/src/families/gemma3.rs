//! Gemma 3: five windowed layers to a full one, each kind with its own RoPE, and norms on both sides of each branch.

use serde_json::{Value, json};

use super::{
    Classes, Family,
    layer_kinds::{LayerKind, Pattern, WindowSchema},
    llama, qwen3,
    reader::{Keys, MAX_WIDTH, Reader, Schema, Shape},
    vision::{self, MAX_SIDE, Siglip},
};
use crate::{
    Error,
    config::{
        Activation, AttentionSpec, Connector, DecoderSpec, Filter, Markup, MixerSpec, ModelConfig, NormKind,
        Preprocessing, ResidualSpec, Rope, RopeSchema, Sizing, Task, VisionSpec,
    },
    json::{Object, Settings},
};

pub const FAMILY: Family = Family {
    name: "Gemma3",
    classes: Classes::Decoder(&[("Gemma3ForCausalLM", "gemma3_text"), ("Gemma3ForConditionalGeneration", "gemma3")]),
    read,
};

pub const WINDOWS: WindowSchema = WindowSchema {
    size: Some(4096),
    pattern: Some(Pattern { other: LayerKind::Sliding, period: 6, key: Some("sliding_window_pattern") }),
    ..WindowSchema::EVERY_LAYER
};

pub const SCHEMA: Schema = Schema {
    keys: Keys { activation: "hidden_activation", ..Keys::USUAL },
    vocab: Some(262_208),
    heads: Some(8),
    kv_heads: Some(4),
    head_dim: Some(256),
    context: 131_072,
    tie_word_embeddings: true,
    norm: NormKind::RmsPlusOne,
    activation: Activation::GatedGeluTanh,
    rope: None,
    windows: WINDOWS,
    fixed_switches: &[("use_bidirectional_attention", false, false)],
    ..llama::SCHEMA
};

const MARKUP: Markup = Markup {
    placeholder: "<start_of_image>",
    token: "<image_soft_token>",
    whole: ["\n\n<start_of_image>", "<end_of_image>\n\n"],
    tile: "",
};

fn read(config: &Reader<'_>) -> Result<ModelConfig, Error> {
    let shape = config.shape(&SCHEMA)?;
    if let Some(cap) = config.raw("attn_logit_softcapping") {
        config.refuse(format!("attn_logit_softcapping {cap} is not supported; only null is"));
    }
    let scale = Some(config.positive("query_pre_attn_scalar")?.unwrap_or(256.0).powf(-0.5) as f32);
    let attention = AttentionSpec { scale, ..qwen3::attention(config, &shape)? };
    let mut layers = shape.layers(attention, llama::mlp(&shape), residuals(&shape));
    let [sliding, full] = [rope(config, &shape, LayerKind::Sliding)?, rope(config, &shape, LayerKind::Full)?];
    for (layer, &kind) in layers.iter_mut().zip(&shape.kinds) {
        if let MixerSpec::Attention(attention) = &mut layer.mixer {
            attention.rope = if kind == LayerKind::Full { full.clone() } else { sliding.clone() };
        }
    }
    let model = config.model(&shape, llama::NAMES, layers, Task::Generate(decoder(config, &shape)?))?;
    let vision = vision::read(config, shape.vocab_size, |tower, processor| pictures(config, tower, processor))?;
    Ok(ModelConfig { vision, ..model.skipping(["vision_tower.", "multi_modal_projector."]) })
}

fn pictures(config: &Reader<'_>, tower: Settings<'_>, processor: Settings<'_>) -> Result<VisionSpec, Error> {
    vision::require(processor, "do_pan_and_scan", false)?;
    let side = vision::edge(processor, ["size", "height"], MAX_SIDE, 224)?;
    let tokens = config.size("mm_tokens_per_image", MAX_WIDTH, Some(256))?;
    let siglip = Siglip {
        width_and_heads: [768, 12],
        patch_size: 16,
        side,
        roots: [
            &["vision_tower.vision_model.", "vision_tower.", "model.vision_tower.vision_model.", "model.vision_tower."],
            &["multi_modal_projector.", "model.multi_modal_projector."],
        ],
        connector: Connector::Mean { norm: "mm_soft_emb_norm", matrix: "mm_input_projection_weight" },
    };
    let tower = siglip.read([tower, processor], |patches| patches / tokens.isqrt())?;
    let preprocessing = Preprocessing {
        sizing: Sizing::Square(side),
        filter: vision::filter(processor, Filter::Bilinear)?,
        token_pixels: tower.patch_size * tower.merge,
        token: config.get("image_token_index")?.or(config.get("image_token_id")?).unwrap_or(262_144),
        markup: MARKUP,
    };
    Ok(VisionSpec { preprocessing, tower, bidirectional: true, mrope_section: None })
}

fn rope(config: &Reader<'_>, shape: &Shape, kind: LayerKind) -> Result<Rope, Error> {
    let (key, theta) = if kind == LayerKind::Full { ("rope_theta", 1e6) } else { ("rope_local_base_freq", 1e4) };
    let mut settings = rope_settings(config, kind, json!({}))?;
    if kind == LayerKind::Full {
        settings.extend(config.raw("rope_scaling").map(|scaling| ("rope_scaling".to_owned(), scaling.clone())));
    }
    let schema = RopeSchema { theta: config.positive(key)?.unwrap_or(theta), ..RopeSchema::USUAL };
    config.rope(&settings, &schema, shape.head_dim, shape.context)
}

/// A config whose only `rope_parameters` are those of one kind of layer.
pub fn rope_settings(config: &Reader<'_>, kind: LayerKind, default: Value) -> Result<Object, Error> {
    let given = config.nested("rope_parameters")?.and_then(|by_kind| by_kind.raw(kind.name()));
    Ok(Object::from_iter([("rope_parameters".to_owned(), given.cloned().unwrap_or(default))]))
}

pub fn residuals(shape: &Shape) -> [ResidualSpec; 2] {
    [["input_layernorm", "post_attention_layernorm"], ["pre_feedforward_layernorm", "post_feedforward_layernorm"]].map(
        |[before, after]| ResidualSpec { norm: shape.norm(before), output_norm: Some(shape.norm(after)), scale: 1.0 },
    )
}

pub fn decoder(config: &Reader<'_>, shape: &Shape) -> Result<DecoderSpec, Error> {
    let logit_cap = config.positive("final_logit_softcapping")?.map(|cap| cap as f32);
    Ok(DecoderSpec { embedding_scale: (shape.hidden_size as f32).sqrt(), logit_cap, ..llama::decoder(shape) })
}
