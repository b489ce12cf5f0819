//! What is sent and when.

use std::{cell::RefCell, time::Duration};

use futures_util::{
    StreamExt,
    future::{join, join_all},
    stream,
};
use indicatif::ProgressBar;
use tokio::{sync::oneshot, time::Instant};

use crate::{
    client::Client,
    conversations::{Conversation, Turn},
    numbers::rounded,
    prompts::{ImageShape, Input, Lengths, Message, Prompts, Request, Texts},
    trace::Trace,
};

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

/// What each request holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shape {
    Completion { input: Lengths, output_tokens: usize },
    Conversations,
    Texts { lengths: Lengths, count: usize },
    Images { words: Lengths, shape: ImageShape },
}

/// Requests of one shape. Each turn of a conversation counts as a request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Load {
    pub requests: usize,
    pub concurrency: usize,
    /// Poisson arrivals a second. Without it, a request starts as soon as there is room.
    pub rate: Option<f64>,
    pub shape: Shape,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Workload {
    Standard(Standard),
    Custom(Load),
    /// A step of a sweep or a search.
    Rate(Load),
    /// A step towards the server's capacity.
    Clients(Load),
}

/// How each request of a workload went.
pub struct Outcome {
    pub replies: Vec<anyhow::Result<Trace>>,
    pub elapsed: Duration,
    pub interrupted: bool,
}

impl std::fmt::Display for Shape {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Completion { input, output_tokens } => write!(f, "{input} tokens in and {output_tokens} out"),
            Self::Conversations => f.write_str("replayed conversations"),
            Self::Texts { lengths, count } => write!(f, "texts of {lengths} tokens, {count} a request"),
            Self::Images { shape, .. } => shape.fmt(f),
        }
    }
}

impl Workload {
    pub fn name(&self) -> String {
        match self {
            Self::Standard(standard) => format!("{standard:?}").to_lowercase(),
            Self::Custom(_) => "custom".into(),
            Self::Rate(load) => format!("{} req/s", rounded(load.rate.unwrap_or_default())),
            Self::Clients(Load { concurrency: 1, .. }) => "1 client".into(),
            Self::Clients(load) => format!("{} clients", load.concurrency),
        }
    }

    pub fn is_of_a_series(&self) -> bool {
        matches!(self, Self::Rate(_) | Self::Clients(_))
    }

    /// `None` for the standard workloads that have a script of their own.
    pub fn load(&self) -> Option<Load> {
        let closed = |requests, concurrency, input_tokens, output_tokens| {
            let shape = Shape::Completion { input: Lengths::exactly(input_tokens), output_tokens };
            Some(Load { requests, concurrency, rate: None, shape })
        };
        match *self {
            Self::Standard(Standard::Single) => closed(1, 1, 32, 128),
            Self::Standard(Standard::Prefill) => closed(1, 1, 1024, 1),
            Self::Standard(Standard::Batch) => closed(32, 16, 128, 64),
            Self::Standard(Standard::Shared | Standard::Stall) => None,
            Self::Custom(load) | Self::Rate(load) | Self::Clients(load) => Some(load),
        }
    }

    pub fn requests(&self) -> usize {
        match (self, self.load()) {
            (_, Some(load)) => load.requests,
            (Self::Standard(Standard::Shared), None) => SHARED_WAVES * SHARED_WAVE,
            (_, None) => STALL_STREAMS + 1,
        }
    }

    pub async fn run(&self, run: &Run<'_>, prompts: &mut Prompts<'_>) {
        match (self, self.load()) {
            (_, Some(load)) => steady(run, prompts, load).await,
            (Self::Standard(Standard::Shared), None) => shared(run, prompts).await,
            (_, None) => stall(run, prompts).await,
        }
    }
}

const SHARED_WAVES: usize = 2;
const SHARED_WAVE: usize = 8;
const STALL_STREAMS: usize = 4;

/// Sends requests and keeps each result as it comes, so that an interrupted workload still has them.
pub struct Run<'a> {
    client: &'a Client,
    progress: ProgressBar,
    replies: RefCell<Vec<anyhow::Result<Trace>>>,
}

impl<'a> Run<'a> {
    pub fn new(client: &'a Client, progress: ProgressBar) -> Self {
        Self { client, progress, replies: RefCell::default() }
    }

    pub fn finish(self) -> Vec<anyhow::Result<Trace>> {
        self.replies.into_inner()
    }

