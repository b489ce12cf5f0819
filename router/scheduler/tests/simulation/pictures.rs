//! What the random histories do not show of placeholders: that work is saved, and that streams go on meanwhile.

use shardfleet_scheduler::{Limits, Placeholder, Request};

use crate::Simulation;

const LIMITS: Limits = Limits {
    block_size: 4,
    num_blocks: 64,
    max_sequences: 4,
    max_prefill_tokens: 16,
    max_total_tokens: 128,
    window_tokens: 0,
    window_blocks: 0,
    state_slots: 0,
    embedding_rows: 32,
};

/// `before` tokens of text, a picture of 12 that takes 10 stages, and text up to `length`.
fn request(before: u32, key: u8, length: u32) -> Request {
    let picture =
        Placeholder { start: before as usize, len: 12, key: [key; 32], stages: 10, stage_tokens: 8, whole: false };
    Request {
        prompt: (0..length).map(|at| at % 7).collect(),
        max_tokens: 2,
        placeholders: vec![picture],
        ..Request::default()
    }
}

#[test]
fn a_picture_is_encoded_once_and_shares_a_prefix_only_with_itself() {
    let mut simulation = Simulation::new(LIMITS);
    let stages = [request(5, 1, 21), request(5, 1, 40), request(2, 1, 21), request(5, 2, 21)].map(|request| {
        simulation.submit(request);
        simulation.check();
        simulation.shard.tower.stages_run
    });
    assert_eq!((stages, simulation.cached_tokens()), ([10, 10, 10, 20], vec![0, 20, 0, 4]));
}

#[test]
fn a_stream_and_a_short_prompt_go_on_while_a_picture_is_encoded() {
    let mut simulation = Simulation::new(LIMITS);
    simulation.submit(Request { prompt: vec![9], max_tokens: 50, ..Request::default() });
    simulation.turn();
    simulation.submit(request(5, 1, 21));
    simulation.submit(Request { prompt: vec![8, 8], max_tokens: 1, ..Request::default() });
    while simulation.clients[1].output.tokens.is_empty() {
        let before = (simulation.clients[0].output.tokens.len(), simulation.shard.tower.stages_run);
        simulation.turn();
        assert_eq!(simulation.clients[0].output.tokens.len(), before.0 + 1);
        assert!(simulation.shard.tower.stages_run <= before.1 + 2);
    }
    assert!(simulation.clients[2].end.is_some());
    simulation.check();
}
