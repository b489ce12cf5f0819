//! Random histories. `Shard::run` checks the budgets of each step, `Simulation::plan` that blocks are conserved, and
//! `Simulation::check` that each request ends once, with the output that it has alone.

use proptest::{
    collection::vec,
    prelude::*,
    test_runner::{Config, RngSeed},
};
use shardfleet_scheduler::{Limits, Placeholder, Request, RequestId};

use crate::{Simulation, shard::VOCABULARY};

#[derive(Clone, Debug)]
enum Event {
    Submit(Request),
    Cancel(usize),
    Plan,
    Commit,
    Turns(usize),
    Crash(Option<Limits>),
    /// Clients run on tasks of their own, so after a crash they come back in any order, among new ones.
    Resubmit(usize),
    ResubmitAll,
}

/// Pools so small that preemption and eviction are the rule.
fn limits() -> impl Strategy<Value = Limits> {
    let window = prop_oneof![Just((0, 0)), (1..24_usize, 1..60_usize)];
    let states = prop_oneof![Just(0), 2..14_usize];
    (1..6_usize, 40..120_usize, 1..8_usize, 1..24_usize, window, states).prop_map(
        |(block_size, tokens, max_sequences, budget, window, state_slots)| Limits {
            block_size,
            num_blocks: tokens / block_size,
            max_sequences,
            max_prefill_tokens: budget,
            max_total_tokens: 56,
            window_tokens: window.0,
            window_blocks: usize::div_ceil(window.1, block_size),
            state_slots,
            embedding_rows: 6 + tokens % 12,
        },
    )
}

/// Few keys, at places that often agree. A key decides all else about its placeholder.
fn placeholders() -> impl Strategy<Value = Vec<Placeholder>> {
    prop_oneof![Just(Vec::new()), vec((0..3_usize, 0..6_u8), 1..4)].prop_map(|gaps_and_keys| {
        let mut end = 0;
        let placeholder = |(gap, key): (usize, u8)| {
            let (start, size) = (end + 2 * gap, usize::from(key));
            end = start + 2 + size;
            Placeholder {
                start,
                len: 2 + size,
                key: [key; 32],
                stages: 1 + size % 3,
                stage_tokens: 1 + 2 * size,
                whole: key % 2 == 1,
            }
        };
        gaps_and_keys.into_iter().map(placeholder).collect()
    })
}

/// Prompts are one of three stems and a tail, so that they often share blocks.
fn request() -> impl Strategy<Value = Request> {
    let prompt = (0..3_u32, 0..28_u32, vec(0..2_u32, 1..6)).prop_map(|(stem, length, tail)| {
        (0..length).map(|at| (at + stem) % VOCABULARY).chain(tail).collect::<Vec<_>>()
    });
    (prompt, placeholders(), 0..28_usize, vec(0..VOCABULARY, 0..2), prop::bool::weighted(0.25), -1..2_i16, 0..2_usize)
        .prop_map(|(prompt, mut placeholders, max_tokens, end_tokens, score_prompt, priority, salt)| {
            let cache_salt = "s".repeat(salt);
            placeholders.retain(|it| it.end() <= prompt.len());
            let owner = max_tokens as u64 % 3;
            Request {
                prompt,
                max_tokens,
                end_tokens,
                score_prompt,
                priority,
                cache_salt,
                owner,
                whole: false,
                stages: None,
                placeholders,
            }
        })
}

fn event() -> impl Strategy<Value = Event> {
    prop_oneof![
        6 => request().prop_map(Event::Submit),
        2 => any::<usize>().prop_map(Event::Cancel),
        8 => Just(Event::Plan),
        5 => Just(Event::Commit),
        4 => (1..12_usize).prop_map(Event::Turns),
        2 => prop::option::weighted(0.2, limits()).prop_map(Event::Crash),
        4 => any::<usize>().prop_map(Event::Resubmit),
        4 => Just(Event::ResubmitAll),
    ]
}

proptest! {
    #![proptest_config(Config { cases: 1400, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_history_gives_each_request_its_own_output(
        mut limits in limits(),
        events in vec(event(), 1..120),
        speculate in prop_oneof![Just(0), 1..7_usize],
    ) {
        let mut simulation = Simulation::new(limits);
        simulation.shard.speculate = speculate;
        for event in events {
            match event {
                Event::Submit(request) => _ = simulation.submit(request),
                Event::Cancel(_) if simulation.clients.is_empty() => {}
                Event::Cancel(pick) => simulation.cancel(RequestId((pick % simulation.clients.len()) as u64)),
                Event::Plan => _ = simulation.plan(),
                Event::Commit => _ = simulation.commit(),
                Event::Turns(turns) => (0..turns).for_each(|_| _ = simulation.turn()),
                Event::Crash(changed) => {
                    limits = changed.unwrap_or(limits);
                    simulation.lose_shard(limits);
                }
                Event::Resubmit(_) if simulation.handed_back.is_empty() => {}
                Event::Resubmit(pick) => {
                    let id = simulation.handed_back.remove(pick % simulation.handed_back.len());
                    simulation.send(id);
                }
                Event::ResubmitAll => simulation.resubmit_all(),
            }
        }
        simulation.check();
    }

    #[test]
    fn nothing_starves_under_endless_short_arrivals(limits in limits(), first in vec(request(), 1..5)) {
        let mut simulation = Simulation::new(limits);
        let ids: Vec<_> = first.into_iter().map(|request| simulation.submit(request)).collect();
        let served = (0..4000).any(|turn| {
            if simulation.scheduler.load().queued < 8 {
                let prompt = vec![turn % VOCABULARY];
                simulation.submit(Request { prompt, max_tokens: 6, ..Request::default() });
            }
            simulation.turn();
            ids.iter().all(|id| simulation.clients[id.0 as usize].end.is_some())
        });
        prop_assert!(served);
        simulation.check();
    }
}
