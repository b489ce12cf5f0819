//! Requests in stages, as images are: one stage in a step, shared fairly, and run again from the start after a crash.

use std::collections::{BTreeMap, HashMap};

use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};
use shardfleet_scheduler::{Limits, Progress, Request, RequestId, Resume, Scheduler, SeqId, Stages, TooLong};

const LIMITS: Limits = Limits {
    block_size: 16,
    num_blocks: 300,
    max_sequences: 4,
    max_prefill_tokens: 4608,
    max_total_tokens: 4608,
    window_tokens: 0,
    window_blocks: 0,
    state_slots: 0,
    embedding_rows: 0,
};

fn image(count: usize, tokens: usize, owner: u64) -> Request {
    Request { prompt: vec![7, 1], stages: Some(Stages { count, tokens }), owner, ..Request::default() }
}

fn with(images: impl IntoIterator<Item = Request>) -> Scheduler {
    let mut scheduler = Scheduler::new(LIMITS);
    (0..).zip(images).for_each(|(id, it)| scheduler.submit(RequestId(id), it, Resume::default()).unwrap());
    scheduler
}

/// Runs so many steps, and says whose each was.
fn turns(scheduler: &mut Scheduler, steps: usize) -> Vec<u64> {
    let turn = |_| {
        let step = scheduler.plan().unwrap();
        assert!(scheduler.plan().is_none(), "one step is in flight at most");
        let id = step.work[0].request.0;
        scheduler.commit(step, &[None]);
        id
    };
    (0..steps).map(turn).collect()
}

#[test]
fn a_small_image_gets_as_much_of_the_device_as_a_large_one() {
    let mut scheduler = with([image(30, 4000, 0)]);
    assert_eq!(scheduler.submit(RequestId(9), image(3, 4609, 0), Resume::default()), Err(TooLong));
    assert_eq!(turns(&mut scheduler, 5), [0; 5]);
    scheduler.submit(RequestId(1), image(6, 1000, 0), Resume::default()).unwrap();
    assert_eq!(turns(&mut scheduler, 9), [0, 1, 1, 1, 1, 0, 1, 1, 0]);
}

#[test]
fn an_owner_with_many_images_leaves_another_a_seat_and_half_of_the_steps() {
    let mut scheduler = with(vec![image(50, 1000, 1); 9]);
    assert_eq!(turns(&mut scheduler, 4), [0, 1, 2, 0]);
    scheduler.submit(RequestId(99), image(50, 1000, 2), Resume::default()).unwrap();
    let newcomer = turns(&mut scheduler, 60).into_iter().filter(|&id| id == 99).count();
    assert!((29..=31).contains(&newcomer), "{newcomer}");
    assert_eq!((scheduler.load().running, scheduler.load().queued), (4, 6));
}

#[test]
fn a_cancelled_image_has_no_further_stage() {
    let mut scheduler = with([image(30, 1000, 0)]);
    let step = scheduler.plan().unwrap();
    let sequence = step.work[0].sequence;
    scheduler.cancel(RequestId(0));
    assert_eq!(scheduler.commit(step, &[None]), []);
    let last = scheduler.plan().unwrap();
    assert!(last.work.is_empty() && last.release == [sequence]);
}

#[test]
fn only_an_image_that_keeps_crashing_before_it_advances_is_given_up() {
    let crash_in = |stage: usize| {
        let mut scheduler = with([]);
        scheduler
            .submit(RequestId(0), image(6, 1000, 0), Resume { stages: 2, crashes: 3, ..Resume::default() })
            .unwrap();
        turns(&mut scheduler, stage);
        let _lost = scheduler.plan().unwrap();
        scheduler.crash().len()
    };
    assert_eq!([0, 1, 2, 3].map(crash_in), [1, 1, 1, 0]);
}

proptest! {
    #![proptest_config(Config { cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn every_stage_runs_in_order_and_is_reported_once(
        arrivals in prop::collection::vec((1..8usize, 1..4608usize, 0..3u64, 0..6usize, 0..12u8), 1..30),
        seats in 1..6usize,
    ) {
        let mut scheduler = Scheduler::new(Limits { max_sequences: seats, ..LIMITS });
        // What the clients have been told, and the next stage of each sequence that the shards have open.
        let (mut open, mut shard) = (BTreeMap::<u64, (Request, usize)>::new(), HashMap::<SeqId, usize>::new());
        let run = |scheduler: &mut Scheduler, open: &mut BTreeMap<u64, (Request, usize)>, shard: &mut HashMap<_, _>| {
            let Some(step) = scheduler.plan() else { return false };
            step.release.iter().for_each(|sequence| assert!(shard.remove(sequence).is_some()));
            for work in &step.work {
                assert_eq!(work.open.is_some(), !shard.contains_key(&work.sequence));
                let next = shard.entry(work.sequence).or_default();
                assert_eq!(work.stage, Some(std::mem::replace(next, *next + 1)));
            }
            assert!(step.work.len() <= 1 && shard.len() <= seats);
            let sampled = vec![None; step.work.len()];
            for Progress { request, stages, finish, .. } in scheduler.commit(step, &sampled) {
                let (image, told) = open.get_mut(&request.0).unwrap();
                *told += 1;
                assert_eq!((stages, finish.is_some()), (*told, *told == image.stages.unwrap().count));
                open.retain(|&id, _| id != request.0 || finish.is_none());
            }
            true
        };
        for (id, &(count, tokens, owner, steps, mishap)) in (0..).zip(&arrivals) {
            open.insert(id, (image(count, tokens, owner), 0));
            scheduler.submit(RequestId(id), image(count, tokens, owner), Resume::default()).unwrap();
            (0..steps).for_each(|_| _ = run(&mut scheduler, &mut open, &mut shard));
            if mishap == 0 {
                open.pop_first().into_iter().for_each(|(id, _)| scheduler.cancel(RequestId(id)));
            } else if mishap == 1 {
                let _lost = scheduler.plan();
                prop_assert_eq!(scheduler.crash(), []);
                shard.clear();
                for (&id, (image, stages)) in &open {
                    scheduler.submit(RequestId(id), image.clone(), Resume { stages: *stages, ..Resume::default() }).unwrap();
                }
            }
            prop_assert_eq!(scheduler.load().running + scheduler.load().queued, open.len());
        }
        while run(&mut scheduler, &mut open, &mut shard) {}
        prop_assert!(open.is_empty() && shard.is_empty());
    }
}
