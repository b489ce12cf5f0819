//! Reads the conversations of a ShareGPT-shaped file.

use std::{fs::File, io::Read, path::Path};

use anyhow::{Context, ensure};
use serde::Deserialize;

const MAX_FILE_BYTES: u64 = 2 << 30;
/// There is no tokenizer here, and this is about right for English.
const BYTES_PER_TOKEN: usize = 4;
/// What a template and the tag of a replay add to a turn.
const TEMPLATE_TOKENS: usize = 16;
/// For a last question that the file does not answer.
const UNKNOWN_REPLY_TOKENS: usize = 64;
const SHAPE: &str = r#"[{"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]}]"#;

/// It has at least one turn.
#[derive(Debug, Default, PartialEq)]
pub struct Conversation {
    pub system: Option<String>,
    pub turns: Vec<Turn>,
}

#[derive(Debug, PartialEq)]
pub struct Turn {
    pub question: String,
    pub reply_tokens: usize,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with `conversations`")]
struct Record {
    #[serde(alias = "messages", alias = "conversation")]
    conversations: Vec<Entry>,
    system: Option<String>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with `from` and `value`")]
struct Entry {
    #[serde(alias = "role")]
    from: String,
    // Named, so that a null is allowed and a missing key is not.
    #[serde(alias = "content", deserialize_with = "Option::deserialize")]
    value: Option<String>,
}

/// How conversations are fitted to a run.
#[derive(Clone, Copy)]
pub struct Fit {
    pub context_tokens: usize,
    pub output_tokens: Option<usize>,
}

/// Says on standard error what it found and what it left out.
pub fn read(path: &Path, fit: Fit) -> anyhow::Result<Vec<Conversation>> {
    let mut text = String::new();
    let read = File::open(path).and_then(|file| file.take(MAX_FILE_BYTES).read_to_string(&mut text));
    let bytes = read.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!((bytes as u64) < MAX_FILE_BYTES, "{} has 2 GiB or more: give a part of it", path.display());
    let (conversations, note) = parse(&text, fit).with_context(|| format!("cannot use {}", path.display()))?;
    eprintln!("{note}");
    Ok(conversations)
}

fn parse(text: &str, fit: Fit) -> anyhow::Result<(Vec<Conversation>, String)> {
    let text = text.trim_start_matches('\u{feff}');
    let records: Result<Vec<Record>, _> = match text.trim_start().starts_with('[') {
        true => serde_json::from_str(text),
        false => serde_json::Deserializer::from_str(text).into_iter().collect(),
    };
    let records =
        records.map_err(|error| anyhow::anyhow!("{error}. The shape is {SHAPE}, or a conversation a line"))?;

    let (mut kept, mut other_roles, mut empty, mut too_long, mut cut) = (Vec::new(), 0, 0, 0, 0);
    let mut other_role = String::new();
    for record in records {
        let mut conversation = match record.into_conversation(fit.output_tokens) {
            Ok(conversation) => conversation,
            Err(role) => {
                (other_roles, other_role) = (other_roles + 1, role);
                continue;
            }
        };
        let (whole, fitting) = (conversation.turns.len(), conversation.turns_within(fit.context_tokens));
        conversation.turns.truncate(fitting);
        match fitting {
            0 if whole == 0 => empty += 1,
            0 => too_long += 1,
            _ => {
                cut += usize::from(fitting < whole);
                kept.push(conversation);
            }
        }
    }
    let turns: usize = kept.iter().map(|conversation| conversation.turns.len()).sum();
    let mut note = format!("{} conversations of {turns} turns", kept.len());
    for (count, what) in [
        (cut, "were cut to --context-tokens"),
        (too_long, "were left out, as their first turn is over --context-tokens"),
        (empty, "were left out, as they have no question"),
        (other_roles, &format!("were left out, for a role such as {other_role:?}, which is not system, human or gpt")),
    ] {
        note.extend((count > 0).then(|| format!("; {count} {what}")));
    }
    ensure!(!kept.is_empty(), "it has {note}");
    Ok((kept, note))
}

fn tokens(text: &str) -> usize {
    text.len().div_ceil(BYTES_PER_TOKEN)
}

impl Record {
    /// Published files have conversations that start with a reply, and speakers who speak twice running.
    /// The error is a role that cannot be replayed.
    fn into_conversation(self, output_tokens: Option<usize>) -> Result<Conversation, String> {
        let (mut system, mut turns) = (self.system.filter(|text| !text.is_empty()), Vec::<Turn>::new());
        for Entry { from, value } in self.conversations {
            let text = value.unwrap_or_default();
            match (from.trim().to_lowercase().as_str(), turns.last_mut()) {
                ("system" | "human" | "user", _) if text.trim().is_empty() => {}
                ("system", _) => system = Some(system.into_iter().chain([text]).collect::<Vec<_>>().join("\n\n")),
                ("human" | "user", Some(last)) if last.reply_tokens == 0 => last.question += &format!("\n\n{text}"),
                ("human" | "user", _) => turns.push(Turn { question: text, reply_tokens: 0 }),
                ("gpt" | "assistant" | "chatgpt" | "bing" | "bard" | "model", last) => {
                    last.into_iter().for_each(|last| last.reply_tokens += tokens(&text).max(1));
                }
                _ => return Err(from.chars().take(40).collect()),
            }
        }
        for turn in &mut turns {
            let recorded = if turn.reply_tokens == 0 { UNKNOWN_REPLY_TOKENS } else { turn.reply_tokens };
            turn.reply_tokens = output_tokens.unwrap_or(recorded);
        }
        Ok(Conversation { system, turns })
    }
}

impl Conversation {
    fn turns_within(&self, context_tokens: usize) -> usize {
        let mut total = self.system.as_deref().map_or(0, tokens);
        let fits = |turn: &&Turn| {
            total += tokens(&turn.question) + turn.reply_tokens + TEMPLATE_TOKENS;
            total <= context_tokens
        };
        self.turns.iter().take_while(fits).count()
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};
    use serde_json::json;

