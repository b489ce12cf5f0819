//! How owners share a scheduler, and requests that arrive from another.

use shardfleet_scheduler::{Limits, Request, RequestId, Resume, Sampled, Scheduler};

fn scheduler(max_sequences: usize, num_blocks: usize) -> Scheduler {
    Scheduler::new(Limits {
        block_size: 4,
        num_blocks,
        max_sequences,
        max_prefill_tokens: 64,
        max_total_tokens: 64,
        window_tokens: 0,
        window_blocks: 0,
        state_slots: 0,
        embedding_rows: 0,
    })
}

fn request(id: u64, owner: u64, priority: i16, max_tokens: usize) -> Request {
    Request { prompt: vec![id as u32; 3], max_tokens, priority, owner, ..Request::default() }
}

/// Runs a step, and gives the requests that had work in it.
fn step(scheduler: &mut Scheduler) -> Option<Vec<u64>> {
    let step = scheduler.plan()?;
    let (ids, sampled): (_, Vec<_>) = step
        .work
        .iter()
        .map(|work| (work.request.0, work.sample.then_some(Sampled { accepted: 0, token: 9, offer: &[] })))
        .unzip();
    scheduler.commit(step, &sampled);
    Some(ids)
}

#[test]
fn owners_take_turns_whatever_their_priorities() {
    let mut scheduler = scheduler(1, 16);
    for (id, (owner, priority)) in (0..).zip([(1, -1000), (1, -1000), (1, -1000), (2, 0), (2, 0), (3, 9)]) {
        scheduler.submit(RequestId(id), request(id, owner, priority, 1), Resume::default()).unwrap();
    }
    assert_eq!(std::iter::from_fn(|| step(&mut scheduler)).flatten().collect::<Vec<_>>(), [0, 3, 5, 1, 4, 2]);
}

#[test]
fn the_owner_that_runs_the_most_is_preempted() {
    let mut scheduler = scheduler(3, 6);
    for (id, (owner, priority)) in (0..).zip([(1, -1000), (1, -1000), (2, 0)]) {
        scheduler.submit(RequestId(id), request(id, owner, priority, 12), Resume::default()).unwrap();
    }
    assert_eq!(std::iter::from_fn(|| step(&mut scheduler)).find(|ids| ids.len() < 3), Some(vec![0, 2]));
}

#[test]
fn a_suspect_from_another_replica_runs_alone_until_it_advances() {
    let mut scheduler = scheduler(2, 16);
    scheduler.submit(RequestId(0), request(0, 0, 0, 9), Resume::default()).unwrap();
    step(&mut scheduler);
    scheduler
        .submit(RequestId(1), request(1, 0, 0, 3), Resume { output: vec![9], crashes: 2, ..Resume::default() })
        .unwrap();
    assert_eq!([(); 3].map(|()| step(&mut scheduler).unwrap()), [vec![1], vec![1, 0], vec![0]]);
}

#[test]
fn streams_that_are_slow_on_the_host_take_turns_and_hold_up_no_other() {
    let mut scheduler = scheduler(8, 128);
    for id in 0..8 {
        scheduler.submit(RequestId(id), request(id, 0, 0, 40), Resume::default()).unwrap();
    }
    step(&mut scheduler);
    (0..6).for_each(|id| scheduler.record_host_time(RequestId(id), 0.026));
    scheduler.record_host_time(RequestId(6), 0.001);
    let steps = [(); 4].map(|()| step(&mut scheduler).unwrap());
    assert_eq!(steps, [[0, 1, 6, 7], [2, 3, 6, 7], [4, 5, 6, 7], [0, 1, 6, 7]]);

    (0..6).for_each(|id| scheduler.record_host_time(RequestId(id), 0.19));
    let sizes = [(); 6].map(|()| step(&mut scheduler).unwrap().len());
    assert_eq!(sizes, [3, 2, 2, 3, 2, 2], "a turn that is too long is made up for");
    (6..8).for_each(|id| scheduler.cancel(RequestId(id)));
    assert_eq!([(); 3].map(|()| step(&mut scheduler).unwrap().len()), [1; 3], "but not with idle steps");
}

#[test]
fn work_that_the_shards_defer_is_done_again_from_the_confirmed_tokens() {
    let mut scheduler = scheduler(2, 16);
    scheduler.submit(RequestId(0), request(5, 0, 0, 9), Resume::default()).unwrap();
    step(&mut scheduler);
    let void = [Some(Sampled { accepted: 0, token: 1, offer: &[] })];
    let (first, second) = (scheduler.plan().unwrap(), scheduler.plan().unwrap());
    scheduler.preempt(&first.work[0]);
    assert!(scheduler.commit(first, &void).is_empty());
    let again = scheduler.plan().unwrap();
    assert_eq!(again.work[0].open.as_ref().unwrap().tokens, [5, 5, 5, 9]);
    scheduler.preempt(&second.work[0]);
    assert!(scheduler.commit(second, &void).is_empty());
    assert_eq!((scheduler.commit(again, &void).len(), scheduler.load().preemptions), (1, 1));
}
