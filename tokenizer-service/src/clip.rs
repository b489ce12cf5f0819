//! CLIP's original `vocab.json` and `merges.txt`, rewritten as the `tokenizer.json` that transformers would make of them.

use std::path::Path;

use serde_json::json;

use crate::{
    Error,
    files::read_text,
    settings::{Settings, read_object},
};

const WORDS: &str = r"<\|startoftext\|>|<\|endoftext\|>|'s|'t|'re|'ve|'m|'ll|'d|[\p{L}]+|[\p{N}]|[^\s\p{L}\p{N}]+";

pub(crate) fn is_named_by(settings: &Settings) -> bool {
    let class = settings.config.get("tokenizer_class").and_then(|class| class.as_str());
    class.is_some_and(|class| class.starts_with("CLIPTokenizer"))
}

/// `path` is that of `vocab.json`.
pub(crate) fn as_tokenizer_json(path: &Path) -> Result<String, Error> {
    let (vocab, merges_path) = (read_object(path)?, path.with_file_name("merges.txt"));
    let framing = |token: &'static str| match vocab.get(token) {
        Some(id) => Ok((token, id)),
        None => Err(Error::load(path, format!("it is missing, or lacks the token {token}"))),
    };
    let (start, end) = (framing("<|startoftext|>")?, framing("<|endoftext|>")?);
    let merges = read_text(&merges_path)?.ok_or_else(|| Error::load(&merges_path, "there is no such file"))?;
    let merges = merges.lines().filter(|line| !line.starts_with("#version")).filter_map(|line| line.split_once(' '));
    let added = [start, end].map(|(content, id)| {
        json!({"id": id, "content": content, "special": true, "normalized": false, "single_word": false,
            "lstrip": false, "rstrip": false})
    });
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true});
    let document = json!({
        "added_tokens": added,
        "normalizer": {"type": "Sequence", "normalizers": [
            {"type": "NFC"}, {"type": "Replace", "pattern": {"Regex": r"\s+"}, "content": " "}, {"type": "Lowercase"}]},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [
            {"type": "Split", "pattern": {"Regex": WORDS}, "behavior": "Removed", "invert": true}, bytes]},
        "post_processor": {"type": "RobertaProcessing", "sep": end, "cls": start, "trim_offsets": false,
            "add_prefix_space": false},
        "decoder": bytes,
        "model": {"type": "BPE", "unk_token": end.0, "continuing_subword_prefix": "", "end_of_word_suffix": "</w>",
            "vocab": vocab, "merges": merges.collect::<Vec<_>>()},
    });
    Ok(document.to_string())
}
