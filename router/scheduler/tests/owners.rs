//! How owners share a scheduler, and requests that arrive from another.

use shardfleet_scheduler::{Limits, Request, RequestId, Resume, Sampled, Scheduler};

fn scheduler(max_sequences: usize, num_blocks: usize) -> Scheduler {
    Scheduler::new(Limits { block_size: 4, num_blocks, max_sequences, max_prefill_tokens: 64, max_total_tokens: 64 })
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
    scheduler.submit(RequestId(1), request(1, 0, 0, 3), Resume { output: vec![9], scored: 0, crashes: 2 }).unwrap();
    assert_eq!([(); 3].map(|()| step(&mut scheduler).unwrap()), [vec![1], vec![1, 0], vec![0]]);
}
