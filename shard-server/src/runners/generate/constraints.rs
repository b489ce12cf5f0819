//! Where each sequence with a grammar stands in it.
//!
//! That follows from the sequence's output alone, so a preempted or resumed sequence replays its tokens and nothing is
//! saved. A grammar that fails ends its own sequence and no other.

use std::collections::HashMap;

use shardfleet_backend::{Masks, ScoredToken};
use shardfleet_grammar::{Error, Grammar, Grammars, Matcher};

pub struct Constraints {
    /// Absent on ranks that do not sample.
    grammars: Option<Grammars>,
    matchers: HashMap<u64, Result<Matcher, Error>>,
}

impl Constraints {
    pub fn new(grammars: Option<Grammars>) -> Self {
        Self { grammars, matchers: HashMap::new() }
    }

    /// `output` is what the sequence has generated before.
    pub fn open(&mut self, sequence: u64, grammar: &Grammar, end_tokens: &[u32], output: &[u32]) {
        let Some(grammars) = &self.grammars else { return };
        let matcher = grammars.matcher(grammar, end_tokens).and_then(|mut matcher| {
            output.iter().try_for_each(|&token| matcher.advance(token))?;
            Ok(matcher)
        });
        self.matchers.insert(sequence, matcher);
    }

    pub fn retain(&mut self, is_open: impl Fn(u64) -> bool) {
        self.matchers.retain(|&sequence, _| is_open(sequence));
    }

    /// Adds the mask of `pick`, and of the pick after each token of `draft`, if the sequence has a grammar. Gives how
    /// many of those tokens the grammar can go on from.
    pub fn mask(&mut self, sequence: u64, pick: usize, draft: &[u32], masks: &mut Masks) -> usize {
        let mut add = |matcher: &mut Matcher, pick| {
            let mask = masks.add(pick);
            // The device still samples this pick, and needs something to choose.
            matcher.write_mask(mask).inspect_err(|_| mask[0] = 1)
        };
        let mut usable = draft.len();
        self.update(sequence, |matcher| {
            add(matcher, pick)?;
            if !draft.is_empty() {
                let mut ahead = matcher.clone();
                let picks = draft.iter().zip(pick + 1..);
                usable = picks
                    .take_while(|&(&token, pick)| ahead.advance(token).and_then(|()| add(&mut ahead, pick)).is_ok())
                    .count();
            }
            Ok(())
        });
        usable
    }

    /// Records what was sampled, or says why the sequence cannot go on.
    pub fn advance(&mut self, sequence: u64, sampled: &[ScoredToken]) -> Result<(), String> {
        self.update(sequence, |matcher| sampled.iter().try_for_each(|choice| matcher.advance(choice.token)));
        match self.matchers.get(&sequence) {
            Some(Err(error)) => Err(error.to_string()),
            _ => Ok(()),
        }
    }

    fn update(&mut self, sequence: u64, change: impl FnOnce(&mut Matcher) -> Result<(), Error>) {
        if let Some(state) = self.matchers.get_mut(&sequence)
            && let Ok(matcher) = state
            && let Err(error) = change(matcher)
        {
            *state = Err(error);
        }
    }
}
