//! Guesses that a sequence goes on as it did after the longest earlier match of its last tokens.
//!
//! Every guess is checked against the token that comes, whether or not it was drafted. So a text that does not repeat
//! stops being drafted for, at no cost to the device.

use std::collections::HashMap;

use shardfleet_backend::SamplingRules;

use super::{Drafter, LEAST_CHANCE, RunHead};
use crate::Failure;

const SHORTEST_MATCH: usize = 2;
/// A longer match says no more.
const LONGEST_MATCH: usize = 16;
/// How many of the latest places with the same last pair are compared.
const CANDIDATES: usize = 16;
const BUCKET_BITS: u32 = 12;
/// The chance of a guess after a match of 2 or 3, 4 to 7, 8 to 15, and 16 tokens, until the sequence shows otherwise.
const FIRST_CHANCES: [f64; 4] = [0.24, 0.5, 0.7, 0.85];
const LEARNING_RATE: f64 = 0.2;

#[derive(Default)]
pub struct Ngrams(HashMap<u64, History>);

#[derive(Clone, Copy)]
struct Match {
    /// The position of the token that followed it.
    next: usize,
    length: usize,
}

struct History {
    tokens: Vec<u32>,
    /// For each hash of a pair, the last position that followed one, or 0; and for each position, the one before that.
    latest: Vec<u32>,
    earlier: Vec<u32>,
    best: Option<Match>,
    chances: [f64; 4],
}

fn kind(length: usize) -> usize {
    length.min(LONGEST_MATCH).ilog2() as usize - 1
}

impl History {
    fn bucket(&self) -> Option<usize> {
        let &[first, second] = self.tokens.last_chunk()?;
        Some(
            ((u64::from(first) << 32 | u64::from(second)).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - BUCKET_BITS))
                as usize,
        )
    }

    fn append(&mut self, token: u32) {
        let position = self.tokens.len() as u32;
        let earlier = self.bucket().map_or(0, |bucket| std::mem::replace(&mut self.latest[bucket], position));
        self.earlier.push(earlier);
        self.tokens.push(token);
    }

    fn search(&self) -> Option<Match> {
        let places =
            std::iter::successors(Some(self.latest[self.bucket()?] as usize), |&at| Some(self.earlier[at] as usize));
        let matches = places.take_while(|&next| next > 0).take(CANDIDATES).map(|next| {
            let pairs = self.tokens[..next].iter().rev().zip(self.tokens.iter().rev()).take(LONGEST_MATCH);
            Match { next, length: pairs.take_while(|(earlier, last)| earlier == last).count() }
        });
        // Of equals, the first that is found, which is the latest.
        matches.filter(|found| found.length >= SHORTEST_MATCH).min_by_key(|found| std::cmp::Reverse(found.length))
    }
}

impl Drafter for Ngrams {
    fn open(&mut self, sequence: u64, tokens: &[u32], _: usize, _: &SamplingRules) {
        let latest = vec![0; 1 << BUCKET_BITS];
        let mut history =
            History { tokens: Vec::new(), latest, earlier: Vec::new(), best: None, chances: FIRST_CHANCES };
        tokens.iter().for_each(|&token| history.append(token));
        history.best = history.search();
        self.0.insert(sequence, history);
    }

    fn retain(&mut self, is_open: &dyn Fn(u64) -> bool) {
        self.0.retain(|&sequence, _| is_open(sequence));
    }

    fn push(&mut self, sequence: u64, token: u32) {
        let Some(history) = self.0.get_mut(&sequence) else { return };
        let mut continued = None;
        if let Some(Match { next, length }) = history.best {
            let (right, chance) = (history.tokens[next] == token, &mut history.chances[kind(length)]);
            *chance += LEARNING_RATE * (f64::from(right) - *chance);
            continued = right.then_some(Match { next: next + 1, length: length + 1 });
        }
        history.append(token);
        history.best =
            continued.into_iter().chain(history.search()).min_by_key(|found| std::cmp::Reverse(found.length));
    }

    fn propose(
        &mut self,
        sequences: &[u64],
        most: usize,
        price: f64,
        _: RunHead<'_>,
    ) -> Result<Vec<Vec<u32>>, Failure> {
        const MARGIN: f64 = 1.25;
        Ok(sequences.iter().map(|&sequence| self.draft(sequence, most, LEAST_CHANCE.max(MARGIN * price))).collect())
    }
}

impl Ngrams {
    /// Up to `most` next tokens, for as long as the chance that all of them are right is above `least_chance`.
    fn draft(&self, sequence: u64, most: usize, least_chance: f64) -> Vec<u32> {
        let Some(History { tokens, best: Some(best), chances, .. }) = self.0.get(&sequence) else { return Vec::new() };
        let mut chance = 1.0;
        let likely = (best.length..).take(most).take_while(|&length| {
            chance *= chances[kind(length)];
            chance > least_chance
        });
        // A match that runs into the end of the text goes round again.
        tokens[best.next..].iter().cycle().zip(likely).map(|(&token, _)| token).collect()
    }
}

#[cfg(test)]
mod tests {
    use shardfleet_backend::random_bits;

    use super::*;

    fn after(prompt: &[u32], output: impl IntoIterator<Item = u32>) -> Ngrams {
        let mut ngrams = Ngrams::default();
        ngrams.open(0, prompt, prompt.len(), &SamplingRules::default());
        output.into_iter().for_each(|token| ngrams.push(0, token));
        ngrams
    }

    #[test]
    fn the_longest_match_is_followed_and_a_cycle_goes_round() {
        assert_eq!(after(&[1, 2, 3, 4, 5, 6, 9, 3, 4, 7, 8, 1, 2, 3], [4]).draft(0, 2, 0.0), [5, 6]);
        assert_eq!(after(&[5, 6], [5, 6]).draft(0, 5, 0.0), [5, 6, 5, 6, 5]);
        assert_eq!(after(&[1], [2, 3]).draft(0, 5, 0.0), [0u32; 0]);
    }

    #[test]
    fn a_text_whose_matches_mislead_is_rarely_drafted_for() {
        let mut ngrams = after(&[0], []);
        let drafted = (0..3000).filter(|&at| {
            ngrams.push(0, random_bits(7, at) % 24);
            !ngrams.draft(0, 8, 0.25).is_empty()
        });
        assert!(drafted.count() < 90);
    }
}
