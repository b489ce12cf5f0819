//! Divides this machine's GPUs, cores and memory among the replicas of all models.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use anyhow::{Context, Result, ensure};
use rustix::thread::{CpuSet, sched_getaffinity};
use shardfleet_checkpoint::{
    DType, ModelConfig,
    plan::{Hardware, Plan, ShardPlan},
};
use shardfleet_cuda::devices::Gpu;

use super::{LaunchArgs, lock};
use crate::{
    machine::{Machine, placement},
    supervisor::RankSpec,
};

/// Allows for fractions that sum to 1 only on paper.
const WHOLE: f64 = 1.0 + 1e-6;

/// What a model has been given.
#[derive(Clone, Default)]
struct Claim {
    /// The share of each GPU's memory, by UUID.
    gpus: HashMap<String, f64>,
    cpu_bytes: u64,
}

#[derive(Default)]
struct Ledger {
    claims: HashMap<String, Claim>,
    /// What was free when no model had any. A pool's pages count as free until they are first used.
    cpu_bytes: u64,
}

#[derive(Clone, Default)]
pub struct Resources(Arc<Mutex<Ledger>>);

/// One replica's part of the machine.
pub struct Place {
    pub machine: Machine,
    pub plan: Plan,
    pub ranks: Vec<RankSpec>,
}

/// Dropping it frees what the model was given.
pub struct Reservation(Resources, String);

impl Drop for Reservation {
    fn drop(&mut self) {
        lock(&self.0.0).claims.remove(&self.1);
    }
}

impl Resources {
    /// Finds too few GPUs before anything is downloaded.
    pub fn check(&self, machine: &Machine, args: &LaunchArgs) -> Result<()> {
        let (Machine::Gpus(gpus), shards) = (machine, args.replica.wishes().num_shard.unwrap_or(1)) else {
            return Ok(());
        };
        // Too few for even one replica has a better message of its own.
        if shards > gpus.len() && !args.replica.gpu.choice.share_gpus {
            return Ok(());
        }
        let (ledger, mut claim) = (lock(&self.0), Claim::default());
        for _ in 0..args.replicas {
            let free = ledger.free_gpus(gpus, &claim, args)?;
            claim.take(&free, shards, args);
        }
        Ok(())
    }

    /// Plans each replica of the model `name`, and sets aside what they need.
    pub fn place(
        &self,
        name: &str,
        machine: &Machine,
        (config, dtype): (&ModelConfig, DType),
        args: &LaunchArgs,
    ) -> Result<(Vec<Place>, Reservation)> {
        let (mut ledger, mut claim, mut places) = (lock(&self.0), Claim::default(), Vec::new());
        for index in 0..args.replicas {
            let machine = match machine {
                Machine::Cpu { hardware, no_gpu } => Machine::Cpu {
                    hardware: share_of(ledger.left_of(*hardware), args.replicas),
                    no_gpu: no_gpu.clone(),
                },
                Machine::Gpus(gpus) => Machine::Gpus(ledger.free_gpus(gpus, &claim, args)?),
                Machine::OneRank(_) => unreachable!("a launcher finds whole replicas"),
            };
            let plan = match machine.plan(config, dtype, &args.replica) {
                outcome if args.replicas == 1 && ledger.claims.is_empty() => outcome?,
                outcome => outcome.with_context(|| {
                    format!("replica {} of {} does not fit beside the others", index + 1, args.replicas)
                })?,
            };
            let ranks = if let Machine::Gpus(free) = &machine {
                claim.take(free, plan.num_shard, args);
                placement::rank_specs(free, &plan, &args.replica.gpu)
            } else {
                claim.cpu_bytes += plan.shards.iter().map(ShardPlan::total_bytes).sum::<u64>();
                vec![on_cores(index, args.replicas, plan.num_shard * plan.threads); plan.num_shard]
            };
            places.push(Place { machine, plan, ranks });
        }
        ledger.claims.insert(name.to_owned(), claim);
        Ok((places, Reservation(self.clone(), name.to_owned())))
    }
}

