//! How many prompt tokens a step may hold without stalling the streams beside them, from how long steps have taken.

/// A pause that a reader does not notice.
const UNNOTICED_SECONDS: f64 = 0.06;
/// Where plain steps are slow, prompts may add this many of them, or they would wait on streams for most of their time.
const PLAIN_STEPS: f64 = 4.0;
/// Fewer tokens would not keep a device busy.
const LEAST_TOKENS: usize = 32;

/// Each figure is halfway between the last measurement and those before, since a token costs more as its prompt goes on.
#[derive(Default)]
pub(crate) struct Pace {
    plain_step: Option<f64>,
    prompt_token: Option<f64>,
}

impl Pace {
    pub fn record(&mut self, prompt_tokens: usize, seconds: f64) {
        let (average, measured) = match prompt_tokens {
            0 => (&mut self.plain_step, seconds),
            // A few tokens cost less than the noise of the step around them.
            1..LEAST_TOKENS if self.prompt_token.is_some() => return,
            // The streams are fewer at some times than at others, so their share is bounded.
            _ => {
                let streams = self.plain_step.unwrap_or(0.0).min(seconds / 2.0);
                (&mut self.prompt_token, (seconds - streams) / prompt_tokens as f64)
            }
        };
        *average = Some(average.map_or(measured, |before| before.midpoint(measured)));
    }

    pub fn most_prompt_tokens(&self) -> usize {
        let allowed = UNNOTICED_SECONDS.max(PLAIN_STEPS * self.plain_step.unwrap_or(0.0));
        self.prompt_token.map_or(usize::MAX, |token| ((allowed / token) as usize).max(LEAST_TOKENS))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The tokens that steps settle on, on a device with these costs.
    fn settled(plain_step: f64, token: f64) -> usize {
        let mut pace = Pace::default();
        pace.record(3, plain_step);
        pace.record(0, plain_step);
        for _ in 0..30 {
            let tokens = pace.most_prompt_tokens();
            pace.record(tokens, plain_step + token * tokens as f64);
        }
        pace.most_prompt_tokens()
    }

    #[test]
    fn chunks_settle_on_a_short_pause_or_on_a_few_plain_steps() {
        assert!((1990..=2000).contains(&settled(0.005, 30e-6)));
        assert!((195..=200).contains(&settled(0.5, 0.01)));
        assert_eq!(settled(0.01, 0.01), LEAST_TOKENS);
    }
}
