//! What a replica runs on here, the CPU or some GPUs, and why.

pub mod adapters;
mod allocator;
pub mod cpu;
pub mod descriptors;
pub mod draft;
pub mod find;
pub mod placement;
pub mod prepare;
pub mod shared_memory;
pub mod task;

use anyhow::{Context, Result, anyhow, bail};
use shardfleet_checkpoint::{
    DType, ImageSpec, ModelConfig,
    host::{self, Host},
};
use shardfleet_cuda::{
    devices::{self, Gpu},
    libraries::{self, Kind},
};
use shardfleet_planner::{Hardware, Plan, plan};

use self::task::TaskKind;
use crate::flags::{DeviceArg, GpuSelection, ReplicaArgs};

/// The model that a plan is for.
#[derive(Clone, Copy)]
pub struct PlanInput<'a> {
    pub config: &'a ModelConfig,
    pub task: TaskKind,
    /// The one asked for, or else the checkpoint's.
    pub dtype: DType,
}

pub enum Machine {
    /// `no_gpu` is why `--device auto` did not choose GPUs.
    Cpu { hardware: Hardware, no_gpu: Option<String> },
    /// Those that a replica may use, in rank order. There is at least one.
    Gpus(Vec<Gpu>),
    /// The GPU of a process that is one rank of its group.
    OneRank(Gpu),
}

/// Naming GPUs rules the CPU out.
pub fn wanted_device(device: DeviceArg, selection: &GpuSelection) -> Result<DeviceArg> {
    match device {
        _ if selection.gpus.is_empty() => Ok(device),
        DeviceArg::Cpu => bail!("--gpus names GPUs, but --device is cpu: drop one of them"),
        DeviceArg::Auto | DeviceArg::Cuda => Ok(DeviceArg::Cuda),
    }
}

/// Whether the CUDA back end has kernels for this model.
pub fn check_model(config: &ModelConfig) -> Result<()> {
    for attention in config.attention_layers() {
        shardfleet_cuda::check_heads(attention.head_dim, attention.rope.columns, attention.rope.interleaved)
            .map_err(anyhow::Error::msg)?;
    }
    config.draft.as_ref().map_or(Ok(()), |draft| check_model(&draft.config).context("in the draft model"))?;
    if let Some(spec) = config.vision() {
        shardfleet_cuda::check_tower_heads(spec.tower.head_dim()).map_err(anyhow::Error::msg)?;
    }
    if matches!(&config.task, shardfleet_checkpoint::Task::Encode(encoder) if encoder.names.relative_bias.is_some()) {
        config
            .attention_layers()
            .try_for_each(|it| shardfleet_cuda::check_biased_heads(it.head_dim))
            .map_err(anyhow::Error::msg)?;
    }
    for delta_net in config.layers.iter().filter_map(|layer| layer.delta_net()) {
        shardfleet_cuda::check_delta_heads(delta_net.key_dim, delta_net.value_dim).map_err(anyhow::Error::msg)?;
    }
    if let Some(ImageSpec { clip, t5, transformer, vae, .. }) = config.image() {
        let (text_heads, widths) =
            ([clip.shape.head_dim, t5.shape.head_dim], [&[vae.latent_channels], &vae.widths[..]].concat());
        shardfleet_cuda::check_image_shapes(&text_heads, transformer.head_dim, &widths).map_err(anyhow::Error::msg)?;
    }
    Ok(())
}

impl Machine {
    /// For a whole replica.
    pub fn find(args: &ReplicaArgs) -> Result<Self> {
        Self::choose(args, || Ok(Self::Gpus(find::usable(&args.gpu.selection)?)))
    }

    /// For one rank, which takes its own place in the list, so that a host's shards can all have the same flags.
    pub fn find_for_rank(args: &ReplicaArgs, rank: usize) -> Result<Self> {
        Self::choose(args, || {
            let gpus = find::usable(&args.gpu.selection)?;
            let uuid = &gpus[rank % gpus.len()].uuid;
            let visible = devices::find(uuid);
            Ok(Self::OneRank(visible.with_context(|| format!("start this shard with {}={uuid}", find::VISIBLE))?))
        })
    }

    fn choose(args: &ReplicaArgs, gpus: impl FnOnce() -> Result<Self>) -> Result<Self> {
        let with_libraries = || {
            let found = gpus()?;
            libraries::open(Kind::Nvrtc)?;
            libraries::open(Kind::Cublas)?;
            anyhow::Ok(found)
        };
        match wanted_device(args.device, &args.gpu.selection)? {
            DeviceArg::Cpu => Ok(Self::cpu(None)),
            DeviceArg::Cuda => with_libraries().map_err(refusal),
            DeviceArg::Auto if !libraries::driver_is_installed() => {
                Ok(Self::cpu(Some("there is no NVIDIA driver (libcuda.so.1)".into())))
            }
            DeviceArg::Auto if args.dtype == Some(DType::F32) => Ok(Self::cpu(Some("only it has float32".into()))),
            DeviceArg::Auto => Ok(with_libraries().unwrap_or_else(|error| Self::cpu(Some(format!("{error:#}"))))),
        }
    }

