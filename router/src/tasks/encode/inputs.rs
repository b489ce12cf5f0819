//! An encoder's inputs as the client gave them, and the way from those to tokens that are safe to give to a shard.

use shardfleet_tokenizer::{EncodedPassage, Passage, Passages, Tokenizer};

use super::pair_prompt;
use crate::{
    catalog::{Model, Task},
    error::Error,
    sequence::Group,
    tasks::RequestLimits,
    telemetry::RequestRecord,
    validate::{at_most, check_vocabulary, vocabulary_problem, within},
};

pub(crate) enum Input {
    Text(String),
    Pair(String, String),
    /// With the tokenizer's own tokens at both ends.
    Tokens(Vec<u32>),
}

/// What to do with an input that is too long.
#[derive(Clone, Copy, Default)]
pub(crate) struct Truncation {
    /// Whether to cut it. If absent, only where one of the lengths below is given, or with --auto-truncate.
    pub truncate: Option<bool>,
    /// A shorter limit than the model's, or -1 for that.
    pub length: Option<i64>,
    /// A limit on each document, apart from its query.
    pub document_length: Option<i64>,
    pub keep_end: bool,
}

pub(crate) struct Inputs {
    /// What the API calls `list`.
    pub field: &'static str,
    pub list: Vec<Input>,
    /// Another field, and how many inputs at the start of `list` are from that one.
    pub leading: (&'static str, usize),
    /// The first text of a pair with each text of `list`.
    pub query: Option<String>,
    /// Goes before each lone text.
    pub prompt: String,
    /// What to rank by, for a reranker that has a prompt.
    pub instruction: Option<String>,
    pub cut: Truncation,
}

impl Inputs {
    pub fn new(field: &'static str, list: Vec<Input>, cut: Truncation) -> Self {
        Self { field, list, leading: (field, 0), query: None, prompt: String::new(), instruction: None, cut }
    }

    pub fn ranking(field: &'static str, query: String, documents: Vec<String>, cut: Truncation) -> Self {
        Self { query: Some(query), ..Self::new(field, documents.into_iter().map(Input::Text).collect(), cut) }
    }

    /// Refuses what can be refused without tokenizing.
    pub(super) fn check(&self, limits: &RequestLimits) -> Result<(), Error> {
        if self.list.is_empty() {
            return Err(Error::invalid(self.field, "is an empty list, but at least 1 input is needed"));
        }
        at_most(self.field, self.list.len(), limits.max_encoder_inputs, "inputs")?;
        let is_empty = |input: &Input| match input {
            Input::Text(text) => text.is_empty() && self.query.is_none(),
            Input::Pair(first, second) => first.is_empty() && second.is_empty(),
            Input::Tokens(ids) => ids.is_empty(),
        };
        let query = self.query.as_ref().filter(|query| query.is_empty()).map(|_| "query".to_owned());
        let empty = query.or_else(|| {
            self.list.iter().position(is_empty).map(|at| place_after(self.leading, self.field, at, self.list.len()))
        });
        empty.map_or(Ok(()), |field| Err(Error::empty(field)))
    }

    pub(super) fn characters(&self) -> usize {
        let count = |text: &String| text.chars().count();
        let of = |input: &Input| match input {
            Input::Text(text) => count(text),
            Input::Pair(first, second) => count(first) + count(second),
            Input::Tokens(_) => 0,
        };
        self.list.iter().map(of).sum::<usize>() + self.query.as_ref().map_or(0, count)
    }

