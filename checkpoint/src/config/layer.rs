//! What each layer of a model is made of, and what its checkpoint calls the parts.
//!
//! A name here is a module's: it follows the layer's path, and is followed by `.weight` or `.bias`.

use super::{Activation, DeltaNetSpec, DenseMlpSpec, ExpertsSpec, NormSpec, ParallelMlpSpec, Projections, Rope};

/// One layer: a mixer, which moves information between tokens, and then an MLP. Each adds to the residual stream.
#[derive(Clone, Debug, PartialEq)]
pub struct LayerSpec {
    pub mixer: MixerSpec,
    pub mixer_residual: ResidualSpec,
    pub mlp: MlpSpec,
    pub mlp_residual: ResidualSpec,
    /// A third branch, in a model that has [`LayerInputsSpec`](super::LayerInputsSpec).
    pub input: Option<LayerInputSpec>,
    /// A tensor of one number, which multiplies the whole stream at the layer's end.
    pub scalar: Option<&'static str>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum MixerSpec {
    Attention(AttentionSpec),
    DeltaNet(DeltaNetSpec),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MlpSpec {
    Dense(DenseMlpSpec),
    Experts(ExpertsSpec),
    Parallel(ParallelMlpSpec),
}

/// Adds `norm(output(activation(gate(stream)) * the layer's own embedding of the token))` to the stream.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LayerInputSpec {
    pub gate: &'static str,
    pub activation: Activation,
    pub output: &'static str,
    pub norm: NormSpec,
}

/// How a mixer or an MLP joins the residual stream.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ResidualSpec {
    /// Applied to the branch's input, or in an encoder with no final norm, to the stream after the branch is added.
    pub norm: NormSpec,
    /// Applied to the branch's output.
    pub output_norm: Option<NormSpec>,
    /// Multiplies the branch's output, last of all.
    pub scale: f32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct AttentionSpec {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// How many keys a query sees up to its own. `None` is no limit. If it looks ahead, it sees as far that way.
    pub window: Option<usize>,
    /// Multiplies the scores before the softmax. `None` is `1 / sqrt(head_dim)`.
    pub scale: Option<f32>,
    pub rope: Rope,
    pub qkv: Projections,
    pub qkv_bias: bool,
    /// RMS norms of each query and of each key, before RoPE.
    pub qk_norms: Option<[NormSpec; 2]>,
    /// Whether each value gets an RMS norm too, with the epsilon of those and no weight.
    pub value_norm: bool,
    /// The earlier layer whose keys and values it reads, if it makes none of its own.
    pub kv_source: Option<usize>,
    /// A tensor with a logit for each query head, which joins the softmax and has no value.
    pub sinks: Option<&'static str>,
    /// Whether each query is followed by a gate as wide, whose sigmoid multiplies the head's result.
    pub output_gate: bool,
    pub output: &'static str,
    pub output_bias: bool,
}

impl LayerSpec {
    /// Its mixer, if that is attention.
    pub fn attention(&self) -> Option<&AttentionSpec> {
        match &self.mixer {
            MixerSpec::Attention(attention) => Some(attention),
            MixerSpec::DeltaNet(_) => None,
        }
    }

    /// Its mixer, if that is recurrent.
    pub fn delta_net(&self) -> Option<&DeltaNetSpec> {
        match &self.mixer {
            MixerSpec::Attention(_) => None,
            MixerSpec::DeltaNet(delta_net) => Some(delta_net),
        }
    }
}

impl MlpSpec {
    /// The part that every token goes through.
    pub fn dense(&self) -> Option<&DenseMlpSpec> {
        match self {
            Self::Dense(dense) | Self::Parallel(ParallelMlpSpec { dense, .. }) => Some(dense),
            Self::Experts(experts) => experts.shared.as_ref().map(|shared| &shared.mlp),
        }
    }

    pub fn experts(&self) -> Option<&ExpertsSpec> {
        match self {
            Self::Dense(_) => None,
            Self::Experts(experts) | Self::Parallel(ParallelMlpSpec { experts, .. }) => Some(experts),
        }
    }

    /// The columns of an expert if it has experts, and then those of its dense part if it has one.
    pub fn widths(&self) -> impl Iterator<Item = usize> {
        let experts = self.experts().map(|experts| experts.intermediate_size);
        experts.into_iter().chain(self.dense().map(|dense| dense.intermediate_size))
    }
}
