//! A gated delta net. A rank has some of its value heads, and the key heads that those read.

use std::ops::Range;

use shardfleet_backend::{
    self as backend, BufferKind, DeltaHead, DeltaNetShape, HostDeltaNet, Operations, Recurrence, TAPS, Tensors,
};
use shardfleet_checkpoint::{DeltaNetProjections, DeltaNetSpec};

use super::{Buffers, Context, RowParallel, borrow};
use crate::{
    Failure,
    loader::{Builder, Role, WeightSlice},
};

pub struct DeltaNet<B: Tensors> {
    qkvz: B::Matrix,
    /// Every head's strength and time step. They are so few that each rank makes them all.
    gates: B::Matrix,
    net: B::DeltaNet,
    output: RowParallel<B>,
    /// For those two products, for the convolution, and for the heads' results.
    scratch: [usize; 4],
}

/// A rank's heads.
struct Heads<'a> {
    spec: &'a DeltaNetSpec,
    keys: Range<usize>,
    values: Range<usize>,
}

impl Heads<'_> {
    /// How many channels the convolution has, and this rank's runs of them: queries, keys and values.
    fn channels(&self) -> (usize, [Range<usize>; 3]) {
        let DeltaNetSpec { key_heads, value_heads, key_dim, value_dim, .. } = *self.spec;
        let keys = key_heads * key_dim;
        (
            2 * keys + value_heads * value_dim,
            [run(0, &self.keys, key_dim), run(keys, &self.keys, key_dim), run(2 * keys, &self.values, value_dim)],
        )
    }

    /// Its queries, keys, values and output gates.
    fn qkvz(&self, hidden: usize) -> Vec<WeightSlice> {
        let DeltaNetSpec { key_heads, value_heads, key_dim, value_dim, .. } = *self.spec;
        let slice = |module, outputs, kept| WeightSlice::outputs(module, [outputs, hidden], kept, false);
        match self.spec.input {
            DeltaNetProjections::Separate { qkv, z, .. } => {
                let (channels, runs) = self.channels();
                let gates = slice(z, value_heads * value_dim, run(0, &self.values, value_dim));
                runs.into_iter().map(|run| slice(qkv, channels, run)).chain([gates]).collect()
            }
            DeltaNetProjections::ByKeyHead { qkvz, .. } => {
                let group = self.spec.group();
                let stride = 2 * key_dim + 2 * group * value_dim;
                let head = |first: usize, width: usize| slice(qkvz, key_heads * stride, first..first + width);
                let keys = (0..2)
                    .flat_map(|which| self.keys.clone().map(move |key| head(key * stride + which * key_dim, key_dim)));
                let value = move |which: usize, value: usize| {
                    head(value / group * stride + 2 * key_dim + (which * group + value % group) * value_dim, value_dim)
                };
                keys.chain((0..2).flat_map(|which| self.values.clone().map(move |index| value(which, index)))).collect()
            }
        }
    }

    fn gates(&self, hidden: usize) -> Vec<WeightSlice> {
        let heads = self.spec.value_heads;
        match self.spec.input {
            DeltaNetProjections::Separate { b, a, .. } => {
                [b, a].map(|name| WeightSlice::whole(name, [heads, hidden], false)).into()
            }
            DeltaNetProjections::ByKeyHead { ba, .. } => vec![WeightSlice::whole(ba, [2 * heads, hidden], false)],
        }
    }

    /// A value head's columns among the gates.
    fn gate_columns(&self, head: usize) -> [usize; 2] {
        let group = self.spec.group();
        match self.spec.input {
            DeltaNetProjections::Separate { .. } => [head, self.spec.value_heads + head],
            DeltaNetProjections::ByKeyHead { .. } => {
                [0, group].map(|offset| head / group * 2 * group + offset + head % group)
            }
        }
    }
}

/// The columns of these heads, counted from `first`.
fn run(first: usize, heads: &Range<usize>, dim: usize) -> Range<usize> {
    first + heads.start * dim..first + heads.end * dim
}

impl<B: Tensors> DeltaNet<B> {
    pub(super) fn build(
        builder: &mut impl Builder<B>,
        context: &mut Context<'_>,
        layer: usize,
        spec: &DeltaNetSpec,
    ) -> Result<Self, Failure> {
        let DeltaNetSpec { value_heads, key_dim, value_dim, taps, .. } = *spec;
        let own = Heads { spec, keys: context.slice.key_heads(spec), values: context.slice.value_heads(spec) };
        let shape = DeltaNetShape { key_heads: own.keys.len(), value_heads: own.values.len(), key_dim, value_dim };
        let (channels, runs) = own.channels();
        let stored = builder.floats(Some(layer), spec.convolution, &[channels, 1, taps])?;
        let mut convolution = vec![0.0; (TAPS - taps) * shape.channels()];
        for tap in 0..taps {
            convolution.extend(runs.iter().cloned().flatten().map(|channel| stored[channel * taps + tap]));
        }
        let (log_rates, step_biases) = (
            builder.floats(Some(layer), spec.log_rates, &[value_heads])?,
            builder.floats(Some(layer), spec.step_biases, &[value_heads])?,
        );
        let head = |head: usize| {
            let ([strength_column, step_column], key_head) =
                (own.gate_columns(head), head / spec.group() - own.keys.start);
            DeltaHead {
                key_head,
                strength_column,
                step_column,
                rate: log_rates[head].exp(),
                step_bias: step_biases[head],
            }
        };
        let (heads, norm) = (
            own.values.clone().map(head).collect(),
            builder.floats(Some(layer), &format!("{}.weight", spec.norm.name), &[value_dim])?,
        );
        let parts: Vec<_> = context.slice.value_head_parts(spec).iter().map(|heads| run(0, heads, value_dim)).collect();
        Ok(Self {
            qkvz: builder.matrix(Role::Layer(layer), &own.qkvz(context.hidden), None)?,
            gates: builder.matrix(Role::Gate(layer), &own.gates(context.hidden), None)?,
            net: builder.delta_net(HostDeltaNet {
                shape,
                heads,
                convolution,
                norm,
                epsilon: spec.norm.epsilon,
                slots: 0,
            })?,
            output: RowParallel::build(builder, context, layer, (spec.output, value_heads * value_dim, false), &parts)?,
            scratch: [
                context.scratch("qkvz", shape.channels() + shape.output_width(), BufferKind::Operands),
                context.scratch("delta gates", 2 * value_heads, BufferKind::Sums),
                context.scratch("convolved", shape.channels(), BufferKind::Sums),
                context.scratch("mixed", shape.output_width(), BufferKind::Operands),
            ],
        })
    }
}

impl<B: Operations + Recurrence> DeltaNet<B> {
    pub(super) fn forward(&mut self, backend: &mut B, buffers: &mut Buffers<B>, is_last: bool) -> backend::Result<()> {
        let Buffers { residual, normed, delta, layer_input, scratch, .. } = buffers;
        let [qkvz, gates, convolved, mixed] = borrow(&mut scratch.buffers, self.scratch);
        backend.linear(normed, &self.qkvz, qkvz)?;
        backend.linear(normed, &self.gates, gates)?;
        backend.recur([qkvz, gates], &mut self.net, convolved, mixed)?;
        if is_last {
            backend.keep_outputs(&mut [Some(mixed), Some(residual), layer_input.as_mut()])?;
        }
        self.output.forward(backend, mixed, &mut scratch.parts, delta)
    }
}
