//! A mixture of experts: a router picks a few of many small MLPs for each token, and their outputs are summed by weight.

use super::{Activation, DenseMlpSpec, NormSpec};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ExpertsSpec {
    pub count: usize,
    /// How many each token goes through.
    pub chosen: usize,
    /// Of each expert.
    pub intermediate_size: usize,
    /// It is gated.
    pub activation: Activation,
    /// Whether the router's and the experts' matrices have biases.
    pub bias: bool,
    pub routing: RoutingSpec,
    pub shared: Option<SharedExpertSpec>,
    /// The ways in which checkpoints store them. Each layer's tensors show which one it has.
    pub layouts: &'static [ExpertLayout],
}

/// How a router's logits become choices and their weights.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RoutingSpec {
    /// Whether an expert's score is the sigmoid of its logit, instead of a softmax over all.
    pub sigmoid: bool,
    /// A tensor that is added to the scores for the choice, and not for the weights.
    pub choice_bias: Option<&'static str>,
    /// Experts are in `groups` runs, each rated by the sum of its best two. The choice is among the best `kept_groups`.
    pub groups: usize,
    pub kept_groups: usize,
    /// Whether the chosen scores are rescaled to sum to 1.
    pub renormalize: bool,
    /// Multiplies every weight after that.
    pub scale: f32,
    /// A tensor that multiplies each expert's weight too.
    pub expert_scales: Option<&'static str>,
}

impl RoutingSpec {
    /// A softmax over the chosen logits.
    pub const USUAL: Self = Self {
        sigmoid: false,
        choice_bias: None,
        groups: 1,
        kept_groups: 1,
        renormalize: true,
        scale: 1.0,
        expert_scales: None,
    };
}

/// An MLP that every token goes through, and whose output is added to the experts'.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SharedExpertSpec {
    pub mlp: DenseMlpSpec,
    /// A matrix with one output, whose sigmoid multiplies the MLP's output.
    pub gate: Option<&'static str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertLayout {
    pub router: &'static str,
    pub experts: ExpertNames,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExpertNames {
    /// A list of experts, each with its modules: gate, up and down.
    Separate(&'static str, [&'static str; 3]),
    /// `[experts, gate then up, hidden]`, and `[experts, hidden, columns]`.
    Stacked(&'static str, &'static str),
    /// The same with dense weights stored `[experts, inputs, outputs]`.
    StackedTransposed(&'static str, &'static str),
    /// The same with gate and up taking turns, and with dense weights stored `[experts, inputs, outputs]`.
    Interleaved(&'static str, &'static str),
}

/// A dense MLP and a mixture side by side. Each has norms of its own, so each is summed over the ranks on its own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ParallelMlpSpec {
    pub dense: DenseMlpSpec,
    pub dense_output_norm: NormSpec,
    /// Applied to the stream, as is the next.
    pub router_norm: NormSpec,
    pub experts_norm: NormSpec,
    /// Multiplies the router's logits.
    pub router_scale: f32,
    pub experts: ExpertsSpec,
    pub experts_output_norm: NormSpec,
}
