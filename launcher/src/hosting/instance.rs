//! One model on this machine: its files, its share of the hardware, and a supervisor for each replica.

use anyhow::{Error, Result, anyhow};
use shardfleet_checkpoint::Manifest;
use shardfleet_planner::Hardware;
use shardfleet_router::{ModelHandle, ModelSpec, ReplicaHandle};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::{
    HostContext,
    identity::{ModelFiles, verify},
    resources::{ReplicaPlacement, Reservation},
};
use crate::{
    flags::{LaunchArgs, ShardSpec},
    machine::{
        Machine, PlanInput, cpu,
        prepare::{self, PreparedModel, prepare},
        task::GpuUse,
    },
    supervisor::{GroupSpec, Supervisor},
};

/// Nothing else can reach the shards' private sockets, so there is no router to outrank.
const EPOCH: u64 = 1;

pub struct ModelInstance {
    pub handle: ModelHandle,
    /// Each ends with the report of a replica that has failed for good, or when told to.
    supervisors: JoinSet<Option<(ReplicaHandle, Error)>>,
    kill: CancellationToken,
    manifest: Manifest,
    _reservation: Reservation,
}

impl ModelInstance {
    /// Fetches the model once, and starts all its replicas. Gives none if `stop` comes first, by when any that had
    /// started are gone. `title` is the `model_name` of a launch request.
    pub async fn start(
        host: &HostContext,
        name: &str,
        title: Option<String>,
        args: &LaunchArgs,
        stop: &CancellationToken,
    ) -> Result<Option<Self>> {
        args.replica.gpu.explain_unneeded();
        let (source, machine, kernels) = (args.model.source()?, Machine::find(&args.replica)?, cpu::kernels()?);
        if let Err(too_few) = host.resources.check(&machine, args) {
            // Some models share GPUs, and only the config can tell whether this is one.
            match stop.run_until_cancelled(prepare::fetch_task(&args.model)).await {
                None => return Ok(None),
                Some(Some(task)) if task.gpu_use() == GpuUse::AsNeeded => {}
                Some(_) => return Err(too_few),
            }
        }
        let prepared = stop.run_until_cancelled(prepare(&args.model, &args.replica, machine));
        let Some(model) = prepared.await.transpose()? else { return Ok(None) };
        let PreparedModel { checkpoint, config, adapters, task, machine, .. } = &model;
        for key in checkpoint.idle_overrides() {
            tracing::warn!("overriding {key:?} in config.json changes nothing: it has that value, or is not used");
        }
        let files = stop.run_until_cancelled(ModelFiles::hash(checkpoint.clone(), config.clone(), adapters.clone()));
        let Some(files) = files.await.transpose()? else { return Ok(None) };
        let key = files.key(name.to_owned(), args.name.aliases(), &source)?;
        let dtype = config.weight_dtype(&checkpoint.dir, args.replica.dtype)?;
        let (placements, reservation) =
            host.resources.place(name, machine, PlanInput { config, task: *task, dtype }, args)?;
        placements.iter().for_each(|place| place.machine.announce(place.plan.num_shard, kernels.name()));
        tracing::info!("{}", placements[0].plan);
        warn_of_crowding(machine, &placements);
        let (pinned, hub) = (args.replica.with_parts_of(config), args.model.hub());
        let start = |(replica, ReplicaPlacement { plan, ranks, .. }): (usize, ReplicaPlacement)| {
            let group = GroupSpec {
                model: name.to_owned(),
                replica,
                ranks,
                log_flags: host.log.for_child((args.replicas > 1).then_some(replica)),
                step_timeout: host.models.step_timeout,
            };
            Supervisor::start(group, |rank, addresses| {
                ShardSpec::supervised(rank, addresses, (checkpoint, &files.manifest), (&args.model, &pinned), &plan)
            })
        };
        let groups = placements.into_iter().enumerate().map(start).collect::<Result<Vec<_>>>()?;

        // The tokenizer loads while the shards do.
        let factory = if title.is_some() { host.models.in_process() } else { host.models.clone() };
        let spec = match stop.run_until_cancelled(factory.describe(key, &files, &hub)).await {
            Some(Ok(spec)) => spec,
            failed_or_stopped => {
                for group in groups {
                    group.stop().await;
                }
                return failed_or_stopped.transpose().map(|_| None);
            }
        };
        let (aliases, request_limit, picture_rules) =
            (args.name.aliases(), args.request_limits, args.model.pictures.rules());
        let handle = host.router.add_model(ModelSpec { aliases, title, request_limit, picture_rules, ..spec });
        let (mut supervisors, kill) = (JoinSet::new(), CancellationToken::new());
        for mut group in groups {
            let replica = handle.add_replica(host.models.replica(group.addresses(), EPOCH), group.devices());
            let kill = kill.clone();
            supervisors.spawn(async move {
                let report = kill.run_until_cancelled(group.keep_alive(&replica)).await;
                group.stop().await;
                report.map(|report| (replica, report))
            });
        }
        Ok(Some(Self { handle, supervisors, kill, manifest: files.manifest, _reservation: reservation }))
    }

    /// Waits until the last replica has failed for good, and gives its report. Safe to cancel.
    pub async fn failure(&mut self) -> Error {
        while let Some(Ok(Some((replica, report)))) = self.supervisors.join_next().await {
            if self.supervisors.is_empty() {
                return report;
            }
            replica.fail(summary(&report));
            tracing::error!("{report:#}");
            tracing::warn!(left = self.supervisors.len(), "going on without a replica");
        }
        anyhow!("the supervisor of a replica has panicked")
    }

    /// Whether its folder now holds another revision.
    pub async fn is_outdated(&self) -> bool {
        let error = verify(&self.manifest).await.err();
        matches!(error.and_then(|error| error.downcast().ok()), Some(shardfleet_checkpoint::Error::Changed(_)))
    }

    /// Kills every shard, waits until they are gone, and frees the hardware.
    pub async fn stop(mut self) {
        self.kill.cancel();
        while self.supervisors.join_next().await.is_some() {}
    }
}

/// What clients may read of a failure. The full report holds log lines.
pub fn summary(report: &Error) -> String {
    let text = format!("{report:#}");
    let cause = text.lines().skip(1).take(1).filter(|line| line.starts_with("likely cause"));
    text.lines().take(1).chain(cause).collect::<Vec<_>>().join("; ")
}

fn warn_of_crowding(machine: &Machine, placements: &[ReplicaPlacement]) {
    let threads: usize = placements.iter().map(|place| place.plan.num_shard * place.plan.threads).sum();
    if let Machine::Cpu { hardware: Hardware::Cpu { cores, .. }, .. } = *machine
        && threads > cores
    {
        let counts = [
            ("--replicas", placements.len()),
            ("--num-shard", placements[0].plan.num_shard),
            ("--threads", placements[0].plan.threads),
        ];
        let flags: Vec<_> = counts.into_iter().filter(|&(_, count)| count > 1).map(|(flag, _)| flag).collect();
        tracing::warn!("{threads} threads share {cores} cores, which is slower: lower {}", flags.join(" or "));
    }
}
