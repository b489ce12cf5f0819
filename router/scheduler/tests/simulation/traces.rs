//! One readable trace for each policy. A line is a step; `r0 4..8 as s1 +[2] sample` computes positions 4 to 7 of
//! request 0, opens it as sequence 1, gives it block 2 and samples.

use insta::assert_snapshot;
use shardfleet_scheduler::{Finish, Limits, Request, RequestId, Token};

use crate::{End, Simulation, shard::alone};

const LIMITS: Limits = Limits {
    block_size: 4,
    num_blocks: 32,
    max_sequences: 4,
    max_prefill_tokens: 8,
    max_total_tokens: 64,
    window_tokens: 0,
    window_blocks: 0,
    state_slots: 0,
    embedding_rows: 0,
};

fn request(prompt: impl IntoIterator<Item = Token>, max_tokens: usize) -> Request {
    Request { prompt: prompt.into_iter().collect(), max_tokens, ..Request::default() }
}

fn simulate(limits: Limits, requests: impl IntoIterator<Item = Request>) -> Simulation {
    let mut simulation = Simulation::new(limits);
    requests.into_iter().for_each(|request| _ = simulation.submit(request));
    simulation
}

#[test]
fn a_stream_continues_beside_a_chunked_prompt() {
    assert_snapshot!(simulate(LIMITS, [request(0..3, 5), request(100..120, 2)]).check());
}

#[test]
fn a_short_prompt_passes_long_ones() {
    assert_snapshot!(simulate(LIMITS, [request(0..24, 1), request(100..124, 1), request(200..206, 1)]).check());
}

#[test]
fn requests_that_arrive_together_compute_a_common_prefix_once() {
    let tails = [100..120, 200..201, 300..302];
    let mut simulation = simulate(LIMITS, tails.map(|tail| request((0..12).chain(tail), 1)));
    assert_snapshot!(simulation.check());
    assert_eq!(simulation.cached_tokens(), [0, 12, 12]);
}

#[test]
fn the_next_turn_of_a_chat_reuses_the_reply() {
    let mut simulation = simulate(LIMITS, [request(0..5, 8)]);
    simulation.check();
    let reply = simulation.clients[0].output.tokens.clone();
    simulation.submit(request((0..5).chain(reply).chain(50..53), 1));
    simulation.check();
    assert_eq!(simulation.cached_tokens(), [0, 12]);
}

#[test]
fn the_youngest_is_preempted_and_waits_until_it_fits() {
    let mut simulation = simulate(Limits { num_blocks: 4, ..LIMITS }, [request(0..4, 8), request(100..104, 8)]);
    assert_snapshot!(simulation.check());
    assert_eq!(simulation.scheduler.load().preemptions, 1);
}

#[test]
fn scoring_skips_the_cache_and_resumes_where_it_was() {
    let mut simulation = simulate(Limits { max_prefill_tokens: 6, ..LIMITS }, [request(0..14, 1)]);
    simulation.check();
    simulation.submit(Request { score_prompt: true, ..request(0..14, 0) });
    simulation.turn();
    simulation.crash(Limits { max_prefill_tokens: 4, ..LIMITS });
    assert_snapshot!(simulation.check());
}

#[test]
fn results_after_an_end_token_or_a_cancel_are_dropped() {
    let first_token = alone(&request(0..3, 1)).tokens;
    let mut simulation = simulate(LIMITS, [Request { end_tokens: first_token, ..request(0..3, 9) }, request(9..11, 9)]);
    simulation.turn();
    simulation.cancel(RequestId(1));
    assert_snapshot!(simulation.check());
}

#[test]
fn a_request_that_crashes_the_shards_fails_alone() {
    let mut simulation = simulate(LIMITS, [request(0..2, 3), request(100..102, 3), request(200..202, 3)]);
    let poison = RequestId(1);
    while simulation.clients[1].end.is_none() {
        while simulation.plan() {}
        if simulation.in_flight[0].0.work.iter().any(|work| work.request == poison) {
            simulation.crash(LIMITS);
        } else {
            simulation.commit();
        }
    }
    assert_snapshot!(simulation.check());
    assert_eq!(simulation.clients.iter().filter(|client| client.end == Some(End::Guilty)).count(), 1);
}

#[test]
fn a_request_that_advances_survives_any_number_of_crashes() {
    let limits = Limits { max_prefill_tokens: 16, ..LIMITS };
    let mut simulation = simulate(limits, [request(0..2, 12)]);
    for _ in 0..10 {
        simulation.turn();
        simulation.plan();
        simulation.crash(limits);
    }
    simulation.check();
    assert_eq!(simulation.clients[0].output.tokens.len(), 12);
}

