//! A mixture of experts. Every rank runs the whole router, and has the same columns of every expert.

use std::ops::Range;

use shardfleet_backend::{self as backend, BufferKind, MixExperts, Norm, Operations, Routing, Tensors};
use shardfleet_checkpoint::{DenseMlpSpec, ExpertsSpec, ParallelMlpSpec};

use super::{Buffers, Context, DenseMlp, Scratch, borrow, projections, scale};
use crate::{
    Failure,
    loader::{Builder, ExpertsSlice, Role, WeightSlice},
};

pub struct Experts<B: Tensors> {
    router: B::Matrix,
    /// The buffer for the router's product.
    logits: usize,
    /// The shared expert's gate, with the buffer for its product.
    shared_gate: Option<(B::Matrix, usize)>,
    /// One for each of the rank's parts.
    parts: Vec<(B::Experts, Option<SharedExpert<B>>)>,
}

/// One part of a shared expert. It joins the experts' part before the sum over the ranks, which then serves both.
struct SharedExpert<B: Tensors> {
    input: B::Matrix,
    output: B::Matrix,
    /// For each of their products.
    scratch: [usize; 2],
}

impl<B: Tensors> Experts<B> {
    pub(super) fn build(
        builder: &mut impl Builder<B>,
        context: &mut Context<'_>,
        layer: usize,
        spec: &ExpertsSpec,
    ) -> Result<Self, Failure> {
        let (hidden, layout, rule) = (context.hidden, builder.expert_layout(layer, spec), spec.routing);
        let mut for_each_expert = |name: Option<&str>, usual: f32| {
            name.map_or_else(|| Ok(vec![usual; spec.count]), |name| builder.floats(Some(layer), name, &[spec.count]))
        };
        let routing = Routing {
            chosen: spec.chosen,
            sigmoid: rule.sigmoid,
            choice_bias: for_each_expert(rule.choice_bias, 0.0)?,
            groups: rule.groups,
            kept_groups: rule.kept_groups,
            renormalize: rule.renormalize,
            scales: for_each_expert(rule.expert_scales, 1.0)?.into_iter().map(|scale| scale * rule.scale).collect(),
        };
        let mut parts = Vec::new();
        for (index, columns) in context.slice.mlp_parts(spec.intermediate_size).into_iter().enumerate() {
            let experts = builder.experts(&ExpertsSlice { layer, spec, layout, hidden, columns }, routing.clone())?;
            let shared = spec.shared.map(|shared| {
                let columns = context.slice.mlp_parts(shared.mlp.intermediate_size).swap_remove(index);
                SharedExpert::build(builder, context, layer, &shared.mlp, columns)
            });
            parts.push((experts, shared.transpose()?));
        }
        let mut small = |name, outputs, bias, buffer| {
            let matrix =
                builder.matrix(Role::Gate(layer), &[WeightSlice::whole(name, [outputs, hidden], bias)], None)?;
            Ok::<_, Failure>((matrix, context.scratch(buffer, outputs, BufferKind::Sums)))
        };
        let (router, logits) = small(layout.router, spec.count, spec.bias, "router logits")?;
        let shared_gate = spec.shared.and_then(|shared| shared.gate).map(|name| small(name, 1, false, "shared gate"));
        Ok(Self { router, logits, shared_gate: shared_gate.transpose()?, parts })
    }
}

impl<B: Tensors> SharedExpert<B> {
    fn build(
        builder: &mut impl Builder<B>,
        context: &mut Context<'_>,
        layer: usize,
        spec: &DenseMlpSpec,
        columns: Range<usize>,
    ) -> Result<Self, Failure> {
        let (hidden, width) = (context.hidden, spec.intermediate_size);
        let input = projections::slices(spec.input, &vec![(width, columns.clone()); 2], hidden, spec.bias);
        Ok(Self {
            scratch: [
                context.scratch("activated", columns.len(), BufferKind::Operands),
                context.scratch("shared expert", hidden, BufferKind::Sums),
            ],
            input: builder.matrix(Role::Layer(layer), &input, Some(spec.activation))?,
            output: builder.matrix(
                Role::Layer(layer),
                &[WeightSlice::inputs(spec.output, [hidden, width], columns, spec.bias)],
                None,
            )?,
        })
    }
}

