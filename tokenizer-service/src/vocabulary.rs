//! `tokenizer.json`. This is the only module that knows the `tokenizers` crate, so that an upgrade stays local.

use std::{
    borrow::Cow,
    collections::{BTreeMap, HashSet},
    ops::Range,
    path::{Path, PathBuf},
    sync::OnceLock,
};

use tokenizers::{AddedToken, Encoding, Token};

use crate::{
    Error, clip,
    files::read_text,
    passages::Frame,
    settings::{
        Settings,
        added_tokens::{self, AddedTokens},
    },
    spelling::Spelling,
    tiktoken,
    windows::{self, Windows},
    wordpiece,
};

/// A text up to this size is encoded in one piece, and to its end.
const SHORT_BYTES: usize = 2 * Windows::DEFAULT.size;

/// Nearly every token has at most this many bytes.
const SHORT_TOKEN: usize = 14;

const MISSING: &str = "there is no such file. If the model has only a SentencePiece tokenizer.model, convert it: python -c \
    \"from transformers import AutoTokenizer as T; T.from_pretrained('FOLDER').save_pretrained('FOLDER')\"";

pub(crate) struct Vocabulary {
    inner: tokenizers::Tokenizer,
    special: HashSet<u32>,
    pub spelling: Spelling,
    /// Around one text, and around a pair.
    pub frames: [Frame; 2],
    lowers_passages: bool,
    /// For each id that has been decoded, its bytes unless they are too long. A token then costs one read of memory.
    spelt: OnceLock<Box<[OnceLock<Option<Short>>]>>,
}

struct Short {
    bytes: [u8; SHORT_TOKEN],
    len: u8,
}

/// A vocabulary's files, in memory. It can be parsed later, whatever has become of its folder.
pub struct VocabularyFiles {
    pub(crate) settings: Settings,
    /// In the form of `tokenizer.json`.
    text: String,
    path: PathBuf,
}

impl VocabularyFiles {
    pub fn read(dir: &Path) -> Result<Self, Error> {
        let (settings, path, original) =
            (Settings::load(dir)?, dir.join("tokenizer.json"), dir.join("tokenizer.model"));
        let (text, path) = match (read_text(&path)?, &settings.tiktoken_additions) {
            (Some(text), _) => (text, path),
            (None, Some(added)) => (tiktoken::as_tokenizer_json(&original, added)?, original),
            (None, None) if clip::is_named_by(&settings) => {
                (clip::as_tokenizer_json(&dir.join("vocab.json"))?, dir.join("vocab.json"))
            }
            (None, None) => {
                let list = dir.join("vocab.txt");
                let text = read_text(&list)?.ok_or_else(|| Error::load(&path, MISSING))?;
                (wordpiece::as_tokenizer_json(&text, &list, &settings)?, list)
            }
        };
        Ok(Self { settings, text, path })
    }
}

impl Vocabulary {
    /// The tokens that the settings name count as special, whether or not the vocabulary says so.
    pub fn parse(VocabularyFiles { settings, text, path }: &VocabularyFiles) -> Result<Self, Error> {
        let failed = |e| Error::load(path, e);
        let mut inner: tokenizers::Tokenizer = text.parse().map_err(failed)?;
        // Settings left over from training would clip or pad every prompt unnoticed.
        inner.with_truncation(None).map_err(failed)?.with_padding(None);
        // Each encoding thread would keep a cache of words, which unusual prompts grow to 80 MiB.
        let mut model = inner.get_model().clone();
        model.resize_cache(0);
        inner.with_model(model);

        let mut special = add_tokens(&mut inner, &settings.added_tokens).map_err(failed)?;
        special.extend(settings.named_texts().filter_map(|text| inner.token_to_id(text)));

        let decoder = serde_json::to_value(inner.get_decoder()).map_err(|e| Error::load(path, e))?;
        let spelling = Spelling::of(&decoder).map_err(|cause| Error::load(path, cause))?;
        let frames = [frame(&inner, false).map_err(failed)?, frame(&inner, true).map_err(failed)?];
        Ok(Self { inner, special, spelling, frames, lowers_passages: settings.lowers_passages, spelt: OnceLock::new() })
    }

    /// One text of a passage, without its frame.
    pub fn encode_bare(&self, text: &str, most: usize) -> Result<Vec<u32>, Error> {
        let lowered = self.lowers_passages.then(|| text.to_lowercase());
        self.encode(lowered.as_deref().unwrap_or(text), false, most)
    }

    pub fn encode(&self, text: &str, add_special_tokens: bool, most: usize) -> Result<Vec<u32>, Error> {
        if text.len() > SHORT_BYTES {
            let ids = Windows::DEFAULT.encode(text, most, |window| self.tokens(window), |token| token.id)?;
            return Ok(if add_special_tokens { self.frames[0].around(ids, |id| id, |&id| id) } else { ids });
        }
        let encoding = self.inner.encode_fast(text, add_special_tokens).map_err(|e| Error::Encode(e.to_string()))?;
        Ok(encoding.get_ids()[doubled_start(&encoding)..].to_vec())
    }

