//! The architectures that can be served, and what each fixes or assumes where its config is silent.

use crate::{Error, json::Settings};

/// One architecture of transformers. All run on the same decoder, or on the same encoder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
    Phi3,
    Glm,
    /// GLM with a further norm after attention and after the MLP.
    Glm4,
    /// GLM as first published, with other names for its settings and tensors.
    ChatGlm,
    Gpt2,
    Bert,
    DistilBert,
    /// XLM-RoBERTa too, which differs only in its tokenizer.
    Roberta,
}

/// Each family's class and `model_type`.
const NAMES: [(Family, &str, &str); 10] = [
    (Family::Llama, "LlamaForCausalLM", "llama"),
    (Family::Mistral, "MistralForCausalLM", "mistral"),
    (Family::Qwen2, "Qwen2ForCausalLM", "qwen2"),
    (Family::Qwen3, "Qwen3ForCausalLM", "qwen3"),
    (Family::Phi3, "Phi3ForCausalLM", "phi3"),
    (Family::Glm, "GlmForCausalLM", "glm"),
    (Family::Glm4, "Glm4ForCausalLM", "glm4"),
    (Family::ChatGlm, "ChatGLMModel", "chatglm"),
    (Family::ChatGlm, "ChatGLMForConditionalGeneration", "chatglm"),
    (Family::Gpt2, "GPT2LMHeadModel", "gpt2"),
];

/// How each encoder's classes start, and its `model_type`.
const ENCODERS: [(Family, &str, &str); 4] = [
    (Family::Bert, "Bert", "bert"),
    (Family::DistilBert, "DistilBert", "distilbert"),
    (Family::Roberta, "Roberta", "roberta"),
    (Family::Roberta, "XLMRoberta", "xlm-roberta"),
];
/// How they end. A model that was saved with its head for pretraining embeds without it.
const ENCODER_HEADS: [&str; 4] = ["Model", "ForSequenceClassification", "ForMaskedLM", "ForPreTraining"];

/// Kinds of model that people often try, and the settings that give each away.
const OTHER_KINDS: [(&str, &[&str]); 2] = [
    ("mixtures of experts", &["num_local_experts", "num_experts", "n_routed_experts"]),
    ("image and audio models", &["vision_config", "visual", "img_processor", "audio_config"]),
];

/// A family's names for the sizes that every model has.
pub(super) struct Keys {
    pub vocab: &'static str,
    pub hidden: &'static str,
    pub intermediate: &'static str,
    pub layers: &'static str,
    pub heads: &'static str,
    pub kv_heads: &'static str,
    pub head_dim: &'static str,
    pub context: &'static str,
    pub epsilon: &'static str,
    pub activation: &'static str,
}

/// What transformers takes for a setting that a config leaves out.
pub(super) struct Defaults {
    pub kv_heads: Option<usize>,
    pub head_dim: Option<usize>,
    pub context: usize,
    pub epsilon: f64,
}

impl Family {
    pub(super) fn of(settings: Settings<'_>) -> Result<Self, Error> {
        let class = settings.get::<Vec<&str>>("architectures")?.and_then(|names| names.first().copied());
        let name = class.or(settings.get("model_type")?).ok_or_else(|| settings.missing("architectures"))?;
        let is_set = |key: &&str| settings.raw(key).is_some_and(|value| value != 0);
        let other_kind = OTHER_KINDS.iter().find(|(_, keys)| keys.iter().any(is_set));
        // The first Llama conversions wrote LLaMAForCausalLM.
        let known = NAMES.iter().find(|(_, class, kind)| name.eq_ignore_ascii_case(class) || name == *kind);
        let has_head = |start| name.strip_prefix(start).is_some_and(|head| ENCODER_HEADS.contains(&head));
        let known = known.or(ENCODERS.iter().find(|(_, start, kind)| has_head(*start) || name == *kind));
        let subject = match (known, other_kind) {
            (Some((family, ..)), None) => return Ok(*family),
            (_, Some((kind, _))) => format!("{kind}, such as this {name}, are"),
            (None, None) => format!("the architecture {name} is"),
        };
        let classes = NAMES.map(|(_, class, _)| class).join(", ");
        let (encoders, heads) = (ENCODERS.map(|(_, start, _)| start).join(", "), ENCODER_HEADS.join(", "));
        Err(settings.unsupported(format!(
            "{subject} not supported. These text decoders are: {classes}. So are the encoders {encoders}, each as {heads}"
        )))
    }

