//! From a grammar's source to a matcher over one model's vocabulary.

use std::{path::Path, sync::Arc};

use llguidance::{
    Matcher, ParserFactory,
    api::TopLevelGrammar,
    toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie},
};
use serde_json::{Value, json};
use shardfleet_tokenizer::Tokenizer;

use crate::{Error, Grammar, brief};

const MAX_SOURCE_BYTES: usize = 512 << 10;

pub(crate) struct Compiler(ParserFactory);

impl Compiler {
    pub fn load(dir: &Path, vocab_size: usize) -> Result<Self, Error> {
        let tokenizer = Tokenizer::load_without_templates(dir).map_err(|error| Error::Vocabulary(error.to_string()))?;
        let spell = |id: u32| {
            let marker = tokenizer.is_special(id).then_some(TokTrie::SPECIAL_TOKEN_MARKER);
            marker.into_iter().chain(tokenizer.token_bytes(id)).collect()
        };
        // llguidance fixes the end token with the vocabulary, and ours vary by request. It gets one that no model has.
        let stand_in = [&[TokTrie::SPECIAL_TOKEN_MARKER], &b"<|end of grammar|>"[..]].concat();
        let tokens: Vec<Vec<u8>> = (0..vocab_size as u32).map(spell).chain([stand_in]).collect();
        let trie = TokTrie::from(&TokRxInfo::new(tokens.len() as u32, vocab_size as u32), &tokens);
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&environment).map_err(|error| Error::Vocabulary(brief(error)))?;
        // Its logs and long errors quote the user's text.
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self(factory))
    }

    pub fn compile(&self, grammar: &Grammar) -> Result<Matcher, Error> {
        let (Grammar::JsonSchema(source) | Grammar::Regex(source) | Grammar::Lark(source)) = grammar;
        if source.len() > MAX_SOURCE_BYTES {
            return Err(Error::Invalid(format!(
                "it has {} bytes, but at most {MAX_SOURCE_BYTES} are allowed",
                source.len()
            )));
        }
        let grammar = match grammar {
            Grammar::JsonSchema(_) => TopLevelGrammar::from_json_schema(schema(source)?),
            Grammar::Regex(_) => TopLevelGrammar::from_regex(source),
            Grammar::Lark(_) => TopLevelGrammar::from_lark(source.clone()),
        };
        let mut matcher = Matcher::new(self.0.create_parser(grammar));
        // A grammar that allows nothing, or is too costly from its first token, is refused now and not mid-stream.
        matcher.compute_mask_or_eos().map_err(|error| Error::Invalid(brief(error)))?;
        Ok(matcher)
    }
}

fn schema(source: &str) -> Result<Value, Error> {
    let mut schema = match serde_json::from_str(source).map_err(|error| Error::Invalid(error.to_string()))? {
        Value::Object(schema) => schema,
        Value::Bool(true) => Default::default(),
        _ => return Err(Error::Invalid("a schema must be a JSON object".into())),
    };
    // Room to indent, but none for the endless blanks that a model falls into when it is denied what it meant to say.
    schema.entry("x-guidance").or_insert_with(|| json!({ "whitespace_pattern": r"[ \t]|\n[ \t]{0,32}" }));
    Ok(schema.into())
}
