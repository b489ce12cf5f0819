//! A model's tokenizer: its vocabulary and chat templates together.

use std::{ops::Range, path::Path, sync::Arc};

use serde_json::{Map, Value};

use crate::{
    Chat, DecodeStream, Digests, Encoded, EncodedPassage, Error, Input, MAX_TOKENS, Passages, passages,
    settings::{Settings, TemplateSource},
    template::Templates,
    vocabulary::{Vocabulary, VocabularyFiles},
};

/// A loaded tokenizer. Clones share it.
#[derive(Clone)]
pub struct Tokenizer {
    vocabulary: Arc<Vocabulary>,
    templates: Option<Arc<Templates>>,
    end_token: Option<u32>,
    named_tokens: Arc<Map<String, Value>>,
    pub(crate) digests: Option<Arc<Digests>>,
}

/// The text of a template that is given as its file or as its text, and is not broken.
pub fn read_template(file_or_text: &str) -> Result<String, Error> {
    let source = TemplateSource::given(file_or_text)?;
    Templates::new(Settings::default(), std::slice::from_ref(&source))?;
    Ok(source.text)
}

impl Tokenizer {
    /// Loads the tokenizer files of a checkpoint folder. A template may be absent, but not broken.
    pub fn load(dir: &Path) -> Result<Self, Error> {
        Self::load_with_template(dir, None)
    }

    /// With the text of a template, the checkpoint's own are not read.
    pub fn load_with_template(dir: &Path, template: Option<&str>) -> Result<Self, Error> {
        let files = VocabularyFiles::read(dir)?;
        let sources = match template {
            Some(text) => vec![TemplateSource::of_text(text)],
            None => files.settings.templates(dir)?,
        };
        let tokenizer = Self::without_templates(&files)?;
        let templates =
            if sources.is_empty() { None } else { Some(Arc::new(Templates::new(files.settings, &sources)?)) };
        Ok(Self { templates, ..tokenizer })
    }

    /// For those who need only the tokens, and so should not fail on a template that the router has replaced.
    pub fn without_templates(files: &VocabularyFiles) -> Result<Self, Error> {
        let (vocabulary, settings) = (Vocabulary::parse(files)?, &files.settings);
        let end_token = settings.special_tokens.get("eos_token").and_then(|token| vocabulary.id(token.as_str()?));
        let named_tokens = Arc::new(settings.special_tokens.clone());
        Ok(Self { vocabulary: Arc::new(vocabulary), templates: None, end_token, named_tokens, digests: None })
    }

    /// With these, a service and its callers notice that they have not loaded the same.
    pub fn with_digests(self, digests: Digests) -> Self {
        Self { digests: Some(Arc::new(digests)), ..self }
    }

    pub fn has_chat_template(&self) -> bool {
        self.templates.is_some()
    }

    /// The text of the chat templates, which shows how the model writes tool calls. Empty if there is none.
    pub fn template_source(&self) -> &str {
        self.templates.as_ref().map_or("", |templates| &templates.source)
    }

    /// The template for conversations without tools, as published.
    pub fn default_template(&self) -> Option<&str> {
        self.templates.as_ref()?.default.as_deref()
    }

    /// The text of a token that `tokenizer_config.json` names, such as `bos_token`.
    pub fn named_token(&self, name: &str) -> Option<&str> {
        self.named_tokens.get(name)?.as_str()
    }

    /// The token that `tokenizer_config.json` names as `{kind}_token`. BERT's and RoBERTa's often leave it to their class.
    pub fn usual_token(&self, kind: &str) -> Option<u32> {
        let of_class =
            || [format!("[{}]", kind.to_uppercase()), format!("<{kind}>")].iter().find_map(|it| self.token_id(it));
        self.named_token(&format!("{kind}_token")).map_or_else(of_class, |name| self.token_id(name))
    }

    /// The id of the special token that is spelled `text`.
    pub fn special_id(&self, text: &str) -> Option<u32> {
        self.vocabulary.id(text).filter(|&id| self.is_special(id))
    }

    /// The `eos_token` of `tokenizer_config.json`.
    pub fn end_token(&self) -> Option<u32> {
        self.end_token
    }

