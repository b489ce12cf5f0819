//! Budgets, sizes and advice.

#[path = "../../tests/checkpoint/fixtures.rs"]
mod fixtures;

use proptest::{option, prelude::*};
use serde_json::json;
use shardfleet_checkpoint::{DType, ModelConfig, Quantize};
use shardfleet_planner::{BLOCK_SIZE, Budgets, Hardware, Plan, PlanError, PlanOptions, ROUTER_BYTES, plan};

use crate::fixtures::{assert_error, model, seeded};

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

fn llama_2_13b() -> ModelConfig {
    model(json!({"vocab_size": 32000, "hidden_size": 5120, "intermediate_size": 13824, "num_hidden_layers": 40,
        "num_attention_heads": 40, "num_key_value_heads": 40, "max_position_embeddings": 4096,
        "tie_word_embeddings": false}))
}

fn qwen2_72b() -> ModelConfig {
    model(json!({"architectures": ["Qwen2ForCausalLM"], "vocab_size": 152064, "hidden_size": 8192,
        "intermediate_size": 29568, "num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8,
        "max_position_embeddings": 32768, "tie_word_embeddings": false}))
}

fn cpu(memory_bytes: u64) -> Hardware {
    Hardware::Cpu { memory_bytes, cores: 4, compact_weights: false }
}

fn gpus(count: usize, gibibytes: u64) -> Hardware {
    Hardware::Gpus { count, memory_bytes: gibibytes * GIB, fraction: 0.9 }
}

/// Reads flags as they appear in messages, on top of `options`.
fn given(mut options: PlanOptions, flags: &str) -> PlanOptions {
    let words: Vec<_> = flags.split_whitespace().collect();
    for pair in words.windows(2) {
        let option = match pair[0] {
            "--max-input-tokens" => &mut options.max_input_tokens,
            "--max-total-tokens" => &mut options.max_total_tokens,
            "--max-batch-prefill-tokens" => &mut options.max_batch_prefill_tokens,
            "--max-batch-total-tokens" => &mut options.max_batch_total_tokens,
            "--max-batch-size" => &mut options.max_batch_size,
            "--num-shard" => &mut options.num_shard,
            "--threads" => &mut options.threads,
            _ => continue,
        };
        *option = Some(pair[1].parse().unwrap());
    }
    options
}

fn smol_plan(memory_bytes: u64, flags: &str) -> Result<Plan, PlanError> {
    plan(&model(json!({})), DType::Bf16, &cpu(memory_bytes), &given(PlanOptions::default(), flags))
}

fn budgets(plan: &Plan) -> [usize; 5] {
    let it = plan.budgets;
    [
        it.max_input_tokens,
        it.max_total_tokens,
        it.max_batch_prefill_tokens,
        it.max_batch_total_tokens,
        it.max_batch_size,
    ]
}

#[test]
fn a_roomy_cpu_gets_the_defaults() {
    let plan = smol_plan(16 * GIB, "").unwrap();
    assert_eq!((plan.num_shard, plan.threads, budgets(&plan)), (1, 4, [8191, 8192, 512, 65536, 128]));
    // The published count of parameters, of which 61 norms of 576 are held in f32.
    assert_eq!(plan.shards[0].weights_bytes, 134_515_008 * 2 + 61 * 576 * 2);
    // A key or a value has a scale in f32.
    assert_eq!(plan.shards[0].kv_bytes, 65536 * 30 * 3 * 2 * (64 * 2 + 4));
    assert_eq!(serde_json::to_value(&plan).unwrap()["dtype"], "bfloat16");
    assert!(plan.to_string().contains("256.6 MiB"), "{plan}");
    assert_eq!(smol_plan(16 * GIB, "--num-shard 9").unwrap().threads, 1);
}

#[test]
fn less_memory_takes_half_of_what_is_free_then_one_request_then_a_shorter_context() {
    let half = smol_plan(GIB, "").unwrap();
    let shard = &half.shards[0];
    let free = GIB - ROUTER_BYTES - shard.weights_bytes - shard.workspace_bytes;
    assert!((0..16 * shard.kv_bytes_per_token).contains(&(free / 2 - shard.kv_bytes)), "{half}");

    assert_eq!(budgets(&smol_plan(650 * MIB, "").unwrap()), [8191, 8192, 512, 8192, 128]);

    let short = smol_plan(500 * MIB, "").unwrap();
    let total = short.budgets.max_total_tokens;
    assert!((2048..8192).contains(&total) && short.budgets.max_batch_total_tokens == total, "{short}");
    assert!(short.notes.iter().any(|note| note.contains("reduced from the model's context of 8192")));
    assert_error(smol_plan(500 * MIB, &format!("--max-total-tokens {}", total + 1)), &["weights", "workspace", "KV"]);
}

