//! Steps of a draft head, which follow a step of the model on every rank.
//!
//! Only rank 0 knows how much of each draft was right, and whether another guess is worth making. So before each step of
//! the head it tells the others which sequences to go on with.

use shardfleet_backend::{BLOCK_SIZE, Backend, Batch, Limits, Masks, Pick, Slot, Span};

use crate::{
    Failure,
    models::Decoder,
    runners::{state::RunnerState, step::Work},
};

/// A step of more sequences has no rows to spare for drafts, and so may overlap the next.
pub const MOST_SEQUENCES: usize = 32;

/// The row of the last step that a sequence's next guess goes on from.
#[derive(Clone, Copy)]
struct Place {
    slot: Slot,
    row: usize,
    position: usize,
    /// The position from which it has no block, or no room for the guess.
    end: usize,
    /// What M-RoPE takes from a position.
    rotary_offset: Option<usize>,
}

pub struct Guessing {
    batch: Batch,
    no_masks: Masks,
    /// One for each work item of the step, as if none of its draft were right.
    places: Vec<Place>,
    is_first: bool,
}

impl Guessing {
    pub fn new(limits: &Limits) -> Self {
        let (batch, no_masks) = (Batch::with_limits(limits), Masks::with_limits(limits));
        Self { batch, no_masks, places: Vec::with_capacity(MOST_SEQUENCES), is_first: true }
    }

    /// Whether the head may guess after a step of this work. Every rank gives the same answer.
    pub fn may_follow(work: &[Work]) -> bool {
        work.len() <= MOST_SEQUENCES && work.iter().any(|work| work.sample)
    }

    /// `work` is that of the step that was last begun.
    pub fn start<B: Backend>(&mut self, state: &RunnerState<B>, work: &[Work]) {
        let mut rows = 0;
        self.places.clear();
        for work in work {
            let (sequence, row, position) =
                (state.sequence(work.sequence), rows + work.count - 1, work.start + work.count - 1);
            rows += work.count + work.draft.len();
            self.places.push(Place {
                slot: sequence.slot,
                row,
                position,
                end: (sequence.blocks * BLOCK_SIZE).min(state.limits.sequence_tokens.saturating_sub(2)),
                rotary_offset: state.batch.rotary.get(row).map(|turns| position - turns[0] as usize),
            });
        }
        (self.is_first, self.batch.patience) = (true, state.batch.patience);
    }

    /// Runs one step of the head. Rank 0 says, for each work item that is to get a guess, how many tokens the model's
    /// step gave it, and 0 for the others. Gives whether there was any such, and on rank 0 each item's guess.
    pub fn step<B: Backend>(
        &mut self,
        (state, model): (&mut RunnerState<B>, &mut Decoder<B>),
        sampled: &mut [u32],
    ) -> Result<Option<Vec<Option<u32>>>, Failure> {
        state.backend.share(sampled)?;
        if sampled.iter().all(|&count| count == 0) {
            return Ok(None);
        }
        let (batch, mut picks) = (&mut self.batch, Vec::with_capacity(sampled.len()));
        batch.spans.clear();
        batch.picks.clear();
        batch.rotary.clear();
        for (place, &count) in self.places.iter_mut().zip(&*sampled) {
            let accepted = if self.is_first { (count as usize).saturating_sub(1) } else { 0 };
            let (slot, row, position) = (place.slot, place.row + accepted, place.position + accepted);
            let has_guess = count > 0 && position < place.end;
            picks.push(has_guess.then_some(batch.picks.len()));
            if has_guess {
                (place.row, place.position) = (batch.picks.len(), position + 1);
                batch.spans.push(Span::new(slot, position, 1, 1));
                batch.picks.push(Pick { row, slot, position: position + 2 });
                batch.rotary.extend(place.rotary_offset.map(|offset| [(position - offset) as u32; 3]));
            }
        }
        self.is_first = false;
        if batch.picks.is_empty() {
            return Ok(Some(vec![None; picks.len()]));
        }
        model.guess(&mut state.backend, &mut state.kv, batch, &self.no_masks)?;
        let choices = state.backend.collect()?;
        Ok(Some(picks.into_iter().map(|pick| Some(choices.get(pick?)?.token)).collect()))
    }
}
