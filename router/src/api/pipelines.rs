//! Hugging Face's inference API, which `huggingface_hub` calls. It posts `{inputs, parameters}` to one URL whatever the
//! task, so the model decides what that means.

use std::{collections::HashSet, ops::Range, sync::Arc};

use axum::{
    Extension,
    extract::{Path, State, rejection::PathRejection},
    http::HeaderMap,
    response::Response,
    routing::post,
};
use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::OpenApi;

use super::{
    Api,
    http::{
        body::{Body, UnreadBody, required},
        encode::{Texts, TruncationFields, respond},
    },
    tei,
    tgi::{self, Failure},
};
use crate::{
    catalog::{Model, Purpose, Task},
    context::RequestContext,
    error::Error,
    tasks::{
        Tasks,
        encode::{self, Activation, Aggregation, EncodeOutput, Entity, Guess, Input, Inputs, MaskParams, Scored},
    },
    validate::within,
};

/// About what an entity, a label or a guess takes in a reply, in numbers.
const ITEM_NUMBERS: usize = 64;

#[derive(OpenApi)]
#[openapi(paths(by_name))]
struct Paths;

pub(super) fn api() -> Api {
    let routes = axum::Router::new().route("/", post(root)).route("/models/{*name}", post(by_name));
    Api { routes, document: Paths::openapi }
}

async fn root(
    State(tasks): State<Arc<Tasks>>,
    Extension(context): Extension<RequestContext>,
    headers: HeaderMap,
    body: UnreadBody,
) -> Result<Response, Failure> {
    #[derive(Deserialize)]
    struct Named {
        model: Option<String>,
    }
    if !tasks.catalog.model(None).is_ok_and(|model| is_encoder(&model)) {
        return tgi::root(&tasks, &context, headers, body).await;
    }
    let body = body.read()?;
    let model = tasks.catalog.find(body.parse::<Named>()?.model.as_deref(), &context.record)?;
    Ok(serve(&tasks, &context, &model, body).await?)
}

/// Runs an encoder's own task, as `huggingface_hub` asks for it.
///
/// `/` does the same for the default model, if no model generates text.
#[utoipa::path(post, path = "/models/{name}", operation_id = "run_pipeline", tag = "encoders",
    params(("name" = String, Path)),
    request_body(content = Object, example = json!({"inputs": "Paris is the [MASK] of France.", "parameters": {}})),
    responses(
        (status = 200, description = "What transformers' pipeline for that task gives", body = Vec<Value>),
        (status = "default", description = "Refused", body = Failure),
    ),
)]
async fn by_name(
    State(tasks): State<Arc<Tasks>>,
    Extension(context): Extension<RequestContext>,
    name: Result<Path<String>, PathRejection>,
    body: UnreadBody,
) -> Result<Response, Failure> {
    let Path(name) = name.map_err(|_| Error::invalid("name", "is not UTF-8"))?;
    let model = tasks.catalog.find(Some(&name), &context.record)?;
    if !is_encoder(&model) {
        return Err(
            Error::invalid("name", format!("is not an encoder's: it {}", model.task.purpose().ability())).into()
        );
    }
    Ok(serve(&tasks, &context, &model, body.read()?).await?)
}

fn is_encoder(model: &Model) -> bool {
    !matches!(model.task.purpose(), Purpose::Generate | Purpose::Image)
}

#[derive(Deserialize)]
struct Request<Inputs> {
    inputs: Option<Inputs>,
}

async fn serve(tasks: &Tasks, context: &RequestContext, model: &Model, mut body: Body) -> Result<Response, Error> {
    body.hoist("parameters")?;
    body.refuse(&[("candidate_labels", &[]), ("grouped_entities", &["false"])])?;
    body.set("model", model.key.name.clone());
    let name = Some(model.key.name.as_str());
    match model.task {
        Task::Embed { .. } if body.has("inputs.source_sentence") => similarity(tasks, context, name, body).await,
        Task::Embed { fills_masks: true, .. } => fill_mask(tasks, context, name, body).await,
        Task::Embed { .. } => tei::serve_embed(tasks, context, body).await,
        Task::TokenLabels(_) => token_classification(tasks, context, name, body).await,
        _ if body.has("query") => tei::serve_rerank(tasks, context, body).await,
        _ => text_classification(tasks, context, name, body).await,
    }
}

/// A lone input gets its own reply, and a list of them a list.
fn unless_lone(is_list: bool, mut replies: Vec<Value>) -> Value {
    if is_list { replies.into() } else { replies.remove(0) }
}

async fn similarity(
    tasks: &Tasks,
    context: &RequestContext,
    model: Option<&str>,
    body: Body,
) -> Result<Response, Error> {
    #[derive(Deserialize)]
    struct Sentences {
        source_sentence: String,
        sentences: Vec<String>,
    }
    let Sentences { source_sentence, sentences } = required("inputs", body.parse::<Request<_>>()?.inputs)?;
    let texts = [("inputs.source_sentence", vec![source_sentence]), ("inputs.sentences", sentences)];
    let cut = TruncationFields::parse(&body)?;
    let EncodeOutput { items, info } = encode::similarity(tasks, context, model, texts, cut).await?;
    Ok(respond(context, info, items.len(), |_| items).await)
}