#[test]
fn derived_budgets_shrink_to_a_tiny_pool_and_given_ones_stay() {
    let of = |flags| budgets(&smol_plan(GIB, flags).unwrap());
    assert_eq!(of("--max-batch-total-tokens 256"), [255, 256, 256, 256, 16]);
    assert_eq!(of("--max-batch-total-tokens 1000"), [991, 992, 512, 992, 62]);
    assert_eq!(of("--max-batch-total-tokens 1000 --max-total-tokens 1000"), [999, 1000, 512, 1008, 63]);
    let tgi =
        "--max-input-tokens 1500 --max-total-tokens 2000 --max-batch-prefill-tokens 4500 --max-batch-total-tokens 6000";
    assert_eq!(of(tgi), [1500, 2000, 4500, 6000, 128]);
}

#[test]
fn contradictions_name_both_sides() {
    for (one, other) in [
        ("--max-input-tokens 100", "--max-total-tokens 100"),
        ("--max-total-tokens 300", "--max-batch-total-tokens 256"),
        ("--max-input-tokens 256", "--max-batch-total-tokens 256"),
        ("--max-batch-prefill-tokens 257", "--max-batch-total-tokens 256"),
        ("--max-total-tokens 8193", "8192"),
        ("--max-input-tokens 8192", "context"),
    ] {
        assert_error(smol_plan(GIB, &format!("{one} {other}")), &[one, other]);
    }
    assert_error(smol_plan(GIB, "--num-shard 10"), &["--num-shard", "9 query heads"]);
    for flag in ["--max-input-tokens", "--max-batch-total-tokens", "--max-batch-size", "--num-shard", "--threads"] {
        assert_error(smol_plan(GIB, &format!("{flag} 0")), &[flag, "not 0"]);
        assert_error(smol_plan(GIB, &format!("{flag} {}", usize::MAX)), &[flag]);
    }
    let three = PlanOptions { num_shard: Some(3), ..PlanOptions::default() };
    assert_error(plan(&qwen2_72b(), DType::Bf16, &gpus(2, 80), &three), &["--num-shard 3", "--gpu-count is 2"]);
}

#[test]
fn llama_2_13b_needs_a_second_gpu_of_24_gib() {
    let on = |hardware| plan(&llama_2_13b(), DType::F16, &hardware, &PlanOptions::default());
    assert_error(on(gpus(1, 24)), &["16-bit weights (float16) do not fit", "24.24 GiB", "--gpu-count 2 --num-shard 2"]);
    assert_error(on(gpus(1, 24)), &["\n  --quantize int8  (", "\n  --quantize int4  ("]);
    assert_eq!(on(Hardware::Gpus { count: 8, memory_bytes: 24 * GIB, fraction: 1.0 }).unwrap().num_shard, 2);
    // With a tenth less, what NCCL takes leaves two of them no room for four full-length requests.
    assert_eq!(on(gpus(8, 24)).unwrap().num_shard, 4);
}

#[test]
fn advice_names_fp8_and_a_limit_that_sum_parts_sets() {
    let long = PlanOptions { max_total_tokens: Some(4096), ..PlanOptions::default() };
    assert_error(
        plan(&llama_2_13b(), DType::F16, &gpus(1, 32), &long),
        &["--kv-cache-dtype fp8  (", "--quantize fp8  ("],
    );
    let mut in_parts = llama_2_13b();
    in_parts.sum_parts = Some(1);
    assert_error(plan(&in_parts, DType::F16, &gpus(8, 24), &long), &["--sum-parts 1 allows at most 1 of the 8 GPUs"]);
}

#[test]
fn qwen2_72b_matches_the_calculation_by_hand() {
    for shards in [2u64, 4] {
        let options = PlanOptions { num_shard: Some(shards as usize), ..PlanOptions::default() };
        let plan = plan(&qwen2_72b(), DType::Bf16, &gpus(shards as usize, 80), &options).unwrap();
        let attention = 2 * 8192 * 8192 + 2 * 8192 * (8 * 128);
        let mlp = 3 * 8192 * 29568;
        let embeddings = 2 * 152_064 * 8192;
        let norms = (2 * 80 + 1) * 8192;
        let biases = 80 * (64 + 8 + 8) * 128;
        let weights = ((80 * (attention + mlp) + embeddings) * 2 + biases * 4) / shards + norms * 4;
        let kv_per_token = 80 * (8 / shards) * 2 * 128 * 2;
        let pool = plan.budgets.max_batch_total_tokens as u64;
        for shard in &plan.shards {
            assert_eq!((shard.weights_bytes, shard.kv_bytes), (weights, pool * kv_per_token));
        }
        // The pool is all that is left of 72 GiB: one block more does not fit.
        assert!(plan.shards[0].total_bytes() <= 72 * GIB, "{plan}");
        let more = PlanOptions { max_batch_total_tokens: Some(pool as usize + 16), ..options };
        assert!(self::plan(&qwen2_72b(), DType::Bf16, &plan.hardware, &more).is_err(), "{plan}");
        assert_eq!(plan.budgets.max_total_tokens as u64, pool.min(32768));
    }
}