    use super::*;

    const FIT: Fit = Fit { context_tokens: 200, output_tokens: None };

    fn record(entries: &[(&str, &str)]) -> String {
        let entries: Vec<_> = entries.iter().map(|(from, value)| json!({ "from": from, "value": value })).collect();
        json!({ "id": 7, "conversations": entries }).to_string()
    }

    #[test]
    fn lists_lines_and_openai_messages_read_alike() {
        let one = record(&[("system", "Be brief"), ("human", "猫?"), ("gpt", "123456789")]);
        let openai = r#"{"system": "Be brief", "messages": [
            {"role": "user", "content": "猫?"}, {"role": "assistant", "content": "123456789"}]}"#;
        let turns = vec![Turn { question: "猫?".into(), reply_tokens: 3 }];
        let expected = [Conversation { system: Some("Be brief".into()), turns }];
        for text in [format!("[{one}]"), format!("\u{feff}\r\n[{one}]"), format!("{one}\r\n\r\n"), openai.into()] {
            assert_eq!(parse(&text, FIT).unwrap().0, expected, "{text}");
        }
    }

    #[test]
    fn what_is_left_out_is_counted() {
        let long = "x".repeat(800);
        let records = [
            record(&[("gpt", "stray"), ("human", "a"), ("human", "b"), ("gpt", "c"), ("human", &long)]),
            record(&[("human", &long)]),
            record(&[]),
            record(&[("human", "a"), ("observation", "b")]),
        ];
        let (kept, note) = parse(&records.join("\n"), FIT).unwrap();
        assert_eq!(kept[0].turns, [Turn { question: "a\n\nb".into(), reply_tokens: 1 }]);
        assert!(note.starts_with("1 conversations of 1 turns; 1 were cut"), "{note}");
        assert_eq!(note.matches("1 were left out").count(), 3, "{note}");
        assert!(note.contains("\"observation\""), "{note}");
    }

    #[test]
    fn other_shapes_are_refused_with_their_place() {
        for text in ["[{\"prompt\": 1}]", "\n{\"conversations\": [{\"from\": \"human\"}]}", "[1]", "a,b"] {
            let message = parse(text, FIT).unwrap_err().to_string();
            assert!(message.contains("at line") && message.contains(SHAPE), "{message}");
        }
        assert!(parse("[]", FIT).is_err() && parse("", FIT).is_err());
    }

    #[test]
    fn any_order_of_speakers_gives_turns_that_can_be_sent() {
        let mut rng = StdRng::seed_from_u64(0);
        let texts = ["", " ", "hi", "🦀", &"long ".repeat(60)].map(str::to_owned);
        for _ in 0..2000 {
            let count = rng.random_range(0..9);
            let entry = |_| (*["human", "gpt", "system"].choose(&mut rng).unwrap(), &**texts.choose(&mut rng).unwrap());
            let entries: Vec<_> = (0..count).map(entry).collect();
            let Ok((kept, _)) = parse(&record(&entries), FIT) else { continue };
            let turns = &kept[0].turns;
            assert!(!turns.is_empty() && turns.iter().all(|t| !t.question.trim().is_empty() && t.reply_tokens > 0));
            assert!(turns.iter().map(|t| tokens(&t.question) + t.reply_tokens).sum::<usize>() <= FIT.context_tokens);
        }
    }
}
