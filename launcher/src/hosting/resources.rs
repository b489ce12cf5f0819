//! Divides this machine's GPUs, cores and memory among the replicas of all models.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use anyhow::{Context, Result, ensure};
use rustix::thread::{CpuSet, sched_getaffinity};
use shardfleet_checkpoint::{DType, ModelConfig};
use shardfleet_cuda::devices::Gpu;
use shardfleet_planner::{Hardware, Plan, ShardPlan};

use super::{LaunchArgs, lock};
use crate::{
    machine::{Machine, placement},
    supervisor::RankSpec,
};

/// Allows for fractions that sum to 1 only on paper.
const WHOLE: f64 = 1.0 + 1e-6;

/// Added to an encoder's planned share of a GPU, for the driver's rounding.
const SPARE_BYTES: u64 = 64 << 20;

/// What a model has been given.
#[derive(Clone, Default)]
struct Claim {
    /// The share of each GPU's memory, by UUID.
    gpus: HashMap<String, f64>,
    cpu_bytes: u64,
    is_encoder: bool,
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
    /// Finds too few GPUs for a decoder before anything is downloaded.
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
            let (free, fraction) = ledger.free_gpus(gpus, &claim, args)?;
            claim.take(&free, shards, fraction);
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
        let (mut ledger, mut places) = (lock(&self.0), Vec::new());
        let mut claim = Claim { is_encoder: config.encoder.is_some(), ..Claim::default() };
        for index in 0..args.replicas {
            let (machine, mut fraction) = match machine {
                Machine::Cpu { hardware, no_gpu } => {
                    let hardware = share_of(ledger.left_of(*hardware), args.replicas);
                    (Machine::Cpu { hardware, no_gpu: no_gpu.clone() }, 1.0)
                }
                Machine::Gpus(gpus) => {
                    let (free, fraction) = ledger.free_gpus(gpus, &claim, args)?;
                    (Machine::Gpus(free), fraction)
                }
                Machine::OneRank(_) => unreachable!("a launcher finds whole replicas"),
            };
            let mut plan = match machine.plan_within(fraction, config, dtype, &args.replica) {
                outcome if args.replicas == 1 && ledger.claims.is_empty() => outcome?,
                outcome => outcome.with_context(|| {
                    format!("replica {} of {} does not fit beside the others", index + 1, args.replicas)
                })?,
            };
            let ranks = if let Machine::Gpus(free) = &machine {
                if claim.is_encoder && !args.replica.gpu.has_fraction() {
                    fraction *= keep_to_need(&mut plan);
                }
                claim.take(free, plan.num_shard, fraction);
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

    /// Those of `gpus` that have room for one more replica, the emptiest first, and the fraction that it may take.
    ///
    /// If none is given, a decoder takes all that encoders have left of a GPU, and an encoder plans in what is free.
    fn free_gpus(&self, gpus: &[Gpu], pending: &Claim, args: &LaunchArgs) -> Result<(Vec<Gpu>, f64)> {
        let claims = || self.claims.values().chain([pending]);
        let used = |gpu: &Gpu| claims().filter_map(|claim| claim.gpus.get(&gpu.uuid)).sum::<f64>();
        let given = args.replica.gpu.has_fraction().then(|| args.replica.gpu.fraction());
        let has_decoder = |gpu: &Gpu| claims().any(|claim| !claim.is_encoder && claim.gpus.contains_key(&gpu.uuid));
        let has_room = |gpu: &&Gpu| match given {
            Some(fraction) => used(gpu) + fraction <= WHOLE,
            None => used(gpu) * WHOLE < 1.0 && (pending.is_encoder || !has_decoder(gpu)),
        };
        let mut free: Vec<_> = gpus.iter().filter(has_room).cloned().collect();
        free.sort_by(|a, b| used(a).total_cmp(&used(b)));
        let shards = args.replica.wishes().num_shard.unwrap_or(1);
        let needed = if args.replica.gpu.choice.share_gpus { 1 } else { shards.min(gpus.len()) };
        let holders = self.claims.iter().filter(|(_, claim)| !claim.gpus.is_empty());
        let holders: String = holders.map(|(name, _)| format!(", beside the model {name:?}")).collect();
        let or_first =
            if pending.is_encoder { ". An encoder that starts before a decoder needs no fraction" } else { "" };
        ensure!(
            free.len() >= needed.max(1),
            "too few GPUs for --replicas {} of --num-shard {shards}: there are {}{holders}. Give fewer replicas or \
             more GPUs; or, to share GPUs, give each a --cuda-memory-fraction so that those on one GPU sum to at most 1\
             {or_first}",
            args.replicas,
            gpus.len(),
        );
        // A decoder whose shard count is open may spread over all of them.
        let reach = if pending.is_encoder { shards } else { args.replica.wishes().num_shard.unwrap_or(usize::MAX) };
        let left = free.iter().take(reach).map(|gpu| 1.0 - used(gpu)).fold(1.0, f64::min);
        Ok((free, given.unwrap_or(left)))
    }
}

impl Claim {
    fn take(&mut self, free: &[Gpu], shards: usize, fraction: f64) {
        for gpu in free.iter().take(shards) {
            *self.gpus.entry(gpu.uuid.clone()).or_default() += fraction;
        }
    }
}

/// Lowers a plan's fraction of each GPU to what it needs, and returns how much of the former fraction that is.
fn keep_to_need(plan: &mut Plan) -> f64 {
    let needed = plan.needed_bytes() + SPARE_BYTES;
    let Hardware::Gpus { memory_bytes, fraction, .. } = &mut plan.hardware else { return 1.0 };
    let kept = (needed as f64 / *memory_bytes as f64 / *fraction).min(1.0);
    *fraction *= kept;
    kept
}

/// What each of several replicas of an encoder gets, where they take the GPUs in turn.
pub fn turn_of(hardware: Hardware, replicas: usize, shards: usize) -> Hardware {
    let Hardware::Gpus { count, memory_bytes, fraction } = hardware else { return share_of(hardware, replicas) };
    let on_fullest = (replicas * shards.min(count)).div_ceil(count).max(1);
    Hardware::Gpus { count, memory_bytes, fraction: fraction / on_fullest as f64 }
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