    pub fn spans(&self, text: &str, add_special_tokens: bool) -> Result<Vec<(u32, Range<usize>)>, Error> {
        if text.len() > SHORT_BYTES {
            let keep = |token: &windows::Token| (token.id, token.span.clone());
            let spans = Windows::DEFAULT.encode(text, crate::MAX_TOKENS, |window| self.tokens(window), keep)?;
            return Ok(if add_special_tokens {
                self.frames[0].around(spans, |id| (id, 0..0), |it| it.0)
            } else {
                spans
            });
        }
        let encoding = self.inner.encode(text, add_special_tokens).map_err(|e| Error::Encode(e.to_string()))?;
        let spans = encoding.get_ids().iter().zip(encoding.get_offsets()).map(|(&id, &(start, end))| (id, start..end));
        Ok(spans.skip(doubled_start(&encoding)).collect())
    }

    fn tokens(&self, window: &str) -> Result<Vec<windows::Token>, Error> {
        let encoding = self.inner.encode(window, false).map_err(|e| Error::Encode(e.to_string()))?;
        let words = encoding.get_word_ids();
        let token = |(at, (&id, &(start, end)))| windows::Token {
            id,
            span: start..end,
            starts_word: at == 0 || words[at] != words[at - 1],
        };
        Ok(encoding.get_ids().iter().zip(encoding.get_offsets()).enumerate().map(token).collect())
    }

    pub fn id(&self, token: &str) -> Option<u32> {
        self.inner.token_to_id(token)
    }

    /// A token as the file spells it. Models often have more embedding rows than there are tokens.
    pub fn token(&self, id: u32) -> Option<String> {
        self.inner.id_to_token(id)
    }

    /// What a token adds to a text, of which it may be the `first`.
    pub fn bytes(&self, id: u32, first: bool) -> Option<Cow<'_, [u8]>> {
        let spell = || Some(self.spelling.bytes(self.token(id)?, first));
        let shorten = || {
            let (long, mut bytes) = (spell()?, [0; SHORT_TOKEN]);
            bytes.get_mut(..long.len())?.copy_from_slice(&long);
            Some(Short { bytes, len: long.len() as u8 })
        };
        let spelt = self.spelt.get_or_init(|| (0..self.inner.get_vocab_size(false)).map(|_| OnceLock::new()).collect());
        match spelt.get(id as usize).filter(|_| !first).and_then(|known| known.get_or_init(shorten).as_ref()) {
            Some(Short { bytes, len }) => Some(Cow::Borrowed(&bytes[..usize::from(*len)])),
            None => spell().map(Cow::Owned),
        }
    }

    pub fn is_special(&self, id: u32) -> bool {
        self.special.contains(&id)
    }
}

/// Adds what the other files list, and gives the ids of the special tokens.
///
/// As in transformers, a token that is in the vocabulary keeps its id, and any other takes the next free one.
fn add_tokens(tokenizer: &mut tokenizers::Tokenizer, given: &AddedTokens) -> tokenizers::Result<HashSet<u32>> {
    let convert = |token: &added_tokens::Token| {
        let added_tokens::Token { content, special, single_word, lstrip, rstrip, normalized } = token.clone();
        AddedToken { content, special, single_word, lstrip, rstrip, normalized }
    };
    let own = tokenizer.get_added_tokens_decoder();
    let mut listed: BTreeMap<u32, AddedToken> = given.listed.iter().map(|(&id, token)| (id, convert(token))).collect();
    if !given.overrides {
        listed.extend(own.clone());
    }
    let mut known: HashSet<&str> = own.values().chain(listed.values()).map(|token| &*token.content).collect();
    let unlisted = given.special.iter().filter(|token| known.insert(&token.content)).map(convert);
    let tokens: Vec<AddedToken> = listed.values().cloned().chain(unlisted).collect();

    // Adding rebuilds the matcher of all added tokens, which files that agree can do without.
    let is_present =
        |token: &AddedToken| tokenizer.token_to_id(&token.content).and_then(|id| own.get(&id)) == Some(token);
    if !tokens.iter().all(is_present) {
        tokenizer.add_tokens(tokens.iter().cloned())?;
    }
    let special = own.values().chain(&tokens).filter(|token| token.special);
    Ok(special.filter_map(|token| tokenizer.token_to_id(&token.content)).collect())
}

fn frame(tokenizer: &tokenizers::Tokenizer, is_pair: bool) -> tokenizers::Result<Frame> {
    const MARK: u32 = u32::MAX;
    let text = |kind| Encoding::from_tokens(vec![Token::new(MARK, "a".into(), (0, 1))], kind);
    let framed = tokenizer.post_process(text(0), is_pair.then(|| text(1)), true)?;
    Ok(Frame::of(framed.get_ids(), framed.get_type_ids(), MARK))
}

/// How many tokens to drop: a client that applies the template itself has already written the start tokens.
fn doubled_start(encoding: &Encoding) -> usize {
    let added = encoding.get_special_tokens_mask().iter().take_while(|&&is_added| is_added == 1).count();
    let (start, text) = encoding.get_ids().split_at(added);
    if text.starts_with(start) { added } else { 0 }
}
