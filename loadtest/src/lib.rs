//! A load generator for OpenAI-style and shardfleet gRPC servers.
//!
//! It knows a server only through its public API, so every server is measured the same way. It often shares cores
//! with the server, so all requests run on one task and a stream keeps nothing but arrival times.

mod args;
mod client;
mod prompts;
mod report;
mod sse;
mod trace;
mod workload;

use std::io::Write;

use anyhow::{Context, bail};

pub use args::BenchArgs;
use client::Client;
use prompts::Prompts;
use report::Report;

/// Runs the chosen workloads and prints their figures. It is an error if any request failed.
pub async fn run(args: BenchArgs) -> anyhow::Result<()> {
    let client = Client::connect(&args).await?;
    let mut prompts = Prompts::new(args.seed);

    // The first request pays for connecting and for whatever the server sets up lazily.
    client
        .complete(&prompts.request(16, 4), None)
        .await
        .with_context(|| format!("{} cannot serve a short request", args.url))?;

    let mut reports = Vec::new();
    for workload in args.workloads() {
        reports.push(Report::new(&workload, &workload.run(&client, &mut prompts).await));
    }

    let text = if args.json {
        serde_json::to_string_pretty(&serde_json::json!({ "url": args.url, "workloads": reports }))?
    } else {
        report::table(&reports)
    };
    writeln!(std::io::stdout(), "{text}")?;

    let failed: usize = reports.iter().map(|report| report.failed).sum();
    if failed > 0 {
        bail!("{failed} of {} requests failed", reports.iter().map(|report| report.requests).sum::<usize>());
    }
    Ok(())
}
