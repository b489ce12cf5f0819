//! A bare `vocab.txt`, and the inputs of encoders.

use shardfleet_tokenizer::{Passage, Passages, Tokenizer};

use crate::fixtures::{assert_error, text};

const VOCAB: &str = "[PAD]\r\n[UNK]\r\n[CLS]\r\n[SEP]\r\na\r\nb\r\n##b\r\nA\r\n.\r\n猫\r\n";

fn load(others: &[(&str, &str)]) -> Tokenizer {
    let dir = tempfile::tempdir().unwrap();
    for (name, text) in [&[("vocab.txt", VOCAB)], others].concat() {
        std::fs::write(dir.path().join(name), text).unwrap();
    }
    Tokenizer::load(dir.path()).unwrap()
}

#[test]
fn a_bare_vocabulary_follows_the_files_beside_it() {
    let ids = |tokenizer: &Tokenizer, given| tokenizer.encode(&text(given)).unwrap().ids;
    let usual = load(&[]);
    assert_eq!(ids(&usual, "Áb a猫🐻[SEP]."), [2, 4, 6, 4, 9, 1, 3, 8, 3]);
    assert_eq!(usual.decode(&[2, 4, 6, 5, 8, 3], true), "ab b.");
    let cased =
        load(&[("tokenizer_config.json", r#"{"do_lower_case": false}"#), ("added_tokens.json", r#"{"c++": 10}"#)]);
    assert_eq!(ids(&cased, "A c++"), [2, 7, 10, 3]);
}

#[test]
fn a_pair_knows_where_its_second_text_starts_however_it_is_cut() {
    let tokenizer = load(&[]);
    let encode = |max_tokens, keep_end, second| {
        let (texts, passages) = (vec!["a . a a".into(), "b .".into()], vec![Passage { first: 0, second }]);
        let all =
            tokenizer.encode_passages(&Passages { texts, passages, max_tokens, keep_end, max_second_tokens: None });
        all.map(|mut all| all.remove(0)).map(|it| (it.ids, it.second_segment, it.full_length))
    };
    assert_eq!(encode(9, false, Some(1)).unwrap(), (vec![2, 4, 8, 4, 4, 3, 5, 8, 3], Some(6), 9));
    assert_eq!(encode(6, false, Some(1)).unwrap(), (vec![2, 4, 8, 3, 5, 3], Some(4), 9));
    assert_eq!(encode(6, true, Some(1)).unwrap(), (vec![2, 4, 4, 3, 8, 3], Some(4), 9));
    assert_eq!(encode(4, false, None).unwrap(), (vec![2, 4, 8, 3], None, 6));
    assert_error(encode(9, false, Some(2)), &["text 2 of 2"]);
}
