//! BERT's original `vocab.txt`, rewritten as the `tokenizer.json` that transformers would make of it.

use std::path::Path;

use serde_json::{Map, Value, json};

use crate::{
    Error,
    settings::{Settings, read_object},
};

/// Others, such as the Japanese ones, cut text into words in ways of their own.
const CLASSES: [&str; 2] = ["BertTokenizer", "DistilBertTokenizer"];
const NAMED: [(&str, &str); 5] = [
    ("unk_token", "[UNK]"),
    ("cls_token", "[CLS]"),
    ("sep_token", "[SEP]"),
    ("pad_token", "[PAD]"),
    ("mask_token", "[MASK]"),
];

/// `text` is what the file at `path` holds: a token on each line.
pub(crate) fn as_tokenizer_json(text: &str, path: &Path, settings: &Settings) -> Result<String, Error> {
    let config = &settings.config;
    let class = config.get("tokenizer_class").and_then(Value::as_str);
    if let Some(class) = class.filter(|class| !CLASSES.contains(&class.trim_end_matches("Fast"))) {
        return Err(Error::load(path, format!("{class} needs a tokenizer.json; only {CLASSES:?} can do without")));
    }
    let mut vocab: Map<String, Value> = text.lines().zip(0u32..).map(|(token, id)| (token.into(), id.into())).collect();
    let names = NAMED.map(|(key, usual)| settings.special_tokens.get(key).and_then(Value::as_str).unwrap_or(usual));
    let [unknown, first, separator, ..] = names;
    if let Some(token) = names[..3].iter().find(|token| !vocab.contains_key(**token)) {
        return Err(Error::load(path, format!("it lacks the token {token}, so it may be truncated")));
    }

    let mut added: Vec<(Value, String, bool)> = Vec::new();
    added.extend(names.iter().filter_map(|&name| Some((vocab.get(name)?.clone(), name.to_owned(), true))));
    let listed = config.get("added_tokens_decoder").and_then(Value::as_object).into_iter().flatten();
    added.extend(listed.filter_map(|(id, token)| {
        Some((id.parse::<u32>().ok()?.into(), token["content"].as_str()?.to_owned(), token["special"] == true))
    }));
    let older = read_object(&path.with_file_name("added_tokens.json"))?;
    added.extend(older.into_iter().map(|(content, id)| (id, content, false)));
    // A stable sort, so that of two entries for one id the first is kept.
    added.sort_by_key(|(id, ..)| id.as_u64());
    added.dedup_by_key(|(id, ..)| id.as_u64());
    let mut added_tokens = Vec::new();
    for (id, content, special) in added {
        added_tokens.push(json!({"id": id, "content": content, "special": special, "normalized": !special,
            "single_word": false, "lstrip": false, "rstrip": false}));
        vocab.entry(content).or_insert(id);
    }

    let switch = |key: &str| config.get(key).and_then(Value::as_bool);
    let document = json!({
        "added_tokens": added_tokens,
        "normalizer": {"type": "BertNormalizer", "clean_text": true, "strip_accents": switch("strip_accents"),
            "handle_chinese_chars": switch("tokenize_chinese_chars").unwrap_or(true),
            "lowercase": switch("do_lower_case").unwrap_or(true)},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "sep": [separator, vocab[separator]], "cls": [first, vocab[first]]},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": true},
        "model": {"type": "WordPiece", "unk_token": unknown, "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100, "vocab": vocab},
    });
    Ok(document.to_string())
}
