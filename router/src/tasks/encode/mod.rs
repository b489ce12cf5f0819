//! Requests to encoders, for every API. Each input is a sequence of one step, with a flight of its own.
//!
//! `inputs` validates them, `run` takes them through the replicas, and here their rows become vectors and scores.

mod inputs;
mod run;

pub(crate) use inputs::{Input, Inputs, Truncation};
use run::run;
pub(crate) use run::{EncodeInfo, EncodeOutput};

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
    mut inputs: Inputs,
    params: EmbedParams,
) -> Result<EncodeOutput<Vec<f32>>, Error> {
    context.record.begin("embeddings");
    let model = tasks.catalog.find_for(model, Purpose::Embed, &context.record)?;
    let Task::Embed { dimensions, normalize, prompts, default_prompt } = &model.task else {
        return Err(replaced());
    };
    let kept = params.dimensions.map(|given| within("dimensions", given, 1..=*dimensions as i64)).transpose()?;
    if let Some(name) = params.prompt_name.as_ref().or(default_prompt.as_ref()) {
        let unknown = || Error::invalid("prompt_name", format!("is not among this model's: {:?}", prompts.keys()));
        inputs.prompt.clone_from(prompts.get(name).ok_or_else(unknown)?);
    }
    let mut answer = run(tasks, context, &model, inputs).await?;
    for vector in &mut answer.items {
        vector.truncate(kept.map_or(*dimensions, |kept| kept as usize));
        if params.normalize.unwrap_or(*normalize) {
            to_unit_length(vector);
        }
    }
    Ok(answer)
}

/// Every label of each input, likeliest first. `raw` gives logits instead of probabilities.
pub(crate) async fn classify(
    tasks: &Tasks,
    context: &RequestContext,
    model: Option<&str>,
    inputs: Inputs,
    raw: bool,
) -> Result<EncodeOutput<Vec<Scored<String>>>, Error> {
    context.record.begin("classify");
    let model = tasks.catalog.find_for(model, Purpose::Classify, &context.record)?;
    let Task::Label { names, independent } = &model.task else { return Err(replaced()) };
    let EncodeOutput { items, info } = run(tasks, context, &model, inputs).await?;
    let label = |mut scores: Vec<f32>| {
        match (raw, independent) {
            (true, _) => {}
            (false, true) => scores.iter_mut().for_each(|score| *score = sigmoid(*score)),
            (false, false) => softmax(&mut scores),
        }
        best_first(names.iter().cloned().zip(scores))
    };
    Ok(EncodeOutput { items: items.into_iter().map(label).collect(), info })
}

/// The documents that `inputs` pairs with its query, most relevant first.
pub(crate) async fn rerank(
    tasks: &Tasks,
    context: &RequestContext,
    model: Option<&str>,
    inputs: Inputs,
    raw: bool,
) -> Result<EncodeOutput<Scored<usize>>, Error> {
    context.record.begin("rerank");
    let EncodeOutput { items, info } =
        run(tasks, context, &tasks.catalog.find_for(model, Purpose::Rerank, &context.record)?, inputs).await?;
    // Sorted as logits, which still differ where their sigmoids have rounded to 1.
    let mut items = best_first(items.iter().map(|row| row[0]).enumerate());
    items.iter_mut().filter(|_| !raw).for_each(|item| item.score = sigmoid(item.score));
    Ok(EncodeOutput { items, info })
}

/// Equals keep their order.
fn best_first<T>(scores: impl Iterator<Item = (T, f32)>) -> Vec<Scored<T>> {
    let mut all: Vec<_> = scores.map(|(subject, score)| Scored { subject, score }).collect();
    all.sort_by(|a, b| b.score.total_cmp(&a.score));
    all
}

fn to_unit_length(vector: &mut [f32]) {
    let length = vector.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>().sqrt().max(1e-12) as f32;
    vector.iter_mut().for_each(|x| *x /= length);
}

fn sigmoid(logit: f32) -> f32 {
    1.0 / (1.0 + (-logit).exp())
}

fn softmax(logits: &mut [f32]) {
    let most = logits.iter().copied().fold(f32::MIN, f32::max);
    logits.iter_mut().for_each(|x| *x = (*x - most).exp());
    let sum: f32 = logits.iter().sum();
    logits.iter_mut().for_each(|x| *x /= sum);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn extreme_rows_give_finite_results() {
        let (mut logits, mut zeros, mut huge) = ([1e30, -1e30, 1e30], [0.0; 3], [3e30, 4e30]);
        softmax(&mut logits);
        to_unit_length(&mut zeros);
        to_unit_length(&mut huge);
        assert_eq!((logits, zeros), ([0.5, 0.0, 0.5], [0.0; 3]));
        assert!((huge[0] - 0.6).abs() < 1e-6 && (huge[1] - 0.8).abs() < 1e-6);
        assert_eq!([-1e30, 0.0, 1e30].map(sigmoid), [0.0, 0.5, 1.0]);
    }
}
