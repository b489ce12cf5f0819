//! Safetensors files: sound, damaged and hostile.

use serde_json::{Value, json};
use shardfleet_checkpoint::{DType, Error, Weights};

use crate::fixtures::{assert_error, folder, model};

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

fn entry(dtype: &str, shape: &[u64], start: u64, end: u64) -> Value {
    json!({"dtype": dtype, "shape": shape, "data_offsets": [start, end]})
}

/// A file whose data is the bytes 0, 1, 2 and so on.
fn file(header: Value, data_bytes: u8) -> Vec<u8> {
    let header = header.to_string();
    (header.len() as u64).to_le_bytes().into_iter().chain(header.bytes()).chain(0..data_bytes).collect()
}

fn sound() -> Vec<u8> {
    let (norm, matrix, steps) = (entry("F32", &[1], 0, 4), entry("F16", &[2, 3], 4, 16), entry("I64", &[], 16, 24));
    file(json!({"__metadata__": {"format": "pt"}, "norm": norm, "matrix": matrix, "steps": steps}), 24)
}

fn open(files: &[(&str, &[u8])]) -> Result<Weights, Error> {
    Weights::open(folder(files).path())
}

fn index(map: Value) -> Vec<u8> {
    json!({"weight_map": map}).to_string().into()
}

#[test]
fn a_tensor_is_its_own_bytes_and_outlives_the_weights() {
    let weights = open(&[(SINGLE, &sound())]).unwrap();
    assert!(weights.contains("norm") && !weights.contains("__metadata__"));
    assert_error(weights.tensor("bias", &[1]), &[SINGLE, "bias is missing"]);
    assert_error(weights.tensor("matrix", &[3, 2]), &["matrix", "[2, 3]", "[3, 2]"]);
    assert_error(weights.tensor("steps", &[]), &["steps", "I64"]);
    let tensor = weights.tensor("matrix", &[2, 3]).unwrap();
    drop(weights);
    assert_eq!((tensor.dtype(), tensor.bytes()), (DType::F16, &Vec::from_iter(4..16)[..]));
}

#[test]
fn the_index_decides_which_file_a_tensor_comes_from() {
    let other = file(json!({"norm": entry("BF16", &[1], 0, 2)}), 2);
    let with = |map| open(&[(INDEX, &index(map)), ("a.safetensors", &sound()), ("b.safetensors", &other)]);
    let weights = with(json!({"matrix": "a.safetensors", "norm": "b.safetensors"})).unwrap();
    assert_eq!(weights.tensor("norm", &[1]).unwrap().dtype(), DType::Bf16);
    assert!(weights.contains("matrix") && !weights.contains("steps"));
    assert_error(with(json!({"matrix": "b.safetensors"})), &["b.safetensors", "matrix"]);
    assert_error(with(json!({"matrix": "c.safetensors"})), &["c.safetensors", "missing"]);
    for path in ["../a.safetensors", "/a.safetensors", "x/../../a.safetensors", "..\\a.safetensors", ""] {
        assert_error(with(json!({"matrix": path})), &[INDEX, "leaves the model's folder"]);
    }
    assert_error(with(json!({"matrix": "a.bin"})), &["not a .safetensors"]);
}

#[test]
fn a_file_cut_anywhere_is_called_truncated() {
    let sound = sound();
    for length in 0..sound.len() {
        assert_error(open(&[(SINGLE, &sound[..length])]), &[SINGLE, "truncated", "download"]);
    }
}

#[test]
fn stand_ins_for_weights_are_named() {
    let pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n";
    assert_error(open(&[(SINGLE, pointer)]), &[SINGLE, "pointer", "git lfs pull"]);
    assert_error(open(&[("pytorch_model.bin", b"")]), &["pickled", "weights_only"]);
    assert_error(open(&[("gptq_model-4bit.safetensors", b"")]), &["gptq_model-4bit", "rename"]);
    assert_error(open(&[]), &[SINGLE, INDEX]);
}

#[test]
fn hostile_headers_are_refused() {
    for (bytes, fault) in [
        (u64::MAX.to_le_bytes().to_vec(), "header claims"),
        (file(json!([]), 0), "header"),
        (file(json!({"t": {"dtype": "F32"}}), 0), "tensor t"),
        (file(json!({"t": entry("F32", &[1 << 62, 4], 0, 0)}), 0), "does not match"),
        (file(json!({"t": entry("I32", &[9], 0, 4)}), 4), "does not match"),
        (file(json!({"t": entry("F32", &[1], 4, 0)}), 4), "does not match"),
        (file(json!({"t": entry("F32", &[1], u64::MAX - 4, u64::MAX)}), 4), "truncated"),
        (file(json!({"t": entry("F32", &[1], 0, 4), "u": entry("F32", &[1], 2, 6)}), 6), "overlap"),
    ] {
        assert_error(open(&[(SINGLE, &bytes)]), &[SINGLE, fault]);
    }
}

#[test]
fn the_dtype_is_as_asked_then_as_stored_then_as_claimed() {
    let (claims_f32, stored) = (model(json!({"dtype": "float32"})), folder(&[(SINGLE, &sound())]));
    let not_yet_fetched = folder(&[(INDEX, &index(json!({"t": "a.safetensors"})))]);
    assert_eq!(claims_f32.weight_dtype(stored.path(), Some(DType::Bf16)).unwrap(), DType::Bf16);
    assert_eq!(claims_f32.weight_dtype(stored.path(), None).unwrap(), DType::F16);
    assert_eq!(claims_f32.weight_dtype(not_yet_fetched.path(), None).unwrap(), DType::F32);
    assert_eq!(model(json!({})).weight_dtype(folder(&[]).path(), None).unwrap(), DType::Bf16);
}
