//! Which workloads a server gets, when each depends on how the last went.

use std::{
    pin::Pin,
    time::{Duration, Instant},
};

use anyhow::bail;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::{
    client::Client,
    prompts::Prompts,
    report::Report,
    targets::{Search, Targets},
    workload::{Load, Outcome, Run, Shape, Workload},
};

pub const MAX_REQUESTS: u64 = 1_000_000;
/// The rates of a sweep that was given none, as shares of the server's capacity.
const SHARES: [f64; 8] = [0.1, 0.25, 0.4, 0.55, 0.7, 0.85, 1.0, 1.15];
/// Four times the clients must bring this much more throughput for the server not to count as full.
const GROWTH: f64 = 1.15;
const MAX_CLIENTS: usize = 1024;
const MIN_REQUESTS: usize = 8;

#[derive(Debug)]
pub enum Plan {
    Each(Vec<Workload>),
    Sweep(Series, Vec<f64>),
    Search(Series),
}

/// What the runs at several rates have in common.
#[derive(Clone, Copy, Debug)]
pub struct Series {
    pub shape: Shape,
    pub requests: Option<usize>,
    pub seconds: f64,
}

impl Series {
    fn at_rate(&self, rate: f64) -> Workload {
        let timed = ((rate * self.seconds).ceil() as usize).clamp(MIN_REQUESTS, MAX_REQUESTS as usize);
        let requests = self.requests.unwrap_or(timed);
        Workload::Rate(Load { requests, concurrency: requests, rate: Some(rate), shape: self.shape })
    }

    /// Lasts about a fifth as long as a rate's run, if `expected` requests a second is right.
    fn with_clients(&self, concurrency: usize, expected: f64) -> Workload {
        let timed = self.requests.unwrap_or((expected * self.seconds / 5.0) as usize).min(MAX_REQUESTS as usize);
        let requests = timed.max(2 * concurrency).max(MIN_REQUESTS);
        Workload::Clients(Load { requests, concurrency, rate: None, shape: self.shape })
    }
}

/// The runs of one server. Their reports outlive an error.
pub struct Session<'a> {
    pub name: &'a str,
    pub client: &'a Client,
    pub prompts: Prompts<'a>,
    pub targets: Option<Targets>,
    pub interrupt: Pin<&'a mut dyn Future<Output = ()>>,
    pub reports: Vec<Report>,
}

impl Session<'_> {
    pub async fn follow(&mut self, plan: &Plan) -> anyhow::Result<()> {
        match plan {
            Plan::Each(workloads) => {
                for &workload in workloads {
                    self.run(workload).await?;
                }
            }
            Plan::Sweep(series, rates) => {
                let mut rates = rates.clone();
                if rates.is_empty() {
                    let alone = self.run(series.with_clients(1, 0.0)).await?.requests_per_second;
                    let capacity = self.capacity(series, alone).await?;
                    rates.extend(SHARES.map(|share| share * capacity));
                }
                for rate in rates {
                    self.run(series.at_rate(rate)).await?;
                }
            }
            Plan::Search(series) => {
                let alone = self.run(series.with_clients(1, 0.0)).await?;
                if alone.meets_targets != Some(true) {
                    return Ok(());
                }
                let alone = alone.requests_per_second;
                let mut search = Search::up_to(self.capacity(series, alone).await?);
                while let Some(rate) = search.next_rate() {
                    search.record(rate, self.run(series.at_rate(rate)).await?.meets_targets == Some(true));
                }
            }
        }
        Ok(())
    }

    /// The most requests a second that clients get who each wait for their reply. One client gets `alone`.
    async fn capacity(&mut self, series: &Series, alone: f64) -> anyhow::Result<f64> {
        if alone == 0.0 {
            bail!("{} failed every request of this load", self.name);
        }
        let (mut best, mut clients) = (alone, 4);
        while clients <= MAX_CLIENTS {
            let report = self.run(series.with_clients(clients, best)).await?;
            let is_full = report.failed > 0 || report.requests_per_second < best * GROWTH;
            best = best.max(report.requests_per_second);
            if is_full {
                break;
            }
            clients *= 4;
        }
        Ok(best)
    }

    async fn run(&mut self, workload: Workload) -> anyhow::Result<&Report> {
        let title = format!("{}, {}", self.name, workload.name());
        let run = Run::new(self.client, progress_bar(title.clone(), workload.requests())?);
        let start = Instant::now();
        let interrupted = tokio::select! {
            () = workload.run(&run, &mut self.prompts) => false,
            () = self.interrupt.as_mut() => true,
        };
        let outcome = Outcome { elapsed: start.elapsed(), replies: run.finish(), interrupted };
        let report = Report::new(&workload, &outcome, self.targets);
        if workload.is_of_a_series() {
            eprintln!("{title}: {}", report.summary());
        }
        self.reports.push(report);
        if interrupted {
            bail!("interrupted: the figures cover only the requests that had ended");
        }
        Ok(&self.reports[self.reports.len() - 1])
    }
}

/// Drawn only on a terminal.
fn progress_bar(title: String, requests: usize) -> anyhow::Result<ProgressBar> {
    let style = ProgressStyle::with_template("{prefix} {wide_bar} {pos}/{len} {elapsed} {msg}")?;
    let bar = ProgressBar::new(requests as u64).with_style(style).with_prefix(title);
    if !bar.is_hidden() {
        bar.enable_steady_tick(Duration::from_millis(500));
    }
    Ok(bar.with_finish(ProgressFinish::AndClear))
}
