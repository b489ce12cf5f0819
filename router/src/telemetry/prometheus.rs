//! `/metrics`, in Prometheus's text format. Gateways ask twenty times a second, so it is written straight into one string.

use std::fmt::Write;

use super::{
    aliases,
    histogram::Buckets,
    sink::{Kind, Labels, Sink},
    snapshot::Snapshot,
};

pub(crate) fn prometheus_text(snapshot: &Snapshot) -> String {
    let mut text = Text { out: String::with_capacity(120 << 10), ..Text::default() };
    snapshot.write(&mut text);
    aliases::write_vllm(snapshot, &mut text);
    aliases::write_tgi(snapshot, &mut text);
    text.out
}

#[derive(Default)]
struct Text {
    out: String,
    name: &'static str,
    /// Those of the sample being written, without braces.
    labels: String,
}

impl Text {
    fn set_labels(&mut self, labels: Labels) {
        self.labels.clear();
        for (key, value) in labels {
            self.labels.extend([if self.labels.is_empty() { "" } else { "," }, key, "=\""]);
            for character in value.chars() {
                match character {
                    '\n' => self.labels.push_str("\\n"),
                    '\\' | '"' => self.labels.extend(['\\', character]),
                    _ => self.labels.push(character),
                }
            }
            self.labels.push('"');
        }
    }

    fn sample(&mut self, suffix: &str, value: f64) {
        let (open, close) = if self.labels.is_empty() { ("", " ") } else { ("{", "} ") };
        self.out.extend([self.name, suffix, open, &self.labels, close]);
        _ = writeln!(self.out, "{value}");
    }
}

impl Sink for Text {
    fn family(&mut self, name: &'static str, kind: Kind, help: &'static str) {
        let kind = match kind {
            Kind::Gauge => "gauge",
            Kind::Counter => "counter",
            Kind::Histogram => "histogram",
        };
        self.name = name;
        self.out.extend(["# HELP ", name, " ", help, "\n# TYPE ", name, " ", kind, "\n"]);
    }

    fn number(&mut self, labels: Labels, value: f64) {
        self.set_labels(labels);
        self.sample("", value);
    }

    fn histogram(&mut self, labels: Labels, buckets: Buckets) {
        self.set_labels(labels);
        let (mut total, comma) = (0, if labels.is_empty() { "" } else { "," });
        let start = [self.name, "_bucket{", &self.labels, comma, "le=\""].concat();
        for (bound, count) in buckets.bounds.iter().map(|(_, bound)| *bound).chain(["+Inf"]).zip(buckets.counts) {
            total += count;
            self.out.extend([&start, bound, "\"} "]);
            _ = writeln!(self.out, "{total}");
        }
        self.sample("_sum", buckets.sum);
        self.sample("_count", total as f64);
    }
}
