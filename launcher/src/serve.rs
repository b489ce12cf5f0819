//! `shardfleet serve`: a router in this process, over shard processes that it supervises.

use std::ffi::OsString;

use anyhow::Result;
use clap::Args;
use shardfleet_checkpoint::plan::{Hardware, Plan};

use crate::{
    foreign::ForeignArgs,
    front::{Front, FrontArgs},
    logging::LogArgs,
    machine::{Machine, placement},
    model::{self, Model},
    options::{ModelArgs, ReplicaArgs},
    signals::Signals,
    supervisor::{GroupSpec, RankSpec, Supervisor},
};

/// Nothing else can reach the shards' private sockets, so there is no router to outrank.
const EPOCH: u64 = 1;

#[derive(Args)]
pub struct ServeArgs {
    #[command(flatten)]
    pub model: ModelArgs,
    #[command(flatten)]
    pub replica: ReplicaArgs,
    #[command(flatten)]
    front: FrontArgs,
    #[command(flatten)]
    pub foreign: ForeignArgs,
}

pub async fn run(args: ServeArgs, log: &LogArgs) -> Result<()> {
    args.foreign.check()?;
    args.replica.gpu.explain_unneeded();
    let (source, machine) = (args.model.source()?, Machine::find(&args.replica)?);
    let kernels = model::kernels()?.name();
    let mut signals = Signals::listen()?;
    let front = Front::bind(&args.front).await?;
    let Some(model) = signals.unless_stopped(model::prepare(&source, args.model.hub(), &args.replica, machine)).await?
    else {
        return Ok(());
    };
    model.machine.announce(model.plan.num_shard, kernels);
    tracing::info!("{}", model.plan);
    warn_of_crowding(&model.plan);

    let mut supervisor = Supervisor::start(GroupSpec {
        ranks: match &model.machine {
            Machine::Gpus(gpus) => placement::rank_specs(gpus, &model.plan, &args.replica.gpu),
            _ => vec![RankSpec::on_cpu(); model.plan.num_shard],
        },
        arguments: shard_arguments(&model, &args.replica, log),
        step_timeout: args.front.step_timeout,
    })?;
    let outcome = async {
        let served =
            front.add_model(&args.model, (&model.checkpoint, &model.config), supervisor.addresses(), EPOCH).await?;
        let handle = served.handle.clone();
        front.run(served, signals, supervisor.keep_alive(|| handle.tokens_served())).await
    };
    let outcome = outcome.await;
    supervisor.stop().await;
    outcome
}

fn warn_of_crowding(plan: &Plan) {
    let threads = plan.num_shard * plan.threads;
    if let Hardware::Cpu { cores, .. } = plan.hardware
        && threads > cores
    {
        tracing::warn!("{threads} threads share {cores} cores, which is slower: lower --num-shard or --threads");
    }
}

/// Everything is spelt out, so that a restarted shard cannot decide differently.
fn shard_arguments(model: &Model, replica: &ReplicaArgs, log: &LogArgs) -> Vec<OsString> {
    let Plan { hardware, num_shard, threads, dtype, budgets, .. } = &model.plan;
    let mut model_id = OsString::from("--model-id=");
    model_id.push(&model.checkpoint.dir);
    let flags = [
        format!("--device={}", if hardware.is_cpu() { "cpu" } else { "cuda" }),
        format!("--dtype={dtype}"),
        format!("--quantize={}", model.plan.quantize.map_or("none", |mode| mode.name())),
        format!("--num-shard={num_shard}"),
        format!("--threads={threads}"),
        format!("--max-input-tokens={}", budgets.max_input_tokens),
        format!("--max-total-tokens={}", budgets.max_total_tokens),
        format!("--max-batch-prefill-tokens={}", budgets.max_batch_prefill_tokens),
        format!("--max-batch-total-tokens={}", budgets.max_batch_total_tokens),
        format!("--max-batch-size={}", budgets.max_batch_size),
        format!("--rendezvous-timeout={}", replica.rendezvous_timeout.as_secs_f64()),
        format!("--log-level={}", log.log_level),
    ];
    let flags = flags.into_iter().chain(log.json_output.then(|| "--json-output".to_owned()));
    let flags = flags.chain(replica.wishes().max_batch_total_tokens.is_none().then(|| "--pool-is-derived".to_owned()));
    flags.map(OsString::from).chain([model_id]).collect()
}
