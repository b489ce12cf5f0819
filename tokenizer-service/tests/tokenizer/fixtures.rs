//! Tiny tokenizers of each published style.

use serde_json::{Map, Value, json};
use shardfleet_tokenizer::{Chat, Error, Input, Tokenizer};

pub const START: u32 = 1;
pub const END: u32 = 2;
const SPECIAL: [&str; 3] = ["<unk>", "<s>", "</s>"];

/// The id of a byte's own token, in every fixture.
pub fn byte(byte: u8) -> u32 {
    SPECIAL.len() as u32 + u32::from(byte)
}

fn file(bytes: impl Iterator<Item = String>, pieces: &[&str], merges: Value) -> Value {
    let tokens = SPECIAL.map(String::from).into_iter().chain(bytes).chain(pieces.iter().map(|&piece| piece.into()));
    let vocab: Map<_, _> = tokens.zip(0..).map(|(token, id)| (token, id.into())).collect();
    let added = |id: usize, content: &str, special: bool| {
        json!({"id": id, "content": content, "special": special,
               "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
    };
    let mut added_tokens: Vec<_> = SPECIAL.iter().enumerate().map(|(id, token)| added(id, token, true)).collect();
    added_tokens.push(added(vocab.len(), "<a 猫>", false));
    json!({"added_tokens": added_tokens, "model": {"type": "BPE", "vocab": vocab, "merges": merges, "byte_fallback": true}})
}

/// GPT-2's style. Some tokens end inside one character and others begin inside another.
pub fn byte_level() -> Value {
    let mut unprintable = 0x100..;
    let letters = (0..=255u8).map(|byte| match byte {
        b'!'..=b'~' | 0xa1..=0xac | 0xae.. => char::from(byte).to_string(),
        _ => char::from_u32(unprintable.next().unwrap()).unwrap().to_string(),
    });
    let mut file = file(letters, &["Ġa", "çĮ", "«ðŁ", "¦Ģa"], json!([["Ġ", "a"], ["ç", "Į"]]));
    let step = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true});
    (file["pre_tokenizer"], file["decoder"]) = (step.clone(), step);
    file
}

/// Llama 2's style: a mark for spaces, byte fallback, and a start token before every text.
pub fn sentencepiece() -> Value {
    let bytes = (0..=255).map(|byte| format!("<0x{byte:02X}>"));
    let mut file = file(bytes, &["▁", "a", "b", "▁a", "▁▁", "é"], json!([["▁", "a"], ["▁", "▁"]]));
    file["pre_tokenizer"] = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false});
    file["decoder"] = json!({"type": "Sequence", "decoders": [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]});
    let single = json!([{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
    file["post_processor"] = json!({"type": "TemplateProcessing", "single": single, "pair": single,
        "special_tokens": {"<s>": {"id": "<s>", "ids": [START], "tokens": ["<s>"]}}});
    file
}

/// The same vocabulary under the Metaspace decoder.
pub fn metaspace() -> Value {
    let mut file = sentencepiece();
    file["decoder"] = json!({"type": "Sequence", "decoders": [file["pre_tokenizer"], {"type": "ByteFallback"}]});
    file
}

/// Loads a folder of `tokenizer.json` and `others`.
pub fn load(tokenizer: &Value, others: &[(&str, &str)]) -> Result<Tokenizer, Error> {
    let (dir, tokenizer) = (tempfile::tempdir().unwrap(), tokenizer.to_string());
    for (name, text) in [&[("tokenizer.json", &*tokenizer)], others].concat() {
        let path = dir.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    Tokenizer::load(dir.path())
}

pub fn with_template(template: impl Into<Value>) -> Result<Tokenizer, Error> {
    let config = json!({"bos_token": "<s>", "eos_token": {"content": "</s>"}, "pad_token": null,
        "additional_special_tokens": ["<unk>"], "chat_template": template.into()});
    load(&sentencepiece(), &[("tokenizer_config.json", &config.to_string())])
}

pub fn text(text: &str) -> Input {
    Input::Text { text: text.into(), add_special_tokens: true }
}

pub fn chat(turns: &[(&str, &str)]) -> Chat {
    Chat::new(turns.iter().map(|(role, content)| json!({"role": role, "content": content})).collect())
}

pub fn render(tokenizer: &Tokenizer, chat: Chat) -> Result<String, Error> {
    Ok(tokenizer.encode(&Input::Chat(chat))?.rendered.unwrap())
}

#[track_caller]
pub fn assert_error<T>(outcome: Result<T, Error>, words: &[&str]) {
    let message = outcome.err().expect("it should fail").to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message}");
}
