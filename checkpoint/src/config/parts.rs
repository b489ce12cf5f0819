//! What several kinds of layer are built from: norms, projections, activations and a dense MLP.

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
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    /// `silu(gate) * up`.
    GatedSilu,
    /// `gelu(gate) * up`.
    GatedGelu,
    /// `gelu(gate) * up`, by the approximation with `tanh`.
    GatedGeluTanh,
    /// `g * sigmoid(alpha * g) * (u + 1)`, where `g` is the gate cut off at `limit`, and `u` is up within `±limit`.
    GatedClamped {
        alpha: f32,
        limit: f32,
    },
    Gelu,
    GeluTanh,
    Relu,
    Silu,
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
    /// Multiplies by one more than its weight.
    RmsPlusOne,
    /// Takes the mean away, and has a bias.
    Layer,
    LayerWithoutBias,
}

impl NormKind {
    pub fn is_centred(self) -> bool {
        matches!(self, Self::Layer | Self::LayerWithoutBias)
    }
}

impl Activation {
    pub fn is_gated(self) -> bool {
        matches!(self, Self::GatedSilu | Self::GatedGelu | Self::GatedGeluTanh | Self::GatedClamped { .. })
    }
}
