//! Writes gRPC replies.

use shardfleet_proto::v1::{self, FinishReason, GenerateResponse};

use crate::{
    chat::ToolCallDelta,
    tasks::generate::{Chunk, Finish, GenerationInfo, Reason, Token},
};

pub(super) struct Writer {
    pub info: GenerationInfo,
    pub logprobs: v1::Logprobs,
    pub with_prompt: bool,
}

impl Writer {
    pub fn response(&self, chunk: Chunk) -> GenerateResponse {
        let with_prompt = self.with_prompt && chunk.first;
        let prompt = if with_prompt { self.info.scored_prompt(chunk.prompt, chunk.prompt_scores) } else { Vec::new() };
        let prompt =
            prompt.into_iter().enumerate().map(|(at, token)| self.token(token, self.logprobs.prompt && at > 0));
        GenerateResponse {
            index: chunk.index as u32,
            text: chunk.message.text,
            reasoning: chunk.message.reasoning,
            tool_calls: chunk.message.calls.into_iter().map(call).collect(),
            tokens: chunk.tokens.into_iter().map(|token| self.token(token, self.logprobs.output)).collect(),
            prompt_tokens: prompt.collect(),
            finish: chunk.finish.map(finish),
            ..GenerateResponse::default()
        }
    }

    fn token(&self, token: Token, scored: bool) -> v1::Token {
        let tokenizer = &self.info.tokenizer;
        let plain = |id, text, logprob| v1::Token {
            id,
            text,
            logprob,
            special: tokenizer.is_special(id),
            alternatives: vec![],
        };
        let alternatives = token.alternatives.iter().filter(|_| scored);
        let alternatives =
            alternatives.map(|other| plain(other.id, tokenizer.token_text(other.id), Some(other.logprob)));
        v1::Token {
            alternatives: alternatives.collect(),
            ..plain(token.id, token.text, scored.then_some(token.logprob))
        }
    }
}

fn finish(finish: Finish) -> v1::Finish {
    let reason = match finish.reason {
        Reason::Length => FinishReason::Length,
        Reason::EndToken => FinishReason::EndToken,
        Reason::StopString => FinishReason::StopString,
        Reason::ToolCalls => FinishReason::ToolCalls,
    };
    v1::Finish {
        reason: reason.into(),
        prompt_tokens: finish.prompt_tokens as u32,
        generated_tokens: finish.generated_tokens as u32,
        cached_tokens: finish.cached_tokens as u32,
        seed: finish.seed,
    }
}

fn call(ToolCallDelta { index, id, name, arguments, .. }: ToolCallDelta) -> v1::ToolCall {
    v1::ToolCall {
        index: index as u32,
        id: id.unwrap_or_default(),
        name: name.unwrap_or_default(),
        arguments_json: arguments,
    }
}
