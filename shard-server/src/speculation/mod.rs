//! Guesses at each sequence's next tokens, which rank 0 offers to the router.
//!
//! A draft changes no output: a guess is kept only where it equals the token that is sampled there. So all that is
//! decided here is which guesses are worth the rows that they take.

mod draft_head;
mod draft_model;
mod ngram;
mod odds;

pub use draft_head::HeadDrafter;
pub use draft_model::DraftModel;
pub use ngram::Ngrams;
use shardfleet_backend::SamplingRules;

use crate::Failure;

/// The most tokens in a draft.
pub const MAX_DRAFT: usize = 16;
/// A step with drafts also waits for the one before it, which a longer shot than this would not pay for.
const LEAST_CHANCE: f64 = 0.25;
const USUAL_DRAFT: f64 = 3.0;

/// Has the model's own head guess one more token for each of the sequences at these places, and gives those guesses.
/// A sequence that has no room for one gets none.
pub type RunHead<'a> = &'a mut dyn FnMut(&[usize]) -> Result<Vec<Option<u32>>, Failure>;

/// A source of guesses.
pub trait Drafter {
    /// `tokens` are the prompt, and any output of an earlier incarnation.
    fn open(&mut self, sequence: u64, tokens: &[u32], prompt_length: usize, rules: &SamplingRules);
    fn retain(&mut self, is_open: &dyn Fn(u64) -> bool);
    fn push(&mut self, sequence: u64, token: u32);
    /// For each of `sequences`, up to `most` next tokens that are worth their `price`.
    ///
    /// That is what one more row for every stream adds to a step, as a share of the step. It rises with the load.
    fn propose(
        &mut self,
        sequences: &[u64],
        most: usize,
        price: f64,
        head: RunHead<'_>,
    ) -> Result<Vec<Vec<u32>>, Failure>;
}

pub struct Speculation {
    pub drafter: Box<dyn Drafter>,
    pub most: usize,
    /// What one more row adds to a step, as a share of a step of one row.
    pub row_cost: f64,
    /// The same once there are so many rows that their arithmetic outlasts reading the weights.
    pub full_row_cost: f64,
}

impl Speculation {
    /// The drafts of those `sequences` that have sampled, in a step of so many `streams`.
    pub fn offer(&mut self, sequences: &[u64], streams: usize, head: RunHead<'_>) -> Result<Vec<Vec<u32>>, Failure> {
        let rows = streams as f64 * self.row_cost;
        // Rows are cheap only while they hide behind the reading, so the price looks ahead to drafts of the usual length.
        let filled = streams as f64 * (1.0 + USUAL_DRAFT) * self.full_row_cost;
        let added = rows.max((filled - 1.0 - rows) / USUAL_DRAFT);
        self.drafter.propose(sequences, self.most, added / (1.0 + rows).max(filled / (1.0 + USUAL_DRAFT)), head)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn drafts_shrink_as_the_load_grows() {
        let mut drafter = Box::new(Ngrams::default());
        drafter.open(0, &(0..40).chain(0..20).collect::<Vec<_>>(), 60, &SamplingRules::default());
        let mut speculation = Speculation { drafter, most: 6, row_cost: 0.05, full_row_cost: 0.0 };
        let [alone, busy, full] =
            [1, 20, 200].map(|streams| speculation.offer(&[0], streams, &mut |_| unreachable!()).unwrap().remove(0));
        assert_eq!(alone, [20, 21, 22, 23, 24, 25]);
        assert!(!busy.is_empty() && busy.len() < alone.len() && full.is_empty(), "{busy:?} {full:?}");

        // Sixteen rows cost little more than one, but their drafts would not.
        (speculation.row_cost, speculation.full_row_cost) = (0.005, 0.05);
        let [alone, busy, full] =
            [1, 16, 32].map(|streams| speculation.offer(&[0], streams, &mut |_| unreachable!()).unwrap()[0].len());
        assert!(alone == 6 && busy < 3 && full == 0, "{alone} {busy} {full}");
    }
}
