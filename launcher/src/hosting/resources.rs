//! Divides this machine's GPUs, cores and memory among the replicas of all models.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use anyhow::{Context, Result, ensure};
use shardfleet_cuda::devices::Gpu;
use shardfleet_planner::{Hardware, Plan, ShardPlan};

use super::lock;
use crate::{
    flags::LaunchArgs,
    machine::{
        Machine, PlanInput, cpu,
        placement::{self, RankPlacement},
        task::GpuUse,
    },
};

/// Allows for fractions that sum to 1 only on paper.
const WHOLE: f64 = 1.0 + 1e-6;

/// Added to the share of a GPU that a plan needs, for the driver's rounding.
const SPARE_BYTES: u64 = 64 << 20;

/// What a model has been given.
struct Allocation {
    /// The share of each GPU's memory, by UUID.
    gpus: HashMap<String, f64>,
    cpu_bytes: u64,
    gpu_use: GpuUse,
}

#[derive(Default)]
struct Allocations {
    by_model: HashMap<String, Allocation>,
    /// What was free when no model had any. A pool's pages count as free until they are first used.
    cpu_bytes: u64,
}

#[derive(Clone, Default)]
pub struct Resources(Arc<Mutex<Allocations>>);

/// One replica's part of the machine.
pub struct ReplicaPlacement {
    pub machine: Machine,
    pub plan: Plan,
    pub ranks: Vec<RankPlacement>,
}

/// Dropping it frees what the model was given.
pub struct Reservation(Resources, String);

impl Drop for Reservation {
    fn drop(&mut self) {
        lock(&self.0.0).by_model.remove(&self.1);
    }
}

impl Resources {
    /// Whether there are enough GPUs for a model that fills them. It needs no download.
    pub fn check(&self, machine: &Machine, args: &LaunchArgs) -> Result<()> {
        let (Machine::Gpus(gpus), shards) = (machine, args.replica.plan_options().num_shard.unwrap_or(1)) else {
            return Ok(());
        };
        // Too few for even one replica has a better message of its own.
        if shards > gpus.len() && !args.replica.gpu.selection.share_gpus {
            return Ok(());
        }
        let (allocations, mut allocation) = (lock(&self.0), Allocation::new(GpuUse::Fill));
        for _ in 0..args.replicas {
            let (free, fraction) = allocations.free_gpus(gpus, &allocation, args)?;
            allocation.take(&free, shards, fraction);
        }
        Ok(())
    }

    /// Plans each replica of the model `name`, and sets aside what they need.
    pub fn place(
        &self,
        name: &str,
        machine: &Machine,
        model: PlanInput,
        args: &LaunchArgs,
    ) -> Result<(Vec<ReplicaPlacement>, Reservation)> {
        let (mut allocations, mut placements) = (lock(&self.0), Vec::new());
        let mut allocation = Allocation::new(model.task.gpu_use());
        for index in 0..args.replicas {
            let (machine, mut fraction) = match machine {
                Machine::Cpu { hardware, no_gpu } => {
                    let hardware = share_of(allocations.left_of(*hardware), args.replicas);
                    (Machine::Cpu { hardware, no_gpu: no_gpu.clone() }, 1.0)
                }
                Machine::Gpus(gpus) => {
                    let (mut free, fraction) = allocations.free_gpus(gpus, &allocation, args)?;
                    let share = model.task.even_share(gpus.len(), args.replicas, args.replica.plan_options().num_shard);
                    free.truncate(share.unwrap_or(usize::MAX));
                    (Machine::Gpus(free), fraction)
                }
                Machine::OneRank(_) => unreachable!("a launcher finds whole replicas"),
            };
            let mut plan = match machine.plan_within(fraction, model, &args.replica) {
                outcome if args.replicas == 1 && allocations.by_model.is_empty() => outcome?,
                outcome => outcome.with_context(|| {
                    format!("replica {} of {} does not fit beside the others", index + 1, args.replicas)
                })?,
            };
            let ranks = if let Machine::Gpus(free) = &machine {
                if allocation.gpu_use == GpuUse::AsNeeded && !args.replica.gpu.has_fraction() {
                    fraction *= keep_to_need(&mut plan);
                }
                allocation.take(free, plan.num_shard, fraction);
                placement::place_ranks(free, &plan)
            } else {
                allocation.cpu_bytes += plan.shards.iter().map(ShardPlan::total_bytes).sum::<u64>();
                let cores = cpu::cores_of_replica(index, args.replicas, plan.num_shard * plan.threads);
                vec![RankPlacement::Cpu { cores }; plan.num_shard]
            };
            placements.push(ReplicaPlacement { machine, plan, ranks });
        }
        allocations.by_model.insert(name.to_owned(), allocation);
        Ok((placements, Reservation(self.clone(), name.to_owned())))
    }
}

