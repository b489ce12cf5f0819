//! The figures of a workload, for people and as JSON.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{
    numbers::rounded,
    targets::Targets,
    trace::Trace,
    workload::{Outcome, Shape, Standard, Workload},
};

/// Failures often differ only in a count, and a thousand kinds would bury the figures.
const MAX_KINDS_OF_ERROR: usize = 10;

/// Rates and percentiles cover the requests that succeeded.
#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    pub name: String,
    pub kind: Kind,
    /// What each request held, in words.
    pub shape: Option<String>,
    /// The requests a second that were offered.
    pub rate: Option<f64>,
    /// Whether Ctrl-C cut it short. The requests that were open then are not counted.
    pub interrupted: bool,
    pub figure: Figure,
    pub requests: usize,
    pub failed: usize,
    /// Requests that succeeded after their stream had broken.
    #[serde(default)]
    pub resumed: usize,
    /// How many requests failed with each message.
    pub errors: BTreeMap<String, usize>,
    seconds: f64,
    pub input_tokens: usize,
    pub cached_tokens: usize,
    output_tokens: usize,
    texts: usize,
    pub requests_per_second: f64,
    pub input_tokens_per_second: f64,
    pub output_tokens_per_second: f64,
    /// Present for an encoder.
    pub texts_per_second: Option<f64>,
    /// Present for a model that makes images.
    pub images_per_minute: Option<f64>,
    pub time_to_first_token_ms: Option<Percentiles>,
    /// A chunk of several tokens shares its wait among them.
    pub between_tokens_ms: Option<Percentiles>,
    /// Of each reply's mean.
    pub time_per_token_ms: Option<Percentiles>,
    pub latency_ms: Option<Percentiles>,
    /// The longest that any reader waited between two chunks.
    worst_gap_ms: Option<f64>,
    /// Of all requests, failed ones too.
    pub percent_within_targets: Option<f64>,
    pub meets_targets: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Workload,
    /// A step of a sweep or a search.
    Rate,
    /// A step towards the server's capacity.
    Clients,
}

/// The one number that servers are compared by on a workload.
#[derive(Debug, Serialize, Deserialize)]
pub struct Figure {
    pub value: Option<f64>,
    pub unit: String,
    pub higher_is_better: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Percentiles {
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub max: f64,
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
    pub fn new(workload: &Workload, outcome: &Outcome, targets: Option<Targets>) -> Self {
        let traces: Vec<&Trace> = outcome.replies.iter().flatten().collect();
        let mut errors = BTreeMap::new();
        for error in outcome.replies.iter().filter_map(|reply| reply.as_ref().err()) {
            let message = format!("{error:#}");
            let has_room = errors.len() < MAX_KINDS_OF_ERROR || errors.contains_key(&message);
            *errors.entry(if has_room { message } else { "other errors".into() }).or_default() += 1;
        }

        let seconds = outcome.elapsed.as_secs_f64();
        let input_tokens: usize = traces.iter().map(|trace| trace.usage.input_tokens).sum();
        let output_tokens: usize = traces.iter().map(|trace| trace.usage.output_tokens).sum();
        let first_ms: Vec<f64> = traces.iter().map(|trace| trace.first_token_ms()).collect();
        let gaps_ms: Vec<(f64, f64)> = traces
            .iter()
            .flat_map(|trace| trace.gaps())
            .map(|(wait, tokens)| (wait.as_secs_f64() * 1e3, tokens))
            .collect();
        let worst_gap_ms = gaps_ms.iter().map(|gap| gap.0).reduce(f64::max);

        let texts: usize = traces.iter().map(|trace| trace.texts).sum();
        let load = workload.load();
        let is_encoder = load.is_some_and(|load| matches!(load.shape, Shape::Texts { .. }));
        let is_image = load.is_some_and(|load| matches!(load.shape, Shape::Images { .. }));
        let of_each = |time: fn(&Trace) -> Option<f64>| {
            Percentiles::of(traces.iter().filter_map(|trace| Some((time(trace)?, 1.0))).collect())
        };
        let percent_within_targets = targets.filter(|_| !outcome.replies.is_empty()).map(|targets| {
            100.0 * traces.iter().filter(|trace| targets.are_met_by(trace)).count() as f64
                / outcome.replies.len() as f64
        });

        let rate = |tokens: f64, ms: f64, unit: &str| Figure {
            value: (tokens > 0.0 && ms > 0.0).then(|| tokens * 1e3 / ms),
            unit: unit.into(),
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
                Figure { value: worst_gap_ms, unit: "ms worst gap".into(), higher_is_better: false }
            }
            _ if is_image => rate(60.0 * traces.len() as f64, seconds * 1e3, "images/min"),
            _ if is_encoder => rate(texts as f64, seconds * 1e3, "texts/s"),
            _ => rate(output_tokens as f64, seconds * 1e3, "output tokens/s"),
        };

        Self {
            name: workload.name(),
            kind: match workload {
                Workload::Standard(_) | Workload::Custom(_) => Kind::Workload,
                Workload::Rate(_) => Kind::Rate,
                Workload::Clients(_) => Kind::Clients,
            },
            shape: load.map(|load| load.shape.to_string()),
            rate: load.and_then(|load| load.rate),
            interrupted: outcome.interrupted,
            figure,
            requests: outcome.replies.len(),
            failed: outcome.replies.len() - traces.len(),
            resumed: traces.iter().filter(|trace| trace.was_resumed).count(),
            errors,
            seconds,
            input_tokens,
            cached_tokens: traces.iter().map(|trace| trace.usage.cached_tokens).sum(),
            output_tokens,
            texts,
            requests_per_second: traces.len() as f64 / seconds,
            input_tokens_per_second: input_tokens as f64 / seconds,
            output_tokens_per_second: output_tokens as f64 / seconds,
            texts_per_second: is_encoder.then(|| texts as f64 / seconds),
            images_per_minute: is_image.then(|| 60.0 * traces.len() as f64 / seconds),
            time_to_first_token_ms: of_each(|trace| Some(trace.first_token_ms())).filter(|_| !is_encoder && !is_image),
            between_tokens_ms: Percentiles::of(gaps_ms.iter().map(|&(ms, tokens)| (ms / tokens, tokens)).collect()),
            time_per_token_ms: of_each(Trace::per_token_ms),
            latency_ms: of_each(|trace| Some(trace.latency_ms())),
            worst_gap_ms,
            percent_within_targets,
            meets_targets: targets.zip(percent_within_targets).map(|(targets, percent)| percent >= targets.percentile),
        }
    }

