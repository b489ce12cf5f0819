//! `config.json` in its published spellings, and the slices that follow from it.

use proptest::prelude::*;
use serde_json::{Value, json};
use shardfleet_checkpoint::{DType, ModelConfig, Slice};

use crate::fixtures::{assert_error, config_folder, folder, model, seeded, smol};

#[test]
fn transformers_4_and_5_spell_the_same_model() {
    let old = model(json!({"torch_dtype": "float16", "rope_scaling": {"type": "linear", "factor": 2}}));
    let new = model(json!({"dtype": "float16", "rope_theta": null, "head_dim": 64,
        "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 100000.0}}));
    assert_eq!(old, new);
    assert_eq!((old.dtype, old.rope.theta), (Some(DType::F16), 1e5));
    let nested = json!({"rope_theta": null, "rope_parameters": {"rope_type": "default", "rope_theta": 100000}});
    assert_eq!(model(nested), model(json!({})));
    assert_eq!(model(json!({"dtype": "float32", "torch_dtype": "float16"})).dtype, Some(DType::F32));
}

#[test]
fn the_fingerprint_follows_the_arithmetic_alone() {
    let print = |changes| model(changes).fingerprint(DType::Bf16);
    let plain = print(json!({}));
    assert_eq!(plain, print(json!({"head_dim": 64, "torch_dtype": "float32", "_name_or_path": "elsewhere"})));
    assert_ne!(plain, model(json!({})).fingerprint(DType::F16));
    for changes in [json!({"rope_theta": 1e4}), json!({"rms_norm_eps": 1e-6}), json!({"num_hidden_layers": 29})] {
        assert_ne!(plain, print(changes));
    }
}

#[test]
fn end_tokens_are_the_union_of_both_files_with_or_without_a_byte_order_mark() {
    let config = format!("\u{feff}{:#}", smol(json!({"eos_token_id": [2, 0]}))).replace('\n', "\r\n");
    let generation = br#"{"eos_token_id": [2, 30, -1, 49152]}"#;
    let dir = folder(&[("config.json", config.as_bytes()), ("generation_config.json", generation)]);
    assert_eq!(ModelConfig::load(dir.path()).unwrap().end_tokens, [0, 2, 30]);
}

#[test]
fn what_is_not_implemented_is_refused_by_name_but_can_be_planned() {
    for (changes, name) in [
        (json!({"bias": true}), "bias"),
        (json!({"hidden_act": "gelu"}), "gelu"),
        (json!({"rope_interleaved": true}), "rope_interleaved"),
        (json!({"sliding_window": 4096}), "sliding_window"),
        (json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
        (json!({"quantization_config": {"quant_method": "fp8"}}), "quantization_config (fp8)"),
        (json!({"rope_scaling": {"type": "dynamic", "factor": 2}}), "dynamic"),
        (json!({"rope_parameters": {"rope_type": "spiral"}}), "spiral"),
        (json!({"rope_scaling": {"factor": 2}}), "rope_type"),
    ] {
        assert_error(ModelConfig::load(config_folder(changes.clone()).path()), &["config.json", name]);
        assert!(model(changes).unservable.unwrap().contains(name));
    }
}

#[test]
fn nonsense_is_refused_even_for_planning() {
    for (changes, name) in [
        (json!({"architectures": ["MixtralForCausalLM"]}), "MixtralForCausalLM"),
        (json!({"architectures": ["LlamaForSequenceClassification"]}), "LlamaForCausalLM, Mistral"),
        (json!({"architectures": null, "model_type": "mamba"}), "mamba"),
        (json!({"hidden_size": null}), "hidden_size is missing"),
        (json!({"hidden_size": "wide"}), "hidden_size"),
        (json!({"num_attention_heads": 0}), "num_attention_heads"),
        (json!({"num_key_value_heads": 2}), "multiple"),
        (json!({"vocab_size": u64::MAX}), "vocab_size"),
        (json!({"head_dim": 63}), "even"),
        (json!({"rope_theta": 0}), "rope_theta"),
        (json!({"rope_scaling": {"type": "linear"}}), "factor is missing"),
        (json!({"rope_scaling": {"type": "longrope", "short_factor": [1]}}), "short_factor must be a list of 32"),
        (json!({"sliding_window": 0}), "sliding_window"),
        (json!({"layer_types": ["full_attention"]}), "1 entries for 30 layers"),
        (json!({"dtype": "int8"}), "int8"),
    ] {
        assert_error(ModelConfig::load_for_planning(config_folder(changes).path()), &[name]);
    }
    assert_error(ModelConfig::load(folder(&[]).path()), &["config.json", "no such file"]);
}

#[test]
fn llama3_scaling_keeps_short_waves_slows_long_ones_and_blends_between() {
    let frequencies = |scaling| {
        model(json!({"head_dim": 8, "rope_theta": 1e4, "rope_scaling": scaling})).rope.inverse_frequencies(8192)
    };
    assert_eq!(frequencies(json!(null)), [1.0, 0.1, 0.01, 0.001]);
    assert_eq!(frequencies(json!({"type": "linear", "factor": 4})), [0.25, 0.025, 0.0025, 0.00025]);
    let scaled = frequencies(json!({"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
        "original_max_position_embeddings": 1024}));
    // The third wave is 628.3 positions long, so it turns 1.630 times in the original context.
    let kept = (1024.0 / 628.318_5 - 1.0) / 3.0;
    for (found, expected) in scaled.into_iter().zip([1.0, 0.1, 0.01 * (kept + (1.0 - kept) / 8.0), 0.001 / 8.0]) {
        assert!((found / expected - 1.0f32).abs() < 1e-6, "{found} {expected}");
    }
}

#[test]
fn windows_follow_each_family_s_rules() {
    let windows = |class: &str, mut changes: Value| {
        changes["architectures"] = json!([format!("{class}ForCausalLM")]);
        changes["num_hidden_layers"] = json!(2);
        model(changes).windows
    };
    assert_eq!(windows("Mistral", json!({})), [Some(4096); 2]);
    assert_eq!(windows("Mistral", json!({"sliding_window": null})), [None; 2]);
    assert_eq!(windows("Phi3", json!({"sliding_window": 262_144})), [None; 2]);
    assert_eq!(windows("Qwen2", json!({"sliding_window": 9, "max_window_layers": 0})), [None; 2]);
    let used = json!({"sliding_window": 9, "use_sliding_window": true, "max_window_layers": 1});
    assert_eq!(windows("Qwen3", used), [None, Some(9)]);
}

#[test]
fn two_ranks_share_the_kv_head_that_the_cut_passes_through() {
    let config = model(json!({}));
    assert_eq!(Slice::of(&config, 0, 2).unwrap(), Slice { heads: 0..4, kv_heads: 0..2, mlp: 0..768, vocab: 0..24576 });
    assert_eq!(Slice::of(&config, 1, 2).unwrap().kv_heads, 1..3);
    assert_error(Slice::of(&config, 0, 10), &["--num-shard", "9 query heads"]);
    assert_error(Slice::of(&config, 2, 2), &["--rank 2"]);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn slices_cover_the_model_once(kv in 1..6usize, group in 1..6usize, mlp in 25..700usize, vocab in 25..700usize) {
        let heads = kv * group;
        let config = model(json!({"num_attention_heads": heads, "num_key_value_heads": kv, "head_dim": 8,
            "intermediate_size": mlp, "vocab_size": vocab}));
        for size in 1..=heads {
            let mut ends = [0; 3];
            for rank in 0..size {
                let slice = Slice::of(&config, rank, size).unwrap();
                for (end, range) in ends.iter_mut().zip([&slice.heads, &slice.mlp, &slice.vocab]) {
                    prop_assert!(range.start == *end && !range.is_empty());
                    *end = range.end;
                }
                prop_assert!(slice.heads.len().abs_diff(heads / size) <= 1);
                prop_assert_eq!(slice.kv_heads, slice.heads.start / group..(slice.heads.end - 1) / group + 1);
                prop_assert!(mlp < 32 * size || slice.mlp.start.is_multiple_of(32));
            }
            prop_assert_eq!(ends, [heads, mlp, vocab]);
        }
    }
}
