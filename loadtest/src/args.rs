//! The command line of `shardfleet bench`.

use std::{path::PathBuf, time::Duration};

use anyhow::ensure;
use clap::{ValueEnum, builder::RangedU64ValueParser};

use crate::{
    client::ClientOptions,
    numbers::positive,
    plan::{MAX_REQUESTS, Plan, Series},
    prompts::{ImageShape, Lengths, Task},
    targets::Targets,
    workload::{Load, Shape, Standard, Workload},
};

const MAX_TOKENS: u64 = 1 << 24;

/// Options of the load generator.
#[derive(Clone, Debug, clap::Args)]
pub struct BenchArgs {
    /// The server's base URL; repeat it to measure several in turn, and put NAME= before it to label one
    #[arg(long, default_value = "http://127.0.0.1:3000", value_parser = server)]
    pub url: Vec<Server>,
    /// Use shardfleet's gRPC API instead of /v1/completions
    #[arg(long)]
    pub grpc: bool,
    /// Count a broken stream as failed, instead of asking shardfleet for the rest of it
    #[arg(long)]
    pub no_resume: bool,
    /// The served model name [default: the server's first, or its first that does --task]
    #[arg(long)]
    pub model: Option<String>,
    /// What the model does [default: its `task` in /v1/models, or generate]
    #[arg(long)]
    pub task: Option<Task>,
    /// Sent as a bearer token
    #[arg(long, env = "API_KEY", hide_env_values = true, value_name = "KEY")]
    pub api_key: Option<String>,
    /// Standard workloads to run, comma-separated [default: all, unless a custom load is given]
    #[arg(long, value_delimiter = ',', conflicts_with_all = ["custom", "series"])]
    workload: Vec<Standard>,
    /// Seconds that one request may take
    #[arg(long, default_value_t = 600, value_parser = clap::value_parser!(u64).range(1..=86_400), value_name = "SECONDS")]
    pub timeout: u64,
    /// Repeats the prompts and arrivals of another run, which the server may then have cached [default: random]
    #[arg(long)]
    pub seed: Option<u64>,
    /// Print JSON instead of a table
    #[arg(long)]
    pub json: bool,
    /// Also write a report with plots, as one page that needs no network
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    /// The saved --json of an earlier run, to show beside this one; may be repeated
    #[arg(long, value_name = "FILE")]
    pub compare: Vec<PathBuf>,
    #[command(flatten)]
    pub custom: CustomArgs,
    #[command(flatten)]
    series: SeriesArgs,
    #[command(flatten)]
    pub targets: Targets,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Server {
    pub name: String,
    pub url: String,
}

#[derive(Clone, Debug, Default, PartialEq, clap::Args)]
#[group(id = "custom", multiple = true)]
#[command(next_help_heading = "Custom load")]
pub struct CustomArgs {
    /// Requests in all, or at each rate [default: 32 or two for each client; 1024 for an encoder; 8 for images]
    #[arg(long, value_parser = count(MAX_REQUESTS), value_name = "N")]
    requests: Option<usize>,
    /// The most requests open at once [default: 1; 32 for an encoder; no limit with --rate]
    #[arg(long, value_parser = count(MAX_REQUESTS), conflicts_with = "series", value_name = "N")]
    concurrency: Option<usize>,
    /// Mean requests a second, arriving as a Poisson process
    #[arg(long, value_parser = positive, conflicts_with = "series")]
    rate: Option<f64>,
    /// Tokens in each prompt or text: a number, or a range such as 8-256 [default: 128; 8-256 for an encoder; 32 for images]
    #[arg(long, value_parser = lengths, value_name = "TOKENS")]
    input_tokens: Option<Lengths>,
    /// Tokens in each reply [default: 64, or about as many as the reply in --conversations]
    #[arg(long, value_parser = count(MAX_TOKENS), value_name = "TOKENS")]
    pub output_tokens: Option<usize>,
    /// Texts in each request to an encoder [default: 1]
    #[arg(long, value_parser = count(4096), conflicts_with_all = ["output_tokens", "conversations"], value_name = "N")]
    texts_per_request: Option<usize>,
    /// The width and height of each image, such as 1024x1024 [default: the server's]
    #[arg(long, value_parser = size, value_name = "WxH")]
    pub image_size: Option<(u32, u32)>,
    /// Denoising steps for each image [default: the server's]
    #[arg(long, value_parser = count(1000), value_name = "N")]
    image_steps: Option<usize>,
    /// Replay the multi-turn chats of a ShareGPT-shaped file, in JSON or JSON Lines
    #[arg(long, conflicts_with = "input_tokens", value_name = "FILE")]
    pub conversations: Option<PathBuf>,
    /// End each conversation before it outgrows about this many tokens [default: 4096]
    #[arg(long, value_parser = count(MAX_TOKENS), requires = "conversations", value_name = "TOKENS")]
    pub context_tokens: Option<usize>,
}

#[derive(Clone, Debug, clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Several rates", group(clap::ArgGroup::new("series").args(["sweep", "search"])))]
struct SeriesArgs {
    /// Run each of these request rates; with none, eight rates up to a little beyond the server's capacity
    #[arg(long, num_args = 0..=1, value_delimiter = ',', value_parser = positive, value_name = "RATE,...")]
    sweep: Option<Vec<f64>>,
    /// Find the highest request rate that meets the latency targets
    #[arg(long, requires = "target")]
    search: bool,
    /// How long requests arrive at each rate [default: 30]
    #[arg(long, value_parser = positive, requires = "series", conflicts_with = "requests", value_name = "SECONDS")]
    duration: Option<f64>,
}

fn count(max: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=max)
}

