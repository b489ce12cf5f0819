//! Incremental decoding, against the `tokenizers` crate decoding everything at once.

use proptest::{
    collection::vec,
    prelude::*,
    test_runner::{Config, RngSeed, TestRunner},
};
use serde_json::Value;

use crate::fixtures::{END, START, byte, byte_level, load, metaspace, sentencepiece, text};

/// Runs of tokens that are whole characters: special, merged, unknown, or a character spelt in bytes.
fn whole_characters() -> impl Strategy<Value = Vec<u32>> {
    let spelt = prop_oneof![any::<char>(), Just(' '), Just('🦀'), Just('\u{fffd}')];
    let spelt = spelt.prop_map(|letter| letter.to_string().bytes().map(byte).collect());
    let single = prop_oneof![0..3u32, 259..270u32].prop_map(|id| vec![id]);
    vec(prop_oneof![spelt, single], 0..12).prop_map(|runs| runs.concat())
}

fn any_tokens() -> impl Strategy<Value = Vec<u32>> {
    vec(prop_oneof![0..270u32, 259..265u32, byte(0x80)..byte(0xc0), byte(0xe0)..byte(0xf5)], 0..24)
}

/// A stream that starts after any prompt adds up to `whole`, and at no point has sent anything that is not in it.
fn check(file: &Value, ids: impl Strategy<Value = Vec<u32>>, against_the_library: bool) {
    let tokenizer = load(file, &[]).unwrap();
    let library: tokenizers::Tokenizer = file.to_string().parse().unwrap();
    let config = Config { cases: 1000, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() };
    let property = |(ids, cut, skip): (Vec<u32>, prop::sample::Index, bool)| {
        let whole = tokenizer.decode(&ids, skip);
        if against_the_library {
            prop_assert_eq!(&whole, &library.decode(&ids, skip).unwrap());
        }
        let (prompt, reply) = ids.split_at(cut.index(ids.len() + 1));
        let mut from_the_start = tokenizer.decoder(&[], skip);
        let mut joined: String = prompt.iter().map(|&id| from_the_start.push(id)).collect();
        let mut decoder = tokenizer.decoder(prompt, skip);
        joined.extend(reply.iter().map(|&id| decoder.push(id)));
        prop_assert_eq!(joined + &decoder.finish(), whole);
        Ok(())
    };
    TestRunner::new(config).run(&(ids, any::<prop::sample::Index>(), any::<bool>()), property).unwrap();
}

#[test]
fn byte_level_streams_join_to_the_whole_decoding() {
    check(&byte_level(), any_tokens(), true);
    check(&byte_level(), whole_characters(), true);
}

#[test]
fn sentencepiece_streams_join_to_the_whole_decoding() {
    for file in [sentencepiece(), metaspace()] {
        check(&file, whole_characters(), true);
        // The library discards a whole run of bytes for one bad byte at its end, which no stream can do.
        check(&file, any_tokens(), false);
    }
}

#[test]
fn a_character_is_sent_whole_or_marked_at_the_end() {
    for (file, cut_crab) in [(byte_level(), "\u{fffd}"), (sentencepiece(), "\u{fffd}\u{fffd}")] {
        let mut decoder = load(&file, &[]).unwrap().decoder(&[], true);
        let pieces: Vec<_> = "猫🦀한".bytes().map(|it| decoder.push(byte(it))).collect();
        assert_eq!(pieces, ["", "", "猫", "", "", "", "🦀", "", "", "한"]);
        assert_eq!([decoder.push(byte(0xf0)), decoder.push(byte(0x9f))], ["", ""]);
        assert_eq!([decoder.finish(), decoder.finish()], [cut_crab, ""]);
    }
}

#[test]
fn a_reply_keeps_its_leading_space_behind_any_number_of_special_tokens() {
    for file in [sentencepiece(), metaspace()] {
        let tokenizer = load(&file, &[]).unwrap();
        let mut prompt = tokenizer.encode(&text("a")).unwrap().ids;
        let spaced_a = prompt[1];
        prompt.extend([END; 100]);
        assert_eq!(tokenizer.decoder(&prompt, true).push(spaced_a), " a");
        assert_eq!(tokenizer.decoder(&[START], true).push(spaced_a), "a");
        assert_eq!(tokenizer.token_text(spaced_a), " a");
    }
}

#[test]
fn endless_invalid_bytes_are_never_held() {
    for file in [byte_level(), sentencepiece()] {
        let mut decoder = load(&file, &[]).unwrap().decoder(&[byte(0xe7)], true);
        for _ in 0..20_000 {
            assert_eq!([decoder.push(END), decoder.push(byte(0xe7))], ["", "\u{fffd}"]);
        }
    }
}

#[test]
fn single_tokens_give_their_own_bytes() {
    for file in [byte_level(), sentencepiece()] {
        let tokenizer = load(&file, &[]).unwrap();
        assert!((0..=255).all(|it| tokenizer.token_bytes(byte(it)) == [it]));
        assert_eq!([tokenizer.token_text(END), tokenizer.token_text(u32::MAX)], ["</s>", ""]);
        assert!(tokenizer.is_special(END) && !tokenizer.is_special(byte(b'a')));
    }
}