    /// For a line of progress.
    pub fn summary(&self) -> String {
        let mut line = format!("served {} req/s", rounded(self.requests_per_second));
        line.extend(self.latency_ms.map(|latency| format!(", median latency {} ms", rounded(latency.p50))));
        line.extend(self.percent_within_targets.map(|percent| format!(", {percent:.0}% within the targets")));
        line.extend((self.failed > 0).then(|| format!(", {} failed", self.failed)));
        line
    }

    /// Each column's title, and this report's entry if it has one.
    fn cells(&self) -> [(&'static str, Option<String>); 13] {
        let spread = |of: Option<Percentiles>| of.map(|p| [p.p50, p.p90, p.p99].map(rounded).join(" / "));
        let is_encoder = self.texts_per_second.is_some();
        let generates = !is_encoder && self.images_per_minute.is_none();
        let figure = self.figure.value.filter(|_| self.kind == Kind::Workload || !generates);
        let verdict = |(percent, is_met)| format!("{}: {percent:.0}% within", if is_met { "met" } else { "missed" });
        let cached = 100.0 * self.cached_tokens as f64 / self.input_tokens as f64;
        [
            ("workload", Some(self.name.clone() + if self.interrupted { " (interrupted)" } else { "" })),
            ("figure", figure.map(|value| format!("{value:.1} {}", self.figure.unit))),
            ("requests", Some(self.requests.to_string())),
            ("failed", Some(self.failed.to_string())),
            ("resumed", (self.resumed > 0).then(|| self.resumed.to_string())),
            ("req/s", Some(format!("{:.2}", self.requests_per_second))),
            ("in tok/s", is_encoder.then(|| format!("{:.1}", self.input_tokens_per_second))),
            ("out tok/s", generates.then(|| format!("{:.1}", self.output_tokens_per_second))),
            ("cached", (self.cached_tokens > 0).then(|| format!("{cached:.0}%"))),
            ("first token ms p50/90/99", spread(self.time_to_first_token_ms)),
            ("between tokens ms p50/90/99", spread(self.between_tokens_ms)),
            ("request ms p50/90/99", spread(self.latency_ms)),
            ("targets", self.percent_within_targets.zip(self.meets_targets).map(verdict)),
        ]
    }

    pub fn failures(&self) -> impl Iterator<Item = String> {
        self.errors.iter().map(|(message, count)| format!("{}: {count} failed: {message}", self.name))
    }
}

/// The titles, then a row for each report. A column that none has is left out.
pub fn rows(reports: &[Report]) -> Vec<Vec<String>> {
    let cells: Vec<_> = reports.iter().map(Report::cells).collect();
    let Some(first) = cells.first() else { return Vec::new() };
    let used: Vec<_> = (0..first.len()).filter(|&column| cells.iter().any(|row| row[column].1.is_some())).collect();
    let titles = used.iter().map(|&column| first[column].0.to_owned()).collect();
    let body = cells.iter().map(|row| used.iter().map(|&column| row[column].1.clone().unwrap_or("-".into())).collect());
    std::iter::once(titles).chain(body).collect()
}

/// A row for each workload, then a line for each kind of failure.
pub fn table(reports: &[Report]) -> String {
    let rows = rows(reports);
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    let aligned = rows.iter().map(|row| {
        let cells: Vec<_> = row.iter().enumerate().map(|(column, cell)| format!("{cell:0$}", width(column))).collect();
        cells.join("  ").trim_end().to_owned()
    });
    // A server's message must not be able to drive the terminal.
    let failures = reports.iter().flat_map(Report::failures).map(|line| line.replace(char::is_control, " "));
    aligned.chain(failures).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use anyhow::anyhow;

    use super::*;

    /// One reply and two failures.
    fn judged(standard: Standard, targets: Option<Targets>) -> Report {
        let replies = vec![Ok(Trace::example()), Err(anyhow!("busy")), Err(anyhow!("busy"))];
        let outcome = Outcome { replies, elapsed: Duration::from_secs(2), interrupted: false };
        Report::new(&Workload::Standard(standard), &outcome, targets)
    }

    fn report(standard: Standard) -> Report {
        judged(standard, None)
    }

    #[test]
    fn a_failed_request_meets_no_target() {
        let targets = |percentile| Some(Targets { max_ttft: Some(1e6), percentile, ..Targets::default() });
        assert_eq!(judged(Standard::Batch, targets(33.0)).meets_targets, Some(true));
        assert_eq!(judged(Standard::Batch, targets(34.0)).meets_targets, Some(false));
    }

    #[test]
    fn numbers_keep_three_digits() {
        assert_eq!([0.0, 0.01234, 2.5, 10.0, 99.96, 1200.4].map(rounded), ["0", "0.0123", "2.5", "10", "100", "1200"]);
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
