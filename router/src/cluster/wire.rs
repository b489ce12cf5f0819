//! Submissions and events as they pass between routers.

use std::sync::Arc;

use shardfleet_proto::{
    shard::{
        Advance, ForwardEvent, ForwardRequest, PlacedTile, forward_event::Kind, payload::Task, peer_client::PeerClient,
    },
    transport::Connection,
};
use shardfleet_scheduler::{Finish, Placeholder, Request, Resume, Stages};

use crate::sequence::{
    Event, Fingerprint, Payload, Scheduling, SequenceSpec, Submission, Tile, Update, next_request_id,
};

pub(super) type Client = PeerClient<Connection>;

pub(super) fn encode_submission(replica: &str, submission: Submission) -> ForwardRequest {
    let Submission { id: _, spec: SequenceSpec { scheduling, payload, tiles }, resume } = submission;
    let Scheduling { fingerprint, request, adapter } = scheduling;
    let Request {
        prompt,
        max_tokens,
        end_tokens,
        score_prompt,
        priority,
        cache_salt,
        owner,
        whole,
        stages,
        placeholders,
    } = request;
    let Resume { output, scored, stages: stages_done, crashes } = resume;
    // The other router may be of a release that reads only these.
    let (rules, second_segment) = Payload::flatten(payload.to_wire());
    ForwardRequest {
        replica: replica.to_owned(),
        fingerprint: fingerprint.sampled,
        identity: fingerprint.identity,
        prompt,
        max_tokens: max_tokens as u32,
        end_tokens,
        score_prompt,
        priority: priority.into(),
        cache_salt,
        owner,
        rules,
        output,
        scored: scored as u32,
        crashes,
        whole,
        stages: stages.map_or(0, |it| it.count as u32),
        stage_tokens: stages.map_or(0, |it| it.tokens as u32),
        stages_done: stages_done as u32,
        second_segment,
        adapter: adapter.as_deref().map(Into::into),
        payload: Some(payload.to_wire()),
        tiles: placeholders.into_iter().zip(tiles).map(encode_tile).collect(),
    }
}

fn encode_tile(
    (Placeholder { start, len: _, key, stages, stage_tokens, whole }, tile): (Placeholder, Tile),
) -> PlacedTile {
    let [start, stages, stage_tokens] = [start, stages, stage_tokens].map(|it| it as u32);
    PlacedTile { tile: Some(tile), start, key: key.into(), stages, stage_tokens, whole }
}

fn decode_tile(
    PlacedTile { tile, start, key, stages, stage_tokens, whole }: PlacedTile,
) -> Option<(Placeholder, Tile)> {
    let (tile, key) = (tile?, key.try_into().ok()?);
    let [start, stages, stage_tokens] = [start, stages, stage_tokens].map(|it| it as usize);
    let len = tile.columns as usize * tile.rows as usize;
    (len > 0 && stages > 0 && stage_tokens > 0)
        .then_some((Placeholder { start, len, key, stages, stage_tokens, whole }, tile))
}

/// The sender has validated it. This refuses only what would break the scheduler's own rules.
pub(super) fn decode_submission(request: ForwardRequest) -> Option<Submission> {
    let ForwardRequest { prompt, end_tokens, score_prompt, cache_salt, owner, output, crashes, .. } = request;
    let fingerprint = Fingerprint { identity: request.identity, sampled: request.fingerprint };
    let (max_tokens, scored, whole) = (request.max_tokens as usize, request.scored as usize, request.whole);
    let (count, tokens, done) = (request.stages as usize, request.stage_tokens as usize, request.stages_done as usize);
    if scored >= prompt.len() || output.len() >= max_tokens.max(1) || (whole && max_tokens > 0) || done >= count.max(1)
    {
        return None;
    }
    let (placeholders, tiles): (Vec<_>, _) = request.tiles.into_iter().map(decode_tile).collect::<Option<_>>()?;
    if !placeholders.iter().flat_map(|it| [it.start, it.end()]).chain([prompt.len()]).is_sorted() {
        return None;
    }
    let payload = match request.payload {
        Some(payload) => payload.task.is_some().then(|| payload.into())?,
        None if whole => Payload::encode(request.second_segment, None),
        None => Task::Generate(request.rules?).into(),
    };
    let adapter = request.adapter.map(|adapter| Arc::new(adapter.into()));
    let priority = request.priority.try_into().ok()?;
    let stages = (count > 0).then_some(Stages { count, tokens });
    let request = Request {
        prompt,
        max_tokens,
        end_tokens,
        score_prompt,
        priority,
        cache_salt,
        owner,
        whole,
        stages,
        placeholders,
    };
    let spec = SequenceSpec { scheduling: Scheduling { fingerprint, request, adapter }, payload, tiles };
    Some(Submission { id: next_request_id(), spec, resume: Resume { output, scored, stages: done, crashes } })
}

pub(super) fn encode_event(event: Event) -> ForwardEvent {
    let kind = match event {
        Event::Started => Kind::Started(true),
        Event::Advanced(Update { prompt_scores, token, row, stages, pixels, finish, cached_tokens }) => {
            Kind::Advance(Advance {
                prompt_scores: prompt_scores.into_iter().map(Into::into).collect(),
                token: token.map(Into::into),
                row,
                stages: stages as u32,
                pixels,
                ended_by_token: finish.map(|finish| finish == Finish::EndToken),
                cached_tokens: cached_tokens as u32,
            })
        }
        Event::Lost { implicated } => Kind::Lost(implicated),
        Event::Stuck(problem) => Kind::Stuck(problem),
        Event::Poisonous => Kind::Poisonous(true),
        Event::LacksAdapter => Kind::LacksAdapter(true),
    };
    ForwardEvent { kind: Some(kind) }
}

pub(super) fn decode_event(event: ForwardEvent) -> Option<Event> {
    Some(match event.kind? {
        Kind::Started(_) => Event::Started,
        Kind::Advance(Advance { prompt_scores, token, row, stages, pixels, ended_by_token, cached_tokens }) => {
            Event::Advanced(Update {
                prompt_scores: prompt_scores.into_iter().map(Into::into).collect(),
                token: token.map(Into::into),
                row,
                stages: stages as usize,
                pixels,
                finish: ended_by_token.map(|by_token| if by_token { Finish::EndToken } else { Finish::Length }),
                cached_tokens: cached_tokens as usize,
            })
        }
        Kind::Lost(implicated) => Event::Lost { implicated },
        Kind::Stuck(problem) => Event::Stuck(problem),
        Kind::Poisonous(_) => Event::Poisonous,
        Kind::LacksAdapter(_) => Event::LacksAdapter,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sequence::{Group, SamplingParams};

    #[test]
    fn a_payload_reaches_a_router_of_either_release_whole() {
        let generate = Payload::generate(SamplingParams { top_k: 5, ..SamplingParams::GREEDY }).with_seed(7);
        for (payload, whole) in [(generate, false), (Payload::encode(Some(2), None), true)] {
            let request = Request { prompt: vec![1, 2, 3], whole, ..Request::default() };
            let spec = SequenceSpec::new(&Group::default(), request, payload.clone());
            let sent = encode_submission("r", Submission { id: next_request_id(), spec, resume: Resume::default() });
            let flat_only = ForwardRequest { payload: None, ..sent.clone() };
            let oneof_only = ForwardRequest { rules: None, second_segment: None, ..sent };
            for received in [flat_only, oneof_only] {
                assert_eq!(decode_submission(received).unwrap().spec.payload.to_wire(), payload.to_wire());
            }
        }
    }
}
