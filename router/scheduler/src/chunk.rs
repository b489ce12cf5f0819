//! A prompt's share of one step: its next tokens, and the encoding that their placeholders need first.

use crate::{Embedded, Encoding, RequestId, Scheduler, Work};

/// The step that is being planned.
pub(crate) struct Plan {
    pub work: Vec<Work>,
    pub encodings: Vec<Encoding>,
    /// How many more prompt tokens the shards have room for, whatever the pace.
    pub room: usize,
}

impl Scheduler {
    /// Spends `budget` on a running prompt, unless the step has some of it already, and returns what it spent. A stage
    /// or a whole placeholder cannot be cut, so the last of those may take more.
    pub(crate) fn prefill(&mut self, id: RequestId, budget: usize, plan: &mut Plan) -> usize {
        let live = self.running.get_mut(&id).expect("it was admitted");
        let may_stop_short = self.cache.has_window() || self.limits.embedding_rows > 0;
        if may_stop_short && plan.work.iter().any(|planned| planned.request == id) {
            return 0;
        }
        let (start, serial, embeddings) = (live.scheduled(), self.steps_planned, &mut self.cache.embeddings);
        let last = start + live.backlog().min(plan.room).min(live.window_room(&self.cache.window, &self.limits));
        // It may go as far as `last`, and as the budget that stages have left.
        let (mut end, mut encoded, mut embedded) = (last.min(start + budget), 0, Vec::new());
        let planned = plan.encodings.len();
        for (index, placeholder) in live.sequence.placeholders.iter().enumerate().filter(|(_, it)| it.end() > start) {
            let first = placeholder.start.max(start);
            if first >= end {
                break;
            }
            let left = embeddings.stages_left(placeholder);
            let stages = left.min((budget - encoded - (first - start)).div_ceil(placeholder.stage_tokens));
            if stages > 0 {
                let Some(first_row) = embeddings.encode(placeholder, stages, self.limits.embedding_rows, serial) else {
                    end = first;
                    break;
                };
                let stages = placeholder.stages - left..placeholder.stages - left + stages;
                encoded += stages.len() * placeholder.stage_tokens;
                plan.encodings.push(Encoding { request: id, sequence: live.id, placeholder: index, stages, first_row });
                end = end.min(start + budget.saturating_sub(encoded)).max(first);
            }
            if end == first || stages < left || placeholder.whole && placeholder.end() > last {
                end = first;
                break;
            }
            end = if placeholder.whole { end.max(placeholder.end()) } else { end };
            let first_row = embeddings.read(placeholder, serial) + first - placeholder.start;
            embedded.push(Embedded { start: first, count: placeholder.end().min(end) - first, first_row });
        }
        live.steps_in_flight += plan.encodings.len() - planned;
        if end > start {
            plan.work.push(Work { embedded, ..live.advance(id, end - start, &mut self.cache) });
            plan.room -= end - start;
        }
        end - start + encoded
    }

    /// What a running prompt has left to do, in tokens. If its next ones cannot be cut, and wait for nothing but room
    /// in a step, it is `None`.
    pub(crate) fn work_left(&self, id: RequestId) -> Option<usize> {
        let (live, embeddings) = (&self.running[&id], &self.cache.embeddings);
        let ahead = live.sequence.placeholders_from(live.scheduled());
        let waits_for_room =
            |next: &&_| live.sequence.least_chunk_at(live.scheduled()) > 1 && embeddings.stages_left(next) == 0;
        let encoding = || ahead.iter().map(|it| embeddings.stages_left(it) * it.stage_tokens).sum::<usize>();
        ahead.first().filter(waits_for_room).is_none().then(|| live.backlog() + encoding())
    }
}