    fn cpu(no_gpu: Option<String>) -> Self {
        let Host { memory_bytes, cores, .. } = Host::probe();
        let compact_weights = cpu::kernels().is_ok_and(|isa| isa.has_compact_weights());
        Self::Cpu { hardware: Hardware::Cpu { memory_bytes, cores, compact_weights }, no_gpu }
    }

    /// Leaves the GPUs, if that is allowed, where they cannot run this model.
    pub fn for_model(self, config: &ModelConfig, args: &ReplicaArgs) -> Result<Self> {
        match check_model(config) {
            Err(error) if !matches!(self, Self::Cpu { .. }) => match wanted_device(args.device, &args.gpu.selection)? {
                DeviceArg::Auto => Ok(Self::cpu(Some(error.to_string()))),
                _ => Err(refusal(error)),
            },
            _ => Ok(self),
        }
    }

    pub fn plan(&self, model: PlanInput, args: &ReplicaArgs) -> Result<Plan> {
        self.plan_within(args.gpu.fraction(), model, args)
    }

    /// The same in `fraction` of each GPU, whatever the flags say.
    pub fn plan_within(&self, fraction: f64, model: PlanInput, args: &ReplicaArgs) -> Result<Plan> {
        let mut plan = match self {
            Self::Cpu { hardware, .. } => {
                let mut plan = plan(model.config, model.dtype, hardware, &args.plan_options())?;
                plan.notes.extend(args.gpu.given().iter().map(|flag| format!("{flag} has no effect on the CPU")));
                plan
            }
            Self::Gpus(gpus) => placement::plan_on(gpus, fraction, model, args)?,
            Self::OneRank(gpu) => {
                let count = args.plan_options().num_shard.unwrap_or(1);
                let hardware = Hardware::Gpus { count, memory_bytes: gpu.memory_bytes, fraction };
                placement::plan_for(&hardware, Some(gpu).filter(|gpu| !gpu.has_bf16()), model, args)??
            }
        };
        plan.notes.extend(model.task.speculation_note().filter(|_| args.draft.tokens() > 0).map(String::from));
        Ok(plan)
    }

    /// Finds what would stop a group of GPUs, before any weight is fetched or loaded.
    pub fn check_group(&self, size: usize) -> Result<()> {
        if size > 1 && !matches!(self, Self::Cpu { .. }) {
            libraries::open(Kind::Nccl)?;
            // A lone rank cannot tell how many of its peers share its host, so it counts on one.
            let here = if matches!(self, Self::OneRank(_)) { 2 } else { size };
            shared_memory::check(host::shared_memory_free(), here, shared_memory::rank_bytes())?;
        }
        Ok(())
    }

    /// As in "running on ...".
    pub fn describe(&self, size: usize) -> String {
        match self {
            Self::Cpu { no_gpu: None, .. } => "the cpu".into(),
            Self::Cpu { no_gpu: Some(why), .. } => format!("the cpu, since {why}"),
            Self::Gpus(gpus) => {
                let names: Vec<_> = gpus.iter().take(size).map(Gpu::to_string).collect();
                format!("cuda, with {} of {} usable GPUs: {}", names.len(), gpus.len(), names.join(", "))
            }
            Self::OneRank(gpu) => format!("cuda: {gpu}"),
        }
    }

    /// Says what was chosen, loudly where there is a driver and yet the model will crawl on the CPU.
    pub fn announce(&self, size: usize, cpu_kernels: &str) {
        let message = format!("running on {}", self.describe(size));
        match self {
            Self::Cpu { no_gpu: Some(_), .. } if libraries::driver_is_installed() => {
                tracing::warn!(kernels = cpu_kernels, "{message}");
            }
            Self::Cpu { .. } => tracing::info!(kernels = cpu_kernels, "{message}"),
            Self::Gpus(_) | Self::OneRank(_) => tracing::info!("{message}"),
        }
    }
}

fn refusal(error: anyhow::Error) -> anyhow::Error {
    let hint =
        if format!("{error:#}").contains("--device cpu") { "" } else { ". To run without a GPU, give --device cpu" };
    anyhow!("cannot use CUDA: {error:#}{hint}")
}
