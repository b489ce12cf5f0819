//! How a vocabulary spells bytes, read from the `decoder` section of `tokenizer.json`.
//!
//! Knowing each token's bytes lets a stream be decoded token by token. Decoding a window of ids again and again, the
//! usual way, has no bound on text that never becomes valid.

use serde_json::Value;

/// What WordPiece's clean-up joins to the word before.
const CLINGING: [&str; 9] = [".", "?", "!", ",", "n't", "'m", "'s", "'ve", "'re"];

#[derive(Default)]
pub(crate) struct Spelling {
    steps: Vec<Step>,
    /// How many spaces to drop from the start of a text, where SentencePiece puts one.
    pub leading_spaces: usize,
}

enum Step {
    /// GPT-2's alphabet, with a printable character for each byte.
    ByteLevel,
    /// SentencePiece's `<0xAB>` tokens.
    ByteFallback,
    Replace {
        from: String,
        to: String,
    },
    Metaspace {
        mark: char,
        dropped_in_first_token: bool,
    },
    /// BERT's: a token starts a word unless it has the prefix.
    WordPiece {
        prefix: String,
        tidies: bool,
    },
    /// Without a decoder, tokens are words.
    SpaceBefore,
}

impl Spelling {
    pub fn of(decoder: &Value) -> Result<Self, String> {
        if decoder.is_null() {
            return Ok(Self { steps: vec![Step::SpaceBefore], leading_spaces: 1 });
        }
        let mut spelling = Self::default();
        spelling.read(decoder, &mut false)?;
        Ok(spelling)
    }

    /// `fused` says whether an earlier decoder has joined the tokens into one string.
    fn read(&mut self, decoder: &Value, fused: &mut bool) -> Result<(), String> {
        let unsupported =
            || format!("the decoder {decoder} is not supported; byte-level, SentencePiece and WordPiece ones are");
        let text = |value: &Value| value.as_str().map(str::to_owned).ok_or_else(unsupported);
        match decoder["type"].as_str().unwrap_or_default() {
            "Sequence" => {
                for inner in decoder["decoders"].as_array().ok_or_else(unsupported)? {
                    self.read(inner, fused)?;
                }
            }
            "Fuse" => *fused = true,
            "ByteLevel" => {
                self.steps.push(Step::ByteLevel);
                *fused = true;
            }
            "ByteFallback" => self.steps.push(Step::ByteFallback),
            "Replace" => {
                let (from, to) = (text(&decoder["pattern"]["String"])?, text(&decoder["content"])?);
                self.steps.push(Step::Replace { from, to });
            }
            "Metaspace" if !*fused => self.steps.push(Step::Metaspace {
                mark: text(&decoder["replacement"])?.chars().next().ok_or_else(unsupported)?,
                dropped_in_first_token: decoder["prepend_scheme"] != "never",
            }),
            "WordPiece" if !*fused => {
                self.steps
                    .push(Step::WordPiece { prefix: text(&decoder["prefix"])?, tidies: decoder["cleanup"] == true });
            }
            "Strip" if *fused && decoder["content"] == " " && decoder["stop"] == 0 => {
                self.leading_spaces += decoder["start"].as_u64().ok_or_else(unsupported)? as usize;
            }
            _ => return Err(unsupported()),
        }
        Ok(())
    }

    pub fn marks_subwords(&self) -> bool {
        self.steps.iter().any(|step| matches!(step, Step::WordPiece { .. }))
    }

    /// The bytes that `token` stands for. `first` says that it opens the text.
    pub fn bytes(&self, token: String, first: bool) -> Vec<u8> {
        let mut bytes = token.into_bytes();
        for step in &self.steps {
            // A piece of a character is past all respelling.
            let Ok(text) = str::from_utf8(&bytes) else { break };
            let respelt = match step {
                Step::ByteLevel => text.chars().map(byte_of).collect(),
                Step::ByteFallback => fallback_byte(text).map(|byte| vec![byte]),
                Step::Replace { from, to } => Some(text.replace(from, to).into()),
                Step::Metaspace { mark, dropped_in_first_token } => {
                    Some(text.replace(*mark, if first && *dropped_in_first_token { "" } else { " " }).into())
                }
                Step::WordPiece { .. } if first => None,
                Step::WordPiece { prefix, tidies } => {
                    let clings = *tidies && CLINGING.iter().any(|start| text.starts_with(start));
                    let space = if clings { "" } else { " " };
                    Some(text.strip_prefix(prefix).map_or_else(|| format!("{space}{text}"), str::to_owned).into())
                }
                Step::SpaceBefore => Some(format!(" {text}").into()),
            };
            bytes = respelt.unwrap_or(bytes);
        }
        bytes
    }

    /// Whether each byte of a broken character gets its own replacement mark, as in SentencePiece.
    pub fn marks_each_byte(&self) -> bool {
        self.steps.iter().any(|step| matches!(step, Step::ByteFallback))
    }
}

/// Printable bytes stand for themselves, and the other 68 follow U+0100 in order.
fn byte_of(letter: char) -> Option<u8> {
    match u32::from(letter) {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => Some(code as u8),
        code @ 0x100..=0x120 => Some((code - 0x100) as u8),
        code @ 0x121..=0x142 => Some((code - 0x121 + 0x7f) as u8),
        0x143 => Some(0xad),
        _ => None,
    }
}

pub(crate) fn letter_of(byte: u8) -> char {
    let code = match u32::from(byte) {
        code @ 0..=0x20 => code + 0x100,
        code @ 0x7f..=0xa0 => code - 0x7f + 0x121,
        0xad => 0x143,
        printable => printable,
    };
    char::from_u32(code).expect("it is below the surrogates")
}

fn fallback_byte(token: &str) -> Option<u8> {
    let digits = token.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}
