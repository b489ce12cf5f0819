//! GLM-4.5 and its successors: experts chosen by sigmoid within groups, a shared expert, and RoPE on half of each head.

use super::{
    Classes, Family, llama,
    mixture::{self, MixtureSchema},
    reader::{MAX_COUNT, Reader, Schema, Shape},
};
use crate::{
    Error,
    config::{AttentionSpec, DraftHeadSpec, ExpertsSpec, MlpSpec, ModelConfig, RopeSchema, RoutingSpec, Task},
};

pub const FAMILY: Family =
    Family { name: "Glm4Moe", classes: Classes::Decoder(&[("Glm4MoeForCausalLM", "glm4_moe")]), read };

const SCHEMA: Schema = Schema {
    kv_heads: Some(8),
    context: 131_072,
    epsilon: 1e-5,
    rope: Some(RopeSchema { partial_rotary_factor: Some(0.5), ..RopeSchema::USUAL }),
    ..llama::SCHEMA
};

const EXPERTS: MixtureSchema = MixtureSchema {
    count: ("n_routed_experts", Some(128)),
    chosen: ("num_experts_per_tok", Some(8)),
    width: Some(("moe_intermediate_size", Some(1408))),
    layouts: mixture::USUAL_LAYOUTS,
};

fn read(config: &Reader<'_>) -> Result<ModelConfig, Error> {
    let shape = config.shape(&SCHEMA)?;
    let qk_norms = [shape.norm("self_attn.q_norm"), shape.norm("self_attn.k_norm")];
    let attention = AttentionSpec {
        qkv_bias: config.switch("attention_bias", false)?,
        qk_norms: config.switch("use_qk_norm", false)?.then_some(qk_norms),
        ..llama::attention(&shape)
    };
    let (dense_layers, experts) = (config.get("first_k_dense_replace")?.unwrap_or(1), experts(config, &shape)?);
    let mlp = |index: usize| {
        if index < dense_layers { MlpSpec::Dense(llama::mlp(&shape)) } else { MlpSpec::Experts(experts) }
    };
    let layers = shape.layers_with(attention, mlp, llama::residuals(&shape));
    // The layers after the last guess further tokens. transformers respells their count when it saves.
    let guessing = config.get::<usize>("num_nextn_predict_layers")?.or(config.get("num_mtp_layers")?);
    let unused =
        (layers.len()..).take(guessing.unwrap_or(1).clamp(1, MAX_COUNT)).map(|index| format!("layers.{index}."));
    let model = config.model(&shape, llama::NAMES, layers, Task::Generate(llama::decoder(&shape)))?;
    let head = DraftHeadSpec {
        is_used: false,
        own_path: None,
        embedding_norm: shape.norm("enorm"),
        hidden_norm: shape.norm("hnorm"),
        projection: "eh_proj",
        final_norm: shape.norm("shared_head.norm"),
    };
    Ok(ModelConfig { draft_head: (guessing != Some(0)).then(|| Box::new(head)), ..model.skipping(unused) })
}

fn experts(config: &Reader<'_>, shape: &Shape) -> Result<ExpertsSpec, Error> {
    let experts = EXPERTS.read(config, shape)?;
    let groups = config.size("n_group", MAX_COUNT, Some(1))?;
    let (kept_groups, group) = (config.size("topk_group", groups, Some(1))?, experts.count / groups);
    if groups > 1 && (!experts.count.is_multiple_of(groups) || group < 2) {
        let count = experts.count;
        return Err(config
            .invalid(format!("n_group ({groups}) must divide n_routed_experts ({count}) into groups of 2 or more")));
    }
    if kept_groups * group < experts.chosen {
        let chosen = experts.chosen;
        return Err(config
            .invalid(format!("topk_group ({kept_groups}) leaves fewer experts than num_experts_per_tok ({chosen})")));
    }
    let routing = RoutingSpec {
        sigmoid: true,
        choice_bias: Some("mlp.gate.e_score_correction_bias"),
        groups,
        kept_groups,
        renormalize: config.switch("norm_topk_prob", true)?,
        scale: config.positive("routed_scaling_factor")?.unwrap_or(1.0) as f32,
        expert_scales: None,
    };
    let shared = match config.get::<usize>("n_shared_experts")? {
        Some(0) => None,
        _ => {
            let width = experts.intermediate_size * config.size("n_shared_experts", MAX_COUNT, Some(1))?;
            let input = &["mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj"];
            Some(mixture::shared(shape, width, input, "mlp.shared_experts.down_proj"))
        }
    };
    Ok(ExpertsSpec { routing, shared, ..experts })
}