fn lengths(text: &str) -> Result<Lengths, String> {
    let (least, most) = text.split_once('-').unwrap_or((text, text));
    let number = |text: &str| text.trim().parse().ok().filter(|count| (1..=MAX_TOKENS as usize).contains(count));
    let lengths = number(least).zip(number(most)).map(|(least, most)| Lengths { least, most });
    let advice = || format!("give a number from 1 to {MAX_TOKENS}, or a rising range such as 8-256");
    lengths.filter(|lengths| lengths.least <= lengths.most).ok_or_else(advice)
}

fn size(text: &str) -> Result<(u32, u32), &'static str> {
    let (width, height) = text.split_once(['x', '*']).unwrap_or((text, text));
    width.parse().ok().zip(height.parse().ok()).ok_or("give a width and a height, such as 1024x1024")
}

fn server(text: &str) -> Result<Server, &'static str> {
    let (name, url) = text.split_once('=').filter(|(name, _)| !name.contains("://")).unwrap_or(("", text));
    let address = url.strip_prefix("http://").or_else(|| url.strip_prefix("https://"));
    let address = address.ok_or("a URL must start with http:// or https://")?;
    if address.split('/').next().is_some_and(|authority| authority.contains('@')) {
        return Err("a password in the URL would end up in the report: use --api-key");
    }
    // OpenAI clients are given a URL that ends in `/v1`, so people pass that here too.
    let base = |text: &str| text.trim_end_matches('/').trim_end_matches("/v1").to_owned();
    Ok(Server { name: if name.is_empty() { base(address) } else { name.to_owned() }, url: base(url) })
}

impl BenchArgs {
    pub(crate) fn client_options(&self) -> ClientOptions {
        ClientOptions {
            grpc: self.grpc,
            resume: !self.no_resume,
            model: self.model.clone(),
            task: self.task,
            api_key: self.api_key.clone(),
            timeout: Duration::from_secs(self.timeout),
        }
    }

    pub(crate) fn plan(&self, task: Task) -> anyhow::Result<Plan> {
        let (load, generates) = (self.custom.load(task), task == Task::Generate);
        if !generates {
            let kind = if task == Task::Image { "makes images" } else { "is an encoder" };
            let for_generation = [
                ("--workload", !self.workload.is_empty()),
                ("--output-tokens", self.custom.output_tokens.is_some()),
                ("--conversations", self.custom.conversations.is_some()),
                ("--max-ttft", self.targets.max_ttft.is_some()),
                ("--max-tpot", self.targets.max_tpot.is_some()),
                ("--grpc", self.grpc),
            ];
            for (flag, is_given) in for_generation {
                ensure!(!is_given, "{flag} is for language models, and this one {kind}: leave it out");
            }
        }
        if task != Task::Image {
            let advice = "--image-size and --image-steps are for images: name such a model with --model, or give --task image, without --grpc";
            ensure!(self.custom.image_size.is_none() && self.custom.image_steps.is_none(), advice);
        }
        if generates || task == Task::Image {
            let advice = "--texts-per-request is for encoders: name one with --model, or give --task";
            ensure!(self.custom.texts_per_request.is_none(), advice);
        }
        let SeriesArgs { sweep, search, duration } = &self.series;
        let series = Series { shape: load.shape, requests: self.custom.requests, seconds: duration.unwrap_or(30.0) };
        Ok(match sweep {
            Some(rates) => Plan::Sweep(series, rates.clone()),
            None if *search => Plan::Search(series),
            None if !generates || self.custom != CustomArgs::default() => Plan::Each(vec![Workload::Custom(load)]),
            None => {
                let chosen = if self.workload.is_empty() { Standard::value_variants() } else { &self.workload };
                Plan::Each(chosen.iter().copied().map(Workload::Standard).collect())
            }
        })
    }
}

