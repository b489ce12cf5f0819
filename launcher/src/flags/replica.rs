//! The flags that shape one replica: its device, precision, shards and budgets.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::{Args, ValueEnum, value_parser};
use serde::{Deserialize, Serialize};
use shardfleet_backend::MAX_SUM_PARTS;
use shardfleet_checkpoint::{DType, ModelConfig, Slice, Task};
use shardfleet_planner::{Plan, PlanOptions};

use super::{
    as_text,
    draft::DraftArgs,
    gpu::GpuArgs,
    image::ImageArgs,
    lora::LoraArgs,
    parse::{timeout, tokens, tokens_or_auto},
    quantize::QuantizeArg,
};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DeviceArg {
    Auto,
    Cpu,
    Cuda,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum KvCacheDtype {
    #[default]
    #[value(aliases = ["bfloat16", "float16"])]
    Auto,
    #[value(aliases = ["fp8_e4m3", "fp8_e4m3fn", "fp8-e4m3fn"])]
    Fp8,
}

#[derive(Args, Clone, Serialize, Deserialize)]
#[command(next_help_heading = "Shards and budgets (each is derived if not given)")]
pub struct ReplicaArgs {
    /// Where the model runs
    #[arg(long, env = "SHARDFLEET_DEVICE", default_value = "auto")]
    pub device: DeviceArg,
    /// The precision of the weights: bfloat16, float16 or float32; auto keeps the checkpoint's
    #[arg(long, env = "DTYPE", default_value = "auto", value_parser = dtype)]
    #[serde(with = "as_text::optional")]
    // The full path keeps clap from reading `None` as "the flag is absent".
    pub dtype: std::option::Option<DType>,
    /// Round the weights to fp8, int8 or int4 while loading; a quantised checkpoint is recognised without it
    #[arg(long, short, env = "QUANTIZE", alias = "quantization", default_value = "none", value_parser = str::parse::<QuantizeArg>, value_name = "MODE")]
    #[serde(with = "as_text")]
    pub quantize: QuantizeArg,
    /// How the KV cache is held: auto is 16 bits, and fp8 holds twice the tokens at some cost in accuracy
    #[arg(long, env = "KV_CACHE_DTYPE", default_value = "auto", value_name = "TYPE")]
    #[serde(default)]
    kv_cache_dtype: KvCacheDtype,
    /// Cut the sums that shards share into N fixed parts, so that any shard count up to N gives the same output
    #[arg(long, env = "SHARDFLEET_SUM_PARTS", value_name = "N", value_parser = value_parser!(u8).range(1..=MAX_SUM_PARTS as i64))]
    #[serde(default)]
    sum_parts: Option<u8>,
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
    #[arg(long, env = "MAX_INPUT_TOKENS", value_parser = tokens, value_name = "TOKENS")]
    max_input_tokens: Option<usize>,
    /// TGI's older name for --max-input-tokens
    #[arg(long, env = "MAX_INPUT_LENGTH", value_parser = tokens, conflicts_with = "max_input_tokens", hide = true)]
    max_input_length: Option<usize>,
    /// The most prompt and output tokens in one request, such as 4096, 32k (32,000) or 32K (32,768); auto is the most that fits
    #[arg(long, env = "MAX_TOTAL_TOKENS", visible_alias = "max-model-len", default_value = "auto", value_parser = tokens_or_auto, value_name = "TOKENS")]
    max_total_tokens: std::option::Option<usize>,
    /// The most prompt tokens in one step; a longer prompt takes several steps
    #[arg(long, env = "MAX_BATCH_PREFILL_TOKENS", visible_alias = "max-num-batched-tokens", value_parser = tokens, value_name = "TOKENS")]
    max_batch_prefill_tokens: Option<usize>,
    /// The KV pool that running requests and the prefix cache share
    #[arg(long, env = "MAX_BATCH_TOTAL_TOKENS", value_parser = tokens, value_name = "TOKENS")]
    max_batch_total_tokens: Option<usize>,
    /// The most requests that run at once
    #[arg(long, env = "MAX_BATCH_SIZE", visible_alias = "max-num-seqs", value_name = "N")]
    max_batch_size: Option<usize>,
    /// How long a loaded shard waits for its peers
    #[arg(long, env = "SHARDFLEET_RENDEZVOUS_TIMEOUT", default_value = "300", value_parser = timeout, value_name = "SECONDS")]
    pub rendezvous_timeout: Duration,
    #[command(flatten)]
    pub gpu: GpuArgs,
    #[command(flatten)]
    #[serde(default)]
    image: ImageArgs,
    #[command(flatten)]
    #[serde(default)]
    pub lora: LoraArgs,
    #[command(flatten)]
    #[serde(flatten)]
    pub draft: DraftArgs,
}

impl ReplicaArgs {
    /// The model as these flags have it held and divided.
    pub fn apply(&self, config: ModelConfig) -> Result<ModelConfig> {
        let (is_fp8, generates) = (self.kv_cache_dtype == KvCacheDtype::Fp8, matches!(config.task, Task::Generate(_)));
        if is_fp8 && !generates {
            tracing::info!("--kv-cache-dtype is not needed: only a model that generates text keeps keys and values");
        }
        let mut config = self.quantize.apply(config)?;
        (config.fp8_kv_cache, config.sum_parts) = (is_fp8 && generates, self.sum_parts.map(usize::from));
        self.image.apply(&mut config)?;
        self.lora.apply(&mut config)?;
        if self.sum_parts.is_some() {
            Slice::of(&config, 0, self.plan_options().num_shard.unwrap_or(1))?;
        }
        self.draft.apply(&mut config)?;
        Ok(config)
    }

    pub fn check(&self) -> Result<()> {
        self.draft.model()?;
        ensure!(
            self.sum_parts.is_none() || self.gpu.is_batch_invariant(),
            "--sum-parts fixes the order of sums, and --no-batch-invariance frees it: drop one of them"
        );
        match (self.sharded, self.num_shard) {
            (Some(sharded), Some(count)) if sharded != (count > 1) => {
                bail!("--sharded {sharded} contradicts --num-shard {count}: drop --sharded")
            }
            _ => Ok(()),
        }
    }

    /// These settings with every choice that `plan` made filled in, so that a restarted shard cannot choose differently.
    pub fn pinned_to(&self, plan: &Plan) -> Self {
        Self {
            device: if plan.hardware.is_cpu() { DeviceArg::Cpu } else { DeviceArg::Cuda },
            dtype: Some(plan.dtype),
            quantize: plan.quantize.map_or(QuantizeArg::None, QuantizeArg::OnLoad),
            num_shard: Some(plan.num_shard),
            sharded: None,
            threads: Some(plan.threads),
            max_input_tokens: Some(plan.budgets.max_input_tokens),
            max_total_tokens: Some(plan.budgets.max_total_tokens),
            max_batch_prefill_tokens: Some(plan.budgets.max_batch_prefill_tokens),
            max_batch_total_tokens: Some(plan.budgets.max_batch_total_tokens),
            max_batch_size: Some(plan.budgets.max_batch_size),
            image: self.image.pinned_to(plan),
            ..self.clone()
        }
    }

    /// These settings with the room for adapters and the draft model that `config` has.
    pub fn with_parts_of(&self, config: &ModelConfig) -> Self {
        Self { lora: LoraArgs::of_slots(config.adapter_slots), draft: self.draft.pinned_to(config), ..self.clone() }
    }

    pub fn plan_options(&self) -> PlanOptions {
        PlanOptions {
            max_input_tokens: self.max_input_tokens.or(self.max_input_length),
            max_total_tokens: self.max_total_tokens,
            max_batch_prefill_tokens: self.max_batch_prefill_tokens,
            max_batch_total_tokens: self.max_batch_total_tokens,
            max_batch_size: self.max_batch_size,
            num_shard: self.num_shard.or(self.sharded.map(|sharded| if sharded { 2 } else { 1 })),
            threads: self.threads,
            max_image_size: self.image.max_image_size,
            text_encoder_device: self.image.text_encoder_device,
        }
    }
}

fn dtype(text: &str) -> Result<Option<DType>, String> {
    (text != "auto").then(|| text.parse()).transpose()
}
