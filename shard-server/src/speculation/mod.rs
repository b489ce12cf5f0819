//! Guesses at each sequence's next tokens, which rank 0 offers to the router.
//!
//! A draft changes no output: a guess is kept only where it equals the token that is sampled there. So all that is
//! decided here is which guesses are worth the rows that they take.

mod ngram;

pub use ngram::Ngrams;

/// The most tokens in a draft.
pub const MAX_DRAFT: usize = 16;

/// A source of guesses.
pub trait Drafter {
    fn open(&mut self, sequence: u64, tokens: &[u32]);
    fn retain(&mut self, is_open: &dyn Fn(u64) -> bool);
    fn push(&mut self, sequence: u64, token: u32);
    /// Up to `most` next tokens, for as long as the chance that all of them are right is above `least_chance`.
    fn propose(&self, sequence: u64, most: usize, least_chance: f64) -> Vec<u32>;
}

pub struct Speculation {
    pub drafter: Box<dyn Drafter>,
    pub most: usize,
    /// What one more row adds to a step, as a share of a step of one row.
    pub row_cost: f64,
}

impl Speculation {
    /// The draft of one of a step's `streams`. A row pays if its chance of giving a token is above what it costs, as a
    /// share of what a token costs without it. That rises with the load, until nothing is drafted.
    pub fn offer(&self, sequence: u64, streams: usize) -> Vec<u32> {
        // A step with drafts also waits for the one before it, which a long shot would not pay for.
        const LEAST_CHANCE: f64 = 0.25;
        const MARGIN: f64 = 1.25;
        let rows = streams as f64 * self.row_cost;
        self.drafter.propose(sequence, self.most, LEAST_CHANCE.max(MARGIN * rows / (1.0 + rows)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn drafts_shrink_as_the_load_grows() {
        let mut drafter = Box::new(Ngrams::default());
        drafter.open(0, &(0..40).chain(0..20).collect::<Vec<_>>());
        let speculation = Speculation { drafter, most: 6, row_cost: 0.05 };
        let [alone, busy, full] = [1, 20, 200].map(|streams| speculation.offer(0, streams));
        assert_eq!(alone, [20, 21, 22, 23, 24, 25]);
        assert!(!busy.is_empty() && busy.len() < alone.len() && full.is_empty(), "{busy:?} {full:?}");
    }
}
