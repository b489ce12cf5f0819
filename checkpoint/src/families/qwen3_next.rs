//! Qwen3-Next: three gated delta nets to each layer of gated attention, and experts beside a gated shared one.

use super::{
    Classes, Family,
    layer_kinds::{LayerKind, Pattern, WindowSchema},
    llama,
    mixture::{self, MixtureSchema},
    qwen3, qwen3_moe,
    reader::{MAX_COUNT, MAX_WIDTH, Reader, Schema, Shape},
};
use crate::{
    Error,
    config::{
        AttentionSpec, DeltaNetProjections, DeltaNetSpec, DraftHeadSpec, ExpertsSpec, MixerSpec, MlpSpec, ModelConfig,
        NormKind, NormSpec, RopeSchema, SharedExpertSpec, Task,
    },
};

pub const FAMILY: Family =
    Family { name: "Qwen3Next", classes: Classes::Decoder(&[("Qwen3NextForCausalLM", "qwen3_next")]), read };

pub const SCHEMA: Schema = Schema {
    kv_heads: Some(2),
    head_dim: Some(256),
    // A release with experts in every layer may leave the dense width out.
    mlp_ratio: Some(3),
    context: 32_768,
    norm: NormKind::RmsPlusOne,
    rope: Some(RopeSchema { partial_rotary_factor: Some(0.25), ..RopeSchema::USUAL }),
    windows: WindowSchema {
        pattern: Some(Pattern { other: LayerKind::Linear, period: 4, key: Some("full_attention_interval") }),
        ..WindowSchema::NONE
    },
    fixed_switches: &[("attn_output_gate", true, true)],
    ..llama::SCHEMA
};

pub const EXPERTS: MixtureSchema = MixtureSchema {
    count: ("num_experts", Some(512)),
    chosen: ("num_experts_per_tok", Some(10)),
    width: Some(("moe_intermediate_size", Some(512))),
    layouts: mixture::USUAL_LAYOUTS,
};

/// The most taps that the kernels have room for.
const MAX_TAPS: usize = 4;

fn read(config: &Reader<'_>) -> Result<ModelConfig, Error> {
    let shape = config.shape(&SCHEMA)?;
    let mut experts = experts(config, &shape, &EXPERTS)?;
    experts.routing.renormalize = config.switch("norm_topk_prob", true)?;
    let mlps = qwen3_moe::mlps(config, &shape, experts)?;
    let input = DeltaNetProjections::ByKeyHead { qkvz: "linear_attn.in_proj_qkvz", ba: "linear_attn.in_proj_ba" };
    model(config, &shape, input, |index| mlps[index])
}

pub fn experts(config: &Reader<'_>, shape: &Shape, schema: &MixtureSchema) -> Result<ExpertsSpec, Error> {
    let width = config.size("shared_expert_intermediate_size", MAX_WIDTH, Some(512))?;
    let input = &["mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"];
    let shared = mixture::shared(shape, width, input, "mlp.shared_expert.down_proj");
    let shared = Some(SharedExpertSpec { gate: Some("mlp.shared_expert_gate"), ..shared });
    Ok(ExpertsSpec { shared, ..schema.read(config, shape)? })
}

pub fn model(
    config: &Reader<'_>,
    shape: &Shape,
    input: DeltaNetProjections,
    mlp: impl Fn(usize) -> MlpSpec,
) -> Result<ModelConfig, Error> {
    if !shape.kinds.contains(&LayerKind::Full) {
        return Err(
            config.unsupported("layer_types, or full_attention_interval, must give a full_attention layer".into())
        );
    }
    if let Some(gate) = config.get::<&str>("output_gate_type")?.filter(|gate| !["swish", "silu"].contains(gate)) {
        config.refuse(format!("output_gate_type {gate:?} is not supported; only \"swish\" is"));
    }
    let attention = AttentionSpec { output_gate: true, ..qwen3::attention(config, shape)? };
    let (mut layers, delta_net) =
        (shape.layers_with(attention, mlp, llama::residuals(shape)), delta_net(config, shape, input)?);
    for (layer, _) in layers.iter_mut().zip(&shape.kinds).filter(|(_, kind)| **kind == LayerKind::Linear) {
        layer.mixer = MixerSpec::DeltaNet(delta_net);
    }
    let model = config.model(shape, llama::NAMES, layers, Task::Generate(llama::decoder(shape)))?;
    let head = DraftHeadSpec {
        is_used: false,
        own_path: Some("mtp.layers.0"),
        embedding_norm: shape.norm("mtp.pre_fc_norm_embedding"),
        hidden_norm: shape.norm("mtp.pre_fc_norm_hidden"),
        projection: "mtp.fc",
        final_norm: shape.norm("mtp.norm"),
    };
    Ok(ModelConfig { draft_head: Some(Box::new(head)), ..model.skipping(["mtp.", "visual."]) })
}

fn delta_net(config: &Reader<'_>, shape: &Shape, input: DeltaNetProjections) -> Result<DeltaNetSpec, Error> {
    let key_heads = config.size("linear_num_key_heads", MAX_COUNT, Some(16))?;
    let value_heads = config.size("linear_num_value_heads", MAX_COUNT, Some(32))?;
    if !value_heads.is_multiple_of(key_heads) {
        let fault =
            format!("linear_num_value_heads ({value_heads}) must be a multiple of linear_num_key_heads ({key_heads})");
        return Err(config.invalid(fault));
    }
    let head_size = |key| match config.size(key, MAX_COUNT, Some(128))? {
        size if size.is_multiple_of(32) => Ok(size),
        size => Err(config.unsupported(format!("{key} {size} is not supported; multiples of 32 are"))),
    };
    Ok(DeltaNetSpec {
        key_heads,
        value_heads,
        key_dim: head_size("linear_key_head_dim")?,
        value_dim: head_size("linear_value_head_dim")?,
        taps: config.size("linear_conv_kernel_dim", MAX_TAPS, Some(4))?,
        input,
        convolution: "linear_attn.conv1d.weight",
        log_rates: "linear_attn.A_log",
        step_biases: "linear_attn.dt_bias",
        norm: NormSpec { kind: NormKind::Rms, ..shape.norm("linear_attn.norm") },
        output: "linear_attn.out_proj",
    })
}
