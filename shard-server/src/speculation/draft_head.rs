//! Guesses with the model's own draft head. Every rank runs the head, and this decides for which sequences, and how far.

use std::collections::{HashMap, VecDeque};

use shardfleet_backend::SamplingRules;

use super::{
    Drafter, RunHead,
    odds::{HitRate, Stake},
};
use crate::Failure;

#[derive(Default)]
struct Sequence {
    /// Those of the last draft that are not yet checked.
    guesses: VecDeque<u32>,
    hit_rate: HitRate,
}

pub struct HeadDrafter {
    sequences: HashMap<u64, Sequence>,
    /// The time of a step of the head, as a share of one of the model.
    step_cost: f64,
}

impl HeadDrafter {
    pub fn new(step_cost: f64) -> Self {
        Self { sequences: HashMap::new(), step_cost }
    }
}

impl Drafter for HeadDrafter {
    fn open(&mut self, sequence: u64, _: &[u32], _: usize, _: &SamplingRules) {
        self.sequences.insert(sequence, Sequence::default());
    }

    fn retain(&mut self, is_open: &dyn Fn(u64) -> bool) {
        self.sequences.retain(|&id, _| is_open(id));
    }

    fn push(&mut self, sequence: u64, token: u32) {
        let Some(Sequence { guesses, hit_rate }) = self.sequences.get_mut(&sequence) else { return };
        let was_right = guesses.pop_front().map(|guess| guess == token);
        if was_right != Some(true) {
            guesses.clear();
        }
        hit_rate.learn(was_right);
    }

    fn propose(
        &mut self,
        sequences: &[u64],
        most: usize,
        price: f64,
        head: RunHead<'_>,
    ) -> Result<Vec<Vec<u32>>, Failure> {
        let mut offers = vec![Vec::new(); sequences.len()];
        let stake = |(place, id)| Some((place, Stake::new(self.sequences.get(id)?.hit_rate, price, self.step_cost)));
        let mut drafts: Vec<_> = sequences.iter().enumerate().filter_map(stake).collect();
        drafts.retain(|(_, stake)| stake.is_worth_a_guess());
        while !drafts.is_empty() {
            let mut guesses = head(&drafts.iter().map(|&(place, _)| place).collect::<Vec<_>>())?.into_iter();
            drafts.retain_mut(|(place, stake)| {
                let Some(guess) = guesses.next().flatten() else { return false };
                // It samples by the sequence's own rules, which need not give a probability.
                stake.add(stake.hit_rate);
                offers[*place].push(guess);
                offers[*place].len() < most && stake.is_worth_extending()
            });
        }
        for (id, offer) in sequences.iter().zip(&offers) {
            self.sequences.get_mut(id).into_iter().for_each(|it| it.guesses = offer.iter().copied().collect());
        }
        Ok(offers)
    }
}
