//! Turns a launch request, in Xinference's words or ours, into the settings of a model.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use shardfleet_checkpoint::Source;

use crate::flags::settings::{Settings, normalize_keys};

const OWN: [&str; 6] = ["model_name", "model_uid", "model_path", "replica", "n_gpu", "gpu_idx"];
const MAX_UID_CHARS: usize = 100;

const FROM_FILES: &str = "the checkpoint's files say what it is; to round weights while loading, give `quantize`";
const NO_PYTHON: &str = "no Python runs";
const UNNEEDED: [(&str, &str); 8] = [
    ("vae_slicing", "the VAE decodes one image at a time, in bands"),
    ("model_engine", "there is one engine"),
    ("model_format", FROM_FILES),
    ("model_size_in_billions", FROM_FILES),
    ("quantization", FROM_FILES),
    ("enable_virtual_env", NO_PYTHON),
    ("virtual_env_packages", NO_PYTHON),
    ("virtual_env_find_links", NO_PYTHON),
];

/// Any will do, since the checkpoint says which it is.
const MODEL_TYPES: [&str; 6] = ["LLM", "embedding", "rerank", "classify", "token_classify", "image"];

const NO_LORA: &str = "a model that generates text takes adapters as `lora_modules`, a list of \"NAME=PATH\"";
const NO_GGUF: &str = "GGUF is not supported; give `quantize` to round the original weights while they load";
const THIS_HOST: &str = "a launch runs on the host that it was sent to";
/// A key, as JSON the value that asks for what happens anyway, and why no other will do.
const REFUSED: [(&str, &str, &str); 11] = [
    ("controlnet", "[]", "ControlNet is not supported"),
    ("lora_model_paths", "[]", NO_LORA),
    ("gguf_model_path", "null", NO_GGUF),
    ("gguf_quantization", "null", NO_GGUF),
    ("download_hub", r#""huggingface""#, "models come from HF_ENDPOINT, or from `model_path`"),
    ("n_worker", "1", THIS_HOST),
    ("worker_ip", r#""""#, THIS_HOST),
    ("replica_config", "[]", "give `replica` and `gpu_idx`"),
    ("peft_model_config", "{}", NO_LORA),
    ("envs", "{}", "shards take the server's environment"),
    ("enable_thinking", "null", "send it in `chat_template_kwargs` with each request"),
];

pub struct LaunchRequest {
    pub model_name: String,
    pub uid: Option<String>,
    pub settings: Settings,
}

pub fn translate(mut request: Settings) -> Result<LaunchRequest> {
    for (key, reason) in UNNEEDED {
        if request.remove(key).is_some_and(|value| !value.is_null()) {
            tracing::info!("`{key}` is not needed: {reason}");
        }
    }
    for (key, harmless, reason) in REFUSED {
        let value = request.remove(key).filter(|value| !value.is_null()).map(|value| value.to_string());
        ensure!(value.is_none_or(|value| value == harmless), "`{key}` cannot be honoured: {reason}");
    }
    let is_served =
        string("model_type", request.remove("model_type"))?.is_none_or(|kind| MODEL_TYPES.contains(&&*kind));
    ensure!(is_served, "`model_type` cannot be honoured: only {} are served", MODEL_TYPES.join(", "));
    translate_image_keys(&mut request)?;
    let [model_name, uid, path, replica, n_gpu, gpu_idx] = OWN.map(|key| request.remove(key));
    let mut settings = normalize_keys(request, &OWN)?;
    ensure!(!settings.contains_key("model_id"), "give `model_name`, and for a folder `model_path`, not `model_id`");

    let model_name = string("model_name", model_name)?.context("`model_name` is required")?;
    let revision = string("revision", settings.get("revision").cloned())?;
    let model_id = match string("model_path", path)? {
        Some(path) if Path::new(&path).is_dir() => path,
        Some(path) => bail!("`model_path` {path:?} is not a folder on the server"),
        None if matches!((Source { model_id: model_name.clone(), revision }).is_folder(), Ok(false)) => {
            model_name.clone()
        }
        None => bail!("`model_name` is not a hub id with a valid `revision`: for a folder, give `model_path` too"),
    };
    settings.insert("model_id".into(), model_id.into());
    let served = string("served_model_name", settings.remove("served_model_name"))?;
    let uid = string("model_uid", uid)?;
    ensure!(uid.is_none() || served.is_none() || uid == served, "`model_uid` contradicts `served_model_name`");
    let uid = uid.or(served);
    let name = uid.as_ref().unwrap_or(&model_name);
    let is_plain = name.chars().count() <= MAX_UID_CHARS && !name.contains(char::is_control) && name.trim() == name;
    ensure!(is_plain, "`model_uid` must have at most {MAX_UID_CHARS} printable characters, and no space at either end");

    // Xinference's client sends 1 unasked, so that gives way to `replicas`.
    match count("replica", replica)? {
        Some(1) if settings.contains_key("replicas") => {}
        Some(replicas) => agree(&mut settings, "replica", "replicas", replicas.into())?,
        None => {}
    }
    place(&mut settings, n_gpu, gpu_idx)?;
    Ok(LaunchRequest { model_name, uid, settings })
}

/// `quantize_text_encoder` is one of ours too, where it names a mode and not a part.
fn translate_image_keys(request: &mut Settings) -> Result<()> {
    let mut mode = |key: &str| match string(key, request.remove(key))?.as_deref() {
        None => Ok(None),
        Some("8-bit" | "int8") => Ok(Some("int8")),
        Some("4-bit" | "nf4" | "int4") => Ok(Some("int4")),
        Some(_) => bail!("`{key}` must be 8-bit, 4-bit or nf4"),
    };
    let (transformer, text_encoder) = (mode("transformer_quantization")?, mode("text_encoder_quantization")?);
    let own = "quantize_text_encoder";
    let names_a_part = |parts: &str| parts.split(',').all(|part| part.trim().starts_with("text_encoder"));
    if request.get(own).and_then(Value::as_str).is_some_and(names_a_part) {
        let has_t5 = request.remove(own).is_some_and(|parts| parts.to_string().contains("text_encoder_2"));
        ensure!(has_t5, "`{own}` cannot be honoured: only text_encoder_2, which is T5, is ever quantised");
        request.insert(own.into(), text_encoder.unwrap_or("int8").into());
    } else if let Some(mode) = text_encoder {
        request.retain(|key, value| key != own || !value.is_null());
        agree(request, "text_encoder_quantization", own, mode.into())?;
    }
    if let Some(mode) = transformer {
        agree(request, "transformer_quantization", "quantize", mode.into())?;
    }
    match request.remove("cpu_offload") {
        Some(Value::Bool(true)) => agree(request, "cpu_offload", "text_encoder_device", "cpu".into()),
        None | Some(Value::Null | Value::Bool(false)) => Ok(()),
        Some(_) => bail!("`cpu_offload` must be true or false"),
    }
}

fn place(settings: &mut Settings, n_gpu: Option<Value>, gpu_idx: Option<Value>) -> Result<()> {
    if let Some(given) = gpu_idx.filter(|value| !value.is_null()) {
        let list = if given.is_array() { given } else { vec![given].into() };
        let gpus: Vec<u64> =
            serde_json::from_value(list).ok().context("`gpu_idx` must be an index, or a list of them")?;
        let replicas = count("replicas", settings.get("replicas").cloned())?.unwrap_or(1) as usize;
        let divides = !gpus.is_empty() && gpus.len().is_multiple_of(replicas);
        ensure!(divides, "`gpu_idx` has {} GPUs, which {replicas} replicas cannot share equally", gpus.len());
        agree(settings, "gpu_idx", "num_shard", (gpus.len() / replicas).into())?;
        agree(settings, "gpu_idx", "device", "cuda".into())?;
        // A GPU that two replicas name is shared through their memory fractions.
        let distinct = gpus.iter().enumerate().filter(|(at, gpu)| !gpus[..*at].contains(gpu));
        return agree(settings, "gpu_idx", "gpus", distinct.map(|(_, gpu)| *gpu).collect());
    }
    match n_gpu.filter(|value| value != "auto").map(|value| count("n_gpu", Some(value))).transpose()? {
        None => Ok(()),
        Some(None | Some(0)) => {
            settings.entry("gpus").or_insert(Value::Null);
            agree(settings, "n_gpu", "device", "cpu".into())
        }
        Some(Some(shards)) => {
            agree(settings, "n_gpu", "num_shard", shards.into())?;
            agree(settings, "n_gpu", "device", "cuda".into())
        }
    }
}

/// Sets `setting` as `key` implies, unless the request says otherwise itself.
fn agree(settings: &mut Settings, key: &str, setting: &str, value: Value) -> Result<()> {
    let plain = |value: &Value| value.to_string().replace('"', "");
    let given = settings.insert(setting.to_owned(), value.clone());
    ensure!(given.is_none_or(|given| plain(&given) == plain(&value)), "`{key}` contradicts `{setting}`: drop one");
    Ok(())
}

fn string(key: &str, value: Option<Value>) -> Result<Option<String>> {
    match value {
        None | Some(Value::Null) => Ok(None),
        Some(Value::String(text)) if (1..=4096).contains(&text.len()) => Ok(Some(text)),
        Some(_) => bail!("`{key}` must be a string of 1 to 4096 bytes"),
    }
}

fn count(key: &str, value: Option<Value>) -> Result<Option<u64>> {
    let number = |value: Value| value.as_u64().or_else(|| value.as_str()?.parse().ok());
    let value = value.filter(|value| !value.is_null());
    value.map(|value| number(value).with_context(|| format!("`{key}` must be a whole number"))).transpose()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn settings(mut request: Value) -> Result<Value, String> {
        request["model_name"] = "org/name".into();
        let mut launch = translate(serde_json::from_value(request).unwrap()).map_err(|error| error.to_string())?;
        assert_eq!(launch.settings.remove("model_id"), Some("org/name".into()));
        Ok(launch.settings.into())
    }

    #[test]
    fn placement_keys_become_flags() {
        for (request, expected) in [
            (json!({"n_gpu": "auto", "model_engine": "vllm", "envs": null, "n_worker": 1}), json!({})),
            (json!({"n_gpu": null}), json!({"device": "cpu", "gpus": null})),
            (json!({"n_gpu": 2, "replica": 3}), json!({"device": "cuda", "num_shard": 2, "replicas": 3})),
            (json!({"replica": 1, "replicas": 4}), json!({"replicas": 4})),
            (json!({"gpu_idx": 3, "n_gpu": 8}), json!({"device": "cuda", "num_shard": 1, "gpus": [3]})),
            (
                json!({"gpu_idx": [3, 2, 1, 0], "replica": 2}),
                json!({"device": "cuda", "num_shard": 2, "replicas": 2, "gpus": [3, 2, 1, 0]}),
            ),
        ] {
            assert_eq!(settings(request), Ok(expected));
        }
    }

    #[test]
    fn the_keys_of_an_image_model_become_flags() {
        for (request, expected) in [
            (
                json!({"model_type": "image", "quantize_text_encoder": "text_encoder_2", "cpu_offload": true}),
                json!({"quantize_text_encoder": "int8", "text_encoder_device": "cpu"}),
            ),
            (
                json!({"quantize_text_encoder": "text_encoder_2", "text_encoder_quantization": "nf4"}),
                json!({"quantize_text_encoder": "int4"}),
            ),
            (json!({"transformer_quantization": "8-bit", "controlnet": null}), json!({"quantize": "int8"})),
            (json!({"quantize_text_encoder": "fp8", "cpu_offload": false}), json!({"quantize_text_encoder": "fp8"})),
        ] {
            assert_eq!(settings(request), Ok(expected));
        }
    }

    #[test]
    fn what_cannot_be_honoured_is_named() {
        for (request, expected) in [
            (json!({"gpu_idx": [0, 1, 2], "replica": 2}), "share equally"),
            (json!({"gpu_idx": [0], "replica": 0}), "share equally"),
            (json!({"n_gpu": 1, "device": "cpu"}), "contradicts `device`"),
            (json!({"n_gpu": "many"}), "`n_gpu` must be"),
            (json!({"model_pth": "/"}), "the nearest is `model_path`"),
            (json!({"model_path": "/no/such/folder"}), "not a folder"),
            (json!({"model_type": "video"}), "only LLM"),
            (json!({"controlnet": ["canny"]}), "ControlNet is not"),
            (json!({"quantize_text_encoder": "text_encoder"}), "only text_encoder_2"),
            (json!({"transformer_quantization": "2-bit"}), "must be 8-bit"),
            (json!({"model_uid": "a\nb"}), "printable"),
            (json!({"model_uid": ""}), "`model_uid` must be"),
        ] {
            let error = settings(request).unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
    }
}
