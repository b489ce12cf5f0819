//! Latency targets, and the search for the highest rate that meets them.

use serde::{Deserialize, Serialize};

use crate::{numbers::positive, trace::Trace};

/// In milliseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, clap::Args, Serialize, Deserialize)]
#[group(skip)]
#[command(next_help_heading = "Latency targets")]
#[command(group(clap::ArgGroup::new("target").multiple(true).args(["max_ttft", "max_tpot", "max_latency"])))]
pub struct Targets {
    /// The longest time to the first token
    #[arg(long, value_parser = positive, value_name = "MS")]
    pub max_ttft: Option<f64>,
    /// The longest mean time for each token of a reply after its first
    #[arg(long, value_parser = positive, value_name = "MS")]
    pub max_tpot: Option<f64>,
    /// The longest time for a whole request
    #[arg(long, value_parser = positive, value_name = "MS")]
    pub max_latency: Option<f64>,
    /// The share of requests that must meet every target; one that fails meets none
    #[arg(long, default_value = "90", value_parser = percent, requires = "target", value_name = "PERCENT")]
    pub percentile: f64,
}

fn percent(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|percent| (1.0..=100.0).contains(percent)).ok_or("give a number from 1 to 100")
}

impl Targets {
    pub fn given(self) -> Option<Self> {
        self.max_ttft.or(self.max_tpot).or(self.max_latency).map(|_| self)
    }

    pub fn are_met_by(&self, trace: &Trace) -> bool {
        let times = [Some(trace.first_token_ms()), trace.per_token_ms(), Some(trace.latency_ms())];
        let limits = [self.max_ttft, self.max_tpot, self.max_latency];
        times.into_iter().zip(limits).filter_map(|(time, limit)| time.zip(limit)).all(|(time, limit)| time <= limit)
    }

    pub fn describe(&self) -> String {
        let limits =
            [(self.max_ttft, "to the first token"), (self.max_tpot, "a token"), (self.max_latency, "a request")];
        let limits: Vec<_> = limits.iter().filter_map(|&(ms, what)| Some(format!("{} ms {what}", ms?))).collect();
        format!("{}% of requests within {}", self.percentile, limits.join(" and "))
    }
}

/// Bisects the rates up to a server's capacity. Beyond that its queue grows without end, whatever a short run shows.
pub struct Search {
    capacity: f64,
    highest_met: Option<f64>,
    lowest_missed: Option<f64>,
    tried: usize,
}

impl Search {
    const MAX_RUNS: usize = 9;
    const PRECISION: f64 = 0.05;

    pub fn up_to(capacity: f64) -> Self {
        Self { capacity, highest_met: None, lowest_missed: None, tried: 0 }
    }

    pub fn next_rate(&self) -> Option<f64> {
        let Some(missed) = self.lowest_missed else { return (self.tried == 0).then_some(self.capacity) };
        let met = self.highest_met.unwrap_or(0.0);
        (self.tried < Self::MAX_RUNS && missed - met > Self::PRECISION * missed).then_some((met + missed) / 2.0)
    }

    pub fn record(&mut self, rate: f64, is_met: bool) {
        self.tried += 1;
        *if is_met { &mut self.highest_met } else { &mut self.lowest_missed } = Some(rate);
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng, rngs::StdRng};

    use super::*;

    #[test]
    fn the_search_closes_in_on_any_threshold() {
        let mut rng = StdRng::seed_from_u64(0);
        for _ in 0..2000 {
            let capacity = rng.random_range(0.1..5000.0);
            let threshold: f64 = capacity * rng.random_range(0.0..1.3);
            let mut search = Search::up_to(capacity);
            while let Some(rate) = search.next_rate() {
                assert!(rate > 0.0 && rate <= capacity && search.tried < Search::MAX_RUNS);
                search.record(rate, rate <= threshold);
            }
            let (found, best) = (search.highest_met.unwrap_or(0.0), threshold.min(capacity));
            assert!(found <= best && best - found <= (0.05 * best).max(capacity / 256.0), "{found} for {best}");
        }
    }

    #[test]
    fn every_target_must_be_met() {
        let trace = Trace::example();
        let targets = Targets { max_ttft: Some(500.0), max_tpot: Some(150.0), ..Targets::default() };
        assert!(targets.are_met_by(&trace));
        assert!(!Targets { max_ttft: Some(499.0), ..targets }.are_met_by(&trace));
        assert!(!Targets { max_tpot: Some(149.0), ..targets }.are_met_by(&trace));
        assert!(!Targets { max_latency: Some(1249.0), ..targets }.are_met_by(&trace));
    }
}