async fn text_classification(
    tasks: &Tasks,
    context: &RequestContext,
    model: Option<&str>,
    body: Body,
) -> Result<Response, Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a text, an object with `text` and `text_pair`, or a list of those")]
    enum Given {
        /// First, since serde would also read a list of two texts as the fields of a pair.
        List(Vec<Item>),
        One(Item),
    }
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Item {
        Text(String),
        Pair(Pair),
    }
    #[derive(Deserialize)]
    struct Pair {
        text: String,
        text_pair: String,
    }
    #[derive(Deserialize)]
    struct Parameters {
        top_k: Option<i64>,
        function_to_apply: Option<String>,
    }
    let Parameters { top_k, function_to_apply } = body.parse()?;
    let top_k = within("top_k", top_k.unwrap_or(i64::MAX), 1..=i64::MAX)? as usize;
    let activation = match function_to_apply.as_deref() {
        None | Some("default") => Activation::Usual,
        Some("none") => Activation::None,
        Some("sigmoid") => Activation::Sigmoid,
        Some("softmax") => Activation::Softmax,
        Some(_) => return Err(Error::invalid("function_to_apply", "must be sigmoid, softmax or none")),
    };
    let items = match required("inputs", body.parse::<Request<Given>>()?.inputs)? {
        Given::One(item) => vec![item],
        Given::List(items) => items,
    };
    let input = |item| match item {
        Item::Text(text) => Input::Text(text),
        Item::Pair(Pair { text, text_pair }) => Input::Pair(text, text_pair),
    };
    let inputs = Inputs::new("inputs", items.into_iter().map(input).collect(), TruncationFields::parse(&body)?);
    drop(body);
    let EncodeOutput { items, info } = encode::classify(tasks, context, model, inputs, activation).await?;
    let numbers = items.iter().map(|labels| labels.len().min(top_k) * ITEM_NUMBERS).sum();
    let label = |Scored { subject, score }: Scored<String>| json!({"label": subject, "score": score});
    let best = move |labels: Vec<_>| Value::from_iter(labels.into_iter().take(top_k).map(label));
    Ok(respond(context, info, numbers, move |_| Value::from_iter(items.into_iter().map(best))).await)
}

async fn token_classification(
    tasks: &Tasks,
    context: &RequestContext,
    model: Option<&str>,
    body: Body,
) -> Result<Response, Error> {
    #[derive(Deserialize)]
    struct Parameters {
        inputs: Option<Texts>,
        aggregation_strategy: Option<Aggregation>,
        ignore_labels: Option<Vec<String>>,
    }
    body.refuse(&[("stride", &["0"]), ("is_split_into_words", &["false"])])?;
    let (Parameters { inputs, aggregation_strategy, ignore_labels }, cut) =
        (body.parse()?, TruncationFields::parse(&body)?);
    drop(body);
    let (inputs, ignored) = (required("inputs", inputs)?, ignore_labels.unwrap_or_else(|| vec!["O".into()]));
    let (is_list, texts, ignored) = (inputs.is_list(), inputs.into_list(), HashSet::<String>::from_iter(ignored));
    let found = encode::find_entities(tasks, context, model, (texts, cut), aggregation_strategy.unwrap_or_default());
    let EncodeOutput { mut items, info } = found.await?;
    items.iter_mut().for_each(|entities| entities.retain(|entity| !ignored.contains(&entity.label)));
    let entity = |Entity { label, score, index, word, span: Range { start, end } }| match index {
        Some(index) => {
            json!({"entity": label, "score": score, "index": index, "word": word, "start": start, "end": end})
        }
        None => json!({"entity_group": label, "score": score, "word": word, "start": start, "end": end}),
    };
    let numbers = items.iter().map(|entities| entities.len() * ITEM_NUMBERS).sum();
    let of_text = move |entities: Vec<_>| entities.into_iter().map(entity).collect();
    Ok(respond(context, info, numbers, move |_| unless_lone(is_list, items.into_iter().map(of_text).collect())).await)
}

async fn fill_mask(
    tasks: &Tasks,
    context: &RequestContext,
    model: Option<&str>,
    body: Body,
) -> Result<Response, Error> {
    #[derive(Deserialize)]
    struct Parameters {
        inputs: Option<Texts>,
        top_k: Option<i64>,
        targets: Option<Texts>,
    }
    let Parameters { inputs, top_k, targets } = body.parse()?;
    let texts = required("inputs", inputs)?.into_list().into_iter().map(Input::Text).collect();
    let inputs = Inputs::new("inputs", texts, TruncationFields::parse(&body)?);
    drop(body);
    let params = MaskParams { top_k, targets: targets.map(Texts::into_list).unwrap_or_default() };
    let EncodeOutput { items, info } = encode::fill_masks(tasks, context, model, inputs, params).await?;
    let guess = |Guess { score, token, text, sequence }| json!({"score": score, "token": token, "token_str": text, "sequence": sequence});
    let of_mask = move |guesses: Vec<_>| guesses.into_iter().map(guess).collect();
    // Here even a list of one input is answered as a lone one.
    let of_text = move |masks: Vec<Vec<_>>| unless_lone(masks.len() > 1, masks.into_iter().map(of_mask).collect());
    let numbers = items.iter().flatten().map(|guesses| guesses.len() * ITEM_NUMBERS).sum();
    Ok(respond(context, info, numbers, move |_| unless_lone(items.len() > 1, items.into_iter().map(of_text).collect()))
        .await)
}
