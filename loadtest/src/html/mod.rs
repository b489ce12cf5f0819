//! The report as one page, with no script and nothing to fetch.

mod plot;

use plot::{Line, Plot};

use crate::{
    numbers::rounded,
    report::{self, Kind, Percentiles, Report},
    results::Results,
    targets::Targets,
};

/// A time that is plotted: its title, where a report has it, and its target.
type Time = (&'static str, fn(&Report) -> Option<Percentiles>, fn(Targets) -> Option<f64>);

const TIMES: [Time; 3] = [
    ("Time to the first token", |report| report.time_to_first_token_ms, |targets| targets.max_ttft),
    ("Time for each later token", |report| report.time_per_token_ms, |targets| targets.max_tpot),
    ("Time for a whole request", |report| report.latency_ms, |targets| targets.max_latency),
];
const OFFERED: &str = "requests offered a second";

pub fn page(all: &[Results]) -> anyhow::Result<String> {
    let cards: String = all.iter().enumerate().map(|(index, results)| card(index, results)).collect();
    let tables: String = all.iter().enumerate().map(|(index, results)| table(index, results)).collect();
    let (style, by_rate, by_workload) = (include_str!("style.css"), by_rate(all)?, by_workload(all)?);
    let targets = all[0].targets.map(|targets| format!("Targets: {}. ", targets.describe())).unwrap_or_default();
    Ok(format!(
        r#"<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Load report</title><style>{style}</style></head>
<body><h1>Load report</h1><p class="note">{targets}Measured by <code>shardfleet bench</code>, with seed {seed}.</p>
<div class="grid">{cards}</div>{by_rate}{by_workload}<h2>Every run</h2>{tables}</body></html>
"#,
        seed = all[0].seed
    ))
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

fn label(index: usize, results: &Results) -> String {
    format!(
        r#"<span class="key"><i style="background:{}"></i>{}</span>"#,
        plot::css_colour(index),
        escape(&results.name)
    )
}

fn card(index: usize, results: &Results) -> String {
    let peak = |of: fn(&Report) -> Option<f64>| results.workloads.iter().filter_map(of).reduce(f64::max).map(rounded);
    let total = |of: fn(&Report) -> usize| results.workloads.iter().map(of).sum::<usize>();
    let highest = results.searched_targets().map(|_| results.highest_rate.map_or("none".into(), rounded));
    let figures = [
        (highest, "req/s within targets".to_owned()),
        match (peak(|report| report.texts_per_second), peak(|report| report.images_per_minute)) {
            (Some(texts), _) => (Some(texts), "peak texts/s".into()),
            (_, Some(images)) => (Some(images), "peak images/min".into()),
            (None, None) => (peak(|report| Some(report.output_tokens_per_second)), "peak output tokens/s".into()),
        },
        (Some(total(|report| report.failed).to_string()), format!("of {} failed", total(|report| report.requests))),
    ];
    let figures: String =
        figures.into_iter().filter_map(|(value, what)| Some(format!("<div><b>{}</b>{what}</div>", value?))).collect();
    let place = escape(&results.model.iter().chain([&results.url]).cloned().collect::<Vec<_>>().join(" at "));
    let label = label(index, results);
    format!(
        r#"<section class="card"><h3>{label}</h3><p class="note">{place}</p><div class="figures">{figures}</div></section>"#
    )
}

fn heading(title: &str, note: Option<&str>, all: &[Results], keys: &str) -> String {
    let servers: String = all.iter().enumerate().map(|(index, results)| label(index, results)).collect();
    let note = note.map(|note| format!(" <small>{}</small>", escape(note))).unwrap_or_default();
    format!(r#"<h2>{}{note}</h2><p class="legend">{servers}{keys}</p>"#, escape(title))
}

fn target_key(all: &[Results]) -> &'static str {
    if all[0].targets.is_some() { r#"<span class="key"><u class="target"></u>target</span>"# } else { "" }
}

fn by_rate(all: &[Results]) -> anyhow::Result<String> {
    let Some(first) = all.iter().flat_map(|results| results.of_kind(Kind::Rate)).next() else {
        return Ok(String::new());
    };
    let lines = |dashed: bool, point: &dyn Fn(&Report) -> Option<(f64, f64)>| -> Vec<Line> {
        let points = |results: &Results| results.of_kind(Kind::Rate).filter_map(point).collect();
        all.iter().enumerate().map(|(server, results)| Line { server, dashed, points: points(results) }).collect()
    };
    let (targets, unit) = (all[0].targets, first.figure.unit.as_str());
    let throughput = lines(false, &|report| report.rate.zip(report.figure.value));
    let mut plots = vec![Plot::new("Throughput", unit, OFFERED, throughput)];
    for (title, time, target) in TIMES {
        let mut both = lines(false, &|report| report.rate.zip(time(report).map(|time| time.p50)));
        both.extend(lines(true, &|report| report.rate.zip(time(report).map(|time| time.p99))));
        plots.push(Plot { target: targets.and_then(target), ..Plot::of_times(title, OFFERED, both) });
    }
    let cost = lines(false, &|report| report.figure.value.zip(report.latency_ms.map(|time| time.p50)));
    plots.push(Plot::of_times("Median latency by throughput", unit, cost));
    plots.push(match targets {
        Some(targets) => {
            let within = lines(false, &|report| report.rate.zip(report.percent_within_targets));
            Plot { target: Some(targets.percentile), ..Plot::new("Requests within the targets", "%", OFFERED, within) }
        }
        None => {
            let served = lines(false, &|report| report.rate.zip(Some(report.requests_per_second)));
            Plot::new("Requests served", "a second", OFFERED, served)
        }
    });
    let keys =
        r#"<span class="key"><u></u>median</span><span class="key"><u class="dashed"></u>99th percentile</span>"#;
    let heading = heading("By request rate", first.shape.as_deref(), all, &format!("{keys}{}", target_key(all)));
    Ok(format!(r#"{heading}<div class="grid">{}</div>"#, plot::draw_all(&plots)?))
}

fn by_workload(all: &[Results]) -> anyhow::Result<String> {
    let (mut html, mut done) = (String::new(), Vec::new());
    for first in all.iter().flat_map(|results| results.of_kind(Kind::Workload)) {
        // Custom loads of other runs may share the name and nothing else.
        let identity = (&first.name, &first.shape);
        if done.contains(&identity) {
            continue;
        }
        done.push(identity);
        let of_server = |(server, results)| {
            Some((server, Results::of_kind(results, Kind::Workload).find(|r| (&r.name, &r.shape) == identity)?))
        };
        let reports: Vec<(usize, &Report)> = all.iter().enumerate().filter_map(of_server).collect();
        let plots = TIMES.map(|(title, time, target)| {
            let line = |&(server, report): &(usize, &Report)| {
                let Percentiles { p50, p90, p99, max } = time(report)?;
                Some(Line { server, dashed: false, points: vec![(0.0, p50), (1.0, p90), (2.0, p99), (3.0, max)] })
            };
            let plot = Plot::of_times(title, "percentile of requests", reports.iter().filter_map(line).collect());
            Plot { x_names: &["50", "90", "99", "100"], target: all[0].targets.and_then(target), ..plot }
        });
        html += &heading(&format!("Workload: {}", first.name), first.shape.as_deref(), all, target_key(all));
        html += &bars(all, &reports);
        // One request has no spread to show.
        if first.requests > 1 {
            html += &format!(r#"<div class="grid">{}</div>"#, plot::draw_all(&plots)?);
        }
    }
    Ok(html)
}

fn bars(all: &[Results], reports: &[(usize, &Report)]) -> String {
    let longest = reports.iter().filter_map(|(_, report)| report.figure.value).fold(f64::MIN_POSITIVE, f64::max);
    let bar = |&(server, report): &(usize, &Report)| {
        let (name, value) = (escape(&all[server].name), report.figure.value.map_or("-".into(), rounded));
        let (width, colour) = (100.0 * report.figure.value.unwrap_or(0.0) / longest, plot::css_colour(server));
        format!(
            r#"<span>{name}</span><span><i style="width:{width:.1}%;background:{colour}"></i></span><b>{value}</b>"#
        )
    };
    let figure = &reports[0].1.figure;
    let (unit, better) = (escape(&figure.unit), if figure.higher_is_better { "higher" } else { "lower" });
    let bars: String = reports.iter().map(bar).collect();
    format!(
        r#"<section class="card"><h3>{unit} <small>{better} is better</small></h3><div class="bars">{bars}</div></section>"#
    )
}

fn table(index: usize, results: &Results) -> String {
    let row = |(number, cells): (usize, Vec<String>)| {
        let tag = if number == 0 { "th" } else { "td" };
        let cell = |text: &String| {
            let class = if text.starts_with("missed:") { r#" class="bad""# } else { "" };
            format!("<{tag}{class}>{}</{tag}>", escape(text))
        };
        format!("<tr>{}</tr>", cells.iter().map(cell).collect::<String>())
    };
    let rows: String = report::rows(&results.workloads).into_iter().enumerate().map(row).collect();
    let failures = results.workloads.iter().flat_map(Report::failures);
    let failures: String = failures.map(|line| format!(r#"<p class="bad">{}</p>"#, escape(&line))).collect();
    let label = label(index, results);
    format!(
        r#"<section class="card"><h3>{label}</h3><div class="scroll" tabindex="0"><table>{rows}</table></div>{failures}</section>"#
    )
}