#[test]
fn a_lower_priority_starts_first() {
    let requests = [1, 0, -1, 0].map(|priority| Request { priority, ..request(0..3, 1) });
    let trace = simulate(Limits { max_sequences: 1, ..LIMITS }, requests).check();
    let ended: Vec<_> = trace.lines().filter_map(|line| Some(line.split_once(" ends")?.0.trim())).collect();
    assert_eq!(ended, ["r2", "r1", "r3", "r0"]);
}

#[test]
fn only_requests_with_the_same_salt_share_a_prefix() {
    let requests = ["a", "b", "", "a"].map(|salt| Request { cache_salt: salt.into(), ..request(0..9, 1) });
    let mut simulation = simulate(LIMITS, requests);
    simulation.check();
    assert_eq!(simulation.cached_tokens(), [0, 0, 0, 8]);
}

const ROOMY: Limits = Limits {
    block_size: 16,
    num_blocks: 100,
    max_sequences: 4,
    max_prefill_tokens: 300,
    max_total_tokens: 1000,
    window_tokens: 0,
    window_blocks: 0,
    state_slots: 0,
    embedding_rows: 0,
};

#[test]
fn drafts_that_are_right_save_steps() {
    let [plain, drafted] = [0, 6].map(|speculate| {
        let mut simulation = Simulation::new(ROOMY);
        simulation.shard.speculate = speculate;
        simulation.submit(Request { prompt: vec![1, 2], max_tokens: 200, ..Request::default() });
        simulation.check().matches("sample").count()
    });
    assert!(plain == 200 && drafted < 130, "{plain} {drafted}");
}

#[test]
fn a_prompt_has_short_steps_beside_a_stream_and_the_whole_budget_alone() {
    let mut simulation = Simulation::new(ROOMY);
    simulation.token_seconds = Some(0.00099);
    simulation.submit(Request { prompt: vec![1; 40], max_tokens: 4, ..Request::default() });
    simulation.turn();
    simulation.submit(Request { prompt: vec![2; 600], max_tokens: 1, ..Request::default() });
    let trace = simulation.check();
    assert!(trace.contains("r1 0..60 ") && trace.contains("r1 60..120\nr1 120..420\n"), "{trace}");
}

#[test]
fn a_prompt_waits_while_a_stream_may_need_the_last_block() {
    let mut simulation = simulate(Limits { num_blocks: 3, ..LIMITS }, [request(0..4, 8), request(100..105, 4)]);
    simulation.check();
    assert_eq!(simulation.scheduler.load().preemptions, 0);
}

#[test]
fn a_higher_priority_value_is_preempted_first_even_if_it_is_older() {
    let requests = [Request { priority: 1, ..request(0..4, 8) }, request(100..104, 8)];
    let mut simulation = simulate(Limits { num_blocks: 4, ..LIMITS }, requests);
    let trace = simulation.check();
    assert_eq!(simulation.scheduler.load().preemptions, 1);
    assert!(trace.find("r1 ends") < trace.find("r0 ends"), "{trace}");
}

/// `request` has had work in three crashes, so one more would fail it. Its first step since then has landed.
fn after_three_crashes_and_a_step(request: Request) -> Simulation {
    let mut simulation = simulate(LIMITS, [request]);
    for _ in 0..3 {
        assert!(simulation.plan());
        simulation.crash(LIMITS);
    }
    assert!(simulation.plan() && simulation.commit());
    simulation
}

#[test]
fn a_crash_counts_against_a_suspect_only_if_it_had_work_in_flight() {
    for (has_work, end) in [(false, End::Finished(Finish::Length)), (true, End::Guilty)] {
        let mut simulation = after_three_crashes_and_a_step(request(0..20, 2));
        assert!(!has_work || simulation.plan());
        simulation.crash(LIMITS);
        simulation.check();
        assert_eq!(simulation.clients[0].end, Some(end));
    }
}

#[test]
fn a_token_or_some_scores_clear_a_suspect_of_earlier_crashes() {
    for request in [request(0..2, 4), Request { score_prompt: true, ..request(0..20, 0) }] {
        let mut simulation = after_three_crashes_and_a_step(request);
        assert!(simulation.plan());
        simulation.crash(LIMITS);
        simulation.check();
        assert_eq!(simulation.clients[0].end, Some(End::Finished(Finish::Length)));
    }
}

#[test]
fn a_prompt_that_was_interrupted_does_not_count_its_own_blocks_as_cached() {
    let mut simulation = simulate(LIMITS, [request(100..102, 1)]);
    for _ in 0..2 {
        simulation.resubmit_all();
        simulation.plan();
        simulation.lose_shard(LIMITS);
    }
    simulation.submit(request(0..20, 1));
    assert!(simulation.plan() && simulation.commit());
    // The first request returns as a suspect, and so takes the second off the shards.
    let trace = simulation.check();
    assert!(trace.contains("r1 8..16 as"), "{trace}");
    assert_eq!(simulation.cached_tokens(), [0, 0]);
}