    /// The prompt that a conversation becomes.
    pub fn render(&self, chat: &Chat) -> Result<String, Error> {
        self.templates.as_ref().ok_or(Error::NoTemplate)?.render(chat)
    }

    /// Encodes on this thread, which a long prompt holds for a while; async code wants an [`crate::AsyncTokenizer`].
    pub fn encode(&self, input: &Input) -> Result<Encoded, Error> {
        self.encode_within(input, MAX_TOKENS)
    }

    /// Gives up on a long text once it has more than `most` tokens. A short one is encoded whatever their number.
    pub fn encode_within(&self, input: &Input, most: usize) -> Result<Encoded, Error> {
        match input {
            Input::Text { text, add_special_tokens } => {
                Ok(Encoded { ids: self.vocabulary.encode(text, *add_special_tokens, most)?, rendered: None })
            }
            Input::Chat(chat) => {
                let rendered = self.render(chat)?;
                // The template writes any start token itself.
                Ok(Encoded { ids: self.vocabulary.encode(&rendered, false, most)?, rendered: Some(rendered) })
            }
        }
    }

    /// Encodes the inputs of an encoder on this thread.
    pub fn encode_passages(&self, request: &Passages) -> Result<Vec<EncodedPassage>, Error> {
        let mut room = MAX_TOKENS;
        let texts = request.texts.iter().map(|text| match self.vocabulary.encode_bare(text, room) {
            Ok(ids) if ids.len() <= room => {
                room -= ids.len();
                Ok(ids)
            }
            Ok(_) | Err(Error::TooLong(_)) => Err(Error::TooLong(MAX_TOKENS)),
            Err(error) => Err(error),
        });
        passages::frame(request, &texts.collect::<Result<Vec<_>, _>>()?, &self.vocabulary.frames)
    }

    /// The tokens that it puts before a text, and those that it puts after.
    pub fn frame(&self) -> [&[u32]; 2] {
        [0, 1].map(|at| self.vocabulary.frames[0].pieces.get(at).map_or(&[][..], Vec::as_slice))
    }

    /// Encodes on this thread, and gives with each id the bytes of `text` that it came from.
    pub fn spans(&self, text: &str, add_special_tokens: bool) -> Result<Vec<(u32, Range<usize>)>, Error> {
        self.vocabulary.spans(text, add_special_tokens)
    }

    /// One token as `tokenizer.json` spells it, or `None` for an id past the vocabulary.
    pub fn token_name(&self, id: u32) -> Option<String> {
        self.vocabulary.token(id)
    }

    /// The opposite of [`Self::token_name`].
    pub fn token_id(&self, name: &str) -> Option<u32> {
        self.vocabulary.id(name)
    }

    /// Whether the name of a token that continues a word has a prefix, as in BERT's vocabulary.
    pub fn marks_subwords(&self) -> bool {
        self.vocabulary.spelling.marks_subwords()
    }

    /// Decodes a whole text. Bytes that form no character become replacement marks.
    pub fn decode(&self, ids: &[u32], skip_special_tokens: bool) -> String {
        let mut decoder = self.decoder(&[], skip_special_tokens);
        let text: String = ids.iter().map(|&id| decoder.push(id)).collect();
        text + &decoder.finish()
    }

    /// A decoder for the tokens that follow `context`, which decides whether the first keeps its leading space.
    pub fn decoder(&self, context: &[u32], skip_special_tokens: bool) -> DecodeStream {
        DecodeStream::new(self.vocabulary.clone(), context, skip_special_tokens)
    }

    pub fn is_special(&self, id: u32) -> bool {
        self.vocabulary.is_special(id)
    }

    /// One token's text, with its leading space, and a replacement mark for any part of a character.
    pub fn token_text(&self, id: u32) -> String {
        String::from_utf8_lossy(&self.token_bytes(id)).into_owned()
    }

    /// One token's bytes; empty for an id past the vocabulary.
    pub fn token_bytes(&self, id: u32) -> Vec<u8> {
        self.vocabulary.token(id).map(|token| self.vocabulary.spelling.bytes(token, false)).unwrap_or_default()
    }
}
