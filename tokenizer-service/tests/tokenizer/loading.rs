//! Tokenizer files as they are published.

use serde_json::json;
use shardfleet_tokenizer::{Error, Input, Tokenizer};

use crate::fixtures::{END, START, assert_error, byte, byte_level, chat, load, render, text, with_template};

#[test]
fn stored_truncation_and_padding_are_cleared() {
    let mut file = byte_level();
    file["truncation"] = json!({"direction": "Right", "max_length": 16, "strategy": "LongestFirst", "stride": 0});
    file["padding"] =
        json!({"strategy": {"Fixed": 64}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "<unk>"});
    let tokenizer = load(&file, &[]).unwrap();
    for digits in [3, 100] {
        assert_eq!(tokenizer.encode(&text(&"7".repeat(digits))).unwrap().ids.len(), digits);
    }
}

#[test]
fn the_start_token_is_never_doubled() {
    let tokenizer = with_template("{{ bos_token }}{{ messages[0].content }}").unwrap();
    let starts = |input| tokenizer.encode(&input).unwrap().ids.iter().filter(|&&id| id == START).count();
    assert_eq!(starts(Input::Chat(chat(&[("user", "a")]))), 1);
    assert_eq!([starts(text("a")), starts(text("<s>a")), starts(text(""))], [1, 1, 1]);
    let verbatim = |text: &str| Input::Text { text: text.into(), add_special_tokens: false };
    assert_eq!([starts(verbatim("a")), starts(verbatim("<s><s>a"))], [0, 2]);
}

#[test]
fn a_template_file_wins_and_may_have_a_byte_order_mark_and_crlf() {
    let files = [
        ("tokenizer_config.json", "\u{feff}{\r\n\"chat_template\": \"old\"}\r\n"),
        ("chat_template.jinja", "\u{feff}{% if true %}\r\nnew\r\n{% endif %}\r\n"),
        ("additional_chat_templates/tool_use.jinja", "tools"),
    ];
    let (tokenizer, mut chat) = (load(&byte_level(), &files).unwrap(), chat(&[("user", "a")]));
    assert_eq!(render(&tokenizer, chat.clone()).unwrap(), "new\n");
    chat.tools = Some(vec![json!({})]);
    assert_eq!(render(&tokenizer, chat).unwrap(), "tools");
}

#[test]
fn without_a_template_only_chat_fails() {
    let tokenizer = load(&byte_level(), &[]).unwrap();
    assert!(!tokenizer.has_chat_template() && tokenizer.encode(&text("a")).is_ok());
    assert!(matches!(render(&tokenizer, chat(&[("user", "a")])), Err(Error::NoTemplate)));
}

#[test]
fn the_end_token_comes_from_either_file_and_counts_as_special() {
    let map = ("special_tokens_map.json", r#"{"eos_token": "$"}"#);
    let old = load(&byte_level(), &[map, ("tokenizer_config.json", r#"{"eos_token": "</s>"}"#)]).unwrap();
    assert_eq!(old.end_token(), Some(byte(b'$')));
    assert_eq!(old.decode(&old.encode(&text("1$")).unwrap().ids, true), "1");
    let recent = ("tokenizer_config.json", r#"{"eos_token": "</s>", "added_tokens_decoder": {}}"#);
    assert_eq!(load(&byte_level(), &[map, recent]).unwrap().end_token(), Some(END));
}

#[test]
fn faulty_files_are_named() {
    assert_error(Tokenizer::load(tempfile::tempdir().unwrap().path()), &["tokenizer.json", "no such file"]);
    let pointer = ("tokenizer.json", "version https://git-lfs.github.com/spec/v1\n");
    assert_error(load(&byte_level(), &[pointer]), &["tokenizer.json", "git lfs pull"]);
    assert_error(load(&byte_level(), &[("tokenizer_config.json", "{")]), &["tokenizer_config.json"]);
    let mut word_ends = byte_level();
    word_ends["decoder"] = json!({"type": "BPEDecoder", "suffix": "</w>"});
    assert_error(load(&word_ends, &[]), &["BPEDecoder", "not supported"]);
}
