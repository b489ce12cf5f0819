//! Experts and a delta net, as any device runs them.

use shardfleet_backend::{
    Activation, Batch, BufferKind, DeltaHead, DeltaNetShape, Gate, HostDeltaNet, HostLinear, Result, Routing,
    StateSave, StateUse, TAPS, Usage,
};

use super::{
    bench::{Device, PATIENCE, Weight, numbers, span},
    weights::{Kind, Source},
};

/// Steps whose rows suit each of the grouped product's tiles. Many of the logits tie.
pub fn experts(device: &mut impl Device, kind: Kind, sigmoid: bool) -> Result<Vec<Vec<f32>>> {
    const EXPERTS: usize = 6;
    const HIDDEN: usize = 72;
    const COLUMNS: usize = 40;
    const STEPS: [usize; 3] = [2, 35, 70];
    let (mut inputs, mut outputs, biases) = (Vec::new(), Vec::new(), Weight::new(9, EXPERTS, HIDDEN, 0.125));
    let gate = if sigmoid { Gate::GeluTanh } else { Gate::Clamped { alpha: 1.702, limit: 0.25 } };
    let usage = |expert| Usage::Expert { remaining: EXPERTS - expert };
    for expert in 0..EXPERTS {
        let sources = [0, 1].map(|part| Source::new(kind, 3 * expert + part, COLUMNS, HIDDEN));
        let [g, u] = sources
            .each_ref()
            .map(|it| HostLinear { bias: Some(biases.part(expert..expert + 1, 0..COLUMNS)), ..it.linear() });
        inputs.push(device.gated_matrix([&g, &u], gate, usage(expert))?);
    }
    for expert in 0..EXPERTS {
        let source = Source::new(kind, 3 * expert + 2, HIDDEN, COLUMNS);
        let down = HostLinear { bias: Some(biases.part(expert..expert + 1, 0..HIDDEN)), ..source.linear() };
        outputs.push(device.matrix(&[down], Activation::Identity, usage(expert))?);
    }
    let (groups, kept_groups) = if sigmoid { (3, 2) } else { (1, 1) };
    let choice_bias = numbers(7, EXPERTS).into_iter().map(|bias| bias / 13.0).collect();
    let scales = (0..EXPERTS).map(|expert| 1.0 + expert as f32 / 8.0).collect();
    let routing = Routing { chosen: 3, sigmoid, choice_bias, groups, kept_groups, renormalize: sigmoid, scales };
    let experts = device.experts(routing, inputs, outputs)?;

    let mut results = Vec::new();
    for rows in STEPS {
        let (input, mut logits) =
            (device.filled(rows, rows, HIDDEN, BufferKind::Operands)?, device.buffer(rows, EXPERTS, BufferKind::Sums)?);
        device
            .write(&mut logits, &numbers(rows + 1, rows * EXPERTS).into_iter().map(f32::round).collect::<Vec<_>>())?;
        let mut out = device.buffer(rows, HIDDEN, BufferKind::Sums)?;
        device.begin_rows(&vec![0; rows])?;
        device.mix_experts(&input, &logits, &experts, &mut out)?;
        results.extend(device.read(&out, rows)?);
    }
    Ok(results)
}

/// One sequence goes on from its own state, and another from the first one's snapshot.
pub fn delta_net(device: &mut impl Device) -> Result<Vec<Vec<f32>>> {
    let shape = DeltaNetShape { key_heads: 2, value_heads: 3, key_dim: 128, value_dim: 128 };
    let head = |head: usize| DeltaHead {
        key_head: head / 2,
        strength_column: head,
        step_column: 3 + head,
        rate: 0.1,
        step_bias: -1.0,
    };
    let (convolution, norm) = (numbers(0, TAPS * shape.channels()), numbers(1, shape.value_dim));
    let mut net = device.delta_net(HostDeltaNet {
        shape,
        heads: (0..3).map(head).collect(),
        convolution,
        norm,
        epsilon: 1e-6,
        slots: 3,
    })?;
    let save = |after, slot| Some(StateSave { after, slot });
    let steps = [
        vec![(span(0, 0, 7, 7), StateUse { source: None, saves: [save(6, 2), save(2, 0), None] })],
        vec![
            (span(0, 6, 1, 1), StateUse { source: Some(2), saves: [save(1, 2), None, None] }),
            (span(1, 2, 4, 4), StateUse { source: Some(0), saves: [save(4, 1), None, None] }),
        ],
        vec![(span(0, 7, 2, 2), StateUse { source: Some(2), saves: [save(2, 2), None, None] })],
    ];
    (0..2).for_each(|slot| device.open_in_one_block(slot, &[0; 9], 9, Default::default()));
    let mut results = Vec::new();
    for (seed, step) in steps.into_iter().enumerate() {
        let (spans, states) = step.into_iter().unzip();
        let batch = Batch { spans, states, patience: PATIENCE, ..Batch::default() };
        let (rows, width) = (batch.rows(), shape.output_width());
        let qkvz = device.filled(2 + seed, rows, shape.channels() + width, BufferKind::Operands)?;
        let gates = device.filled(5 + seed, rows, 6, BufferKind::Sums)?;
        let mut convolved = device.buffer(rows, shape.channels(), BufferKind::Sums)?;
        let mut out = device.buffer(rows, width, BufferKind::Operands)?;
        device.begin(&batch)?;
        device.recur([&qkvz, &gates], &mut net, &mut convolved, &mut out)?;
        results.extend(device.read(&out, rows)?);
    }
    Ok(results)
}
