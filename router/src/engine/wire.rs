//! Converts between the scheduler's records and the shard protocol, and checks what comes back.

use shardfleet_proto::shard::{self, Group, ScoredToken, SequenceResult, StepResult};
use shardfleet_scheduler::{Embedded, Encoding, Limits, Placeholder, RequestId, Step};

use crate::sequence::{Payload, Tile};

pub(super) fn limits(group: &Group) -> Limits {
    Limits {
        block_size: group.block_size as usize,
        num_blocks: group.num_blocks as usize,
        max_sequences: group.max_sequences as usize,
        max_prefill_tokens: group.max_batch_prefill_tokens as usize,
        max_total_tokens: group.max_total_tokens as usize,
        window_tokens: group.window_tokens as usize,
        window_blocks: group.window_blocks as usize,
        state_slots: group.state_slots as usize,
        embedding_rows: group.tower.map_or(0, |tower| tower.rows as usize),
    }
}

/// Moves the tokens of new sequences out of `step`. `rest` gives what the scheduler does not know of one, and the link
/// sets the id and the deadline.
pub(super) fn encode_step(step: &mut Step, mut rest: impl FnMut(RequestId) -> shard::Open) -> shard::Step {
    let embedded = |it: &Embedded| shard::Embedded {
        start: it.start as u32,
        count: it.count as u32,
        first_row: it.first_row as u32,
    };
    let work = step.work.iter_mut().map(|work| shard::Work {
        sequence: work.sequence.0,
        open: work.open.take().map(|open| shard::Open {
            tokens: open.tokens,
            prompt_length: open.prompt_length as u32,
            ..rest(work.request)
        }),
        new_blocks: work.new_blocks.iter().map(|block| block.0).collect(),
        new_window_blocks: work.new_window_blocks.iter().map(|block| block.0).collect(),
        state: work.state.as_ref().map(|state| shard::StateUse {
            source: state.source.map(|slot| slot.0),
            slot: state.slot.0,
            snapshots: state
                .snapshots
                .iter()
                .map(|it| shard::Snapshot { after: it.after as u32, slot: it.slot.0 })
                .collect(),
        }),
        start: work.start as u32,
        count: work.count as u32,
        sample: work.sample,
        score: !work.scores.is_empty(),
        draft: work.draft.clone(),
        stage: work.stage.unwrap_or(0) as u32,
        embedded: work.embedded.iter().map(embedded).collect(),
    });
    shard::Step { work: work.collect(), release: step.release.iter().map(|id| id.0).collect(), ..Default::default() }
}

pub(super) fn encode_placeholders(placeholders: &[Placeholder], tiles: &[Tile]) -> Vec<shard::Placeholder> {
    let of = |(it, &Tile { columns, rows, .. }): (&Placeholder, _)| shard::Placeholder {
        start: it.start as u32,
        columns,
        rows,
    };
    placeholders.iter().zip(tiles).map(of).collect()
}

/// `tiles` are those of its request.
pub(super) fn encode_stages(
    Encoding { placeholder, stages, first_row, .. }: &Encoding,
    tiles: &[Tile],
) -> shard::Encoding {
    let tile = (stages.start == 0).then(|| tiles[*placeholder].clone());
    shard::Encoding { tile, stages: stages.len() as u32, first_row: *first_row as u32 }
}

/// Rewrites a step for shards that know no `payload`.
pub(super) fn flatten_payloads(step: &mut shard::Step) {
    for open in step.work.iter_mut().filter_map(|work| work.open.as_mut()) {
        (open.rules, open.second_segment) = Payload::flatten(open.payload.take().unwrap_or_default());
    }
}

/// One result for each work item, holding exactly what that item asked for. Beside an error, the token is void.
pub(super) fn align_results(
    step: &Step,
    result: StepResult,
    group: &Group,
    is_pooled: impl Fn(RequestId) -> bool,
) -> Result<Vec<SequenceResult>, String> {
    let Group { vocab_size, row_width, .. } = *group;
    let mut given = result.sequences.into_iter().peekable();
    let aligned = step.work.iter().map(|work| {
        let entry = given.next_if(|entry| entry.sequence == work.sequence.0).unwrap_or_default();
        if !entry.error.is_empty() {
            return Ok(SequenceResult { tokens: vec![ScoredToken::default(); work.sample.into()], ..entry });
        }
        let before_last = entry.tokens.iter().rev().skip(1).rev();
        let accepted = before_last.zip(&work.draft).take_while(|(token, guess)| token.id == **guess).count();
        let asked = (usize::from(work.sample) + accepted, work.scores.len());
        let found = (entry.tokens.len(), entry.prompt_scores.len());
        if found != asked {
            return Err(format!("rank 0 answered step {} with {found:?} tokens and scores, not {asked:?}", result.id));
        }
        if entry.row.len() != row_width as usize && is_pooled(work.request) {
            return Err(format!(
                "rank 0 answered step {} with a row of {}, not {row_width}",
                result.id,
                entry.row.len()
            ));
        }
        match entry.tokens.iter().map(|token| token.id).chain(entry.offer.iter().copied()).find(|&id| id >= vocab_size)
        {
            Some(id) => Err(format!("rank 0 sampled the id {id}, which is not in the vocabulary")),
            None => Ok(entry),
        }
    });
    aligned.collect()
}