#[test]
fn rounded_weights_take_their_bits_and_four_bytes_a_group() {
    let (hardware, norms) = (Hardware::Cpu { memory_bytes: 1 << 34, cores: 1, compact_weights: false }, 61 * 576 * 4);
    let (layers, embedding) = (30 * 576 * (2 * 576 + 2 * 192 + 3 * 1536), 49152 * 576);
    for (mode, layer_bytes) in [(Quantize::Int8, layers / 64 * 68), (Quantize::Int4, layers / 32 * 20)] {
        let plan =
            plan(&model(json!({})).quantized(mode).unwrap(), DType::Bf16, &hardware, &PlanOptions::default()).unwrap();
        assert_eq!(plan.shards[0].weights_bytes, layer_bytes + embedding / 64 * 68 + norms);
    }
}

#[test]
fn each_kind_of_advice_is_given_where_it_helps() {
    assert_error(
        smol_plan(GIB, "--max-batch-total-tokens 100000"),
        &["for 100000 tokens", "\n  --max-batch-total-tokens "],
    );
    assert_error(smol_plan(GIB, "--max-batch-size 100000"), &["--max-batch-size 128"]);
    assert_error(smol_plan(200 * MIB, ""), &["256.6 MiB", "MiB of free memory"]);
    assert_error(plan(&model(json!({})), DType::F32, &cpu(600 * MIB), &PlanOptions::default()), &["--dtype bfloat16"]);
}

fn any_options() -> impl Strategy<Value = PlanOptions> {
    let tokens = || option::weighted(0.3, prop_oneof![2..300usize, 2..4096usize, 2..300_000usize]);
    (tokens(), tokens(), tokens(), tokens(), tokens(), option::of(1..5usize)).prop_map(|it| PlanOptions {
        max_input_tokens: it.0,
        max_total_tokens: it.1,
        max_batch_prefill_tokens: it.2,
        max_batch_total_tokens: it.3,
        max_batch_size: it.4,
        num_shard: it.5,
        ..PlanOptions::default()
    })
}

fn any_setting() -> impl Strategy<Value = (ModelConfig, Hardware)> {
    let small = (Just(model(json!({}))), (300..900u64).prop_map(|mebibytes| cpu(mebibytes * MIB)));
    let large = (Just(llama_2_13b()), (1..5usize, 8..40u64).prop_map(|(count, size)| gpus(count, size)));
    let bert = model(json!({"architectures": ["BertModel"], "hidden_act": "gelu", "max_position_embeddings": 2048}));
    prop_oneof![small, large, (Just(bert), (300..900u64).prop_map(|mebibytes| cpu(mebibytes * MIB)))]
}

fn assert_sound(plan: &Plan, options: &PlanOptions) {
    let Budgets { max_input_tokens: input, max_total_tokens: total, max_batch_total_tokens: pool, .. } = plan.budgets;
    let generates = plan.task == "generate";
    assert!(if generates { input < total } else { input == total && input <= plan.budgets.max_batch_prefill_tokens });
    assert!(0 < input && total <= pool && pool.is_multiple_of(BLOCK_SIZE), "{plan}");
    assert!((1..=pool).contains(&plan.budgets.max_batch_prefill_tokens) && plan.budgets.max_batch_size > 0, "{plan}");
    let exact = [
        options.max_input_tokens,
        options.max_total_tokens.filter(|_| generates || options.max_input_tokens.is_none()),
        options.max_batch_prefill_tokens,
        None,
        options.max_batch_size,
    ];
    assert!(exact.into_iter().zip(budgets(plan)).all(|(given, got)| given.is_none_or(|it| it == got)), "{plan}");
    assert!(options.max_batch_total_tokens.is_none_or(|given| given.abs_diff(pool) < BLOCK_SIZE), "{plan}");
    let mut totals = plan.shards.iter().map(|shard| shard.total_bytes());
    match plan.hardware {
        Hardware::Cpu { memory_bytes, .. } => assert!(totals.sum::<u64>() + ROUTER_BYTES <= memory_bytes),
        Hardware::Gpus { memory_bytes, fraction, .. } => {
            assert!(totals.all(|bytes| bytes as f64 <= memory_bytes as f64 * fraction))
        }
    }
}

proptest! {
    #![proptest_config(proptest::test_runner::Config { cases: 1000, ..seeded() })]

    #[test]
    fn a_plan_fits_and_so_does_every_suggestion((config, hardware) in any_setting(), options in any_options(), wide: bool) {
        match plan(&config, if wide { DType::F32 } else { DType::F16 }, &hardware, &options) {
            Ok(plan) => assert_sound(&plan, &options),
            Err(PlanError::Contradiction(_)) => {}
            Err(PlanError::DoesNotFit(shortfall)) => {
                prop_assert!(!shortfall.suggestions.is_empty());
                for suggestion in &shortfall.suggestions {
                    let typed = given(options, &suggestion.change);
                    let mut config = suggestion.quantize.and_then(|mode| config.quantized(mode)).unwrap_or(config.clone());
                    config.fp8_kv_cache = suggestion.fp8_kv_cache;
                    let plan = plan(&config, suggestion.dtype, &suggestion.hardware, &typed).unwrap();
                    prop_assert_eq!(plan.budgets, suggestion.budgets);
                    assert_sound(&plan, &typed);
                }
            }
        }
    }
}
