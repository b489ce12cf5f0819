//! Which GPU each rank gets, and what its process must be told.

use std::env;

use anyhow::{Result, bail, ensure};
use shardfleet_checkpoint::DType;
use shardfleet_cuda::devices::Gpu;
use shardfleet_planner::{Hardware, Plan, PlanError, PlanOptions, plan};

use super::{PlanInput, find::VISIBLE};
use crate::flags::{ReplicaArgs, ShardSpec};

/// The hardware of one rank.
#[derive(Clone)]
pub enum RankPlacement {
    /// With no `cores`, it may run on any.
    Cpu {
        cores: Vec<usize>,
    },
    Gpu {
        gpu: Gpu,
        fraction: f64,
        environment: Vec<(&'static str, String)>,
    },
}

impl RankPlacement {
    /// As reports name it.
    pub fn device(&self) -> String {
        match self {
            Self::Cpu { .. } => "cpu".into(),
            Self::Gpu { gpu, .. } => gpu.to_string(),
        }
    }

    /// The variables that NVIDIA's libraries must see in its process.
    pub fn environment(&self) -> &[(&'static str, String)] {
        match self {
            Self::Cpu { .. } => &[],
            Self::Gpu { environment, .. } => environment,
        }
    }

    pub fn apply(&self, mut spec: ShardSpec) -> ShardSpec {
        match self {
            Self::Cpu { cores } => spec.cores.clone_from(cores),
            Self::Gpu { gpu, fraction, .. } => spec.replica.gpu.pin(gpu, *fraction),
        }
        spec
    }
}

/// Plans for as many of `gpus`, from the first on, as the planner wants. The smallest of them sets the memory.
pub fn plan_on(gpus: &[Gpu], fraction: f64, model: PlanInput, args: &ReplicaArgs) -> Result<Plan> {
    let plan_options = args.plan_options();
    let shards = plan_options.num_shard.unwrap_or(0);
    ensure!(
        shards <= gpus.len() || args.gpu.selection.share_gpus,
        "--num-shard {shards} needs a GPU for each shard, and there {}. Give fewer shards, more GPUs or --device cpu; \
         or, to try sharding out, --share-gpus",
        if gpus.len() == 1 { "is 1".to_owned() } else { format!("are {}", gpus.len()) }
    );
    let mut taken = shards.clamp(1, gpus.len());
    // The best on fewer GPUs than the planner wanted. It stands if the next ones turn out too small to help.
    let mut fallback: Option<Plan> = None;
    let pool = |plan: &Plan| plan.budgets.max_batch_total_tokens;
    loop {
        let used = &gpus[..taken];
        let plan_up_to = |count| {
            let memory_bytes = used.iter().map(|gpu| gpu.memory_bytes).min().unwrap_or(0);
            let hardware =
                Hardware::Gpus { count, memory_bytes, fraction: fraction / shards.div_ceil(gpus.len()).max(1) as f64 };
            plan_for(&hardware, used.iter().find(|gpu| !gpu.has_bf16()), model, args)
        };
        let is_last_try = shards > 0 || taken == gpus.len();
        match plan_up_to(gpus.len().max(shards))? {
            Ok(plan) if is_last_try || plan.num_shard <= taken => {
                return Ok(fallback.filter(|fewer| pool(fewer) > pool(&plan)).unwrap_or(plan));
            }
            Err(error @ PlanError::DoesNotFit(_)) if is_last_try => {
                if let Some(plan) = fallback {
                    return Ok(plan);
                }
                let names: Vec<_> = used.iter().map(Gpu::to_string).collect();
                let aside = "--gpu-count and --gpu-memory are flags of `shardfleet plan`, and stand for other hardware";
                bail!("on {}: {error}\n{aside}", names.join(", "));
            }
            Err(error @ PlanError::Contradiction(_)) => return Err(error.into()),
            _ => {
                fallback = plan_up_to(taken)?.into_iter().chain(fallback).max_by_key(pool);
                taken += 1;
            }
        }
    }
}

/// Plans in the type that the GPUs will compute in. The outer error is for what no GPU can run.
pub fn plan_for(
    hardware: &Hardware,
    without_bf16: Option<&Gpu>,
    model: PlanInput,
    args: &ReplicaArgs,
) -> Result<Result<Plan, PlanError>> {
    let (dtype, note) = precision(model, args.dtype.is_some(), without_bf16)?;
    let outcome = plan(model.config, dtype, hardware, &PlanOptions { threads: None, ..args.plan_options() });
    Ok(outcome.map(|mut plan| {
        plan.notes.extend(note);
        plan.notes.extend(args.plan_options().threads.map(|_| "--threads has no effect on GPUs".to_owned()));
        plan
    }))
}

/// A type that was asked for is honoured or refused. The checkpoint's own is changed where it must be, with a note.
fn precision(
    PlanInput { config, task, dtype }: PlanInput,
    asked: bool,
    without_bf16: Option<&Gpu>,
) -> Result<(DType, Option<String>)> {
    let (nearest, why) = match (dtype, without_bf16) {
        (DType::F16, _) | (DType::Bf16, None) => return Ok((dtype, None)),
        (DType::Bf16, Some(gpu)) => (DType::F16, format!("{gpu} has no bfloat16")),
        (DType::F32, old) => {
            let nearest = if old.is_some() { DType::F16 } else { task.half_precision(config) };
            (nearest, "GPUs compute in 16 bits".into())
        }
    };
    ensure!(!asked, "--dtype {dtype}: {why}. Give --dtype {nearest} or --device cpu");
    Ok((nearest, Some(format!("--dtype {nearest}: the checkpoint is {dtype}, but {why}"))))
}

/// The GPU of each rank. Ranks wrap around only under `--share-gpus`.
pub fn of_ranks(gpus: &[Gpu], size: usize) -> impl Iterator<Item = &Gpu> {
    gpus.iter().cycle().take(size)
}

pub fn place_ranks(gpus: &[Gpu], plan: &Plan) -> Vec<RankPlacement> {
    let Hardware::Gpus { fraction, .. } = plan.hardware else { unreachable!("the plan was made for these GPUs") };
    let place = |(rank, gpu): (usize, &Gpu)| {
        // NCCL would otherwise listen on a fixed port.
        let mut defaults = vec![("NCCL_RAS_ENABLE", "0")];
        let mut environment = Vec::new();
        // Other GPUs stay visible, as peer access needs. A slice has no peers, and shows only when it is named.
        if gpu.is_slice() {
            environment.push((VISIBLE, gpu.uuid.clone()));
        }
        // NCCL refuses two ranks on one card of one host, so each rank plays a host.
        if plan.num_shard > gpus.len() || (gpu.is_slice() && plan.num_shard > 1) {
            environment.push(("NCCL_HOSTID", format!("shardfleet-rank-{rank}")));
        }
        // All ranks are on this host, so NCCL's own sockets need not be open to others.
        defaults.push(("NCCL_SOCKET_IFNAME", "lo"));
        let unset = defaults.into_iter().filter(|(name, _)| env::var_os(name).is_none());
        environment.extend(unset.map(|(name, value)| (name, value.to_owned())));
        RankPlacement::Gpu { gpu: gpu.clone(), fraction, environment }
    };
    of_ranks(gpus, plan.num_shard).enumerate().map(place).collect()
}

#[cfg(test)]
mod tests {
    use clap::{Args, Command, FromArgMatches};
    use serde_json::json;
    use shardfleet_checkpoint::ModelConfig;
    use shardfleet_cuda::devices::Capability;

