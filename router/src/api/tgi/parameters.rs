//! TGI's request, and its translation to `GenerateParams`.

use serde::Deserialize;
use utoipa::ToSchema;

use super::{Route, writer::ReplyOptions};
use crate::{
    api::http::{
        body::{Body, Unsupported, required},
        structured::Format,
    },
    error::Error,
    sequence::{LogprobKind, SamplingOptions},
    tasks::{
        Prompt,
        generate::{Choices, Echo, FieldNames, GenerateParams, Scoring, Stopping, TextRules},
    },
};

const UNSUPPORTED: &[Unsupported] = &[("parameters.watermark", &["false"])];
const NAMES: FieldNames =
    FieldNames { prompt: "inputs", max_tokens: "max_new_tokens", alternatives: "top_n_tokens", truncate: "truncate" };

#[derive(Deserialize, ToSchema)]
#[schema(as = GenerateRequest)]
pub(in crate::api) struct Request {
    #[schema(value_type = String, min_length = 1, examples("Once upon a time"))]
    inputs: Option<String>,
    parameters: Option<Parameters>,
    /// Read only by `/` and `/invocations`.
    stream: Option<bool>,
}

#[derive(Default, Deserialize, ToSchema)]
struct Parameters {
    do_sample: Option<bool>,
    #[schema(minimum = 0, maximum = 1000)]
    temperature: Option<f64>,
    #[schema(minimum = -1)]
    top_k: Option<i64>,
    #[schema(minimum = 0, maximum = 1)]
    top_p: Option<f64>,
    #[schema(minimum = 0, maximum = 1)]
    typical_p: Option<f64>,
    #[schema(minimum = 0.001, maximum = 1000)]
    repetition_penalty: Option<f64>,
    #[schema(minimum = -2, maximum = 2)]
    frequency_penalty: Option<f64>,
    seed: Option<u64>,
    #[schema(minimum = 1)]
    best_of: Option<i64>,
    grammar: Option<Format>,
    #[schema(minimum = 1)]
    max_new_tokens: Option<i64>,
    stop: Option<Vec<String>>,
    #[schema(minimum = 1)]
    truncate: Option<i64>,
    #[schema(minimum = 0, maximum = 20)]
    top_n_tokens: Option<i64>,
    details: Option<bool>,
    decoder_input_details: Option<bool>,
    return_full_text: Option<bool>,
    /// The name of a LoRA adapter.
    adapter_id: Option<String>,
}

impl Request {
    pub fn parse(body: Body) -> Result<Self, Error> {
        body.refuse(UNSUPPORTED)?;
        body.parse()
    }

    pub(super) fn adapter(&self) -> Option<String> {
        self.parameters.as_ref()?.adapter_id.clone()
    }

    pub(super) fn translate(self, route: Route) -> Result<(Prompt, GenerateParams, ReplyOptions), Error> {
        let text = required("inputs", self.inputs)?;
        let streamed = route == Route::GenerateStream || (route == Route::Root && self.stream == Some(true));
        let parameters = self.parameters.unwrap_or(Parameters { do_sample: Some(true), ..Parameters::default() });
        parameters.check(streamed)?;
        let prefill = parameters.decoder_input_details == Some(true);
        let details = prefill || parameters.details == Some(true);
        let output =
            if details || streamed || parameters.has_rivals() { LogprobKind::Processed } else { LogprobKind::None };
        let full_text = parameters.return_full_text.unwrap_or(route == Route::Root);
        let echo = if full_text { Echo::Plain } else { Echo::Nothing };
        let scoring = Scoring { output, prompt: prefill, alternatives: parameters.top_n_tokens, echo };
        let options = ReplyOptions { details, prefill, prefix: if full_text { text.clone() } else { String::new() } };
        Ok((Prompt::Text { text, add_special_tokens: true }, parameters.params(scoring, streamed)?, options))
    }
}

impl Parameters {
    /// TGI is greedy unless it is asked to sample, or given a value that only sampling would use.
    fn samples(&self) -> bool {
        self.do_sample == Some(true)
            || self.top_k.is_some_and(|k| k > 0)
            || [self.temperature, self.top_p, self.typical_p].into_iter().flatten().any(|value| value != 1.0)
    }

    fn has_rivals(&self) -> bool {
        self.best_of.is_some_and(|count| count > 1)
    }

    /// The rules that are TGI's alone.
    fn check(&self, streamed: bool) -> Result<(), Error> {
        if streamed && self.decoder_input_details == Some(true) {
            return Err(Error::invalid("decoder_input_details", "is not supported in a stream: use /generate"));
        }
        // A stream's last event carries a token, so there must be one.
        if let Some(given @ ..=0) = self.max_new_tokens {
            return Err(Error::invalid(NAMES.max_tokens, format!("must be at least 1, but is {given}")));
        }
        if self.has_rivals() && (!self.samples() || self.seed.is_some()) {
            return Err(Error::invalid("best_of", "above 1 needs sampling, and no `seed`"));
        }
        Ok(())
    }

    fn params(self, scoring: Scoring, streamed: bool) -> Result<GenerateParams, Error> {
        let sampling = SamplingOptions {
            temperature: if self.samples() { self.temperature } else { Some(0.0) },
            top_k: self.top_k,
            top_p: self.top_p,
            typical_p: self.typical_p,
            repetition_penalty: self.repetition_penalty,
            frequency_penalty: self.frequency_penalty,
            frequency_by_share: true,
            seed: self.seed,
            ..SamplingOptions::default()
        };
        let text = TextRules { stop: self.stop.unwrap_or_default(), keep_stop: true, ..TextRules::default() };
        let stopping = Stopping { max_tokens: self.max_new_tokens, text, ..Stopping::default() };
        Ok(GenerateParams {
            names: NAMES,
            truncate: self.truncate,
            // The losers are returned too.
            choices: Choices { n: self.best_of, best_of: self.best_of, streamed },
            sampling,
            constraint: self.grammar.map(|grammar| grammar.constraint("grammar")).transpose()?.flatten(),
            stopping,
            scoring,
            priority: 0,
            cache_salt: String::new(),
        })
    }
}
