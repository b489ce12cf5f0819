//! Prints as JSON how many microseconds the scheduler takes to plan and commit a step of 256 sequences, by the length
//! of the queue. Requests end and start throughout, so admission is part of the cost.

use std::time::Instant;

use shardfleet_scheduler::{Limits, Request, RequestId, Resume, Sampled, Scheduler};

const RUNNING: usize = 256;
const WARM_UP_STEPS: usize = 300;
const STEPS: usize = 2000;
const SAMPLED: Sampled = Sampled { accepted: 0, token: 7, offer: &[] };

fn mean_micros(queued: usize) -> f64 {
    let mut scheduler = Scheduler::new(Limits {
        block_size: 16,
        num_blocks: 32_768,
        max_sequences: RUNNING,
        max_prefill_tokens: 8192,
        max_total_tokens: 4096,
        window_tokens: 0,
        window_blocks: 0,
        state_slots: 0,
        embedding_rows: 0,
    });
    let (mut submitted, mut seconds) = (0, 0.0);
    for step in 0..WARM_UP_STEPS + STEPS {
        while scheduler.load().queued < queued {
            let prompt = (0..512).map(|at| submitted * 512 + at).collect();
            let request = Request { prompt, max_tokens: 100 + submitted as usize * 37 % 300, ..Request::default() };
            scheduler.submit(RequestId(submitted.into()), request, Resume::default()).expect("it fits");
            submitted += 1;
        }
        let began = Instant::now();
        let planned = scheduler.plan().expect("there is work");
        let (size, sampled): (_, Vec<_>) =
            (planned.work.len(), planned.work.iter().map(|w| w.sample.then_some(SAMPLED)).collect());
        std::hint::black_box(scheduler.commit(planned, &sampled));
        if step >= WARM_UP_STEPS {
            seconds += began.elapsed().as_secs_f64();
            assert_eq!(size, RUNNING);
        }
    }
    seconds * 1e6 / STEPS as f64
}

fn main() {
    println!("{}", serde_json::json!({"1000": mean_micros(1000), "10000": mean_micros(10_000)}));
}
