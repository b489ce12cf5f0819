//! `shardfleet profile`: where a step's time goes on this machine's processor, against its limits.

use std::io::{self, Write};

use anyhow::{Result, ensure};
use clap::Args;
use shardfleet_shard::{
    Assignment,
    profile::{self, Load, Report, Timing},
};

use crate::{
    flags::{DeviceArg, ModelArgs, ReplicaArgs},
    machine::{
        Machine, cpu,
        prepare::{PreparedModel, prepare},
        task::TaskKind,
    },
};

#[derive(Args)]
pub struct ProfileArgs {
    /// Tokens in each prompt [default: 512, or an encoder's longest input if that is less]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=1 << 24), value_name = "TOKENS")]
    input_tokens: Option<u32>,
    /// Decoding steps to time, or steps of an encoder or of an image of --max-image-size
    #[arg(long, default_value_t = 32, value_parser = clap::value_parser!(u32).range(1..=1 << 24), value_name = "TOKENS")]
    output_tokens: u32,
    /// Sequences in each of those steps
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..), value_name = "N")]
    batch_size: u16,
    /// Print JSON instead of tables
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    replica: ReplicaArgs,
}

pub async fn run(mut args: ProfileArgs) -> Result<()> {
    ensure!(
        args.replica.device != DeviceArg::Cuda,
        "profile times the CPU: for a GPU's kernels, run `shardfleet selftest`"
    );
    ensure!(
        args.replica.plan_options().num_shard.is_none_or(|count| count == 1),
        "profile runs one shard: drop --num-shard"
    );
    ensure!(
        args.replica.draft.tokens() == 0,
        "profile times plain steps: drop --speculate, --speculative-config, and any draft model or head"
    );
    args.replica.device = DeviceArg::Cpu;
    let (isa, machine) = (cpu::kernels()?, Machine::find(&args.replica)?);
    let PreparedModel { checkpoint, config, task, plan, .. } = prepare(&args.model, &args.replica, machine).await?;

    ensure!(
        task != TaskKind::Image || (args.input_tokens, args.batch_size) == (None, 1),
        "profile makes one image, of --max-image-size and --max-input-tokens: drop --input-tokens and --batch-size"
    );
    let usual = match task {
        TaskKind::Generate => 512,
        TaskKind::Encode | TaskKind::Image => plan.budgets.max_input_tokens.min(512),
    };
    let (input_tokens, decoding_steps) =
        (args.input_tokens.map_or(usual, |count| count as usize), args.output_tokens as usize);
    let (load, budgets) = (Load { sequences: args.batch_size.into(), input_tokens, decoding_steps }, plan.budgets);
    let [request, all] = match task {
        TaskKind::Generate => [
            (load.total_tokens(), budgets.max_total_tokens, "--max-total-tokens"),
            (load.pool_tokens(), budgets.max_batch_total_tokens, "--max-batch-total-tokens"),
        ],
        TaskKind::Encode | TaskKind::Image => [
            (input_tokens, budgets.max_input_tokens, "--max-input-tokens"),
            (input_tokens * load.sequences, budgets.max_batch_prefill_tokens, "--max-batch-prefill-tokens"),
        ],
    };
    for (needed, budget, flag) in [request, (load.sequences, budgets.max_batch_size, "--max-batch-size"), all] {
        ensure!(
            needed <= budget,
            "this load needs a {flag} of {needed}, and it is {budget}: lower --input-tokens or --batch-size, or raise it"
        );
    }
    let (dir, tokenizer_dir) = (checkpoint.dir, checkpoint.tokenizer_dir);
    let assignment = Assignment {
        dir,
        tokenizer_dir,
        config,
        dtype: plan.dtype,
        rank: 0,
        size: 1,
        budgets,
        text_encoders_on_host: false,
    };
    let report = profile::run(&assignment, isa, plan.threads, plan.shards[0].weights_bytes as usize, load)?;
    let mut out = io::stdout().lock();
    if args.json {
        writeln!(out, "{}", serde_json::to_string_pretty(&report)?)?;
    } else {
        print_tables(&mut out, &report)?;
    }
    Ok(())
}

fn print_tables(out: &mut impl Write, report: &Report) -> io::Result<()> {
    let rates = report.peak_multiply_adds_a_second.iter().map(|(name, rate)| format!("{:.0} in {name}", 2e-9 * rate));
    writeln!(out, "kernels: {}; threads: {}", report.kernels, report.threads)?;
    let rates = rates.collect::<Vec<_>>().join(", ");
    writeln!(out, "peaks: {:.1} GB/s; GOP/s {rates}", report.peak_bytes_a_second / 1e9)?;
    for phase in &report.phases {
        writeln!(
            out,
            "\n{:36} {:>10} {:>6} {:>7} {:>7} {:>9}",
            phase.name, "ms", "share", "GB/s", "GOP/s", "of limit"
        )?;
        for (name, timing) in phase.operations.iter().map(|it| (it.name.as_str(), it)).chain([("in all", phase)]) {
            let Timing { seconds, least_seconds, bytes, multiply_adds, .. } = timing;
            write!(out, "  {name:34} {:10.2} {:5.1}%", seconds * 1e3, 100.0 * seconds / phase.seconds)?;
            if *least_seconds > 0.0 {
                let (bandwidth, rate) = (bytes / seconds / 1e9, 2e-9 * multiply_adds / seconds);
                write!(out, " {bandwidth:7.1} {rate:7.0} {:8.0}%", 100.0 * least_seconds / seconds)?;
            }
            writeln!(out)?;
        }
    }
    Ok(())
}
