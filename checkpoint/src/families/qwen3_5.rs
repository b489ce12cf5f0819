//! Qwen3.5 and the releases that reuse its classes: Qwen3-Next with its projections apart, dense or with experts.

use super::{
    Classes, Family, llama,
    mixture::MixtureSchema,
    qwen3_next,
    qwen3_vl::{self, Defaults},
    reader::{Reader, Schema},
};
use crate::{
    Error,
    config::{DeltaNetProjections, MlpSpec, ModelConfig},
};

pub const DENSE: Family = Family {
    name: "Qwen3_5",
    classes: Classes::Decoder(&[
        ("Qwen3_5ForCausalLM", "qwen3_5_text"),
        ("Qwen3_5ForConditionalGeneration", "qwen3_5"),
    ]),
    read: read_dense,
};

pub const MIXTURE: Family = Family {
    name: "Qwen3_5Moe",
    classes: Classes::Decoder(&[
        ("Qwen3_5MoeForCausalLM", "qwen3_5_moe_text"),
        ("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe"),
    ]),
    read: read_mixture,
};

const INPUT: DeltaNetProjections = DeltaNetProjections::Separate {
    qkv: "linear_attn.in_proj_qkv",
    z: "linear_attn.in_proj_z",
    b: "linear_attn.in_proj_b",
    a: "linear_attn.in_proj_a",
};

const EXPERTS: MixtureSchema = MixtureSchema {
    count: ("num_experts", Some(256)),
    chosen: ("num_experts_per_tok", Some(8)),
    ..qwen3_next::EXPERTS
};

const TOWER: Defaults = Defaults { token: 248_056, mrope_section: [11, 11, 10], deepstack: None };

fn read_dense(config: &Reader<'_>) -> Result<ModelConfig, Error> {
    let shape = config.shape(&Schema { kv_heads: Some(4), mlp_ratio: None, ..qwen3_next::SCHEMA })?;
    let model = qwen3_next::model(config, &shape, INPUT, |_| MlpSpec::Dense(llama::mlp(&shape)))?;
    qwen3_vl::with_tower(config, model, &TOWER)
}

fn read_mixture(config: &Reader<'_>) -> Result<ModelConfig, Error> {
    let shape = config.shape(&qwen3_next::SCHEMA)?;
    let experts = qwen3_next::experts(config, &shape, &EXPERTS)?;
    qwen3_vl::with_tower(config, qwen3_next::model(config, &shape, INPUT, |_| MlpSpec::Experts(experts))?, &TOWER)
}
