//! A model as specs: what the planner, the loader and the graphs read in place of `config.json`.

mod delta_net;
mod embedding;
mod encoder;
mod experts;
mod fingerprint;
pub(crate) mod fp4;
mod fp8;
mod image;
mod layer;
mod parts;
pub(crate) mod quantization;
mod rope;
mod supported;
mod vision;

pub use delta_net::{DeltaNetProjections, DeltaNetSpec};
pub(crate) use embedding::Modules;
pub use embedding::{Embedding, Pooling};
pub use encoder::{EncoderNames, EncoderSpec, Head, HeadNames, MaskHead, PairPrompt, Transform};
pub use experts::{ExpertLayout, ExpertNames, ExpertsSpec, ParallelMlpSpec, RoutingSpec, SharedExpertSpec};
pub use fp4::Fp4Format;
pub use fp8::Fp8Format;
pub use image::{ClipSpec, ImageSpec, Shift, T5Spec, TextEncoderShape, TransformerSpec, VaeSpec};
pub use layer::{AttentionSpec, LayerInputSpec, LayerSpec, MixerSpec, MlpSpec, ResidualSpec};
pub use parts::{Activation, DenseMlpSpec, NormKind, NormSpec, Projections};
pub use quantization::{Method, Packing, Quantization, Quantize, ZeroPoints};
pub(crate) use rope::RopeSchema;
pub use rope::{Rope, RopeScaling};
pub use vision::{Connector, Filter, Markup, Preprocessing, Sizing, TowerNames, TowerSpec, Vision, VisionSpec};

use crate::DType;

/// What the forward pass and the memory plan need to know of a model.
#[derive(Clone, Debug, PartialEq)]
pub struct ModelConfig {
    /// The family's name, for the fingerprint. Nothing branches on it.
    pub(crate) family: &'static str,
    pub task: Task,
    pub vision: Vision,
    pub vocab_size: usize,
    pub hidden_size: usize,
    /// The context. Yarn may stretch it beyond the setting of this name, and RoBERTa skips its first positions.
    pub max_position_embeddings: usize,
    /// There is at least one, except in a pipeline, whose parts are all in its task.
    pub layers: Vec<LayerSpec>,
    pub names: ModelNames,
    /// Parts of the names of tensors that go unread, such as a vision tower's. Any other unread tensor is then an error.
    /// With no list it is only logged.
    pub unused_tensors: Option<Vec<String>>,
    /// Whether the layers that have a window keep their KV in a pool of their own, which holds only the window.
    pub window_pool: bool,
    pub tie_word_embeddings: bool,
    /// The precision that the config claims; see [`Self::weight_dtype`].
    pub dtype: Option<DType>,
    /// Those of `config.json` and `generation_config.json` together, in rising order.
    pub end_tokens: Vec<u32>,
    /// The checkpoint's own, or else what [`Self::quantized`] has asked for.
    pub quantization: Option<Quantization>,
    /// Whether the KV pool holds FP8, as `--kv-cache-dtype` asks.
    pub fp8_kv_cache: bool,
    /// Into how many parts `--sum-parts` cuts the sums that ranks share.
    pub sum_parts: Option<usize>,
    /// The room that is set aside for LoRA adapters.
    pub adapter_slots: Option<AdapterSlots>,
    /// A smaller model that guesses its next tokens.
    pub draft: Option<Box<DraftSpec>>,
    /// Its own means to guess them, if its family has one.
    pub draft_head: Option<Box<DraftHeadSpec>>,
    /// Why the model can be planned but not served. Only [`Self::load_for_planning`] sets it.
    pub unservable: Option<String>,
}

/// A draft model: a decoder with the same vocabulary, and with no state but its keys and values.
#[derive(Clone, Debug, PartialEq)]
pub struct DraftSpec {
    pub dir: std::path::PathBuf,
    pub config: ModelConfig,
}

/// A head for multi-token prediction. It joins a token's embedding to the final hidden state before it, and guesses the
/// token after it with one more layer and the model's own output layer.
#[derive(Clone, Debug, PartialEq)]
pub struct DraftHeadSpec {
    pub is_used: bool,
    /// Its layer counts as the one after the model's last. With a path here, it is stored apart from those, and the
    /// names below are the model's and not the layer's.
    pub own_path: Option<&'static str>,
    pub embedding_norm: NormSpec,
    pub hidden_norm: NormSpec,
    /// `[hidden, 2 * hidden]`, the embedding's inputs first.
    pub projection: &'static str,
    pub final_norm: NormSpec,
}

/// How many LoRA adapters a device holds at once, and the highest rank of each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AdapterSlots {
    pub count: usize,
    pub rank: usize,
}

/// What a model is for, with the parts around its layers that only such a model has.
#[derive(Clone, Debug, PartialEq)]
pub enum Task {
    /// A decoder, which samples tokens.
    Generate(DecoderSpec),
    /// An encoder, which gives one row for a whole text, or one for each token.
    Encode(Box<EncoderSpec>),
    /// A pipeline, which turns a prompt into an image.
    Image(Box<ImageSpec>),
}

/// What only a decoder has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DecoderSpec {
    pub final_norm: NormSpec,
    pub output_layer: &'static str,
    /// Multiplies the token embeddings. A tied output layer is not affected.
    pub embedding_scale: f32,
    /// Multiplies the logits.
    pub logit_scale: f32,
    /// After that a logit `x` becomes `cap * tanh(x / cap)`.
    pub logit_cap: Option<f32>,
    pub layer_inputs: Option<LayerInputsSpec>,
}

/// An embedding of each token for each layer: `(row of table * √width + norm(projection(embedding) / √hidden)) / √2`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LayerInputsSpec {
    pub width: usize,
    /// `[vocabulary, layers * width]`.
    pub table: &'static str,
    /// `[layers * width, hidden]`.
    pub projection: &'static str,
    pub norm: NormSpec,
}

