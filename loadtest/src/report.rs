//! The figures of a workload, for people and as JSON.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::{
    trace::Trace,
    workload::{Outcome, Standard, Workload},
};

/// Rates and percentiles cover the requests that succeeded.
#[derive(Debug, Serialize)]
pub struct Report {
    name: &'static str,
    figure: Figure,
    pub requests: usize,
    pub failed: usize,
    /// How many requests failed with each message.
    errors: BTreeMap<String, usize>,
    seconds: f64,
    input_tokens: usize,
    cached_tokens: usize,
    output_tokens: usize,
    requests_per_second: f64,
    output_tokens_per_second: f64,
    time_to_first_token_ms: Option<Percentiles>,
    /// A chunk of several tokens shares its wait among them.
    between_tokens_ms: Option<Percentiles>,
    /// The longest that any reader waited between two chunks.
    worst_gap_ms: Option<f64>,
}

/// The one number that servers are compared by on a workload.
#[derive(Debug, Serialize)]
struct Figure {
    value: Option<f64>,
    unit: &'static str,
    higher_is_better: bool,
}

#[derive(Debug, PartialEq, Serialize)]
struct Percentiles {
    p50: f64,
    p90: f64,
    p99: f64,
    max: f64,
}

impl Percentiles {
    /// Nearest-rank percentiles of (value, weight) pairs.
    fn of(mut samples: Vec<(f64, f64)>) -> Option<Self> {
        samples.sort_by(|a, b| a.0.total_cmp(&b.0));
        let max = samples.last()?.0;
        let total: f64 = samples.iter().map(|sample| sample.1).sum();
        let at = |percent: f64| {
            let mut seen = 0.0;
            let reached = samples.iter().find(|(_, weight)| {
                seen += weight;
                seen * 100.0 >= total * percent
            });
            reached.map_or(max, |sample| sample.0)
        };
        Some(Self { p50: at(50.0), p90: at(90.0), p99: at(99.0), max })
    }
}

impl Report {
    pub fn new(workload: &Workload, outcome: &Outcome) -> Self {
        let traces: Vec<&Trace> = outcome.replies.iter().flatten().collect();
        let mut errors = BTreeMap::new();
        for error in outcome.replies.iter().filter_map(|reply| reply.as_ref().err()) {
            *errors.entry(format!("{error:#}")).or_default() += 1;
        }

        let seconds = outcome.elapsed.as_secs_f64();
        let input_tokens: usize = traces.iter().map(|trace| trace.usage.input_tokens).sum();
        let output_tokens: usize = traces.iter().map(|trace| trace.usage.output_tokens).sum();
        let first_ms: Vec<f64> = traces.iter().map(|trace| trace.time_to_first_token().as_secs_f64() * 1e3).collect();
        let gaps_ms: Vec<(f64, f64)> = traces
            .iter()
            .flat_map(|trace| trace.gaps())
            .map(|(wait, tokens)| (wait.as_secs_f64() * 1e3, tokens))
            .collect();
        let worst_gap_ms = gaps_ms.iter().map(|gap| gap.0).reduce(f64::max);

        let rate = |tokens: f64, ms: f64, unit| Figure {
            value: (tokens > 0.0 && ms > 0.0).then(|| tokens * 1e3 / ms),
            unit,
            higher_is_better: true,
        };
        let figure = match workload {
            Workload::Standard(Standard::Single) => {
                let (ms, tokens) = gaps_ms.iter().fold((0.0, 0.0), |sum, gap| (sum.0 + gap.0, sum.1 + gap.1));
                rate(tokens, ms, "tokens/s after the first")
            }
            Workload::Standard(Standard::Prefill) => {
                rate(input_tokens as f64, first_ms.iter().sum(), "prompt tokens/s")
            }
            Workload::Standard(Standard::Stall) => {
                Figure { value: worst_gap_ms, unit: "ms worst gap", higher_is_better: false }
            }
            _ => rate(output_tokens as f64, seconds * 1e3, "output tokens/s"),
        };

        Self {
            name: workload.name(),
            figure,
            requests: outcome.replies.len(),
            failed: outcome.replies.len() - traces.len(),
            errors,
            seconds,
            input_tokens,
            cached_tokens: traces.iter().map(|trace| trace.usage.cached_tokens).sum(),
            output_tokens,
            requests_per_second: traces.len() as f64 / seconds,
            output_tokens_per_second: output_tokens as f64 / seconds,
            time_to_first_token_ms: Percentiles::of(first_ms.iter().map(|&ms| (ms, 1.0)).collect()),
            between_tokens_ms: Percentiles::of(gaps_ms.iter().map(|&(ms, tokens)| (ms / tokens, tokens)).collect()),
            worst_gap_ms,
        }
    }

