//! TGI's replies, whole and streamed.

use serde::Serialize;
use shardfleet_tokenizer::Tokenizer;
use utoipa::ToSchema;

use crate::{
    api::http::reply::Events,
    tasks::generate::{self, Chunk, Finish, GenerationInfo, Reason},
};

#[derive(Serialize, ToSchema)]
#[schema(as = GenerateReply)]
pub(super) struct Whole {
    generated_text: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    details: Option<BestDetails>,
}

#[derive(Serialize, ToSchema)]
struct BestDetails {
    #[serde(flatten)]
    own: Details,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    best_of_sequences: Vec<Loser>,
}

#[derive(Serialize, ToSchema)]
struct Loser {
    generated_text: String,
    #[serde(flatten)]
    details: Details,
}

#[derive(Serialize, ToSchema)]
struct Details {
    #[serde(flatten)]
    summary: Summary,
    prefill: Vec<PrefillToken>,
    tokens: Vec<Token>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    top_tokens: Vec<Vec<Token>>,
}

#[derive(Serialize, ToSchema)]
struct Summary {
    finish_reason: &'static str,
    generated_tokens: usize,
    seed: Option<u64>,
    input_length: usize,
}

#[derive(Serialize, ToSchema)]
#[schema(as = GenerateEvent)]
pub(super) struct Event {
    index: usize,
    token: Token,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    top_tokens: Vec<Token>,
    generated_text: Option<String>,
    details: Option<Summary>,
}

#[derive(Serialize, ToSchema)]
struct Token {
    id: u32,
    text: String,
    logprob: f32,
    special: bool,
}

#[derive(Serialize, ToSchema)]
struct PrefillToken {
    id: u32,
    text: String,
    logprob: Option<f32>,
}

impl From<Finish> for Summary {
    fn from(finish: Finish) -> Self {
        let finish_reason = match finish.reason {
            Reason::Length => "length",
            Reason::EndToken | Reason::ToolCalls => "eos_token",
            Reason::StopString => "stop_sequence",
        };
        Self {
            finish_reason,
            generated_tokens: finish.generated_tokens,
            seed: finish.seed,
            input_length: finish.prompt_tokens,
        }
    }
}

/// A generated token, and the likeliest ones at its position.
fn spell(tokenizer: &Tokenizer, token: generate::Token) -> (Token, Vec<Token>) {
    let alone = |id, logprob| Token { id, text: tokenizer.token_text(id), logprob, special: tokenizer.is_special(id) };
    let generate::Token { id, text, logprob, alternatives } = token;
    let chosen =
        if tokenizer.is_special(id) { alone(id, logprob) } else { Token { id, text, logprob, special: false } };
    (chosen, alternatives.iter().map(|other| alone(other.id, other.logprob)).collect())
}

/// What the client wants in its reply.
pub(super) struct ReplyOptions {
    pub details: bool,
    pub prefill: bool,
    /// The prompt, if it is to be returned.
    pub prefix: String,
}

pub(super) struct Writer {
    info: GenerationInfo,
    options: ReplyOptions,
    /// What a stream has said so far.
    text: String,
    tokens_sent: usize,
}

impl Writer {
    pub fn new(info: GenerationInfo, options: ReplyOptions) -> Self {
        Self { info, text: options.prefix.clone(), options, tokens_sent: 0 }
    }

    /// `ranked` has the best choice first.
    pub fn whole(&self, ranked: Vec<(Chunk, Finish)>) -> Whole {
        let mut choices = ranked.into_iter().map(|(chunk, finish)| {
            let generated_text = self.options.prefix.clone() + &chunk.message.text;
            (generated_text, self.options.details.then(|| self.details(chunk, finish)))
        });
        let (generated_text, details) = choices.next().expect("there is a choice");
        let losers = choices.filter_map(|(generated_text, details)| Some(Loser { generated_text, details: details? }));
        Whole { generated_text, details: details.map(|own| BestDetails { own, best_of_sequences: losers.collect() }) }
    }

    fn details(&self, chunk: Chunk, finish: Finish) -> Details {
        let prompt = if self.options.prefill { self.info.scored_prompt(0, chunk.prompt_scores) } else { Vec::new() };
        let prefill = prompt.into_iter().enumerate().map(|(index, token)| PrefillToken {
            id: token.id,
            text: token.text,
            logprob: (index > 0).then_some(token.logprob),
        });
        let spelled = chunk.tokens.into_iter().map(|token| spell(&self.info.tokenizer, token));
        let (tokens, mut top_tokens): (_, Vec<_>) = spelled.unzip();
        top_tokens.retain(|top| !top.is_empty());
        Details { summary: finish.into(), prefill: prefill.collect(), tokens, top_tokens }
    }

    pub fn stream(&mut self, chunk: Chunk, events: &mut Events) {
        self.text.push_str(&chunk.message.text);
        for token in chunk.tokens {
            self.tokens_sent += 1;
            let finish = chunk.finish.filter(|finish| finish.generated_tokens == self.tokens_sent);
            let (token, top_tokens) = spell(&self.info.tokenizer, token);
            events.json(&Event {
                index: self.tokens_sent,
                token,
                top_tokens,
                generated_text: finish.map(|_| self.text.clone()),
                details: finish.filter(|_| self.options.details).map(Summary::from),
            });
        }
    }
}
