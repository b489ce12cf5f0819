//! An encoder's inputs: never chunked, never cached, and packed into steps.

use std::collections::{HashSet, VecDeque};

use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};
use shardfleet_scheduler::{Finish, Limits, Request, RequestId, Resume, Scheduler, Step, TooLong};

const LIMITS: Limits = Limits {
    block_size: 4,
    num_blocks: 64,
    max_sequences: 16,
    max_prefill_tokens: 20,
    max_total_tokens: 64,
    window_tokens: 0,
    window_blocks: 0,
    state_slots: 0,
    embedding_rows: 0,
};

fn input(length: usize, owner: u64) -> Request {
    Request { prompt: vec![7; length], whole: true, owner, ..Request::default() }
}

fn lengths(step: &Step) -> Vec<usize> {
    step.work.iter().map(|work| work.count).collect()
}

#[test]
fn shorter_inputs_fill_a_step_and_the_one_that_they_passed_is_next() {
    let mut scheduler = Scheduler::new(LIMITS);
    assert_eq!(scheduler.submit(RequestId(99), input(21, 0), Resume::default()), Err(TooLong));
    for (id, length) in (0..).zip([12, 15, 9, 5, 4, 3]) {
        scheduler.submit(RequestId(id), input(length, 0), Resume::default()).unwrap();
    }
    assert_eq!([(); 2].map(|()| lengths(&scheduler.plan().unwrap())), [vec![12, 5, 3], vec![15, 4]]);
}

proptest! {
    #![proptest_config(Config { cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn every_input_runs_whole_and_ends_once(
        arrivals in prop::collection::vec((1..=20usize, 0..3u64, 0..4usize), 1..60),
        num_blocks in 5..40usize,
        max_sequences in 1..9usize,
        crash_at in 0..80usize,
    ) {
        let mut scheduler = Scheduler::new(Limits { num_blocks, max_sequences, ..LIMITS });
        let (mut in_flight, mut ended) = (VecDeque::new(), Vec::new());
        let submit = |scheduler: &mut Scheduler, id: usize| {
            let (length, owner, _) = arrivals[id];
            scheduler.submit(RequestId(id as u64), input(length, owner), Resume::default()).unwrap();
        };
        // With a crash, every input up to the given one that has not ended is submitted again.
        let mut turn = |scheduler: &mut Scheduler, crash: Option<usize>| {
            while let Some(step) = scheduler.plan() {
                let mut blocks = HashSet::new();
                assert!(lengths(&step).iter().sum::<usize>() <= LIMITS.max_prefill_tokens);
                for work in &step.work {
                    assert_eq!((work.start, work.count, work.sample), (0, arrivals[work.request.0 as usize].0, false));
                    assert!(work.new_blocks.len() == work.count.div_ceil(4));
                    assert!(work.new_blocks.iter().all(|&block| blocks.insert(block)), "a block is shared");
                }
                in_flight.push_back(step);
            }
            let load = scheduler.load();
            assert!(load.running <= max_sequences && (load.queued == 0 || !in_flight.is_empty()), "it waits while idle");
            if let Some(last) = crash {
                in_flight.clear();
                assert!(scheduler.crash().is_empty());
                let is_open = |id: &usize| ended.iter().all(|&(done, _)| done != *id as u64);
                (0..=last).filter(is_open).for_each(|id| submit(scheduler, id));
            } else if let Some(step) = in_flight.pop_front() {
                let nothing = vec![None; step.work.len()];
                ended.extend(scheduler.commit(step, &nothing).iter().map(|it| (it.request.0, it.finish)));
            }
        };
        for (id, &(_, _, turns)) in arrivals.iter().enumerate() {
            submit(&mut scheduler, id);
            (0..turns / 2).for_each(|_| turn(&mut scheduler, (id == crash_at).then_some(id)));
        }
        (0..200).for_each(|_| turn(&mut scheduler, None));
        ended.sort_by_key(|&(id, _)| id);
        prop_assert_eq!(ended, (0..arrivals.len() as u64).map(|id| (id, Some(Finish::Length))).collect::<Vec<_>>());
        prop_assert_eq!(scheduler.load().blocks_used, 0);
    }
}