/// What a checkpoint calls the modules that every model has, and how it stores them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ModelNames {
    /// What names start with in a model that was saved with its head. They are also looked for without it.
    pub prefix: &'static str,
    pub embedding: &'static str,
    /// The table of learnt positions, in a model without RoPE.
    pub positions: Option<&'static str>,
    /// Followed by a layer's number, and then by a name from its [`LayerSpec`].
    pub layers: &'static str,
    /// Whether the layers' dense weights are stored `[inputs, outputs]`.
    pub transposed: bool,
}

impl Task {
    /// "generate", "embed", "classify", "rerank", "token_classify" or "image".
    pub fn name(&self) -> &'static str {
        match self {
            Self::Generate(_) => "generate",
            Self::Image(_) => "image",
            Self::Encode(encoder) => match &encoder.head {
                Head::Embedding(_) => "embed",
                Head::Labels { names, .. } if names.len() == 1 => "rerank",
                Head::Labels { .. } => "classify",
                Head::TokenLabels(_) => "token_classify",
            },
        }
    }
}

impl ModelConfig {
    /// The same model with its weights rounded while they load, unless the checkpoint is quantised itself.
    pub fn quantized(&self, mode: Quantize) -> Option<Self> {
        matches!(self.quantization, None | Some(Quantization::OnLoad(_)))
            .then(|| Self { quantization: Some(Quantization::OnLoad(mode)), ..self.clone() })
    }

    /// The same model, in whose checkpoint only tensors with these in their names may go unread.
    pub(crate) fn skipping(self, names: impl IntoIterator<Item: ToString>) -> Self {
        Self { unused_tensors: Some(names.into_iter().map(|name| name.to_string()).collect()), ..self }
    }

    /// The same model, in whose checkpoint every tensor must be read.
    pub(crate) fn skipping_nothing(self) -> Self {
        Self { unused_tensors: Some(Vec::new()), ..self }
    }

    /// What the weights are rounded to while they load.
    pub fn quantize(&self) -> Option<Quantize> {
        if let Some(Quantization::OnLoad(mode)) = self.quantization { Some(mode) } else { None }
    }

    /// Its pipeline, if it makes images.
    pub fn image(&self) -> Option<&ImageSpec> {
        if let Task::Image(spec) = &self.task { Some(spec) } else { None }
    }

    /// How it takes pictures, if it does.
    pub fn vision(&self) -> Option<&VisionSpec> {
        if let Vision::Used(spec) = &self.vision { Some(spec) } else { None }
    }

    /// Its draft head, if that is to be used.
    pub fn draft_head(&self) -> Option<&DraftHeadSpec> {
        self.draft_head.as_deref().filter(|head| head.is_used)
    }

    /// The layer, if any, that the modules of that are named within.
    pub fn draft_head_scope(&self) -> Option<usize> {
        self.draft_head()?.own_path.is_none().then_some(self.layers.len())
    }

    /// The head's own layer: the last of the model's, with attention even if that one has none.
    pub fn draft_layer(&self) -> Option<LayerSpec> {
        let mixer = MixerSpec::Attention(self.draft_head().and(self.attention_layers().last())?.clone());
        Some(LayerSpec { mixer, ..self.layers.last()?.clone() })
    }

    /// Those of its layers for one token, and for each pair of a token and a position that it attends to.
    pub fn multiply_adds(&self) -> [usize; 2] {
        let (mut for_token, mut for_pair) = (0, 0);
        for layer in &self.layers {
            match &layer.mixer {
                MixerSpec::Attention(it) => {
                    for_token += self.hidden_size * 2 * (it.heads + it.kv_heads) * it.head_dim;
                    for_pair += 2 * it.heads * it.head_dim;
                }
                MixerSpec::DeltaNet(it) => {
                    for_token += self.hidden_size * (2 * it.key_heads * it.key_dim + 3 * it.value_heads * it.value_dim);
                }
            }
            let dense = layer.mlp.dense().map_or(0, |it| it.intermediate_size);
            let chosen = layer.mlp.experts().map_or(0, |it| it.chosen * it.intermediate_size);
            for_token += self.hidden_size * 3 * (dense + chosen);
        }
        [for_token, for_pair]
    }

    /// What a pipeline's T5 is rounded to while it loads.
    pub fn t5_quantize(&self) -> Option<Quantize> {
        self.image()?.t5_quantize.unwrap_or(self.quantize())
    }

    /// How the checkpoint has packed its weights.
    pub fn packing(&self) -> Option<Packing> {
        if let Some(Quantization::Packed(packing)) = self.quantization { Some(packing) } else { None }
    }

    /// The attention of each layer that has it.
    pub fn attention_layers(&self) -> impl Iterator<Item = &AttentionSpec> {
        self.layers.iter().filter_map(LayerSpec::attention)
    }

    /// The widest window of the layers in the window pool, if there is such a pool.
    pub fn pooled_window(&self) -> Option<usize> {
        self.attention_layers().filter_map(|attention| attention.window).max().filter(|_| self.window_pool)
    }

    /// Whether any layer keeps a state for each sequence.
    pub fn is_recurrent(&self) -> bool {
        self.layers.iter().any(|layer| layer.delta_net().is_some())
    }

    /// The width of the row that an encoder gives for a text, or 0 for any other model.
    pub fn row_width(&self) -> usize {
        match &self.task {
            Task::Generate(_) | Task::Image(_) => 0,
            Task::Encode(encoder) => match &encoder.head {
                Head::Embedding(_) => self.hidden_size,
                Head::Labels { names, .. } | Head::TokenLabels(names) => names.len(),
            },
        }
    }
}
