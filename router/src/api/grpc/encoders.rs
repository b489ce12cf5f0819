//! The gRPC service of encoders, `shardfleet.v1.Encoding`.

use shardfleet_proto::v1::{
    self, EmbedRequest, EmbedResponse, PredictRequest, PredictResponse, RerankRequest, RerankResponse,
    encoder_input::Kind, encoding_server::Encoding,
};
use tonic::{Request, Response, Status};

use super::deadline::Deadline;
use crate::{
    Router,
    encoder::{Answer, Cut, Embedding, Input, Inputs, Scored},
    error::Error,
};

pub(super) struct Service(pub Router);

fn cut(truncation: Option<v1::Truncation>) -> Cut {
    let v1::Truncation { truncate, max_tokens, keep_end } = truncation.unwrap_or_default();
    Cut { truncate, length: max_tokens.map(i64::from), document_length: None, keep_end }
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
        let deadline = Deadline::of(&request);
        let EmbedRequest { model, inputs: given, truncation, normalize, dimensions, prompt_name } =
            request.into_inner();
        let wishes = Embedding { normalize, dimensions: dimensions.map(i64::from), prompt_name };
        let answer = self.0.embed(Some(&model), inputs(given, truncation)?, wishes);
        let Answer { items, receipt } = deadline.bound(answer).await??;
        let embeddings = items.into_iter().map(|values| v1::Embedding { values }).collect();
        Ok(Response::new(EmbedResponse { embeddings, prompt_tokens: receipt.tokens as u32 }))
    }

    async fn predict(&self, request: Request<PredictRequest>) -> Result<Response<PredictResponse>, Status> {
        let deadline = Deadline::of(&request);
        let PredictRequest { model, inputs: given, truncation, raw_scores } = request.into_inner();
        let answer = self.0.classify(Some(&model), inputs(given, truncation)?, raw_scores);
        let Answer { items, receipt } = deadline.bound(answer).await??;
        let label = |Scored { subject, score }| v1::Label { label: subject, score };
        let prediction = |labels: Vec<_>| v1::Prediction { labels: labels.into_iter().map(label).collect() };
        let predictions = items.into_iter().map(prediction).collect();
        Ok(Response::new(PredictResponse { predictions, prompt_tokens: receipt.tokens as u32 }))
    }

    async fn rerank(&self, request: Request<RerankRequest>) -> Result<Response<RerankResponse>, Status> {
        let deadline = Deadline::of(&request);
        let RerankRequest { model, query, documents, truncation, raw_scores, top_n } = request.into_inner();
        let inputs = Inputs::ranking("documents", query, documents, cut(truncation));
        let Answer { items, receipt } = deadline.bound(self.0.rerank(Some(&model), inputs, raw_scores)).await??;
        let best = items.into_iter().take(if top_n == 0 { usize::MAX } else { top_n as usize });
        let ranks = best.map(|Scored { subject, score }| v1::Rank { index: subject as u32, score }).collect();
        Ok(Response::new(RerankResponse { ranks, prompt_tokens: receipt.tokens as u32 }))
    }
}
