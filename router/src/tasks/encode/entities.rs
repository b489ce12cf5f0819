//! Token classification, with the replies of transformers' pipeline: a label for each token, or for each span of them.

use std::ops::Range;

use serde::Deserialize;
use shardfleet_proto::shard::TokenOutput;
use shardfleet_tokenizer::{Error as TokenizerError, Tokenizer};

use super::{
    inputs::{Input, Inputs, Truncation},
    run::{EncodeOutput, Row, accept_all, run},
    scores::softmax,
};
use crate::{
    catalog::{Purpose, Task},
    context::RequestContext,
    error::Error,
    tasks::{Tasks, replaced},
};

/// How tokens become spans. The last three first give each word one label.
#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Aggregation {
    #[default]
    None,
    Simple,
    First,
    Average,
    Max,
}

pub(crate) struct Entity {
    pub label: String,
    pub score: f32,
    /// Its token's position, unless it is a span.
    pub index: Option<usize>,
    pub word: String,
    /// In characters.
    pub span: Range<usize>,
}

struct Token<'a> {
    id: u32,
    index: usize,
    /// What it was made of.
    text: &'a str,
    span: Range<usize>,
    scores: &'a [f32],
    continues_word: bool,
}

/// Tokens that have one label.
struct Labelled<'a> {
    tokens: &'a [Token<'a>],
    label: &'a str,
    score: f32,
}

pub(crate) async fn find_entities(
    tasks: &Tasks,
    context: &RequestContext,
    model: Option<&str>,
    (texts, cut): (Vec<String>, Truncation),
    aggregation: Aggregation,
) -> Result<EncodeOutput<Vec<Entity>>, Error> {
    context.record.begin("classify");
    let model = tasks.catalog.find_for(model, Purpose::TokenClassify, &context.record)?;
    let Task::TokenLabels(names) = model.task.clone() else { return Err(replaced()) };
    let inputs = Inputs::new("inputs", texts.iter().cloned().map(Input::Text).collect(), cut);
    let EncodeOutput { items, info } =
        run(tasks, context, &model, inputs, Some(TokenOutput::default()), accept_all).await?;
    let bytes = texts.iter().map(String::len).sum();
    let read = move || {
        let one = |(text, mut row): (&String, Row)| {
            row.values.chunks_mut(names.len()).for_each(softmax);
            let tokens = tokens(&model.tokenizer, text, &row, cut.keep_end)?;
            Ok(entities(&model.tokenizer, &label(&tokens, &names, aggregation), aggregation))
        };
        texts.iter().zip(items).map(one).collect::<Result<_, TokenizerError>>()
    };
    let items = tasks.workers.run(bytes, read).await?.map_err(|error| Error::encoding("inputs", error))?;
    Ok(EncodeOutput { items, info })
}

/// Those of the text that were not cut off, without the tokenizer's own.
fn tokens<'a>(
    tokenizer: &Tokenizer,
    text: &'a str,
    row: &'a Row,
    keep_end: bool,
) -> Result<Vec<Token<'a>>, TokenizerError> {
    let ([before, after], spans) = (tokenizer.frame().map(<[u32]>::len), tokenizer.spans(text, false)?);
    let (kept, width) = (row.ids.len() - before - after, row.values.len() / row.ids.len());
    let skipped = if keep_end { spans.len().saturating_sub(kept) } else { 0 };
    // Tokens start in order, so the characters before each are counted once.
    let (mut byte, mut character, unknown) = (0, 0, tokenizer.usual_token("unk"));
    let token = |(index, (id, bytes)): (usize, (u32, Range<usize>))| {
        let start = text.floor_char_boundary(bytes.start).max(byte);
        character += text[std::mem::replace(&mut byte, start)..start].chars().count();
        let own = &text[start..text.ceil_char_boundary(bytes.end).max(start)];
        let (name, length) = (tokenizer.token_name(id).unwrap_or_default(), own.chars().count());
        let continues_word = match tokenizer.marks_subwords() {
            _ if Some(id) == unknown => false,
            true => name.chars().count() != length,
            false => start > 0 && !text[..start].ends_with(' ') && !own.starts_with(' '),
        };
        let (span, scores) = (character..character + length, &row.values[index * width..][..width]);
        Token { id, index, text: own, span, scores, continues_word }
    };
    Ok((before..).zip(spans.into_iter().skip(skipped).take(kept)).map(token).collect())
}

fn label<'a>(tokens: &'a [Token<'a>], names: &'a [String], aggregation: Aggregation) -> Vec<Labelled<'a>> {
    // Of equals, the first wins.
    let best = |scores: &[f32]| {
        (0..).zip(scores).fold((0, f32::MIN), |best, (at, &it)| if it > best.1 { (at, it) } else { best })
    };
    let by_word = !matches!(aggregation, Aggregation::None | Aggregation::Simple);
    let one = |tokens: &'a [Token]| {
        let mean = |at: usize| tokens.iter().map(|token| token.scores[at]).sum::<f32>() / tokens.len() as f32;
        let (at, score) = match aggregation {
            Aggregation::Average => best(&Vec::from_iter((0..names.len()).map(mean))),
            Aggregation::Max => best(tokens[best(&Vec::from_iter(tokens.iter().map(|it| best(it.scores).1))).0].scores),
            _ => best(tokens[0].scores),
        };
        Labelled { tokens, label: &names[at], score }
    };
    tokens.chunk_by(|_, next| by_word && next.continues_word).map(one).collect()
}

/// A span goes on while its tag stays the same, until a label starts with `B-`.
fn entities(tokenizer: &Tokenizer, labelled: &[Labelled], aggregation: Aggregation) -> Vec<Entity> {
    fn tag(label: &str) -> &str {
        label.strip_prefix("B-").or(label.strip_prefix("I-")).unwrap_or(label)
    }
    let (is_grouped, unknown) = (aggregation != Aggregation::None, tokenizer.usual_token("unk"));
    let entity = |group: &[Labelled]| {
        let tokens: Vec<_> = group.iter().flat_map(|it| it.tokens).collect();
        let (first, label, ids) = (tokens[0], group[0].label, Vec::from_iter(tokens.iter().map(|it| it.id)));
        let mut word =
            if is_grouped { tokenizer.decode(&ids, false) } else { tokenizer.token_name(first.id).unwrap_or_default() };
        for token in tokens.iter().filter(|it| Some(it.id) == unknown) {
            word = word.replacen(&tokenizer.token_name(token.id).unwrap_or_default(), token.text, 1);
        }
        Entity {
            label: label.split_once('-').filter(|_| is_grouped).map_or(label, |(_, tag)| tag).into(),
            score: group.iter().map(|it| it.score).sum::<f32>() / group.len() as f32,
            index: (!is_grouped).then_some(first.index),
            word,
            span: first.span.start..tokens[tokens.len() - 1].span.end,
        }
    };
    let joins = |last: &Labelled, next: &Labelled| {
        is_grouped && tag(last.label) == tag(next.label) && !next.label.starts_with("B-")
    };
    labelled.chunk_by(joins).map(entity).collect()
}
