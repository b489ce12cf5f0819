//! Submissions and events as they pass between routers.

use std::sync::Arc;

use shardfleet_proto::shard::{Advance, ForwardEvent, ForwardRequest, SamplingRules, forward_event::Kind};
use shardfleet_scheduler::{Finish, Request, Resume};

use crate::engine::{Event, Submission, Update, next_request_id};

pub(super) fn encode_submission(replica: &str, submission: Submission) -> ForwardRequest {
    let Submission { id: _, fingerprint, tokens, second_segment, resume, rules, seed } = submission;
    let Request { prompt, max_tokens, end_tokens, score_prompt, priority, cache_salt, owner, whole } = tokens;
    let Resume { output, scored, crashes } = resume;
    ForwardRequest {
        replica: replica.to_owned(),
        fingerprint,
        prompt,
        max_tokens: max_tokens as u32,
        end_tokens,
        score_prompt,
        priority: priority.into(),
        cache_salt,
        owner,
        rules: Some(SamplingRules { seed, ..Arc::unwrap_or_clone(rules) }),
        output,
        scored: scored as u32,
        crashes,
        whole,
        second_segment,
        payload: None,
    }
}

/// The sender has validated it. This refuses only what would break the scheduler's own rules.
pub(super) fn decode_submission(request: ForwardRequest) -> Option<Submission> {
    let ForwardRequest { fingerprint, prompt, end_tokens, score_prompt, cache_salt, owner, output, crashes, .. } =
        request;
    let (max_tokens, scored, whole) = (request.max_tokens as usize, request.scored as usize, request.whole);
    if scored >= prompt.len() || output.len() >= max_tokens.max(1) || (whole && max_tokens > 0) {
        return None;
    }
    let (rules, priority) = (request.rules?, request.priority.try_into().ok()?);
    Some(Submission {
        id: next_request_id(),
        fingerprint,
        tokens: Request { prompt, max_tokens, end_tokens, score_prompt, priority, cache_salt, owner, whole },
        second_segment: request.second_segment,
        resume: Resume { output, scored, crashes },
        seed: rules.seed,
        rules: Arc::new(rules),
    })
}

pub(super) fn encode_event(event: Event) -> ForwardEvent {
    let kind = match event {
        Event::Started => Kind::Started(true),
        Event::Advanced(Update { prompt_scores, token, row, finish, cached_tokens }) => Kind::Advance(Advance {
            prompt_scores,
            token,
            row,
            ended_by_token: finish.map(|finish| finish == Finish::EndToken),
            cached_tokens: cached_tokens as u32,
        }),
        Event::Lost { implicated } => Kind::Lost(implicated),
        Event::Stuck(problem) => Kind::Stuck(problem),
        Event::Poisonous => Kind::Poisonous(true),
    };
    ForwardEvent { kind: Some(kind) }
}

pub(super) fn decode_event(event: ForwardEvent) -> Option<Event> {
    Some(match event.kind? {
        Kind::Started(_) => Event::Started,
        Kind::Advance(Advance { prompt_scores, token, row, ended_by_token, cached_tokens }) => {
            Event::Advanced(Update {
                prompt_scores,
                token,
                row,
                finish: ended_by_token.map(|by_token| if by_token { Finish::EndToken } else { Finish::Length }),
                cached_tokens: cached_tokens as usize,
            })
        }
        Kind::Lost(implicated) => Event::Lost { implicated },
        Kind::Stuck(problem) => Event::Stuck(problem),
        Kind::Poisonous(_) => Event::Poisonous,
    })
}
