//! What the window pool and the state pool save, and what the prefix cache can still give with them.

use shardfleet_scheduler::{Limits, Request};

use crate::Simulation;

const PLAIN: Limits = Limits {
    block_size: 4,
    num_blocks: 400,
    max_sequences: 4,
    max_prefill_tokens: 32,
    max_total_tokens: 800,
    window_tokens: 0,
    window_blocks: 0,
    state_slots: 0,
    embedding_rows: 0,
};
const WINDOWED: Limits = Limits { window_tokens: 8, window_blocks: 24, ..PLAIN };
const RECURRENT: Limits = Limits { state_slots: 6, ..PLAIN };

/// Runs a request to its end, and gives its prompt and its reply.
fn turn(simulation: &mut Simulation, prompt: Vec<u32>, max_tokens: usize) -> Vec<u32> {
    let id = simulation.submit(Request { prompt: prompt.clone(), max_tokens, ..Request::default() });
    simulation.check();
    [prompt, simulation.clients[id.0 as usize].output.tokens.clone()].concat()
}

#[test]
fn a_long_request_holds_only_its_window() {
    let mut simulation = Simulation::new(WINDOWED);
    simulation.submit(Request { prompt: (0..500).collect(), max_tokens: 200, ..Request::default() });
    let mut held = Vec::new();
    while simulation.plan() {
        held.push(simulation.scheduler.load().window_blocks_used);
        simulation.commit();
    }
    // A chunk and the window before it, and then the window alone.
    assert_eq!((held.iter().max(), held[20..].iter().max()), (Some(&10), Some(&3)));
    simulation.check();
    assert_eq!((simulation.clients[0].output.tokens.len(), simulation.scheduler.load().preemptions), (200, 0));
}

#[test]
fn a_conversation_s_next_turn_reuses_the_last_whether_or_not_the_reply_comes_back() {
    for limits in [WINDOWED, RECURRENT] {
        let mut simulation = Simulation::new(limits);
        let history = turn(&mut simulation, (0..101).collect(), 50);
        // Far more than the window pool holds passes through in between.
        turn(&mut simulation, (1000..1600).collect(), 1);
        turn(&mut simulation, [history, vec![7; 9]].concat(), 1);
        turn(&mut simulation, (0..99).chain([7; 30]).collect(), 1);
        assert_eq!(simulation.cached_tokens(), [0, 0, 148, 96], "{limits:?}");
    }
}

#[test]
fn a_shared_system_prompt_gets_a_snapshot_once_two_requests_have_shown_where_it_ends() {
    let mut simulation = Simulation::new(RECURRENT);
    for question in 1..4 {
        turn(&mut simulation, (0..42).chain([100 * question; 30]).collect(), 2);
    }
    assert_eq!(simulation.cached_tokens(), [0, 0, 40]);
}

#[test]
fn equal_prompts_that_arrive_together_are_computed_once() {
    let mut simulation = Simulation::new(RECURRENT);
    for _ in 0..3 {
        simulation.submit(Request { prompt: (0..22).collect(), max_tokens: 2, ..Request::default() });
    }
    simulation.check();
    assert_eq!(simulation.cached_tokens(), [0, 20, 20]);
}
