//! A step allocates nothing. This is the only test in its binary, because the count covers every thread.

mod checkpoints;

use std::alloc::System;

use shardfleet_backend::{Logprobs, SamplingRules};
use shardfleet_checkpoint::DType;
use shardfleet_shard::runners::{NewSequence, Output, Payload, Step, Work};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

#[test]
fn prompts_scores_and_every_sampling_rule_run_without_allocating() {
    let mut runner = checkpoints::runner(&checkpoints::weights(), DType::Bf16, |_| {});
    let rules = SamplingRules {
        repetition_penalty: 1.2,
        frequency_penalty: 0.1,
        temperature: 5.0,
        top_k: 200,
        top_p: 0.9,
        min_p: 0.001,
        typical_p: 0.9,
        logprobs: Logprobs::Processed,
        alternatives: 5,
        ..SamplingRules::default()
    };

    for round in 0..60 {
        let work = (0..3).map(|sequence: u32| {
            let decode =
                Work { sequence: sequence.into(), start: 39 + round, count: 1, sample: true, ..Work::default() };
            let open = Some(NewSequence {
                tokens: (sequence..sequence + 40).collect(),
                prompt_length: 40,
                payload: Payload::Generate { rules: rules.clone(), grammar: None },
            });
            let new_blocks = (8 * sequence..8 * sequence + 8).collect();
            if round == 0 { Work { open, new_blocks, start: 0, count: 40, score: true, ..decode } } else { decode }
        });
        let step = Step { work: work.collect(), ..Step::default() };
        let region = Region::new(ALLOCATOR);
        runner.begin(&step).unwrap();
        runner.finish().unwrap();
        let change = region.change();
        assert_eq!((change.allocations, change.reallocations), (0, 0), "step {round}");

        let results = runner.collect(&step).unwrap();
        let counts = results.iter().map(|result| match &result.output {
            Output::Tokens { sampled, prompt_scores, .. } => (prompt_scores.len(), sampled.len()),
            Output::Row(_) | Output::Stage(_) => panic!("a decoder gives tokens"),
        });
        assert_eq!(Vec::from_iter(counts), [(if round == 0 { 39 } else { 0 }, 1); 3]);
    }
}
