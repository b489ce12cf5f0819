use shardfleet_backend::{DeltaHead, DeltaNetShape, HostDeltaNet, StateSave, StateUse, TAPS};

use super::*;
use crate::kernels::delta_net::{DeltaNet, Spans};

const SHAPE: DeltaNetShape = DeltaNetShape { key_heads: 2, value_heads: 3, key_dim: 32, value_dim: 64 };
const TOKENS: usize = 23;

fn weights() -> HostDeltaNet {
    let mut rng = StdRng::seed_from_u64(12);
    let head = |head: usize| DeltaHead {
        key_head: head / 2,
        strength_column: head,
        step_column: 5 - head,
        rate: 0.3,
        step_bias: -1.0,
    };
    let [convolution, norm] = [TAPS * SHAPE.channels(), SHAPE.value_dim].map(|len| random(&mut rng, 1, len).remove(0));
    HostDeltaNet { shape: SHAPE, heads: (0..3).map(head).collect(), convolution, norm, epsilon: 1e-6, slots: 2 }
}

fn twin(net: &HostDeltaNet, qkvz: &[Vec<f32>], gates: &[Vec<f32>]) -> Vec<Vec<f64>> {
    let (DeltaNetShape { key_heads, key_dim, value_dim, .. }, channels) = (SHAPE, SHAPE.channels());
    let (sigmoid, squares) =
        (|x: f64| 1.0 / (1.0 + (-x).exp()), |values: &[f64]| values.iter().map(|x| x * x).sum::<f64>());
    let (mut columns, mut results) = (vec![vec![0.0; key_dim]; SHAPE.output_width()], Vec::new());
    for (token, gates) in gates.iter().map(|gates| widened(gates)).enumerate() {
        let convolved = |channel: usize| {
            let term = |back: usize| {
                f64::from(qkvz[token - back][channel] * net.convolution[(TAPS - 1 - back) * channels + channel])
            };
            let sum: f64 = (0..TAPS.min(token + 1)).map(term).sum();
            sum * sigmoid(sum)
        };
        let unit = |head: usize| {
            let values: Vec<f64> = (head * key_dim..(head + 1) * key_dim).map(convolved).collect();
            Vec::from_iter(values.iter().map(|x| x / (squares(&values) + 1e-6).sqrt()))
        };
        let mut row = Vec::new();
        for (index, head) in net.heads.iter().enumerate() {
            let (query, key, own) =
                (unit(head.key_head), unit(key_heads + head.key_head), index * value_dim..(index + 1) * value_dim);
            let decay =
                (-f64::from(head.rate) * (gates[head.step_column] + f64::from(head.step_bias)).exp().ln_1p()).exp();
            let read = |state: &[f64], with: &[f64]| state.iter().zip(with).map(|(a, b)| a * b).sum::<f64>();
            let take = |column: usize| {
                let state = &mut columns[column];
                state.iter_mut().for_each(|x| *x *= decay);
                let change = sigmoid(gates[head.strength_column])
                    * (convolved(2 * key_heads * key_dim + column) - read(state, &key));
                state.iter_mut().zip(&key).for_each(|(x, key)| *x += key * change);
                read(state, &query) / (key_dim as f64).sqrt()
            };
            let out: Vec<f64> = own.clone().map(take).collect();
            let (scale, z) =
                (1.0 / (squares(&out) / value_dim as f64 + 1e-6).sqrt(), widened(&qkvz[token][channels..][own]));
            row.extend((0..value_dim).map(|at| out[at] * scale * f64::from(net.norm[at]) * z[at] * sigmoid(z[at])));
        }
        results.push(row);
    }
    results
}

#[test]
fn a_delta_net_matches_the_twin_and_gives_the_same_bits_in_any_chunks_and_from_a_snapshot() {
    let mut rng = StdRng::seed_from_u64(13);
    let (qkvz, gates) =
        (random(&mut rng, TOKENS, SHAPE.channels() + SHAPE.output_width()), random(&mut rng, TOKENS, 6));
    let expected = twin(&weights(), &qkvz, &gates);
    for isa in Isa::available() {
        let (mut net, mut pool) = (DeltaNet::new(&mut Arena::default(), weights()).unwrap(), Pool::new(3).unwrap());
        let mut run = |tokens: Range<usize>, source: u32, snapshot: Option<usize>| {
            let (start, count) = (tokens.start, tokens.len());
            let saves =
                [Some(StateSave { after: count, slot: 0 }), snapshot.map(|after| StateSave { after, slot: 1 }), None];
            let spans = &[Span::new(Slot(0), start, count, count)];
            let batch =
                Spans { spans, states: &[StateUse { source: (start > 0).then_some(source), saves }], first_rows: &[0] };
            let [mut convolved, mut out] =
                [SHAPE.channels(), SHAPE.output_width()].map(|width| buffer(&vec![vec![f32::NAN; width]; count]));
            net.run(
                (isa, &mut pool),
                batch,
                [&buffer(&qkvz[tokens.clone()]), &buffer(&gates[tokens])],
                &mut convolved,
                &mut out,
            );
            rows_of(&out)
        };
        let whole = run(0..TOKENS, 0, None);
        whole.iter().zip(&expected).for_each(|(found, expected)| assert_close(found, expected, 1e-4));
        assert_eq!(
            [run(0..1, 0, None), run(1..3, 0, None), run(3..12, 0, Some(1)), run(12..TOKENS, 0, None)].concat(),
            whole
        );
        assert_eq!(run(4..TOKENS, 1, None), whole[4..]);
    }
}
