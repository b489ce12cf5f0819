//! `shardfleet shard`: one rank of a replica, alone or as a child of `serve`.

use std::{fmt, io::stdin};

use anyhow::{Context, Result, anyhow, ensure};
use shardfleet_planner::{Hardware, Plan};
use shardfleet_proto::transport::Listener;
use shardfleet_router::{Registration, ShardRecord};
use shardfleet_shard::{Assignment, Cause, Device, Failure, Phase, ShardOptions};
use tokio_util::sync::CancellationToken;

use crate::{
    flags::{ShardArgs, ShardSpec},
    hosting::{ModelFiles, verify},
    machine::{
        Machine, cpu,
        prepare::{PreparedModel, prepare},
    },
    signals::{Signals, Stop},
    supervisor::heartbeat::{self, ShardStatus},
};

/// A failure that the launcher has been told of. It logs one report for the group, so the shard logs none.
#[derive(Debug)]
pub struct Reported;

impl fmt::Display for Reported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the launcher has the report")
    }
}

pub async fn run(mut args: ShardArgs) -> Result<()> {
    if args.supervised {
        args.spec = ShardSpec::from_json(stdin().lock()).context("cannot read the spec on standard input")?;
        heartbeat::start(&args.spec.listen)?;
    }
    let outcome = serve(&args).await;
    if let (Err(error), true) = (&outcome, args.supervised) {
        heartbeat::report(&ShardStatus::failed(error));
        return Err(anyhow!(Reported));
    }
    outcome
}

async fn serve(args: &ShardArgs) -> Result<()> {
    let (spec, supervised) = (&args.spec, args.supervised);
    let enter = move |phase: Phase| {
        if supervised {
            heartbeat::report(&ShardStatus::Entered(phase));
        }
        tracing::info!(%phase, "phase");
    };
    enter(Phase::Starting);
    cpu::set_affinity(&spec.cores)?;
    let (rank, size) = (spec.rank, spec.replica.plan_options().num_shard.unwrap_or(1));
    ensure!(rank < size, "--rank {rank} needs a --num-shard above it, and that is {size}");
    ensure!(rank == 0 || spec.master_addr.is_some(), "rank {rank} needs --master-addr, the --listen address of rank 0");
    let mut signals = Signals::listen(spec.grace.graceful_termination_timeout)?;
    let (source, isa) = (spec.model.source()?, cpu::kernels()?);
    let mut machine = Machine::find_for_rank(&spec.replica, rank)?;
    if let (Machine::Cpu { hardware: Hardware::Cpu { memory_bytes, .. }, .. }, true) = (&mut machine, supervised) {
        // The launcher has checked the fit. A second look would count the peers that have loaded twice.
        *memory_bytes = u64::MAX;
    }
    let credentials = args.credentials.load()?;
    let listener = Listener::bind_with(&spec.listen, credentials.clone()).await?;
    if !supervised {
        tracing::info!(address = %listener.address(), "listening");
    }
    let store = args.fleet.store().await?;
    let advertised = store.as_ref().map(|_| args.fleet.advertised(listener.address())).transpose()?;

    if !source.is_folder()? {
        enter(Phase::Downloading);
    }
    let Some((files, machine, plan)) = signals.unless_stopped(open(spec, machine)).await? else { return Ok(()) };
    if !supervised {
        machine.announce(size, isa.name());
        tracing::info!("{plan}");
    }
    // It registers before it loads, so that routers show it as starting and fetch the tokenizer meanwhile.
    let model = files.key(spec.name.or(source.model_id.clone()), spec.name.aliases(), &source)?;
    let registration = store.zip(advertised).map(|(store, address)| {
        let leader = spec.master_addr.as_ref().filter(|_| rank > 0).unwrap_or(&address);
        let replica = args.replica_name.clone().unwrap_or_else(|| leader.to_string());
        let device = if let Machine::OneRank(gpu) = &machine { gpu.to_string() } else { "cpu".to_owned() };
        Registration { store, address, record: ShardRecord { replica, rank, size, model, device, draining: false } }
    });
    let pool_given = spec.replica.plan_options().max_batch_total_tokens.is_some() && !spec.pool_is_derived;
    let device = match machine {
        Machine::OneRank(gpu) => Device::Cuda(spec.replica.gpu.backend_options(gpu.ordinal, pool_given)),
        _ => Device::Cpu { isa, threads: plan.threads },
    };
    let ModelFiles { checkpoint, config, manifest, .. } = files;
    let options = ShardOptions {
        manifest,
        overrides: checkpoint.overrides,
        assignment: Assignment {
            dir: checkpoint.dir,
            tokenizer_dir: checkpoint.tokenizer_dir,
            config,
            dtype: plan.dtype,
            rank,
            size,
            budgets: plan.budgets,
            text_encoders_on_host: plan.has_text_encoders_on_host(),
        },
        hub: spec.model.hub(),
        device,
        master: spec.master_addr.clone(),
        credentials,
        rendezvous_timeout: spec.replica.rendezvous_timeout,
        speculate: spec.replica.draft.tokens(),
    };

    let drain = CancellationToken::new();
    let out_of_time = async {
        if signals.next().await == Stop::Drain {
            drain.cancel();
            let _ = tokio::time::timeout(spec.grace.graceful_termination_timeout, signals.next()).await;
        }
    };
    let drained = async {
        match &registration {
            Some(registration) => registration.keep(drain.cancelled()).await,
            None => drain.cancelled().await,
        }
    };
    let outcome = tokio::select! {
        ended = shardfleet_shard::run(options, listener, enter, drained) => ended,
        () = out_of_time => Ok(()),
    };
    if let Some(registration) = registration {
        registration.leave().await;
    }
    match outcome {
        // When a whole group is told to stop, all but the first to go see a peer leave.
        Err(Failure { cause: Cause::Peers(_), .. }) if drain.is_cancelled() => Ok(()),
        outcome => Ok(outcome?),
    }
}

/// Fetches, plans and hashes. A launcher's shard takes its launcher's hashes, and fails if the files differ from them.
async fn open(spec: &ShardSpec, machine: Machine) -> Result<(ModelFiles, Machine, Plan)> {
    if let Some(manifest) = &spec.manifest {
        verify(manifest).await?;
    }
    let PreparedModel { checkpoint, config, adapters, machine, plan, .. } =
        prepare(&spec.model, &spec.replica, machine).await?;
    let files = match spec.manifest.clone() {
        Some(manifest) => ModelFiles { checkpoint, config, manifest, adapters },
        None => ModelFiles::hash(checkpoint, config, adapters).await?,
    };
    Ok((files, machine, plan))
}
