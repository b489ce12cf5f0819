//! Qwen3-VL: Qwen3 with M-RoPE, dense or with experts, and a tower that sees a picture whole, in its own shape.

use super::{
    Classes, Family,
    layer_kinds::WindowSchema,
    llama,
    mixture::{MixtureSchema, USUAL_LAYOUTS},
    qwen3, qwen3_moe,
    reader::{MAX_COUNT, MAX_WIDTH, Reader, Schema, Shape},
    vision::{self, MAX_SIDE},
};
use crate::{
    Error,
    config::{
        Connector, ExpertLayout, ExpertNames, Filter, Markup, MlpSpec, ModelConfig, Preprocessing, Projections,
        RopeSchema, Sizing, Task, TowerNames, TowerSpec, VisionSpec,
    },
    json::Settings,
};

pub const DENSE: Family = Family {
    name: "Qwen3Vl",
    classes: Classes::Decoder(&[("Qwen3VLForConditionalGeneration", "qwen3_vl")]),
    read: read_dense,
};

pub const MIXTURE: Family = Family {
    name: "Qwen3VlMoe",
    classes: Classes::Decoder(&[("Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe")]),
    read: read_mixture,
};

const SCHEMA: Schema = Schema {
    context: 128_000,
    rope: Some(RopeSchema { theta: 500_000.0, ..RopeSchema::USUAL }),
    windows: WindowSchema::NONE,
    ..qwen3::SCHEMA
};

const EXPERTS: MixtureSchema = MixtureSchema {
    count: ("num_experts", Some(60)),
    chosen: ("num_experts_per_tok", Some(4)),
    width: Some(("moe_intermediate_size", Some(1408))),
    layouts: &[
        ExpertLayout {
            router: "mlp.gate",
            experts: ExpertNames::StackedTransposed("mlp.experts.gate_up_proj", "mlp.experts.down_proj"),
        },
        USUAL_LAYOUTS[0],
        USUAL_LAYOUTS[1],
    ],
};

const ROOTS: &[&str] = &["model.visual.", "visual.", "model.language_model.visual."];
const NAMES: TowerNames = TowerNames {
    roots: ROOTS,
    connector_roots: ROOTS,
    patches: "patch_embed.proj",
    positions: "pos_embed",
    final_norm: "merger.norm",
    layers: "blocks",
    norms: ["norm1", "norm2"],
    qkv: Projections::Fused("attn.qkv"),
    output: "attn.proj",
    mlp: ["mlp.linear_fc1", "mlp.linear_fc2"],
};

const MARKUP: Markup = Markup { placeholder: "<|image_pad|>", token: "<|image_pad|>", whole: ["", ""], tile: "" };
const CLIP_COLOURS: [[f64; 3]; 2] = [[0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]];

/// What transformers takes for the settings in which the families with this tower differ.
pub struct Defaults {
    pub token: u32,
    pub mrope_section: [usize; 3],
    /// `None` where the family has none, whatever its config says.
    pub deepstack: Option<&'static [usize]>,
}

const DEFAULTS: Defaults = Defaults { token: 151_655, mrope_section: [24, 20, 20], deepstack: Some(&[8, 16, 24]) };

fn read_dense(config: &Reader<'_>) -> Result<ModelConfig, Error> {
    let shape = config.shape(&SCHEMA)?;
    model(config, &shape, |_| MlpSpec::Dense(llama::mlp(&shape)))
}

fn read_mixture(config: &Reader<'_>) -> Result<ModelConfig, Error> {
    let shape = config.shape(&Schema { kv_heads: Some(16), head_dim: None, ..SCHEMA })?;
    let mlps = qwen3_moe::mlps(config, &shape, EXPERTS.read(config, &shape)?)?;
    model(config, &shape, |index| mlps[index])
}