    /// One passage for each input, each within the group's limits.
    pub(super) async fn tokenize(
        self,
        model: &Model,
        record: &RequestRecord,
        group: &Group,
        limits: &RequestLimits,
    ) -> Result<Vec<EncodedPassage>, Error> {
        let Self { field, list, leading, query, prompt, instruction, cut } = self;
        let pair_prompt = if let Task::Label { pair_prompt, .. } = model.task { pair_prompt } else { None };
        let (count, longest) = (list.len(), i64::from(group.max_input_tokens));
        let length = cut.length.filter(|&length| length != -1).unwrap_or(longest);
        let max_tokens = within("truncate_prompt_tokens", length, 1..=longest)? as u32;
        let of_document = cut.document_length.map(|most| within("max_tokens_per_doc", most, 1..=u32::MAX.into()));
        let has_length = cut.length.or(cut.document_length).is_some();
        if has_length && cut.truncate == Some(false) {
            return Err(Error::invalid("truncate", "is false, but the request also gives a length to cut to"));
        }
        let may_cut = cut.truncate.unwrap_or(has_length || limits.auto_truncate);

        let has_query = query.is_some();
        let mut request = Passages {
            texts: Vec::from_iter(query),
            passages: Vec::with_capacity(count),
            max_tokens,
            keep_end: cut.keep_end,
            max_second_tokens: of_document.transpose()?.map(|most| most as u32),
        };
        let mut given = Vec::new();
        for (at, input) in list.into_iter().enumerate() {
            let next = request.texts.len() as u32;
            let (texts, first, second) = match input {
                Input::Text(document) if has_query => ([Some(document), None], 0, Some(next)),
                Input::Text(text) if prompt.is_empty() => ([Some(text), None], next, None),
                Input::Text(text) => ([Some(format!("{prompt}{text}")), None], next, None),
                Input::Pair(first, second) => ([Some(first), Some(second)], next, Some(next + 1)),
                Input::Tokens(ids) => {
                    let passage = framed(ids, &model.tokenizer, group, &request);
                    given.push((
                        at,
                        passage.map_err(|problem| Error::invalid(place_after(leading, field, at, count), problem))?,
                    ));
                    continue;
                }
            };
            request.texts.extend(texts.into_iter().flatten());
            request.passages.push(Passage { first, second });
        }
        let mut passages = Vec::new();
        if !request.passages.is_empty() {
            let encoded = match pair_prompt {
                Some(prompt) => {
                    record.during("tokenize", pair_prompt::encode(model, prompt, instruction, request)).await
                }
                None => record.during("tokenize", model.async_tokenizer.encode_passages(request)).await,
            };
            passages = encoded.map_err(|error| Error::encoding(field, error))?;
        }
        given.into_iter().for_each(|(at, passage)| passages.insert(at, passage));

        for (at, EncodedPassage { ids, full_length, .. }) in passages.iter().enumerate() {
            let problem = if ids.is_empty() {
                "has no tokens, but at least 1 is needed".to_owned()
            } else if ids.len() > max_tokens as usize && pair_prompt.is_some() {
                format!("cannot be cut to {max_tokens} tokens, since the query and the model's prompt have more")
            } else if ids.len() > max_tokens as usize {
                format!("cannot be cut to {max_tokens} tokens, since the tokenizer's own are {}", ids.len())
            } else if *full_length > max_tokens && !may_cut {
                let with = if has_query { " with the query" } else { "" };
                format!(
                    "has {full_length} tokens{with}, but at most {max_tokens} are allowed: shorten it, send \
                     \"truncate\": true, or start the server with --auto-truncate"
                )
            } else {
                // A tokenizer may have tokens that the model has no row for.
                check_vocabulary(field, ids, group.vocab_size)?;
                continue;
            };
            return Err(Error::invalid(place_after(leading, field, at, count), problem));
        }
        Ok(passages)
    }
}

pub(super) fn place(field: &str, index: usize, count: usize) -> String {
    if count == 1 { field.to_owned() } else { format!("{field}[{index}]") }
}

fn place_after((other, leading): (&str, usize), field: &str, index: usize, count: usize) -> String {
    if index < leading { place(other, index, leading) } else { place(field, index - leading, count - leading) }
}

/// Ids from another tokenizer would give a vector that looks sound and means nothing. The model's own can be told by
/// the tokens at their ends.
fn framed(mut ids: Vec<u32>, tokenizer: &Tokenizer, group: &Group, cut: &Passages) -> Result<EncodedPassage, String> {
    let ([before, after], full_length) = (tokenizer.frame(), ids.len() as u32);
    let Some(text) = ids.strip_prefix(before).and_then(|rest| rest.strip_suffix(after)).map(<[u32]>::len) else {
        return Err(format!(
            "has token ids that are not this model's, which start with {before:?} and end with {after:?}: send text. \
             LangChain's OpenAIEmbeddings sends OpenAI's ids unless it is given check_embedding_ctx_length=False"
        ));
    };
    if let Some(problem) = vocabulary_problem(&ids, group.vocab_size) {
        return Err(problem);
    }
    let excess = ids.len().saturating_sub(cut.max_tokens as usize).min(text);
    let first = before.len() + if cut.keep_end { 0 } else { text - excess };
    ids.drain(first..first + excess);
    Ok(EncodedPassage { ids, second_segment: None, full_length })
}
