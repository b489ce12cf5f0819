//! How likely a draft model's or a draft head's guesses are to be right, as learnt from those that were checked.

use super::LEAST_CHANCE;

const BUCKETS: usize = 10;
/// How many times its measured cost a first guess must be worth.
const MARGIN: f64 = 2.0;
/// Of a guess that is not yet made, until a sequence shows otherwise.
const USUAL_CHANCE: f64 = 0.7;

/// For each range of the probability that the draft model gave its own guess.
pub struct Calibration([f64; BUCKETS]);

impl Default for Calibration {
    fn default() -> Self {
        Self(std::array::from_fn(|bucket| 0.35 + 0.065 * bucket as f64))
    }
}

impl Calibration {
    fn bucket(logprob: f32) -> usize {
        ((logprob.exp() * BUCKETS as f32) as usize).min(BUCKETS - 1)
    }

    pub fn chance(&self, logprob: f32) -> f64 {
        self.0[Self::bucket(logprob)]
    }

    pub fn learn(&mut self, logprob: f32, was_right: bool) {
        let chance = &mut self.0[Self::bucket(logprob)];
        *chance += 0.02 * (f64::from(was_right) - *chance);
    }
}

/// The chance of a sequence's next guess, before that is made.
#[derive(Clone, Copy)]
pub struct HitRate(f64);

impl Default for HitRate {
    fn default() -> Self {
        Self(USUAL_CHANCE)
    }
}

impl HitRate {
    /// A token that had no guess raises it a little, so that a sequence that has changed its subject is tried again.
    pub fn learn(&mut self, was_right: Option<bool>) {
        let (aim, rate) = was_right.map_or((USUAL_CHANCE, 0.004), |right| (f64::from(right), 0.05));
        self.0 += rate * (aim - self.0);
    }
}

/// A draft in the making. Times are shares of a plain step.
pub struct Stake {
    pub hit_rate: f64,
    /// Of a row in the model's step, and of a step of the drafter.
    row: f64,
    step: f64,
    /// That every guess so far is right.
    chance: f64,
    tokens: f64,
    time: f64,
}

impl Stake {
    pub fn new(HitRate(hit_rate): HitRate, row: f64, step: f64) -> Self {
        Self { hit_rate, row, step, chance: 1.0, tokens: 1.0, time: 1.0 }
    }

    /// Rows cost more than was measured once they fill the multipliers.
    pub fn is_worth_a_guess(&self) -> bool {
        self.hit_rate > LEAST_CHANCE.max(MARGIN * self.row + self.step)
    }

    /// The same for a draft model, which must first read the prompt.
    pub fn is_worth_starting(&self) -> bool {
        self.hit_rate > LEAST_CHANCE.max(MARGIN * (self.row + self.step))
    }

    /// Whether one more guess would give tokens faster than the draft does without it.
    pub fn is_worth_extending(&self) -> bool {
        self.chance * self.hit_rate > (self.row + self.step) * self.tokens / self.time
    }

    /// Counts a guess that has been made and has this `chance`, and says whether it is worth its row.
    pub fn add(&mut self, chance: f64) -> bool {
        (self.chance, self.time) = (self.chance * chance, self.time + self.step);
        let is_worth = self.chance > self.row * self.tokens / self.time;
        (self.tokens, self.time) = (self.tokens + self.chance, self.time + self.row);
        is_worth
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn length(chance: f64, row: f64) -> usize {
        let (mut stake, mut length) = (Stake::new(HitRate::default(), row, 0.08), 0);
        while stake.is_worth_starting() && length < 16 && stake.is_worth_extending() && stake.add(chance) {
            length += 1;
        }
        length
    }

    #[test]
    fn a_draft_is_longer_the_surer_its_guesses_and_the_lighter_the_load() {
        let [sure, unsure, busy, full] =
            [(0.95, 0.03), (0.4, 0.03), (0.95, 0.2), (0.95, 0.4)].map(|(a, b)| length(a, b));
        assert!(
            sure > 6 && (1..=3).contains(&unsure) && (1..sure).contains(&busy) && full == 0,
            "{sure} {unsure} {busy}"
        );
    }

    #[test]
    fn a_sequence_whose_guesses_all_miss_is_tried_only_now_and_then() {
        let mut hit_rate = HitRate::default();
        let tries = (0..1000).filter(|_| {
            let is_tried = Stake::new(hit_rate, 0.03, 0.08).is_worth_starting();
            hit_rate.learn(is_tried.then_some(false));
            is_tried
        });
        assert!((30..160).contains(&tries.count()));
    }
}
