//! How a model's layers differ from Llama's.

use super::Family;
use crate::{Error, json::Settings};

/// The parts that every layer of a model has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    pub qkv_bias: bool,
    /// Of the matrix after attention.
    pub output_bias: bool,
    pub mlp_bias: bool,
    pub mlp: Mlp,
    /// Whether norms take the mean away and have a bias, instead of being RMS norms.
    pub layer_norm: bool,
    /// Whether each query and key is normalised.
    pub qk_norm: bool,
    /// Whether what attention and the MLP add to the residual is normalised first.
    pub output_norms: bool,
}

/// What stands between the MLP's matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mlp {
    /// `silu(gate) * up`. The others have no gate.
    GatedSilu,
    Gelu,
    GeluTanh,
    Relu,
}

impl Block {
    /// Adds to `obstacles` what is not implemented.
    pub(super) fn read(settings: Settings<'_>, family: Family, obstacles: &mut Vec<String>) -> Result<Self, Error> {
        let switch = |key, default| Ok::<_, Error>(settings.get(key)?.unwrap_or(default));
        for &(key, implemented, default) in family.fixed_switches() {
            if switch(key, default)? != implemented {
                obstacles.push(format!("{key} {} is not supported; only {implemented} is", !implemented));
            }
        }
        if family == Family::ChatGlm {
            for key in ["pre_seq_len", "quantization_bit"] {
                let value = settings.raw(key).filter(|&value| value != 0);
                obstacles.extend(value.map(|value| format!("{key} {value} is not supported")));
            }
        }
        let (qkv_bias, output_bias, mlp_bias) = match family {
            Family::Llama | Family::Qwen3 => {
                let attention = switch("attention_bias", false)?;
                (attention, attention, family == Family::Llama && switch("mlp_bias", false)?)
            }
            Family::Mistral | Family::Phi3 => (false, false, false),
            Family::Qwen2 => (true, false, false),
            Family::Glm | Family::Glm4 => (switch("attention_bias", true)?, false, false),
            Family::ChatGlm => {
                let all = switch("add_bias_linear", false)?;
                (all || switch("add_qkv_bias", false)?, all, all)
            }
            Family::Gpt2 | Family::Bert | Family::DistilBert | Family::Roberta => (true, true, true),
        };
        let key = family.keys().activation;
        let is_classic = family == Family::Gpt2 || family.is_encoder();
        let mlp = match (is_classic, settings.get::<&str>(key)?.or(family.is_encoder().then_some("gelu"))) {
            (true, None | Some("gelu_new" | "gelu_fast" | "gelu_pytorch_tanh")) => Mlp::GeluTanh,
            (true, Some("gelu")) => Mlp::Gelu,
            (true, Some("relu")) => Mlp::Relu,
            (true, Some(name)) => {
                obstacles.push(format!("{key} {name:?} is not supported; gelu_new, gelu and relu are"));
                Mlp::Gelu
            }
            (_, None | Some("silu" | "swish")) => Mlp::GatedSilu,
            (_, Some(name)) => {
                obstacles.push(format!("{key} {name:?} is not supported; only \"silu\" is"));
                Mlp::GatedSilu
            }
        };
        Ok(Self {
            qkv_bias,
            output_bias,
            mlp_bias,
            mlp,
            layer_norm: is_classic,
            qk_norm: family == Family::Qwen3,
            output_norms: family == Family::Glm4,
        })
    }
}

/// For each layer, how many keys a query sees. A window as long as the context is none.
pub(super) fn windows(
    settings: Settings<'_>,
    family: Family,
    (layers, context): (usize, usize),
    obstacles: &mut Vec<String>,
) -> Result<Vec<Option<usize>>, Error> {
    const KEY: &str = "sliding_window";
    let is_qwen = matches!(family, Family::Qwen2 | Family::Qwen3);
    let assumed = ((is_qwen || family == Family::Mistral) && !settings.object.contains_key(KEY)).then_some(4096);
    let is_used = settings.get("use_sliding_window")?.unwrap_or(!is_qwen);
    let window = settings.get::<usize>(KEY)?.or(assumed).filter(|&window| is_used && window < context);
    if window == Some(0) {
        return Err(settings.invalid(format!("{KEY} must be positive or null, not 0")));
    }
    if let Some(window) = window.filter(|_| !is_qwen && !matches!(family, Family::Mistral | Family::Phi3)) {
        obstacles.push(format!("{KEY} {window} is not supported in this architecture"));
    }
    let Some(kinds) = settings.get::<Vec<&str>>("layer_types")? else {
        let first = if is_qwen { settings.get("max_window_layers")?.unwrap_or(28) } else { 0 };
        return Ok((0..layers).map(|layer| window.filter(|_| layer >= first)).collect());
    };
    if kinds.len() != layers {
        return Err(settings.invalid(format!("layer_types has {} entries for {layers} layers", kinds.len())));
    }
    if let Some(kind) = kinds.iter().find(|kind| !["full_attention", "sliding_attention"].contains(kind)) {
        obstacles.push(format!("layer_types {kind:?} is not supported; full_attention and sliding_attention are"));
    }
    Ok(kinds.into_iter().map(|kind| window.filter(|_| kind == "sliding_attention")).collect())
}
