//! The files beside `tokenizer.json`: special and added tokens, and the sources of chat templates.

pub(crate) mod added_tokens;

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use self::added_tokens::AddedTokens;
use crate::{Error, files::read_text, tiktoken};

/// The templates that transformers chooses between. It reaches any other only by an explicit name.
pub(crate) const DEFAULT: &str = "default";
pub(crate) const TOOL_USE: &str = "tool_use";

pub(crate) struct TemplateSource {
    pub name: &'static str,
    pub path: PathBuf,
    pub text: String,
}

#[derive(Default)]
pub(crate) struct Settings {
    /// Template variables such as `bos_token`, each a string, or a list of them.
    pub special_tokens: Map<String, Value>,
    pub added_tokens: AddedTokens,
    /// Where the vocabulary may be a tiktoken file, the tokens to add to it, by id.
    pub tiktoken_additions: Option<Map<String, Value>>,
    /// Whether sentence-transformers would put a passage in lower case before the tokenizer sees it.
    pub lowers_passages: bool,
    /// `tokenizer_config.json`.
    pub config: Map<String, Value>,
    config_path: PathBuf,
}

impl TemplateSource {
    pub fn of_text(text: &str) -> Self {
        Self { name: DEFAULT, path: "--chat-template".into(), text: text.to_owned() }
    }

    /// What `--chat-template` gives: a file, or as vLLM also allows, the template itself.
    pub fn given(file_or_text: &str) -> Result<Self, Error> {
        let path = Path::new(file_or_text);
        if !path.exists() && ["{{", "{%"].iter().any(|mark| file_or_text.contains(mark)) {
            return Ok(Self::of_text(file_or_text));
        }
        let absent = || {
            Error::load(
                path,
                "--chat-template must be a file of Jinja or the template itself, and there is no such file",
            )
        };
        let text = read_text(path)?.ok_or_else(absent)?;
        if !["{{", "{%"].iter().any(|mark| text.contains(mark)) {
            return Err(Error::load(path, "--chat-template must be a file of Jinja, and this has no {{ }} or {% %}"));
        }
        if serde_json::from_str::<Map<String, Value>>(&text).is_ok() {
            return Err(Error::load(
                path,
                "--chat-template must be a file of Jinja, and this is JSON: save its template alone",
            ));
        }
        Ok(Self { name: DEFAULT, path: path.to_owned(), text })
    }
}

impl Settings {
    pub fn load(dir: &Path) -> Result<Self, Error> {
        let config_path = dir.join("tokenizer_config.json");
        let config = read_object(&config_path)?;
        let mut special_tokens = named_tokens(&config);
        // As in transformers, the older file wins unless the config is recent enough to list its added tokens.
        let config_is_complete = config.contains_key("added_tokens_decoder");
        let map = read_object(&dir.join("special_tokens_map.json"))?;
        for (name, token) in named_tokens(&map) {
            if !(config_is_complete && special_tokens.contains_key(&name)) {
                special_tokens.insert(name, token);
            }
        }
        let is_tiktoken = config.get("tokenizer_class").is_some_and(|class| class == tiktoken::CLASS);
        let added = || config.get("added_tokens_decoder").and_then(Value::as_object).cloned().unwrap_or_default();
        let lowers_passages =
            read_object(&dir.join("sentence_bert_config.json"))?.get("do_lower_case") == Some(&true.into());
        let added_tokens = AddedTokens::load(dir, &config, &map)?;
        Ok(Self {
            special_tokens,
            added_tokens,
            tiktoken_additions: is_tiktoken.then(added),
            lowers_passages,
            config,
            config_path,
        })
    }

    /// The checkpoint's own templates. Those in files of their own win, and that of a processor of pictures comes last.
    pub fn templates(&self, dir: &Path) -> Result<Vec<TemplateSource>, Error> {
        let in_files = template_files(dir)?;
        let own = if in_files.is_empty() { embedded_templates(&self.config, &self.config_path)? } else { in_files };
        let path = dir.join("chat_template.json");
        if own.is_empty() { embedded_templates(&read_object(&path)?, &path) } else { Ok(own) }
    }

    /// The text of every token that has a name of its own, such as `eos_token`.
    pub fn named_texts(&self) -> impl Iterator<Item = &str> {
        self.special_tokens.values().filter_map(Value::as_str)
    }
}

fn named_tokens(file: &Map<String, Value>) -> Map<String, Value> {
    // A token is saved either as its text or as an object that also holds matching options.
    let text = |token: &Value| token.as_str().or_else(|| token.get("content")?.as_str()).map(Value::from);
    let extra = file.get("extra_special_tokens").and_then(Value::as_object).into_iter().flatten();
    let named = file.iter().chain(extra).filter_map(|(name, value)| match value {
        Value::Array(tokens) if name.ends_with("_special_tokens") => {
            Some((name.clone(), tokens.iter().filter_map(text).collect()))
        }
        _ if name.ends_with("_token") => Some((name.clone(), text(value)?)),
        _ => None,
    });
    named.collect()
}

fn template_files(dir: &Path) -> Result<Vec<TemplateSource>, Error> {
    let mut found = Vec::new();
    for (name, file) in [(DEFAULT, "chat_template.jinja"), (TOOL_USE, "additional_chat_templates/tool_use.jinja")] {
        let path = dir.join(file);
        if let Some(text) = read_text(&path)? {
            found.push(TemplateSource { name, path, text });
        }
    }
    Ok(found)
}

fn embedded_templates(config: &Map<String, Value>, path: &Path) -> Result<Vec<TemplateSource>, Error> {
    let source = |name, text: &str| TemplateSource { name, path: path.to_owned(), text: text.to_owned() };
    let malformed = || Error::load(path, "chat_template must be a string, or a list of {\"name\", \"template\"}");
    let named: Vec<(&str, &str)> = match config.get("chat_template") {
        None | Some(Value::Null) => return Ok(Vec::new()),
        Some(Value::String(text)) => return Ok(vec![source(DEFAULT, text)]),
        Some(Value::Array(list)) => {
            list.iter().map(|entry| entry["name"].as_str().zip(entry["template"].as_str())).collect::<Option<_>>()
        }
        Some(Value::Object(map)) => map.iter().map(|(name, text)| Some((&**name, text.as_str()?))).collect(),
        Some(_) => None,
    }
    .ok_or_else(malformed)?;
    let find = |wanted| named.iter().find(|(name, _)| *name == wanted).map(|(_, text)| source(wanted, text));
    let usable: Vec<_> = [DEFAULT, TOOL_USE].into_iter().filter_map(find).collect();
    if usable.is_empty() && !named.is_empty() {
        let names: Vec<_> = named.iter().map(|(name, _)| name).collect();
        return Err(Error::load(
            path,
            format!("none of the chat templates {names:?} is named {DEFAULT:?}: rename one"),
        ));
    }
    Ok(usable)
}

pub(crate) fn read_object(path: &Path) -> Result<Map<String, Value>, Error> {
    let Some(text) = read_text(path)? else { return Ok(Map::new()) };
    serde_json::from_str(&text).map_err(|e| Error::load(path, format!("not a JSON object: {e}")))
}