impl CustomArgs {
    fn load(&self, task: Task) -> Load {
        let (least_requests, clients) = match task {
            Task::Generate => (32, 1),
            Task::Image => (8, 1),
            Task::Embed | Task::Classify | Task::Rerank => (1024, 32),
        };
        let requests = self.requests.unwrap_or(least_requests.max(2 * self.concurrency.unwrap_or(1)));
        let shape = if task == Task::Image {
            let shape = ImageShape { size: self.image_size, steps: self.image_steps };
            Shape::Images { words: self.input_tokens.unwrap_or(Lengths::exactly(32)), shape }
        } else if task != Task::Generate {
            let lengths = self.input_tokens.unwrap_or(Lengths { least: 8, most: 256 });
            Shape::Texts { lengths, count: self.texts_per_request.unwrap_or(1) }
        } else if self.conversations.is_some() {
            Shape::Conversations
        } else {
            let input = self.input_tokens.unwrap_or(Lengths::exactly(128));
            Shape::Completion { input, output_tokens: self.output_tokens.unwrap_or(64) }
        };
        let concurrency = self.concurrency.unwrap_or(if self.rate.is_some() { requests } else { clients });
        Load { requests, concurrency, rate: self.rate, shape }
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Command {
        #[command(flatten)]
        args: BenchArgs,
    }

    fn plan(line: &str, task: Task) -> anyhow::Result<Plan> {
        Command::try_parse_from(std::iter::once("bench").chain(line.split_whitespace()))?.args.plan(task)
    }

    fn workloads(line: &str, task: Task) -> Vec<Workload> {
        let Ok(Plan::Each(workloads)) = plan(line, task) else { panic!("{line}") };
        workloads
    }

    #[test]
    fn standard_workloads_are_the_default() {
        assert_eq!(workloads("", Task::Generate).len(), 5);
        assert_eq!(
            workloads("--workload stall,single", Task::Generate),
            [Standard::Stall, Standard::Single].map(Workload::Standard)
        );
    }

    #[test]
    fn a_rate_lifts_the_limit_on_concurrency() {
        let shape = Shape::Completion { input: Lengths::exactly(128), output_tokens: 7 };
        let load = Load { requests: 50, concurrency: 50, rate: Some(2.5), shape };
        assert_eq!(workloads("--rate 2.5 --requests 50 --output-tokens 7", Task::Generate), [Workload::Custom(load)]);
    }

    #[test]
    fn an_encoder_has_its_own_defaults() {
        let shape = Shape::Texts { lengths: Lengths { least: 8, most: 256 }, count: 1 };
        let load = Load { requests: 1024, concurrency: 32, rate: None, shape };
        assert_eq!(workloads("", Task::Embed), [Workload::Custom(load)]);
        assert!(plan("--output-tokens 5", Task::Embed).unwrap_err().to_string().contains("--output-tokens"));
    }

    #[test]
    fn loads_that_make_no_sense_are_refused() {
        for line in [
            "--workload single --rate 1",
            "--workload single --sweep",
            "--concurrency 0",
            "--rate 0",
            "--rate NaN",
            "--workload other",
            "--input-tokens 9-8",
            "--sweep 1,0",
            "--sweep 1 --rate 1",
            "--sweep --concurrency 4",
            "--sweep --search --max-ttft 1",
            "--search",
            "--duration 5",
            "--percentile 99",
            "--texts-per-request 2",
            "--image-steps 2",
        ] {
            assert!(plan(line, Task::Generate).is_err(), "{line}");
        }
    }

    #[test]
    fn urls_may_have_a_label_and_the_api_prefix() {
        for url in ["http://host:1", "http://host:1/", "http://host:1/v1", "http://host:1/v1/"] {
            assert_eq!(server(url), Ok(Server { name: "host:1".into(), url: "http://host:1".into() }));
        }
        assert_eq!(server("a=http://host/b=c"), Ok(Server { name: "a".into(), url: "http://host/b=c".into() }));
        assert_eq!(server("http://host/b=c").unwrap().name, "host/b=c");
        assert!(server("host:1").is_err() && server("http://me:secret@host").is_err());
    }
}
