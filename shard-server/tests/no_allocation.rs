//! A step allocates nothing. This is the only test in its binary, because the count covers every thread.

use std::{alloc::System, fs, path::Path};

use safetensors::{Dtype, tensor::TensorView};
use shardfleet_checkpoint::{DType, ModelConfig};
use shardfleet_cpu::Cpu;
use shardfleet_planner::Budgets;
use shardfleet_proto::shard::{LogprobKind, Open, SamplingRules, Step, Work};
use shardfleet_shard::{
    Assignment, Isa,
    runner::{Loaded, limits},
};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

fn write_checkpoint(dir: &Path) {
    let config = serde_json::json!({
        "architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 300, "hidden_size": 48,
        "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 3, "num_key_value_heads": 3,
        "max_position_embeddings": 128, "tie_word_embeddings": true,
    });
    fs::write(dir.join("config.json"), config.to_string()).unwrap();
    let values: Vec<u8> = (0..300 * 48).flat_map(|index| (index as f32).powi(2).sin().to_le_bytes()).collect();
    let matrices = ["q", "k", "v", "o"].map(|name| format!("self_attn.{name}_proj")).into_iter();
    let matrices = matrices.chain(["gate", "up", "down"].map(|name| format!("mlp.{name}_proj")));
    let norms = ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"];
    let shapes = matrices
        .map(|name| (format!("layers.0.{name}"), vec![48, 48]))
        .chain(norms.map(|name| (name.to_owned(), vec![48])))
        .chain([("embed_tokens".to_owned(), vec![300, 48])]);
    let tensors = shapes.map(|(name, shape)| {
        let bytes = &values[..4 * shape.iter().product::<usize>()];
        (format!("model.{name}.weight"), TensorView::new(Dtype::F32, shape, bytes).unwrap())
    });
    safetensors::serialize_to_file(tensors, None, &dir.join("model.safetensors")).unwrap();
}

#[test]
fn prompts_scores_and_every_sampling_rule_run_without_allocating() {
    let dir = tempfile::tempdir().unwrap();
    write_checkpoint(dir.path());
    let budgets = Budgets {
        max_input_tokens: 127,
        max_total_tokens: 128,
        max_batch_prefill_tokens: 120,
        max_batch_total_tokens: 384,
        max_batch_size: 3,
    };
    let config = ModelConfig::load(dir.path()).unwrap();
    let assignment = Assignment { dir: dir.path().into(), config, dtype: DType::Bf16, rank: 0, size: 1, budgets };
    let cpu = Cpu::new(Isa::available()[0], 2, 0, limits(&assignment).unwrap()).unwrap();
    let mut runner = Loaded::new(cpu, &assignment).unwrap().with_pool(&assignment, 24).unwrap();
    let rules = SamplingRules {
        repetition_penalty: 1.2,
        frequency_penalty: 0.1,
        temperature: 5.0,
        top_k: 200,
        top_p: 0.9,
        min_p: 0.001,
        typical_p: 0.9,
        logprobs: LogprobKind::Processed.into(),
        alternatives: 5,
        ..SamplingRules::default()
    };

    for round in 0..60 {
        let work = (0..3).map(|sequence: u32| {
            let decode =
                Work { sequence: sequence.into(), start: 39 + round, count: 1, sample: true, ..Work::default() };
            let open = Some(Open {
                tokens: (sequence..sequence + 40).collect(),
                prompt_length: 40,
                rules: Some(rules.clone()),
                second_segment: None,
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
        let counts: Vec<_> = results.iter().map(|result| (result.prompt_scores.len(), result.tokens.len())).collect();
        assert_eq!(counts, [(if round == 0 { 39 } else { 0 }, 1); 3]);
    }
}
