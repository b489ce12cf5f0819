//! The gRPC service of encoders, `shardfleet.v1.Encoding`.

use std::sync::Arc;

use shardfleet_proto::v1::{
    self, EmbedRequest, EmbedResponse, PredictRequest, PredictResponse, RerankRequest, RerankResponse,
    encoder_input::Kind, encoding_server::Encoding,
};
use tonic::{Request, Response, Status};

use super::{context::context_of, deadline::Deadline};
use crate::{
    error::Error,
    tasks::{
        Tasks,
        encode::{self, Activation, EmbedParams, EncodeOutput, Input, Inputs, Scored, Truncation},
    },
};

pub(super) struct Service(pub Arc<Tasks>);

fn cut(truncation: Option<v1::Truncation>) -> Truncation {
    let v1::Truncation { truncate, max_tokens, keep_end } = truncation.unwrap_or_default();
    Truncation { truncate, length: max_tokens.map(i64::from), document_length: None, keep_end }
}

fn inputs(given: Vec<v1::EncoderInput>, truncation: Option<v1::Truncation>) -> Result<Inputs, Error> {
    let input = |given: v1::EncoderInput| match given.kind {
        Some(Kind::Text(text)) => Ok(Input::Text(text)),
        Some(Kind::Pair(v1::Pair { first, second })) => Ok(Input::Pair(first, second)),
        Some(Kind::TokenIds(v1::TokenIds { ids })) => Ok(Input::Tokens(ids)),
        None => Err(Error::invalid("inputs", "has an entry with none of text, pair and token_ids")),
    };
    Ok(Inputs::new("inputs", given.into_iter().map(input).collect::<Result<_, _>>()?, cut(truncation)))
}

#[tonic::async_trait]
impl Encoding for Service {
    async fn embed(&self, request: Request<EmbedRequest>) -> Result<Response<EmbedResponse>, Status> {
        let (deadline, context) = (Deadline::of(&request), context_of(&request)?);
        let EmbedRequest { model, inputs: given, truncation, normalize, dimensions, prompt_name } =
            request.into_inner();
        let params = EmbedParams { normalize, dimensions: dimensions.map(i64::from), prompt_name };
        let answer = encode::embed(&self.0, &context, Some(&model), inputs(given, truncation)?, params);
        let EncodeOutput { items, info } = deadline.bound(answer).await??;
        let embeddings = items.into_iter().map(|values| v1::Embedding { values }).collect();
        Ok(Response::new(EmbedResponse { embeddings, prompt_tokens: info.tokens as u32 }))
    }

    async fn predict(&self, request: Request<PredictRequest>) -> Result<Response<PredictResponse>, Status> {
        let (deadline, context) = (Deadline::of(&request), context_of(&request)?);
        let PredictRequest { model, inputs: given, truncation, raw_scores } = request.into_inner();
        let answer = encode::classify(
            &self.0,
            &context,
            Some(&model),
            inputs(given, truncation)?,
            Activation::unless(raw_scores),
        );
        let EncodeOutput { items, info } = deadline.bound(answer).await??;
        let label = |Scored { subject, score }| v1::Label { label: subject, score };
        let prediction = |labels: Vec<_>| v1::Prediction { labels: labels.into_iter().map(label).collect() };
        let predictions = items.into_iter().map(prediction).collect();
        Ok(Response::new(PredictResponse { predictions, prompt_tokens: info.tokens as u32 }))
    }

    async fn rerank(&self, request: Request<RerankRequest>) -> Result<Response<RerankResponse>, Status> {
        let (deadline, context) = (Deadline::of(&request), context_of(&request)?);
        let RerankRequest { model, query, documents, truncation, raw_scores, top_n, instruction } =
            request.into_inner();
        let inputs = Inputs { instruction, ..Inputs::ranking("documents", query, documents, cut(truncation)) };
        let EncodeOutput { items, info } =
            deadline.bound(encode::rerank(&self.0, &context, Some(&model), inputs, raw_scores)).await??;
        let best = items.into_iter().take(if top_n == 0 { usize::MAX } else { top_n as usize });
        let ranks = best.map(|Scored { subject, score }| v1::Rank { index: subject as u32, score }).collect();
        Ok(Response::new(RerankResponse { ranks, prompt_tokens: info.tokens as u32 }))
    }
}
