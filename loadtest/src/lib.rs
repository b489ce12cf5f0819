//! A load generator for OpenAI-style and shardfleet gRPC servers.
//!
//! It knows a server only through its public API, so every server is measured the same way. It often shares cores
//! with the server, so all requests run on one task and a stream keeps nothing but arrival times.

mod args;
mod client;
mod conversations;
mod html;
mod numbers;
mod plan;
mod prompts;
mod report;
mod results;
mod resume;
mod sse;
mod targets;
mod trace;
mod workload;

use std::{fs, io::Write, path::Path, pin::pin};

use anyhow::{Context, bail, ensure};
use tokio::signal::unix::{SignalKind, signal};

pub use args::BenchArgs;
use client::Client;
use conversations::Fit;
use plan::{Plan, Session};
use prompts::{ImageShape, Input, Lengths, Message, Prompts, Request, Task};
use results::Results;
pub use resume::ResumingStream;

/// Measures each server in turn, and prints the figures: those so far, if Ctrl-C or an error ends it early.
pub async fn run(args: BenchArgs) -> anyhow::Result<()> {
    // Whatever can be wrong is found before the long part.
    let fit =
        Fit { context_tokens: args.custom.context_tokens.unwrap_or(4096), output_tokens: args.custom.output_tokens };
    let conversations = args.custom.conversations.as_deref().map(|path| conversations::read(path, fit)).transpose()?;
    let earlier = args.compare.iter().map(|path| results::read(path)).collect::<anyhow::Result<Vec<_>>>()?;
    args.html.as_deref().map(check_writable).transpose()?;
    let mut servers = Vec::new();
    for server in &args.url {
        let client = Client::connect(&server.url, args.client_options()).await?;
        let plan = args.plan(client.task)?;
        warm_up(&client, &args).await.with_context(|| format!("{} cannot serve a short request", server.url))?;
        servers.push((server, client, plan));
    }

    let mut interrupts = signal(SignalKind::interrupt())?;
    let mut interrupt = pin!(async { _ = interrupts.recv().await });
    let (seed, targets) = (args.seed.unwrap_or_else(|| rand::random::<u32>().into()), args.targets.given());
    let (mut all, mut verdict) = (Vec::new(), Ok(()));
    for (server, client, plan) in &servers {
        let prompts = Prompts::new(seed, conversations.as_deref().unwrap_or_default());
        let interrupt = interrupt.as_mut();
        let mut session = Session { name: &server.name, client, prompts, targets, interrupt, reports: Vec::new() };
        let followed = session.follow(plan).await;
        let results = Results::new(server, client, seed, targets, session.reports);
        let must_stop = results.workloads.iter().any(|report| report.interrupted);
        let outcome = followed.and_then(|()| judge(plan, &results));
        verdict = if must_stop { outcome } else { verdict.and(outcome) };
        all.push(results);
        if must_stop {
            break;
        }
    }
    all.extend(earlier.into_iter().flatten());

    let written = args.html.as_deref().map_or(Ok(()), |path| {
        fs::write(path, html::page(&all)?).with_context(|| format!("cannot write {}", path.display()))
    });
    writeln!(std::io::stdout(), "{}", if args.json { results::json(&all)? } else { results::text(&all) })?;
    written.and(verdict)
}

/// The first request pays for connecting and for whatever the server sets up lazily.
async fn warm_up(client: &Client, args: &BenchArgs) -> anyhow::Result<()> {
    let mut prompts = Prompts::new(rand::random(), &[]);
    match client.task {
        Task::Generate if args.custom.conversations.is_some() => {
            let input = Input::Chat(vec![Message { role: "user", content: prompts.words(16) }]);
            client.complete(&Request { input, output_tokens: 4 }, None).await.map(drop)
        }
        Task::Generate => client.complete(&prompts.request(16, 4), None).await.map(drop),
        Task::Image => {
            client.draw(&prompts.words(4), ImageShape { size: args.custom.image_size, steps: Some(1) }).await.map(drop)
        }
        task => client.encode(&prompts.texts(task, Lengths::exactly(16), 1)).await.map(drop),
    }
}

/// Leaves an old report as it is, and no empty file.
fn check_writable(path: &Path) -> anyhow::Result<()> {
    let is_new = path.symlink_metadata().is_err();
    let opened = fs::OpenOptions::new().create(true).append(true).open(path);
    opened.with_context(|| format!("cannot write --html {}", path.display()))?;
    Ok(if is_new { fs::remove_file(path) } else { Ok(()) }?)
}

/// Sweeps and searches overload a server on purpose, so there a failed request is a finding and not an error.
fn judge(plan: &Plan, results: &Results) -> anyhow::Result<()> {
    let Results { name, workloads, .. } = results;
    let (failed, requests) = workloads.iter().fold((0, 0), |sum, each| (sum.0 + each.failed, sum.1 + each.requests));
    if failed == requests || (failed > 0 && matches!(plan, Plan::Each(_))) {
        bail!("{failed} of {requests} requests failed");
    }
    match plan {
        Plan::Each(_) => {
            ensure!(workloads.iter().all(|report| report.meets_targets != Some(false)), "{name} missed the targets");
        }
        Plan::Search(_) => ensure!(results.highest_rate.is_some(), "{name} met the targets at no rate"),
        Plan::Sweep(..) => {}
    }
    Ok(())
}
