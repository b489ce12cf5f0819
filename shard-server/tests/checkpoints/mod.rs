//! A tiny Llama whose weights a test can change, and a runner for it on the CPU.

use std::{collections::BTreeMap, fs};

use safetensors::{Dtype, tensor::TensorView};
use shardfleet_checkpoint::{DType, ModelConfig};
use shardfleet_cpu::Cpu;
use shardfleet_shard::{
    Assignment, Budgets, Isa,
    runners::{self, Runner},
};

const HIDDEN: usize = 48;

/// Each weight's shape and values, by its module's name.
pub type Weights = BTreeMap<String, (Vec<usize>, Vec<f32>)>;

/// Two layers, each with three heads of 16 and an MLP of 48.
pub fn weights() -> Weights {
    let (mut shapes, square) = (vec![("model.norm".to_owned(), vec![HIDDEN])], vec![HIDDEN, HIDDEN]);
    shapes.push(("model.embed_tokens".to_owned(), vec![300, HIDDEN]));
    for layer in ["model.layers.0", "model.layers.1"] {
        shapes.extend(["q", "k", "v", "o"].map(|name| (format!("{layer}.self_attn.{name}_proj"), square.clone())));
        shapes.extend(["gate", "up", "down"].map(|name| (format!("{layer}.mlp.{name}_proj"), square.clone())));
        shapes.extend(["input", "post_attention"].map(|name| (format!("{layer}.{name}_layernorm"), vec![HIDDEN])));
    }
    let mut numbers = (0u32..).map(|index| f64::from(index).powi(2).sin() as f32);
    let fill = |(name, shape): (String, Vec<usize>)| {
        let (middle, spread) = if shape.len() == 1 { (1.0, 0.5) } else { (0.0, 0.25) };
        let values = numbers.by_ref().take(shape.iter().product()).map(|x| middle + spread * x).collect();
        (name, (shape, values))
    };
    shapes.into_iter().map(fill).collect()
}

/// Loads `weights` after `edit` has changed the specs. Its KV pool has 24 blocks.
pub fn runner(weights: &Weights, dtype: DType, edit: impl FnOnce(&mut ModelConfig)) -> Box<dyn Runner<Cpu>> {
    let dir = tempfile::tempdir().unwrap();
    let config = serde_json::json!({
        "architectures": ["LlamaForCausalLM"], "vocab_size": 300, "hidden_size": HIDDEN, "intermediate_size": HIDDEN,
        "num_hidden_layers": 2, "num_attention_heads": 3, "max_position_embeddings": 128, "tie_word_embeddings": true,
    });
    fs::write(dir.path().join("config.json"), config.to_string()).unwrap();
    let bytes: Vec<Vec<u8>> =
        weights.values().map(|(_, values)| values.iter().flat_map(|x| x.to_le_bytes()).collect()).collect();
    let tensors = weights.iter().zip(&bytes).map(|((name, (shape, _)), bytes)| {
        (format!("{name}.weight"), TensorView::new(Dtype::F32, shape.clone(), bytes).unwrap())
    });
    safetensors::serialize_to_file(tensors, None, &dir.path().join("model.safetensors")).unwrap();

    let budgets = Budgets {
        max_input_tokens: 127,
        max_total_tokens: 128,
        max_batch_prefill_tokens: 120,
        max_batch_total_tokens: 384,
        max_batch_size: 3,
    };
    let mut config = ModelConfig::load(dir.path()).unwrap();
    edit(&mut config);
    let assignment = Assignment {
        text_encoders_on_host: false,
        dir: dir.path().into(),
        tokenizer_dir: dir.path().into(),
        config,
        dtype,
        rank: 0,
        size: 1,
        budgets,
    };
    let cpu = Cpu::new(Isa::available()[0], 2, 0, assignment.limits().unwrap()).unwrap();
    let mut runner = runners::load(cpu, &assignment, None).unwrap();
    runner.state().allocate_kv(24).unwrap();
    runner
}
