//! `shardfleet shard`: one rank of a replica, alone or as a child of `serve`.

use anyhow::{Context, Result, ensure};
use clap::Args;
use rustix::thread::{CpuSet, sched_setaffinity};
use shardfleet_planner::Hardware;
use shardfleet_proto::transport::{Address, Listener};
use shardfleet_router::{Registration, ShardRecord};
use shardfleet_shard::{Assignment, Device, Failure, Phase, ShardOptions};
use tokio::sync::Notify;

use crate::{
    fleet::{self, FleetArgs},
    lifeline::{self, Status},
    machine::Machine,
    model::{self, Model},
    options::{GraceArgs, ModelArgs, NameArgs, ReplicaArgs, TokenArgs},
    signals::{Signals, Stop},
};

#[derive(Args)]
pub struct ShardArgs {
    /// This shard's place in its group, from 0
    #[arg(long, env = "SHARDFLEET_RANK", default_value = "0", value_name = "N")]
    pub rank: usize,
    /// Where routers and peers reach it: HOST:PORT or unix:PATH
    #[arg(long, env = "SHARDFLEET_LISTEN", value_name = "ADDRESS")]
    listen: Address,
    /// The --listen address of rank 0; every other rank needs it
    #[arg(long, env = "SHARDFLEET_MASTER_ADDR", value_name = "ADDRESS")]
    master_addr: Option<Address>,
    /// With --redis-url, what all ranks of this group call it [default: rank 0's address, as --master-addr spells it]
    #[arg(long, env = "SHARDFLEET_REPLICA_NAME", value_name = "NAME")]
    replica_name: Option<String>,
    /// The processors that the launcher has set aside for its replica
    #[arg(long, hide = true, value_delimiter = ',')]
    cores: Vec<usize>,
    /// Report to a launcher on standard output, and exit when it does
    #[arg(long, hide = true)]
    supervised: bool,
    /// The launcher chose --max-batch-total-tokens, so a GPU with less room may take less
    #[arg(long, hide = true)]
    pool_is_derived: bool,
    #[command(flatten)]
    grace: GraceArgs,
    #[command(flatten)]
    token: TokenArgs,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    name: NameArgs,
    #[command(flatten)]
    replica: ReplicaArgs,
    #[command(flatten)]
    fleet: FleetArgs,
}

pub async fn run(args: ShardArgs) -> Result<()> {
    if args.supervised {
        lifeline::hold(&args.listen)?;
    }
    let outcome = serve(&args).await;
    if let (Err(error), true) = (&outcome, args.supervised) {
        let failure = error.downcast_ref().cloned().unwrap_or_else(|| Failure::other(format_args!("{error:#}")));
        lifeline::report(&Status::Failed(failure));
    }
    outcome
}

async fn serve(args: &ShardArgs) -> Result<()> {
    let supervised = args.supervised;
    let enter = move |phase: Phase| {
        if supervised {
            lifeline::report(&Status::Entered(phase));
        }
        tracing::info!(%phase, "phase");
    };
    enter(Phase::Starting);
    confine(&args.cores)?;
    let (rank, size) = (args.rank, args.replica.wishes().num_shard.unwrap_or(1));
    ensure!(rank < size, "--rank {rank} needs a --num-shard above it, and that is {size}");
    ensure!(rank == 0 || args.master_addr.is_some(), "rank {rank} needs --master-addr, the --listen address of rank 0");
    let (source, isa, mut signals) = (args.model.source()?, model::kernels()?, Signals::listen()?);
    let mut machine = Machine::find_for_rank(&args.replica, rank)?;
    if let (Machine::Cpu { hardware: Hardware::Cpu { memory_bytes, .. }, .. }, true) = (&mut machine, supervised) {
        // The launcher has checked the fit. A second look would count the peers that have loaded twice.
        *memory_bytes = u64::MAX;
    }
    let cluster_token = args.token.token()?;
    let listener = Listener::bind(&args.listen, cluster_token.clone()).await?;
    if !supervised {
        tracing::info!(address = %listener.address(), "listening");
    }
    let store = args.fleet.store().await?;
    let advertised = store.as_ref().map(|_| args.fleet.advertised(listener.address())).transpose()?;

    if !source.is_folder()? {
        enter(Phase::Downloading);
    }
    let prepared = signals.unless_stopped(model::prepare(&source, args.model.hub(), &args.replica, machine)).await?;
    let Some(Model { checkpoint, config, machine, plan }) = prepared else { return Ok(()) };
    if !supervised {
        machine.announce(size, isa.name());
        tracing::info!("{plan}");
    }
    // It registers before it loads, so that routers show it as starting and fetch the tokenizer meanwhile.
    let model = fleet::model_key(args.name.or(source.model_id.clone()), &source, &checkpoint)?;
    let registration = store.zip(advertised).map(|(store, address)| {
        let leader = args.master_addr.as_ref().filter(|_| rank > 0).unwrap_or(&address);
        let replica = args.replica_name.clone().unwrap_or_else(|| leader.to_string());
        let device = if let Machine::OneRank(gpu) = &machine { gpu.to_string() } else { "cpu".to_owned() };
        Registration { store, address, record: ShardRecord { replica, rank, size, model, device, draining: false } }
    });
    let pool_given = args.replica.wishes().max_batch_total_tokens.is_some() && !args.pool_is_derived;
    let device = match machine {
        Machine::OneRank(gpu) => Device::Cuda(args.replica.gpu.backend_options(gpu.ordinal, pool_given)),
        _ => Device::Cpu { isa, threads: plan.threads },
    };
    let options = ShardOptions {
        assignment: Assignment { dir: checkpoint.dir, config, dtype: plan.dtype, rank, size, budgets: plan.budgets },
        device,
        master: args.master_addr.clone(),
        cluster_token,
        rendezvous_timeout: args.replica.rendezvous_timeout,
        speculate: args.replica.speculate.into(),
    };

    let drain = Notify::new();
    let out_of_time = async {
        if signals.next().await == Stop::Drain {
            drain.notify_one();
            let _ = tokio::time::timeout(args.grace.graceful_termination_timeout, signals.next()).await;
        }
    };
    let drained = async {
        match &registration {
            Some(registration) => registration.keep(drain.notified()).await,
            None => drain.notified().await,
        }
    };
    let outcome = tokio::select! {
        ended = shardfleet_shard::run(options, listener, enter, drained) => ended,
        () = out_of_time => Ok(()),
    };
    if let Some(registration) = registration {
        registration.leave().await;
    }
    Ok(outcome?)
}

/// Threads that start later inherit it.
fn confine(cores: &[usize]) -> Result<()> {
    if cores.is_empty() {
        return Ok(());
    }
    let mut set = CpuSet::new();
    cores.iter().filter(|&&core| core < CpuSet::MAX_CPU).for_each(|&core| set.set(core));
    sched_setaffinity(None, &set).with_context(|| format!("cannot run on the processors {cores:?}"))
}
