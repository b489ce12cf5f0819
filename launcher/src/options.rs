//! Flags that several commands share.
//!
//! A flag that TGI has is also read from TGI's environment name; any other, from its name behind `SHARDFLEET_`.

use std::{
    env,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use clap::{Args, ValueEnum, value_parser};
use shardfleet_checkpoint::{DType, HubOptions, Source};
use shardfleet_planner::PlanOptions;
use shardfleet_proto::transport::ClusterToken;
use shardfleet_shard::MAX_DRAFT;
use shardfleet_tokenizer::Tokenizer;

use crate::quantize::QuantizeArg;

const DEFAULT_PORT: u16 = 3000;

#[derive(Args, Clone)]
#[command(next_help_heading = "Model")]
pub struct ModelArgs {
    /// The same as --model-id
    #[arg(value_name = "MODEL", conflicts_with = "model_id")]
    model: Option<String>,
    /// A hub id, such as HuggingFaceTB/SmolLM2-135M-Instruct, or a folder [env: MODEL_ID]
    #[arg(long)]
    model_id: Option<String>,
    /// A branch, tag or commit on the hub [default: main]
    #[arg(long, env = "REVISION")]
    revision: Option<String>,
    /// The download cache [default: HF_HUB_CACHE, or under HF_HOME]
    #[arg(long, env = "WEIGHTS_CACHE_OVERRIDE", aliases = ["weights-cache-override", "download-dir"], value_name = "FOLDER")]
    huggingface_hub_cache: Option<PathBuf>,
    /// A Jinja chat template for routers and tokenizers to use in place of the model's: its file, or its text
    #[arg(long, env = "SHARDFLEET_CHAT_TEMPLATE", value_name = "FILE")]
    chat_template: Option<String>,
}

impl ModelArgs {
    pub fn hub(&self) -> HubOptions {
        self.huggingface_hub_cache.clone().into_iter().fold(HubOptions::from_env(), HubOptions::with_cache)
    }

    /// Loads the tokenizer in a model's folder, off the async threads.
    pub async fn tokenizer(&self, dir: &Path) -> Result<Tokenizer> {
        let (dir, template) = (dir.to_owned(), self.chat_template.clone().filter(|template| !template.is_empty()));
        Ok(tokio::task::spawn_blocking(move || Tokenizer::load_with_template(&dir, template.as_deref())).await??)
    }

    pub fn source(&self) -> Result<Source> {
        // Read by hand, so that the variable gives way to a positional model instead of conflicting with it.
        let model_id = self.model.clone().or_else(|| self.model_id.clone()).or_else(|| env::var("MODEL_ID").ok());
        let model_id = model_id.context("name a model, such as --model-id HuggingFaceTB/SmolLM2-135M-Instruct")?;
        Ok(Source { model_id, revision: self.revision.clone().filter(|revision| !revision.is_empty()) })
    }
}

#[derive(Args)]
pub struct NameArgs {
    /// The name that clients use [default: the model id as typed]
    #[arg(long, env = "SHARDFLEET_SERVED_MODEL_NAME", value_parser = clap::builder::NonEmptyStringValueParser::new(), value_name = "NAME")]
    pub served_model_name: Option<String>,
}

impl NameArgs {
    pub fn or(&self, model_id: String) -> String {
        self.served_model_name.clone().unwrap_or(model_id)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Device {
    Auto,
    Cpu,
    Cuda,
}

#[derive(Args)]
#[command(next_help_heading = "Shards and budgets (each is derived if not given)")]
pub struct ReplicaArgs {
    /// Where the model runs
    #[arg(long, env = "SHARDFLEET_DEVICE", default_value = "auto")]
    pub device: Device,
    /// The precision of the weights: bfloat16, float16 or float32; auto keeps the checkpoint's
    #[arg(long, env = "DTYPE", default_value = "auto", value_parser = dtype)]
    // The full path keeps clap from reading `None` as "the flag is absent".
    pub dtype: std::option::Option<DType>,
    /// Round the weights to int8 or int4 while loading; GPTQ and AWQ checkpoints are recognised without it
    #[arg(long, short, env = "QUANTIZE", alias = "quantization", default_value = "none", value_parser = QuantizeArg::parse, value_name = "MODE")]
    pub quantize: QuantizeArg,
    /// Shards that share the forward pass, up to the number of query heads
    #[arg(long, env = "NUM_SHARD", visible_alias = "tensor-parallel-size", value_name = "N")]
    num_shard: Option<usize>,
    /// TGI's: false is one shard, and true is at least two
    #[arg(long, env = "SHARDED", hide = true)]
    sharded: Option<bool>,
    /// Threads of each shard
    #[arg(long, env = "SHARDFLEET_THREADS", value_name = "N")]
    threads: Option<usize>,
    /// The longest prompt
    #[arg(long, env = "MAX_INPUT_TOKENS", value_name = "TOKENS")]
    max_input_tokens: Option<usize>,
    /// TGI's older name for --max-input-tokens
    #[arg(long, env = "MAX_INPUT_LENGTH", conflicts_with = "max_input_tokens", hide = true)]
    max_input_length: Option<usize>,
    /// The most prompt and output tokens in one request
    #[arg(long, env = "MAX_TOTAL_TOKENS", visible_alias = "max-model-len", value_name = "TOKENS")]
    max_total_tokens: Option<usize>,
    /// The most prompt tokens in one step; a longer prompt takes several steps
    #[arg(long, env = "MAX_BATCH_PREFILL_TOKENS", visible_alias = "max-num-batched-tokens", value_name = "TOKENS")]
    max_batch_prefill_tokens: Option<usize>,
    /// The KV pool that running requests and the prefix cache share
    #[arg(long, env = "MAX_BATCH_TOTAL_TOKENS", value_name = "TOKENS")]
    max_batch_total_tokens: Option<usize>,
    /// The most requests that run at once
    #[arg(long, env = "MAX_BATCH_SIZE", visible_alias = "max-num-seqs", value_name = "N")]
    max_batch_size: Option<usize>,
    /// Guess up to this many tokens a step, at most 16, from the prompt and the output so far; the output stays the same
    #[arg(long, env = "SPECULATE", default_value = "0", value_name = "N", value_parser = value_parser!(u8).range(..=MAX_DRAFT as i64))]
    pub speculate: u8,
    /// How long a loaded shard waits for its peers
    #[arg(long, env = "SHARDFLEET_RENDEZVOUS_TIMEOUT", default_value = "300", value_parser = timeout, value_name = "SECONDS")]
    pub rendezvous_timeout: Duration,
    #[command(flatten)]
    pub gpu: crate::machine::GpuArgs,
}

impl ReplicaArgs {
    pub fn check(&self) -> Result<()> {
        match (self.sharded, self.num_shard) {
            (Some(sharded), Some(count)) if sharded != (count > 1) => {
                bail!("--sharded {sharded} contradicts --num-shard {count}: drop --sharded")
            }
            _ => Ok(()),
        }
    }

    pub fn wishes(&self) -> PlanOptions {
        PlanOptions {
            max_input_tokens: self.max_input_tokens.or(self.max_input_length),
            max_total_tokens: self.max_total_tokens,
            max_batch_prefill_tokens: self.max_batch_prefill_tokens,
            max_batch_total_tokens: self.max_batch_total_tokens,
            max_batch_size: self.max_batch_size,
            num_shard: self.num_shard.or(self.sharded.map(|sharded| if sharded { 2 } else { 1 })),
            threads: self.threads,
        }
    }
}

#[derive(Args)]
#[command(next_help_heading = "Address")]
pub struct AddressArgs {
    /// The IP address for HTTP and gRPC; 0.0.0.0 opens it to other hosts [default: 127.0.0.1] [env: HOSTNAME]
    #[arg(long, visible_alias = "host", value_parser = ip_address)]
    hostname: Option<IpAddr>,
    /// The port for HTTP and gRPC; 0 picks a free one [default: 3000] [env: PORT]
    #[arg(long, short)]
    port: Option<u16>,
}

impl AddressArgs {
    /// Containers set both variables for their own ends, so neither is simply trusted.
    pub fn socket_address(&self) -> Result<SocketAddr> {
        let inherited = || env::var("HOSTNAME").ok()?.parse().ok();
        let ip = self.hostname.or_else(inherited).unwrap_or(Ipv4Addr::LOCALHOST.into());
        let port = match (self.port, env::var("PORT")) {
            (Some(port), _) => port,
            (None, Ok(link)) if link.contains("://") => {
                tracing::warn!("ignoring PORT={link}, which is a service link and not a port; using {DEFAULT_PORT}");
                DEFAULT_PORT
            }
            (None, Ok(port)) if !port.is_empty() => match port.trim().parse() {
                Ok(port) => port,
                Err(_) => bail!("PORT is {port:?}: set it, or --port, to a number from 0 to 65535"),
            },
            (None, _) => DEFAULT_PORT,
        };
        Ok(SocketAddr::new(ip, port))
    }
}

#[derive(Args)]
pub struct TokenArgs {
    /// The secret that routers, shards and tokenizers share; needed for TCP off loopback
    #[arg(long, env = "SHARDFLEET_CLUSTER_TOKEN", hide_env_values = true, value_name = "SECRET")]
    cluster_token: Option<String>,
}

impl TokenArgs {
    /// Parsed here and not by clap, whose errors repeat the value.
    pub fn token(&self) -> Result<Option<ClusterToken>> {
        Ok(self.cluster_token.as_deref().map(str::parse).transpose()?)
    }
}

#[derive(Args)]
pub struct GraceArgs {
    /// How long open requests may go on after SIGTERM
    #[arg(long, env = "GRACEFUL_TERMINATION_TIMEOUT", default_value = "90", value_parser = seconds, value_name = "SECONDS")]
    pub graceful_termination_timeout: Duration,
}

fn dtype(text: &str) -> Result<Option<DType>, String> {
    (text != "auto").then(|| text.parse()).transpose()
}

fn ip_address(text: &str) -> Result<IpAddr, String> {
    let text = if text == "localhost" { "127.0.0.1" } else { text.trim_start_matches('[').trim_end_matches(']') };
    text.parse().map_err(|_| "give an IP address, such as 127.0.0.1, ::1 or 0.0.0.0".to_owned())
}

fn seconds(text: &str) -> Result<Duration, String> {
    const MOST: f64 = 1e6;
    let seconds = text.parse().ok().filter(|seconds| (0.0..=MOST).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or_else(|| format!("give a number of seconds, at most {MOST}"))
}

pub fn timeout(text: &str) -> Result<Duration, String> {
    seconds(text).and_then(|time| if time.as_millis() > 0 { Ok(time) } else { Err("give more than 0 seconds".into()) })
}

pub fn positive(text: &str) -> Result<usize, String> {
    let count = text.parse::<u32>().ok().filter(|count| *count > 0);
    count.map(|count| count as usize).ok_or_else(|| format!("give a whole number from 1 to {}", u32::MAX))
}
