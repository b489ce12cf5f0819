//! What each layer of a model is made of, and what its checkpoint calls the parts.
//!
//! A name here is a module's: it follows the layer's path, and is followed by `.weight` or `.bias`.

use super::Rope;

/// One layer: a mixer, which moves information between tokens, and then an MLP. Each adds to the residual stream.
#[derive(Clone, Debug, PartialEq)]
pub struct LayerSpec {
    pub mixer: MixerSpec,
    pub mixer_residual: ResidualSpec,
    pub mlp: MlpSpec,
    pub mlp_residual: ResidualSpec,
}

#[derive(Clone, Debug, PartialEq)]
pub enum MixerSpec {
    Attention(AttentionSpec),
}

#[derive(Clone, Debug, PartialEq)]
pub enum MlpSpec {
    Dense(DenseMlpSpec),
}

/// How a mixer or an MLP joins the residual stream.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ResidualSpec {
    /// A decoder applies it to the branch's input, and an encoder to the stream after the branch is added.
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
    /// How many keys a query sees, its own included. `None` is no limit.
    pub window: Option<usize>,
    /// Multiplies the scores before the softmax. `None` is `1 / sqrt(head_dim)`.
    pub scale: Option<f32>,
    pub rope: Rope,
    pub qkv: Projections,
    pub qkv_bias: bool,
    /// RMS norms of each query and of each key, before RoPE.
    pub qk_norms: Option<[NormSpec; 2]>,
    pub output: &'static str,
    pub output_bias: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DenseMlpSpec {
    pub intermediate_size: usize,
    pub activation: Activation,
    /// The gate, if the activation has one, and then the up projection.
    pub input: Projections,
    pub output: &'static str,
    /// Whether all of its matrices have biases.
    pub bias: bool,
}

/// Matrices that share an input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Projections {
    /// A module for each.
    Separate(&'static [&'static str]),
    /// One module, whose outputs are theirs in turn.
    Fused(&'static str),
}

/// What stands between two matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    /// `silu(gate) * up`. The others have no gate.
    GatedSilu,
    Gelu,
    GeluTanh,
    Relu,
    Tanh,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NormSpec {
    pub name: &'static str,
    pub kind: NormKind,
    pub epsilon: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormKind {
    Rms,
    /// Takes the mean away, and has a bias.
    Layer,
}

impl LayerSpec {
    /// Its mixer, if that is attention.
    pub fn attention(&self) -> Option<&AttentionSpec> {
        match &self.mixer {
            MixerSpec::Attention(attention) => Some(attention),
        }
    }
}

impl Activation {
    pub fn is_gated(self) -> bool {
        self == Self::GatedSilu
    }
}
