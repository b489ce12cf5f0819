//! What is sent and when.

use std::time::{Duration, Instant};

use futures_util::{
    StreamExt,
    future::{join, join_all},
    stream,
};
use tokio::sync::oneshot;

use crate::{client::Client, prompts::Prompts, trace::Trace};

/// The workloads that servers are compared on.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Standard {
    /// One request, 32 tokens in and 128 out
    Single,
    /// One request, 1024 tokens in and 1 out
    Prefill,
    /// 32 requests from 16 clients, 128 tokens in and 64 out
    Batch,
    /// Two waves of 8 requests with 768 tokens in common, 32 of their own and 32 out
    Shared,
    /// Four running streams, then one prompt of 2000 tokens
    Stall,
}

/// Requests of one size.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Load {
    pub requests: usize,
    pub concurrency: usize,
    /// Poisson arrivals a second. Without it, a request starts as soon as there is room.
    pub rate: Option<f64>,
    pub input_tokens: usize,
    pub output_tokens: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Workload {
    Standard(Standard),
    Custom(Load),
}

/// How each request of a workload went.
pub struct Outcome {
    pub replies: Vec<anyhow::Result<Trace>>,
    pub elapsed: Duration,
}

impl Workload {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Standard(Standard::Single) => "single",
            Self::Standard(Standard::Prefill) => "prefill",
            Self::Standard(Standard::Batch) => "batch",
            Self::Standard(Standard::Shared) => "shared",
            Self::Standard(Standard::Stall) => "stall",
            Self::Custom(_) => "custom",
        }
    }

    pub async fn run(&self, client: &Client, prompts: &mut Prompts) -> Outcome {
        let closed = |requests, concurrency, input_tokens, output_tokens| Load {
            requests,
            concurrency,
            rate: None,
            input_tokens,
            output_tokens,
        };
        let start = Instant::now();
        let replies = match *self {
            Self::Standard(Standard::Single) => steady(client, prompts, closed(1, 1, 32, 128)).await,
            Self::Standard(Standard::Prefill) => steady(client, prompts, closed(1, 1, 1024, 1)).await,
            Self::Standard(Standard::Batch) => steady(client, prompts, closed(32, 16, 128, 64)).await,
            Self::Standard(Standard::Shared) => shared(client, prompts).await,
            Self::Standard(Standard::Stall) => stall(client, prompts).await,
            Self::Custom(load) => steady(client, prompts, load).await,
        };
        Outcome { replies, elapsed: start.elapsed() }
    }
}

async fn steady(client: &Client, prompts: &mut Prompts, load: Load) -> Vec<anyhow::Result<Trace>> {
    // Arrivals follow a timetable, so a slow server does not slow them.
    let mut due = tokio::time::Instant::now();
    let timetable = (0..load.requests).map(|_| {
        let arrival = load.rate.map(|rate| {
            let next = due + prompts.interval(rate);
            std::mem::replace(&mut due, next)
        });
        (arrival, prompts.request(load.input_tokens, load.output_tokens))
    });
    stream::iter(timetable)
        .then(|(arrival, request)| async move {
            if let Some(arrival) = arrival {
                tokio::time::sleep_until(arrival).await;
            }
            request
        })
        .map(|request| async move { client.complete(&request, None).await })
        .buffer_unordered(load.concurrency)
        .collect()
        .await
}

async fn shared(client: &Client, prompts: &mut Prompts) -> Vec<anyhow::Result<Trace>> {
    let prefix = prompts.request(768, 32);
    let mut replies = Vec::new();
    for _wave in 0..2 {
        let requests: Vec<_> = (0..8).map(|_| prompts.extend(&prefix, 32)).collect();
        replies.extend(join_all(requests.iter().map(|request| client.complete(request, None))).await);
    }
    replies
}

async fn stall(client: &Client, prompts: &mut Prompts) -> Vec<anyhow::Result<Trace>> {
    // The streams outlast the long prompt even if the server takes it 16 tokens a step.
    let requests: Vec<_> = (0..4).map(|_| prompts.request(32, 160)).collect();
    let long = prompts.request(2000, 1);
    let (senders, first_tokens): (Vec<_>, Vec<_>) = requests.iter().map(|_| oneshot::channel()).unzip();
    let streams =
        join_all(requests.iter().zip(senders).map(|(request, sender)| client.complete(request, Some(sender))));
    let intruder = async {
        join_all(first_tokens).await;
        client.complete(&long, None).await
    };
    let (mut replies, last) = join(streams, intruder).await;
    replies.push(last);
    replies
}