    pub(super) fn is_encoder(self) -> bool {
        matches!(self, Self::Bert | Self::DistilBert | Self::Roberta)
    }

    pub(super) fn is_glm(self) -> bool {
        matches!(self, Self::Glm | Self::Glm4 | Self::ChatGlm)
    }

    pub(super) fn keys(self) -> Keys {
        let usual = Keys {
            vocab: "vocab_size",
            hidden: "hidden_size",
            intermediate: "intermediate_size",
            layers: "num_hidden_layers",
            heads: "num_attention_heads",
            kv_heads: "num_key_value_heads",
            head_dim: "head_dim",
            context: "max_position_embeddings",
            epsilon: "rms_norm_eps",
            activation: "hidden_act",
        };
        match self {
            Self::ChatGlm => Keys {
                vocab: "padded_vocab_size",
                intermediate: "ffn_hidden_size",
                layers: "num_layers",
                kv_heads: "multi_query_group_num",
                head_dim: "kv_channels",
                context: "seq_length",
                epsilon: "layernorm_epsilon",
                ..usual
            },
            Self::Gpt2 => Keys {
                hidden: "n_embd",
                intermediate: "n_inner",
                layers: "n_layer",
                heads: "n_head",
                context: "n_positions",
                epsilon: "layer_norm_epsilon",
                activation: "activation_function",
                ..usual
            },
            Self::Bert | Self::Roberta => Keys { kv_heads: usual.heads, epsilon: "layer_norm_eps", ..usual },
            Self::DistilBert => Keys {
                hidden: "dim",
                intermediate: "hidden_dim",
                layers: "n_layers",
                heads: "n_heads",
                kv_heads: "n_heads",
                activation: "activation",
                ..usual
            },
            _ => usual,
        }
    }

    pub(super) fn defaults(self) -> Defaults {
        let (kv_heads, head_dim, context, epsilon) = match self {
            Self::Llama => (None, None, 2048, 1e-6),
            Self::Mistral => (Some(8), None, 131_072, 1e-6),
            Self::Qwen2 => (Some(32), None, 32_768, 1e-6),
            Self::Qwen3 => (Some(32), Some(128), 32_768, 1e-6),
            Self::Phi3 => (None, None, 4096, 1e-5),
            Self::Glm | Self::Glm4 => (Some(2), Some(128), 131_072, 1.5625e-7),
            Self::ChatGlm => (Some(1), Some(128), 2048, 1e-5),
            Self::Gpt2 => (None, None, 1024, 1e-5),
            Self::Bert | Self::DistilBert | Self::Roberta => (None, None, 512, 1e-12),
        };
        Defaults { kv_heads, head_dim, context, epsilon }
    }

    /// Switches that are implemented in one position only: each with that position, and the one it has if left out.
    pub(super) fn fixed_switches(self) -> &'static [(&'static str, bool, bool)] {
        match self {
            Self::ChatGlm => &[
                ("rmsnorm", true, true),
                ("post_layer_norm", true, true),
                ("multi_query_attention", true, false),
                ("apply_residual_connection_post_layernorm", false, false),
                ("position_encoding_2d", false, false),
            ],
            Self::Gpt2 => &[
                ("scale_attn_weights", true, true),
                ("scale_attn_by_inverse_layer_idx", false, false),
                ("add_cross_attention", false, false),
            ],
            _ if self.is_encoder() => &[("is_decoder", false, false), ("add_cross_attention", false, false)],
            _ => &[("bias", false, false), ("rope_interleaved", false, false), ("is_causal", true, true)],
        }
    }
}