impl Ledger {
    fn left_of(&mut self, hardware: Hardware) -> Hardware {
        let Hardware::Cpu { memory_bytes, cores } = hardware else { return hardware };
        let claimed: u64 = self.claims.values().map(|claim| claim.cpu_bytes).sum();
        if claimed == 0 {
            self.cpu_bytes = memory_bytes;
        }
        Hardware::Cpu { memory_bytes: memory_bytes.min(self.cpu_bytes.saturating_sub(claimed)), cores }
    }

    /// Those of `gpus` that have room for one more replica's fraction, the emptiest first.
    fn free_gpus(&self, gpus: &[Gpu], pending: &Claim, args: &LaunchArgs) -> Result<Vec<Gpu>> {
        let claims = || self.claims.values().chain([pending]);
        let used = |gpu: &Gpu| claims().filter_map(|claim| claim.gpus.get(&gpu.uuid)).sum::<f64>();
        let fraction = args.replica.gpu.fraction();
        let mut free: Vec<_> = gpus.iter().filter(|gpu| used(gpu) + fraction <= WHOLE).cloned().collect();
        free.sort_by(|a, b| used(a).total_cmp(&used(b)));
        let shards = args.replica.wishes().num_shard.unwrap_or(1);
        let needed = if args.replica.gpu.choice.share_gpus { 1 } else { shards.min(gpus.len()) };
        let holders = self.claims.iter().filter(|(_, claim)| !claim.gpus.is_empty());
        let holders: String = holders.map(|(name, _)| format!(", beside the model {name:?}")).collect();
        ensure!(
            free.len() >= needed.max(1),
            "too few GPUs for --replicas {} of --num-shard {shards}: there are {}{holders}. Give fewer replicas or \
             more GPUs; or, to share GPUs, give each a --cuda-memory-fraction so that those on one GPU sum to at most 1",
            args.replicas,
            gpus.len(),
        );
        Ok(free)
    }
}

impl Claim {
    fn take(&mut self, free: &[Gpu], shards: usize, args: &LaunchArgs) {
        for gpu in free.iter().take(shards) {
            *self.gpus.entry(gpu.uuid.clone()).or_default() += args.replica.gpu.fraction();
        }
    }
}

/// What each of several replicas gets.
pub fn share_of(hardware: Hardware, replicas: usize) -> Hardware {
    match hardware {
        Hardware::Cpu { memory_bytes, cores } => {
            Hardware::Cpu { memory_bytes: memory_bytes / replicas as u64, cores: (cores / replicas).max(1) }
        }
        Hardware::Gpus { count, memory_bytes, fraction } => {
            let count = count.min(count * (WHOLE / fraction) as usize / replicas);
            Hardware::Gpus { count, memory_bytes, fraction }
        }
    }
}

/// Confines a replica to its own part of the allowed processors, if its threads fit there.
fn on_cores(index: usize, replicas: usize, threads: usize) -> RankSpec {
    let allowed = sched_getaffinity(None).unwrap_or_default();
    let mut cpus: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect();
    let each = cpus.len() / replicas;
    if replicas == 1 || threads > each {
        return RankSpec::on_cpu();
    }
    // The threads of one core, and the cores of one socket, stay together.
    let topology = |cpu: usize, name: &str| {
        let text = std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/{name}"));
        text.ok().and_then(|text| text.trim().parse::<i64>().ok())
    };
    cpus.sort_by_cached_key(|&cpu| (topology(cpu, "physical_package_id"), topology(cpu, "core_id")));
    let list = cpus[index * each..][..each].iter().map(usize::to_string).collect::<Vec<_>>().join(",");
    RankSpec { arguments: vec![format!("--cores={list}")], ..RankSpec::on_cpu() }
}
