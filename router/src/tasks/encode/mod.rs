//! Requests to encoders, for every API. Each input is a sequence of one step, with a flight of its own.
//!
//! `inputs` validates them, `run` takes them through the replicas, and here their rows become vectors and scores.
//! `entities` and `masks` read the rows of single tokens.

mod entities;
mod inputs;
mod masks;
mod pair_prompt;
mod run;
mod scores;

pub(crate) use entities::{Aggregation, Entity, find_entities};
pub(crate) use inputs::{Input, Inputs, Truncation};
pub(crate) use masks::{Guess, MaskParams, fill_masks};
pub(crate) use run::{EncodeInfo, EncodeOutput};
use run::{Row, accept_all, run};
pub(crate) use scores::Activation;
use scores::{sigmoid, to_unit_length};
use shardfleet_proto::shard::TokenOutput;

use super::{Tasks, replaced};
use crate::{
    catalog::{Purpose, Task},
    context::RequestContext,
    error::Error,
    validate::within,
};

/// How to embed. What is absent is as the checkpoint says.
#[derive(Default)]
pub(crate) struct EmbedParams {
    pub normalize: Option<bool>,
    /// Keeps only the first ones, before any normalising.
    pub dimensions: Option<i64>,
    pub prompt_name: Option<String>,
}

/// A label, or a document by its index.
pub(crate) struct Scored<T> {
    pub subject: T,
    pub score: f32,
}

pub(crate) async fn embed(
    tasks: &Tasks,
    context: &RequestContext,
    model: Option<&str>,
    inputs: Inputs,
    params: EmbedParams,
) -> Result<EncodeOutput<Vec<f32>>, Error> {
    Ok(vectors(tasks, context, model, inputs, params, None).await?.map(|mut vectors| vectors.remove(0)))
}

/// A vector for each token, the tokenizer's own included.
pub(crate) async fn embed_tokens(
    tasks: &Tasks,
    context: &RequestContext,
    model: Option<&str>,
    inputs: Inputs,
    params: EmbedParams,
) -> Result<EncodeOutput<Vec<Vec<f32>>>, Error> {
    vectors(tasks, context, model, inputs, params, Some(TokenOutput::default())).await
}

async fn vectors(
    tasks: &Tasks,
    context: &RequestContext,
    model: Option<&str>,
    mut inputs: Inputs,
    params: EmbedParams,
    asked: Option<TokenOutput>,
) -> Result<EncodeOutput<Vec<Vec<f32>>>, Error> {
    context.record.begin("embeddings");
    let model = tasks.catalog.find_for(model, Purpose::Embed, &context.record)?;
    let Task::Embed { dimensions, normalize, prompts, default_prompt, .. } = &model.task else {
        return Err(replaced());
    };
    let kept = params.dimensions.map(|given| within("dimensions", given, 1..=*dimensions as i64)).transpose()?;
    if let Some(name) = params.prompt_name.as_ref().or(default_prompt.as_ref()) {
        let unknown = || Error::invalid("prompt_name", format!("is not among this model's: {:?}", prompts.keys()));
        inputs.prompt.clone_from(prompts.get(name).ok_or_else(unknown)?);
    }
    let vector = |values: &[f32]| {
        let mut vector = values[..kept.map_or(*dimensions, |kept| kept as usize)].to_vec();
        if params.normalize.unwrap_or(*normalize) {
            to_unit_length(&mut vector);
        }
        vector
    };
    let rows = run(tasks, context, &model, inputs, asked, accept_all).await?;
    Ok(rows.map(|row| row.values.chunks(*dimensions).map(vector).collect()))
}