impl<B: Operations + MixExperts> Experts<B> {
    /// Leaves the router's logits for [`Self::mix`].
    pub(super) fn route(&self, backend: &mut B, input: &B::Buffer, scratch: &mut Scratch<B>) -> backend::Result<()> {
        backend.linear(input, &self.router, &mut scratch.buffers[self.logits])
    }

    /// Writes the sum over all ranks to `out`.
    pub(super) fn mix(
        &self,
        backend: &mut B,
        input: &B::Buffer,
        Scratch { buffers, parts }: &mut Scratch<B>,
        out: &mut B::Buffer,
    ) -> backend::Result<()> {
        if let Some((matrix, gate)) = &self.shared_gate {
            backend.linear(input, matrix, &mut buffers[*gate])?;
        }
        parts.sums.sum(backend, out, |backend, index, out| {
            let (experts, shared) = &self.parts[index];
            backend.mix_experts(input, &buffers[self.logits], experts, out)?;
            let Some(shared) = shared else { return Ok(()) };
            let [activated, output] = borrow(buffers, shared.scratch);
            backend.linear(input, &shared.input, activated)?;
            backend.linear(activated, &shared.output, output)?;
            if let Some((_, gate)) = self.shared_gate {
                let [output, gate] = borrow(buffers, [shared.scratch[1], gate]);
                backend.modulate(output, gate, true)?;
            }
            backend.add(out, &buffers[shared.scratch[1]])
        })
    }
}

/// A dense MLP and a mixture side by side.
pub struct ParallelMlp<B: Tensors> {
    dense: DenseMlp<B>,
    experts: Experts<B>,
    router_scale: f32,
    /// Of the stream, for the router and for the experts.
    input_norms: [Norm<B::Vector>; 2],
    /// Of the dense MLP's output and of the experts'.
    output_norms: [Norm<B::Vector>; 2],
}

impl<B: Tensors> ParallelMlp<B> {
    pub(super) fn build(
        builder: &mut impl Builder<B>,
        context: &mut Context<'_>,
        layer: usize,
        spec: &ParallelMlpSpec,
    ) -> Result<Self, Failure> {
        context.needs_second_delta = true;
        let mut norm =
            |spec, in_place| builder.norm(Some(layer), spec, context.hidden).map(|it| Norm { in_place, ..it });
        Ok(Self {
            input_norms: [norm(&spec.router_norm, false)?, norm(&spec.experts_norm, false)?],
            output_norms: [norm(&spec.dense_output_norm, true)?, norm(&spec.experts_output_norm, true)?],
            dense: DenseMlp::build(builder, context, layer, &spec.dense)?,
            experts: Experts::build(builder, context, layer, &spec.experts)?,
            router_scale: spec.router_scale,
        })
    }
}

impl<B: Operations + MixExperts> ParallelMlp<B> {
    pub(super) fn forward(&self, backend: &mut B, buffers: &mut Buffers<B>) -> backend::Result<()> {
        let Buffers { residual, normed, delta, second_delta, scratch, .. } = buffers;
        let second_delta = second_delta.as_mut().expect("it was asked for");
        self.dense.forward(backend, normed, scratch, delta)?;
        backend.add_norm(delta, None, &self.output_norms[0], normed)?;

        backend.add_norm(residual, None, &self.input_norms[0], normed)?;
        self.experts.route(backend, normed, scratch)?;
        scale(backend, &mut scratch.buffers[self.experts.logits], self.router_scale)?;
        backend.add_norm(residual, None, &self.input_norms[1], normed)?;
        self.experts.mix(backend, normed, scratch, second_delta)?;
        backend.add_norm(second_delta, None, &self.output_norms[1], normed)?;
        backend.add(delta, second_delta)
    }
}