    use super::{super::task::TaskKind, *};

    #[test]
    fn another_gpu_is_taken_for_concurrency_only_if_it_is_large_enough_to_help() {
        // 15 GiB of weights, and 4 GiB for each request of the full length.
        let llama_8b = json!({"model_type": "llama", "vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336,
            "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 32768});
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join("config.json"), llama_8b.to_string()).unwrap();
        let config = &ModelConfig::load(dir.path()).unwrap();
        let flags = ReplicaArgs::augment_args(Command::new("serve")).mut_args(|arg| arg.env(None));
        let args = ReplicaArgs::from_arg_matches(&flags.get_matches_from(["serve"])).unwrap();
        let gpu = |gibibytes: &u64| {
            let (memory_bytes, capability) = (gibibytes << 30, Capability { major: 9, minor: 0 });
            Gpu { ordinal: 0, uuid: String::new(), name: String::new(), memory_bytes, capability }
        };
        for (sizes, shards) in [(&[80, 80][..], 1), (&[24, 24, 24], 2), (&[24, 10], 1), (&[24, 4], 1)] {
            let gpus: Vec<_> = sizes.iter().map(gpu).collect();
            let plan = plan_on(&gpus, 1.0, PlanInput { config, task: TaskKind::Generate, dtype: DType::Bf16 }, &args);
            assert_eq!(plan.unwrap().num_shard, shards, "{sizes:?}");
        }
    }
}
