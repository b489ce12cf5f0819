//! ModernBERT: norms before each branch, RoPE, a gated MLP, and two layers with a window to each full one.

use serde_json::json;

use super::{
    Classes, Family, bert, gemma3,
    layer_kinds::LayerKind,
    reader::{Keys, MAX_COUNT, MAX_WIDTH, Reader, Schema, Shape},
};
use crate::{
    Error,
    config::{
        Activation, AttentionSpec, DenseMlpSpec, EncoderNames, EncoderSpec, HeadNames, MaskHead, MixerSpec,
        ModelConfig, ModelNames, NormKind, Pooling, Projections, Rope, RopeSchema, Task, Transform,
    },
};

pub const FAMILY: Family =
    Family { name: "ModernBert", classes: Classes::Encoder(&[("ModernBert", "modernbert")]), read };

const SCHEMA: Schema = Schema {
    keys: Keys { epsilon: "norm_eps", activation: "hidden_activation", ..bert::SCHEMA.keys },
    context: 8192,
    epsilon: 1e-5,
    activation: Activation::GatedGelu,
    fixed_switches: &[("is_causal", false, false)],
    ..bert::SCHEMA
};

const NAMES: ModelNames = ModelNames {
    prefix: "model.",
    embedding: "model.embeddings.tok_embeddings",
    positions: None,
    layers: "model.layers",
    transposed: false,
};

fn read(config: &Reader<'_>) -> Result<ModelConfig, Error> {
    let norm = if config.switch("norm_bias", false)? { NormKind::Layer } else { NormKind::LayerWithoutBias };
    let mut shape = config.shape(&Schema { norm, ..SCHEMA })?;
    if config.raw("layer_types").is_none() {
        let period = config.size("global_attn_every_n_layers", MAX_COUNT, Some(3))?;
        for (index, kind) in shape.kinds.iter_mut().enumerate() {
            *kind = if index.is_multiple_of(period) { LayerKind::Full } else { LayerKind::Sliding };
        }
    }
    // Half of it lies to each side of a token.
    shape.window = Some(config.size("local_attention", MAX_WIDTH, Some(128))? / 2 + 1);

    let bias = config.switch("attention_bias", false)?;
    let attention = AttentionSpec {
        qkv_bias: bias,
        output_bias: bias,
        ..shape.attention(Projections::Fused("attn.Wqkv"), "attn.Wo")
    };
    let mlp =
        DenseMlpSpec { bias: config.switch("mlp_bias", false)?, ..shape.mlp(Projections::Fused("mlp.Wi"), "mlp.Wo") };
    let mut layers = shape.layers(attention, mlp, shape.residuals(["attn_norm", "mlp_norm"]));
    for (layer, &kind) in layers.iter_mut().zip(&shape.kinds) {
        if let MixerSpec::Attention(attention) = &mut layer.mixer {
            attention.rope = rope(config, &shape, kind)?;
        }
    }
    let encoder = EncoderSpec::read(**config, config.dir, names(config, &shape)?, shape.context)?;
    config.model(&shape, NAMES, layers, Task::Encode(encoder.into()))
}

fn rope(config: &Reader<'_>, shape: &Shape, kind: LayerKind) -> Result<Rope, Error> {
    let (key, theta) = if kind == LayerKind::Full { ("global_rope_theta", 1.6e5) } else { ("local_rope_theta", 1e4) };
    let mut settings = gemma3::rope_settings(config, kind, json!({}))?;
    settings.extend(config.raw("rope_scaling").map(|scaling| ("rope_scaling".to_owned(), scaling.clone())));
    let schema = RopeSchema { theta: config.positive(key)?.unwrap_or(theta), ..RopeSchema::USUAL };
    config.rope(&settings, &schema, shape.head_dim, shape.context)
}

fn names(config: &Reader<'_>, shape: &Shape) -> Result<EncoderNames, Error> {
    let unsupported = |key, name, known| config.unsupported(format!("{key} {name:?} is not supported; {known} are"));
    let activation = match config.get::<&str>("classifier_activation")? {
        None | Some("gelu") => Activation::Gelu,
        Some("silu") => Activation::Silu,
        Some(name) => return Err(unsupported("classifier_activation", name, "gelu and silu")),
    };
    let classifier_pooling = match config.get::<&str>("classifier_pooling")? {
        None | Some("cls") => Pooling::First,
        Some("mean") => Pooling::Mean,
        Some(name) => return Err(unsupported("classifier_pooling", name, "cls and mean")),
    };
    let bias = config.switch("classifier_bias", false)?;
    let transform = Transform { bias, activation, ..bert::transform(shape, ["head.dense", "head.norm"]) };
    let classifier = HeadNames { transform: Some(transform), output: "classifier", bias: true };
    let biases: &[&str] = if config.switch("decoder_bias", true)? { &["decoder"] } else { &[] };
    Ok(EncoderNames {
        final_norm: Some(shape.norm("model.final_norm")),
        token_classifier: classifier,
        classifier_pooling,
        ..bert::names(shape, "model.embeddings.norm", classifier, MaskHead { transform, output: "decoder", biases })
    })
}