fn model(config: &Reader<'_>, shape: &Shape, mlp: impl Fn(usize) -> MlpSpec) -> Result<ModelConfig, Error> {
    let layers = shape.layers_with(qwen3::attention(config, shape)?, mlp, llama::residuals(shape));
    let model = config.model(shape, llama::NAMES, layers, Task::Generate(llama::decoder(shape)))?;
    with_tower(config, model.skipping(["visual."]), &DEFAULTS)
}

pub fn with_tower(config: &Reader<'_>, model: ModelConfig, defaults: &Defaults) -> Result<ModelConfig, Error> {
    let vision = vision::read(config, model.vocab_size, |tower, processor| {
        let tower = read_tower([tower, processor], defaults)?;
        if tower.deepstack().len() >= model.layers.len() {
            return Err(config.invalid("deepstack_visual_indexes must be fewer than the decoder's layers".into()));
        }
        let mut section = None;
        for key in ["rope_scaling", "rope_parameters"] {
            section = section.or(config.nested(key)?.map(|rope| rope.get("mrope_section")).transpose()?.flatten());
        }
        let [_, rows, columns] = section.unwrap_or(defaults.mrope_section).map(|pairs| pairs.min(MAX_COUNT));
        let preprocessing = Preprocessing {
            sizing: area(processor)?,
            filter: vision::filter(processor, Filter::Bicubic)?,
            token_pixels: tower.patch_size * tower.merge,
            token: config.get("image_token_id")?.unwrap_or(defaults.token),
            markup: MARKUP,
        };
        Ok(VisionSpec { preprocessing, tower, bidirectional: false, mrope_section: Some([rows, columns]) })
    })?;
    Ok(ModelConfig { vision, ..model })
}

fn area(processor: Settings<'_>) -> Result<Sizing, Error> {
    let bound = |key, in_size, default| {
        let usual = vision::edge(processor, ["size", in_size], MAX_SIDE.pow(2), default)?;
        processor.size(key, MAX_SIDE.pow(2), Some(usual))
    };
    let (least, most) =
        (bound("min_pixels", "shortest_edge", 56 * 56)?, bound("max_pixels", "longest_edge", 1_003_520)?);
    Ok(Sizing::Area { least, most })
}

fn read_tower([tower, processor]: [Settings<'_>; 2], defaults: &Defaults) -> Result<TowerSpec, Error> {
    let [hidden_size, heads] = vision::width_and_heads(tower, "num_heads", [1152, 16])?;
    let layers = tower.size("depth", MAX_COUNT, Some(27))?;
    let deepstack = match defaults.deepstack {
        Some(usual) => tower.get("deepstack_visual_indexes")?.unwrap_or_else(|| usual.to_vec()),
        None => Vec::new(),
    };
    if !deepstack.iter().chain([&layers]).is_sorted_by(|a, b| a < b) {
        return Err(tower.invalid(format!("deepstack_visual_indexes must rise, and stay below depth ({layers})")));
    }
    let rope_theta = tower.nested("rope_parameters")?.map(|rope| rope.positive("rope_theta")).transpose()?.flatten();
    Ok(TowerSpec {
        normalization: vision::normalization(processor, CLIP_COLOURS)?,
        patch_size: tower.size("patch_size", MAX_COUNT, Some(16))?,
        frames: Some(tower.size("temporal_patch_size", MAX_COUNT, Some(2))?),
        position_side: tower.size("num_position_embeddings", MAX_WIDTH, Some(2304))?.isqrt(),
        rope_theta: rope_theta.or(Some(10_000.0)),
        intermediate_size: tower.size("intermediate_size", MAX_WIDTH, Some(4304))?,
        activation: vision::activation(tower)?,
        epsilon: 1e-6,
        merge: tower.size("spatial_merge_size", 16, Some(2))?,
        connector: Connector::Mlp {
            path: "merger",
            modules: ["linear_fc1", "linear_fc2"],
            deepstack_path: "deepstack_merger_list",
            deepstack,
        },
        names: NAMES,
        hidden_size,
        layers,
        heads,
    })
}