    fn row(&self) -> [String; 8] {
        let spread = |percentiles: &Option<Percentiles>| match percentiles {
            Some(p) => format!("{:.1} / {:.1} / {:.1}", p.p50, p.p90, p.p99),
            None => "-".to_owned(),
        };
        [
            self.name.to_owned(),
            self.figure.value.map_or("-".to_owned(), |value| format!("{value:.1} {}", self.figure.unit)),
            self.requests.to_string(),
            self.failed.to_string(),
            format!("{:.2}", self.requests_per_second),
            format!("{:.1}", self.output_tokens_per_second),
            spread(&self.time_to_first_token_ms),
            spread(&self.between_tokens_ms),
        ]
    }
}

/// A row for each workload, then a line for each kind of failure.
pub fn table(reports: &[Report]) -> String {
    let header = [
        "workload",
        "figure",
        "requests",
        "failed",
        "req/s",
        "out tok/s",
        "first token ms p50/90/99",
        "between tokens ms p50/90/99",
    ];
    let rows: Vec<_> = std::iter::once(header.map(str::to_owned)).chain(reports.iter().map(Report::row)).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    let aligned = rows.iter().map(|row| {
        let cells: Vec<_> = row.iter().enumerate().map(|(column, cell)| format!("{cell:0$}", width(column))).collect();
        cells.join("  ").trim_end().to_owned()
    });
    let failures = reports.iter().flat_map(|report| {
        report.errors.iter().map(|(message, count)| format!("{}: {count} failed: {message}", report.name))
    });
    aligned.chain(failures).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use anyhow::anyhow;

    use super::*;
    use crate::trace::{Arrival, Usage};

    /// One reply of 100 tokens in and 6 out, the last four in one chunk, and two failures.
    fn report(standard: Standard) -> Report {
        let arrivals = [(500, 1.0), (750, 1.0), (1250, 4.0)]
            .map(|(ms, tokens)| Arrival { after: Duration::from_millis(ms), tokens });
        let trace = Trace {
            arrivals: arrivals.to_vec(),
            usage: Usage { input_tokens: 100, output_tokens: 6, cached_tokens: 0 },
        };
        let replies = vec![Ok(trace), Err(anyhow!("busy")), Err(anyhow!("busy"))];
        Report::new(&Workload::Standard(standard), &Outcome { replies, elapsed: Duration::from_secs(2) })
    }

    #[test]
    fn each_workload_has_its_own_figure() {
        assert_eq!(report(Standard::Single).figure.value, Some(5.0 / 0.75));
        assert_eq!(report(Standard::Prefill).figure.value, Some(200.0));
        assert_eq!(report(Standard::Batch).figure.value, Some(3.0));
        assert_eq!(report(Standard::Stall).figure.value, Some(500.0));
    }

    #[test]
    fn a_chunk_shares_its_wait_among_its_tokens() {
        let expected = Percentiles { p50: 125.0, p90: 250.0, p99: 250.0, max: 250.0 };
        assert_eq!(report(Standard::Batch).between_tokens_ms, Some(expected));
    }

    #[test]
    fn percentiles_are_nearest_ranks() {
        let samples = (1..=200).rev().map(|value| (f64::from(value), 1.0)).collect();
        assert_eq!(Percentiles::of(samples), Some(Percentiles { p50: 100.0, p90: 180.0, p99: 198.0, max: 200.0 }));
        assert_eq!(Percentiles::of(Vec::new()), None);
    }

    #[test]
    fn failures_are_counted_and_shown() {
        let report = report(Standard::Batch);
        assert_eq!((report.requests, report.failed), (3, 2));
        assert!(table(&[report]).ends_with("\nbatch: 2 failed: busy"));
    }
}
