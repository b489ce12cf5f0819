//! Quantisation settings in their published spellings, and the slices and sizes that follow from them.

use serde_json::{Value, json};
use shardfleet_checkpoint::{DType, DenseMlpSpec, Method, MlpSpec, ModelConfig, Packing, Quantize, Slice, ZeroPoints};

use crate::fixtures::{assert_error, config_folder, model};

fn with(mut base: Value, changes: Value) -> Value {
    base.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    base
}

fn gptq(changes: Value) -> Value {
    with(json!({"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": false, "sym": true}), changes)
}

fn compressed(weights: Value, group: Value, top: Value) -> Value {
    let weights = with(json!({"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}), weights);
    let group = with(json!({"targets": ["Linear"], "input_activations": null, "weights": weights}), group);
    let settings = json!({"quant_method": "compressed-tensors", "format": "pack-quantized", "kv_cache_scheme": null,
        "sparsity_config": {}, "config_groups": {"group_0": group}});
    with(settings, top)
}

fn quantized(settings: Value) -> ModelConfig {
    ModelConfig::load(config_folder(json!({"quantization_config": settings})).path()).unwrap()
}

#[test]
fn each_format_is_recognised() {
    let usual = Packing {
        method: Method::Gptq,
        bits: 4,
        group_size: Some(128),
        act_order: false,
        zero_points: ZeroPoints::StoredLessOne,
    };
    let stored = Packing { zero_points: ZeroPoints::Stored, ..usual };
    for (settings, expected) in [
        (gptq(json!({"dynamic": {"-:.*down_proj": {}}})), usual),
        (gptq(json!({"desc_act": true, "static_groups": true})), usual),
        (gptq(json!({"desc_act": true, "bits": 8})), Packing { act_order: true, bits: 8, ..usual }),
        (gptq(json!({"desc_act": true, "group_size": -1})), Packing { group_size: None, ..usual }),
        (gptq(json!({"checkpoint_format": "gptq_v2"})), stored),
        (
            json!({"quant_method": "AWQ", "version": "GEMM", "backend": "autoawq"}),
            Packing { method: Method::Awq, ..stored },
        ),
        (
            compressed(json!({"actorder": "weight"}), json!({}), json!({})),
            Packing { method: Method::CompressedTensors, zero_points: ZeroPoints::Middle, ..usual },
        ),
    ] {
        assert_eq!(quantized(settings.clone()).packing(), Some(expected), "{settings}");
    }
}

#[test]
fn other_formats_are_refused_by_name() {
    let none = || json!({});
    for (settings, name) in [
        (gptq(json!({"bits": 3})), "GPTQ of 3 bits"),
        (gptq(json!({"group_size": 0})), "group_size"),
        (gptq(json!({"checkpoint_format": "marlin"})), "marlin"),
        (gptq(json!({"dynamic": {"+:.*down_proj": {"bits": 8}}})), "dynamic"),
        (json!({"quant_method": "awq", "version": "gemv"}), "gemv"),
        (json!({"quant_method": "bitsandbytes"}), "bitsandbytes"),
        (compressed(json!({"type": "float", "num_bits": 8}), none(), none()), "FP8"),
        (compressed(json!({"strategy": "block"}), none(), none()), "block"),
        (compressed(none(), json!({"input_activations": {"num_bits": 8}}), none()), "input_activations"),
        (compressed(none(), none(), json!({"format": "marlin-24"})), "marlin-24"),
        (compressed(none(), none(), json!({"kv_cache_scheme": {"num_bits": 8}})), "kv_cache_scheme"),
        (compressed(none(), none(), json!({"transform_config": {"config_groups": {}}})), "transform_config"),
    ] {
        assert_error(ModelConfig::load(config_folder(json!({"quantization_config": settings})).path()), &[name]);
    }
}

#[test]
fn the_format_is_part_of_the_fingerprint() {
    let dense = model(json!({}));
    let rounded = [Quantize::Int8, Quantize::Int4].map(|mode| dense.quantized(mode).unwrap());
    let packed = [json!({}), json!({"bits": 8})].map(|changes| quantized(gptq(changes)));
    let prints = [&dense].into_iter().chain(&rounded).chain(&packed).map(|config| config.fingerprint(DType::F16));
    assert_eq!(prints.collect::<std::collections::HashSet<_>>().len(), 5);
}

#[test]
fn mlp_columns_split_between_groups_while_there_are_enough() {
    let config = quantized(gptq(json!({})));
    let MlpSpec::Dense(mlp) = config.layers[0].mlp;
    let cuts = |intermediate_size, size| {
        let mlp = DenseMlpSpec { intermediate_size, ..mlp };
        Vec::from_iter((0..size).map(|rank| Slice::of(&config, rank, size).unwrap().mlp_columns(&mlp).end))
    };
    assert_eq!(cuts(29_568, 2), [115 * 128, 231 * 128]);
    assert_eq!(cuts(256, 3), [64, 160, 256]);
}
