//! Configs, folders and assertions that the tests share.

use std::fmt::Display;

use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};
use shardfleet_checkpoint::ModelConfig;
use tempfile::TempDir;

/// The shape of SmolLM2-135M, with `changes`. A null removes a setting.
pub fn smol(changes: Value) -> Value {
    let mut config = json!({
        "architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_act": "silu", "attention_bias": false,
        "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30,
        "num_attention_heads": 9, "num_key_value_heads": 3, "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5, "rope_theta": 100000, "tie_word_embeddings": true, "eos_token_id": 2,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config
}

pub fn folder(files: &[(&str, &[u8])]) -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    for (name, bytes) in files {
        std::fs::write(dir.path().join(name), bytes).unwrap();
    }
    dir
}

pub fn config_folder(changes: Value) -> TempDir {
    folder(&[("config.json", smol(changes).to_string().as_bytes())])
}

pub fn model(changes: Value) -> ModelConfig {
    ModelConfig::load_for_planning(config_folder(changes).path()).unwrap()
}

pub fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() }
}

#[track_caller]
pub fn assert_error<T>(outcome: Result<T, impl Display>, words: &[&str]) {
    let Err(error) = outcome else { panic!("it should fail with {words:?}") };
    let message = error.to_string();
    assert!(words.iter().all(|word| message.contains(word)), "wanted {words:?} in: {message}");
}