/// The cosine of each pair, by an embedder. A lone text in `firsts` is paired with each of `seconds`.
pub(crate) async fn similarity(
    tasks: &Tasks,
    context: &RequestContext,
    model: Option<&str>,
    [(first_field, firsts), (field, seconds)]: [(&'static str, Vec<String>); 2],
    cut: Truncation,
) -> Result<EncodeOutput<f32>, Error> {
    let (count, list) = (firsts.len(), firsts.into_iter().chain(seconds).map(Input::Text).collect());
    let params = EmbedParams { normalize: Some(true), ..EmbedParams::default() };
    let inputs = Inputs { leading: (first_field, count), ..Inputs::new(field, list, cut) };
    let EncodeOutput { items, info } = embed(tasks, context, model, inputs, params).await?;
    let cosine = |(first, second): (&Vec<f32>, &Vec<f32>)| first.iter().zip(second).map(|(a, b)| a * b).sum();
    Ok(EncodeOutput { items: items[..count].iter().cycle().zip(&items[count..]).map(cosine).collect(), info })
}

/// Every label of each input, in the model's order.
pub(crate) async fn label_scores(
    tasks: &Tasks,
    context: &RequestContext,
    model: Option<&str>,
    inputs: Inputs,
    activation: Activation,
) -> Result<EncodeOutput<Vec<Scored<String>>>, Error> {
    context.record.begin("classify");
    let model = tasks.catalog.find_for(model, Purpose::Classify, &context.record)?;
    let Task::Label { names, independent, .. } = &model.task else { return Err(replaced()) };
    Ok(run(tasks, context, &model, inputs, None, accept_all).await?.map(|Row { mut values, .. }| {
        activation.apply(*independent, &mut values);
        names.iter().cloned().zip(values).map(|(subject, score)| Scored { subject, score }).collect()
    }))
}

/// Every label of each input, likeliest first.
pub(crate) async fn classify(
    tasks: &Tasks,
    context: &RequestContext,
    model: Option<&str>,
    inputs: Inputs,
    activation: Activation,
) -> Result<EncodeOutput<Vec<Scored<String>>>, Error> {
    let scores = label_scores(tasks, context, model, inputs, activation).await?;
    Ok(scores.map(|labels| best_first(labels.into_iter().map(|label| (label.subject, label.score)))))
}

/// The score of every label at each token, the tokenizer's own included.
pub(crate) async fn token_scores(
    tasks: &Tasks,
    context: &RequestContext,
    model: Option<&str>,
    inputs: Inputs,
    activation: Activation,
) -> Result<EncodeOutput<Vec<Vec<f32>>>, Error> {
    context.record.begin("classify");
    let model = tasks.catalog.find_for(model, Purpose::TokenClassify, &context.record)?;
    let Task::TokenLabels(names) = &model.task else { return Err(replaced()) };
    let rows = run(tasks, context, &model, inputs, Some(TokenOutput::default()), accept_all).await?;
    Ok(rows.map(|Row { mut values, .. }| {
        values.chunks_mut(names.len()).for_each(|logits| activation.apply(false, logits));
        values.chunks(names.len()).map(<[f32]>::to_vec).collect()
    }))
}

/// The score of each pair, in order. `raw` gives logits instead of their sigmoids.
pub(crate) async fn relevance(
    tasks: &Tasks,
    context: &RequestContext,
    model: Option<&str>,
    inputs: Inputs,
    raw: bool,
) -> Result<EncodeOutput<f32>, Error> {
    context.record.begin("rerank");
    let model = tasks.catalog.find_for(model, Purpose::Rerank, &context.record)?;
    let rows = run(tasks, context, &model, inputs, None, accept_all).await?;
    Ok(rows.map(|row| if raw { row.values[0] } else { sigmoid(row.values[0]) }))
}

/// The documents that `inputs` pairs with its query, most relevant first.
pub(crate) async fn rerank(
    tasks: &Tasks,
    context: &RequestContext,
    model: Option<&str>,
    inputs: Inputs,
    raw: bool,
) -> Result<EncodeOutput<Scored<usize>>, Error> {
    let EncodeOutput { items, info } = relevance(tasks, context, model, inputs, true).await?;
    // Sorted as logits, which still differ where their sigmoids have rounded to 1.
    let mut items = best_first(items.into_iter().enumerate());
    items.iter_mut().filter(|_| !raw).for_each(|item| item.score = sigmoid(item.score));
    Ok(EncodeOutput { items, info })
}

/// Equals keep their order.
fn best_first<T>(scores: impl Iterator<Item = (T, f32)>) -> Vec<Scored<T>> {
    let mut all: Vec<_> = scores.map(|(subject, score)| Scored { subject, score }).collect();
    all.sort_by(|a, b| b.score.total_cmp(&a.score));
    all
}