    fn keep(&self, reply: anyhow::Result<Trace>) {
        if reply.is_err() && self.progress.message().is_empty() {
            self.progress.set_message("with failures");
        }
        self.progress.inc(1);
        self.replies.borrow_mut().push(reply);
    }

    /// `None` if it failed.
    async fn complete(&self, request: &Request, on_first_token: Option<oneshot::Sender<()>>) -> Option<String> {
        let (trace, text) = match self.client.complete(request, on_first_token).await {
            Ok((trace, text)) => (Ok(trace), Some(text)),
            Err(error) => (Err(error), None),
        };
        self.keep(trace);
        text
    }

    /// Each turn quotes the server's own replies, as a chat application's would. A failure ends the conversation.
    async fn converse(&self, system: Option<&str>, mut tag: String, turns: &[Turn]) {
        let mut messages = Vec::from_iter(system.map(|text| Message { role: "system", content: text.to_owned() }));
        for turn in turns {
            messages.push(Message { role: "user", content: std::mem::take(&mut tag) + &turn.question });
            let request = Request { input: Input::Chat(messages.clone()), output_tokens: turn.reply_tokens };
            let Some(content) = self.complete(&request, None).await else { return };
            messages.push(Message { role: "assistant", content });
        }
    }
}

/// What one client does before it makes room for another.
enum Job<'a> {
    Complete(Request),
    Encode(Texts),
    Draw(String, ImageShape),
    Converse { conversation: &'a Conversation, tag: String, turns: usize },
}

async fn steady(run: &Run<'_>, prompts: &mut Prompts<'_>, load: Load) {
    // Arrivals follow a timetable, so a slow server does not slow them.
    let timetable = load.rate.map(|rate| prompts.timetable(load.requests, rate)).unwrap_or_default();
    let (start, mut planned) = (Instant::now(), 0);
    let jobs = std::iter::from_fn(|| {
        let left = Some(load.requests - planned).filter(|&left| left > 0)?;
        let due = timetable.get(planned).map(|&after| start + after);
        let job = match load.shape {
            Shape::Completion { input, output_tokens } => {
                let input_tokens = prompts.length(input);
                Job::Complete(prompts.request(input_tokens, output_tokens))
            }
            Shape::Texts { lengths, count } => Job::Encode(prompts.texts(run.client.task, lengths, count)),
            Shape::Images { words, shape } => {
                let count = prompts.length(words);
                Job::Draw(prompts.words(count), shape)
            }
            Shape::Conversations => {
                let (conversation, tag) = prompts.conversation();
                Job::Converse { conversation, tag, turns: conversation.turns.len().min(left) }
            }
        };
        planned += if let Job::Converse { turns, .. } = job { turns } else { 1 };
        Some((due, job))
    });
    let arrivals = stream::iter(jobs).then(|(due, job)| async move {
        if let Some(due) = due {
            tokio::time::sleep_until(due).await;
        }
        job
    });
    let work = |job| async move {
        match job {
            Job::Complete(request) => drop(run.complete(&request, None).await),
            Job::Encode(texts) => run.keep(run.client.encode(&texts).await),
            Job::Draw(prompt, shape) => run.keep(run.client.draw(&prompt, shape).await),
            Job::Converse { conversation, tag, turns } => {
                run.converse(conversation.system.as_deref(), tag, &conversation.turns[..turns]).await;
            }
        }
    };
    arrivals.for_each_concurrent(load.concurrency, work).await;
}

async fn shared(run: &Run<'_>, prompts: &mut Prompts<'_>) {
    let prefix = prompts.words(768);
    for _ in 0..SHARED_WAVES {
        let request = |_| Request { input: Input::Words(prefix.clone() + &prompts.words(32)), output_tokens: 32 };
        let requests: Vec<_> = (0..SHARED_WAVE).map(request).collect();
        join_all(requests.iter().map(|request| run.complete(request, None))).await;
    }
}

async fn stall(run: &Run<'_>, prompts: &mut Prompts<'_>) {
    // The streams outlast the long prompt even if the server takes it 16 tokens a step.
    let requests: Vec<_> = (0..STALL_STREAMS).map(|_| prompts.request(32, 160)).collect();
    let long = prompts.request(2000, 1);
    let (senders, first_tokens): (Vec<_>, Vec<_>) = requests.iter().map(|_| oneshot::channel()).unzip();
    let streams = join_all(requests.iter().zip(senders).map(|(request, sender)| run.complete(request, Some(sender))));
    let intruder = async {
        join_all(first_tokens).await;
        run.complete(&long, None).await
    };
    join(streams, intruder).await;
}