impl Allocations {
    fn left_of(&mut self, hardware: Hardware) -> Hardware {
        let Hardware::Cpu { memory_bytes, cores, compact_weights } = hardware else { return hardware };
        let claimed: u64 = self.by_model.values().map(|allocation| allocation.cpu_bytes).sum();
        if claimed == 0 {
            self.cpu_bytes = memory_bytes;
        }
        Hardware::Cpu { memory_bytes: memory_bytes.min(self.cpu_bytes.saturating_sub(claimed)), cores, compact_weights }
    }

    /// Those of `gpus` that have room for one more replica, the emptiest first, and the fraction that it may take.
    ///
    /// Without `--cuda-memory-fraction`, that is all that is free. [`keep_to_need`] may lower it once there is a plan.
    fn free_gpus(&self, gpus: &[Gpu], pending: &Allocation, args: &LaunchArgs) -> Result<(Vec<Gpu>, f64)> {
        let all = || self.by_model.values().chain([pending]);
        let used = |gpu: &Gpu| all().filter_map(|allocation| allocation.gpus.get(&gpu.uuid)).sum::<f64>();
        let given = args.replica.gpu.has_fraction().then(|| args.replica.gpu.fraction());
        let is_filled = |gpu: &Gpu| {
            all().any(|allocation| allocation.gpu_use == GpuUse::Fill && allocation.gpus.contains_key(&gpu.uuid))
        };
        let has_room = |gpu: &&Gpu| match given {
            Some(fraction) => used(gpu) + fraction <= WHOLE,
            None => used(gpu) * WHOLE < 1.0 && (pending.gpu_use == GpuUse::AsNeeded || !is_filled(gpu)),
        };
        let mut free: Vec<_> = gpus.iter().filter(has_room).cloned().collect();
        free.sort_by(|a, b| used(a).total_cmp(&used(b)));
        let shards = args.replica.plan_options().num_shard.unwrap_or(1);
        let needed = if args.replica.gpu.selection.share_gpus { 1 } else { shards.min(gpus.len()) };
        let holders = self.by_model.iter().filter(|(_, allocation)| !allocation.gpus.is_empty());
        let holders: String = holders.map(|(name, _)| format!(", beside the model {name:?}")).collect();
        let (or_first, reach) = match pending.gpu_use {
            GpuUse::AsNeeded => (". An encoder that starts before a decoder needs no fraction", shards),
            // With its shard count open, it may spread over all the GPUs.
            GpuUse::Fill => ("", args.replica.plan_options().num_shard.unwrap_or(usize::MAX)),
        };
        ensure!(
            free.len() >= needed.max(1),
            "too few GPUs for --replicas {} of --num-shard {shards}: there are {}{holders}. Give fewer replicas or \
             more GPUs; or, to share GPUs, give each a --cuda-memory-fraction so that those on one GPU sum to at most 1\
             {or_first}",
            args.replicas,
            gpus.len(),
        );
        let left = free.iter().take(reach).map(|gpu| 1.0 - used(gpu)).fold(1.0, f64::min);
        Ok((free, given.unwrap_or(left)))
    }
}

impl Allocation {
    fn new(gpu_use: GpuUse) -> Self {
        Self { gpus: HashMap::new(), cpu_bytes: 0, gpu_use }
    }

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

/// What each of several replicas gets, where they take the GPUs in turn and only the memory that they need.
pub fn share_in_turn(hardware: Hardware, replicas: usize, shards: usize) -> Hardware {
    let Hardware::Gpus { count, memory_bytes, fraction } = hardware else { return share_of(hardware, replicas) };
    let on_fullest = (replicas * shards.min(count)).div_ceil(count).max(1);
    Hardware::Gpus { count, memory_bytes, fraction: fraction / on_fullest as f64 }
}

/// What each of several replicas gets.
pub fn share_of(hardware: Hardware, replicas: usize) -> Hardware {
    match hardware {
        Hardware::Cpu { memory_bytes, cores, compact_weights } => Hardware::Cpu {
            memory_bytes: memory_bytes / replicas as u64,
            cores: (cores / replicas).max(1),
            compact_weights,
        },
        Hardware::Gpus { count, memory_bytes, fraction } => {
            let count = count.min(count * (WHOLE / fraction) as usize / replicas);
            Hardware::Gpus { count, memory_bytes, fraction }
        }
    }
}
