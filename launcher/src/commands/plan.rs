//! `shardfleet plan`: what `serve` would choose, here or on described hardware.

use std::io::Write;

use anyhow::{Result, anyhow, bail, ensure};
use clap::Args;
use shardfleet_checkpoint::{CLIP_TOKENIZER, Checkpoint, Files, ModelConfig, Source, Weights, host::Host};
use shardfleet_planner::{Hardware, Plan, plan};
use shardfleet_shard::check_weights;
use shardfleet_tokenizer::Tokenizer;

use super::serve::ServeArgs;
use crate::{
    flags::{DeviceArg, ModelArgs, parse::positive},
    hosting::{
        generation_defaults,
        resources::{Resources, share_in_turn, share_of},
    },
    machine::{
        self, Machine, PlanInput, placement,
        task::{GpuUse, TaskKind},
    },
};

#[derive(Args)]
pub struct PlanArgs {
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
    /// Plan for a CPU host with this much memory, such as 16GiB
    #[arg(long, value_parser = bytes, conflicts_with = "gpu_memory", value_name = "SIZE")]
    memory: Option<u64>,
    /// Plan for GPUs with this much memory each, such as 24GiB
    #[arg(long, value_parser = bytes, value_name = "SIZE")]
    gpu_memory: Option<u64>,
    /// How many such GPUs there are [default: 1]
    #[arg(long, requires = "gpu_memory", value_parser = positive, value_name = "N")]
    gpu_count: Option<usize>,
    #[command(flatten)]
    serve: ServeArgs,
}

impl PlanArgs {
    /// The hardware that the flags describe, if they describe any.
    fn described(&self) -> Result<Option<Hardware>> {
        let replica = &self.serve.launch.replica;
        Ok(match (self.gpu_memory, self.memory, machine::wanted_device(replica.device, &replica.gpu.selection)?) {
            (Some(_), _, DeviceArg::Cpu) => bail!("--gpu-memory describes GPUs, but --device is cpu: drop one of them"),
            (_, Some(_), DeviceArg::Cuda) => bail!("--memory describes a CPU host: for GPUs, give --gpu-memory"),
            (Some(_), ..) if !replica.gpu.selection.gpus.is_empty() || replica.gpu.selection.share_gpus => {
                bail!("--gpus and --share-gpus are for this machine's GPUs, and --gpu-memory describes others")
            }
            (Some(memory_bytes), ..) => {
                let (count, fraction) = (self.gpu_count.unwrap_or(1), replica.gpu.fraction());
                Some(Hardware::Gpus { count, memory_bytes, fraction })
            }
            // Its processor is not known, so weights are counted at their most.
            (None, Some(memory_bytes), _) => {
                Some(Hardware::Cpu { memory_bytes, cores: Host::probe().cores, compact_weights: false })
            }
            (None, None, _) => None,
        })
    }

    fn plan_here(&self, model: PlanInput) -> Result<Plan> {
        let replica = &self.serve.launch.replica;
        let machine = Machine::find(replica).map_err(|error| {
            anyhow!("{error}\nto plan for other GPUs, describe them, such as --gpu-count 2 --gpu-memory 24GiB")
        })?;
        let machine = machine.for_model(model.config, replica)?;
        let (placements, _) = Resources::default().place("", &machine, model, &self.serve.launch)?;
        let mut plan = placements[0].plan.clone();
        let subject = |index| if placements.len() > 1 { format!("replica {index}") } else { "it".to_owned() };
        for (index, place) in placements.iter().enumerate() {
            plan.notes.push(format!(
                "{} would run on {}",
                subject(index),
                place.machine.describe(place.plan.num_shard)
            ));
        }
        if !plan.hardware.is_cpu() {
            plan.notes
                .push("this counts each GPU's whole memory; `shardfleet doctor` shows how much is free now".into());
        }
        Ok(plan)
    }
}

pub async fn run(args: PlanArgs) -> Result<()> {
    args.serve.launch.compat.check()?;
    args.serve.launch.replica.check()?;
    ensure!(
        args.serve.models_file().is_none(),
        "`plan` takes one model and not a TOML --config: give each model's flags in turn"
    );
    let (replicas, replica) = (args.serve.launch.replicas, &args.serve.launch.replica);
    let described = args.described()?;
    let checkpoint = args.serve.launch.model.open(Files::Config).await?;
    let mut config = replica.apply(checkpoint.config()?)?;
    machine::adapters::open_named(&replica.lora, &mut config, &args.serve.launch.model.hub()).await?;
    machine::draft::open_named(&replica.draft, &mut config, Files::Config, &args.serve.launch.model.hub()).await?;
    args.serve.launch.model.task.check(config.task.name())?;
    check_files(&args.serve.launch.model, &checkpoint, &config)?;
    let dtype = config.weight_dtype(&checkpoint.dir, replica.dtype)?;
    let model = PlanInput { config: &config, task: TaskKind::of(&config), dtype };
    let even_share = model.task.even_share(args.gpu_count.unwrap_or(1), replicas, replica.plan_options().num_shard);
    let described = described.map(|hardware| match model.task.gpu_use() {
        GpuUse::AsNeeded if !replica.gpu.has_fraction() && even_share.is_none() => {
            share_in_turn(hardware, replicas, replica.plan_options().num_shard.unwrap_or(1))
        }
        _ => share_of(hardware, replicas),
    });
    let has_gpu = !matches!(described, Some(Hardware::Gpus { count: 0, .. }));
    ensure!(has_gpu, "too few GPUs for --replicas {replicas}: raise --gpu-count, or lower --cuda-memory-fraction");
    let mut plan = match described {
        None => args.plan_here(model)?,
        Some(cpu @ Hardware::Cpu { .. }) => plan(&config, dtype, &cpu, &replica.plan_options())?,
        Some(gpus) => {
            machine::check_model(&config)?;
            placement::plan_for(&gpus, None, model, replica)??
        }
    };
    plan.notes.extend((replicas > 1).then(|| format!("this is one of {replicas} replicas")));
    let text = if args.json { serde_json::to_string_pretty(&plan)? } else { plan.to_string() };
    Ok(writeln!(std::io::stdout(), "{}", text.trim_end())?)
}

/// Fails as `serve` would, on the files that are at hand. A plan needs only the config, so none is fetched for this.
fn check_files(model: &ModelArgs, checkpoint: &Checkpoint, config: &ModelConfig) -> Result<()> {
    generation_defaults(checkpoint)?;
    // A snapshot of the hub may lack files that `serve` would fetch.
    let is_whole = checkpoint.commit.is_none()
        || model.hub().has_cached(&Source { revision: checkpoint.commit.clone(), ..model.source()? });
    if !is_whole || !Weights::are_in(&checkpoint.dir)? {
        return Ok(());
    }
    check_weights(&checkpoint.dir, config)?;
    let tokenizer_dir = match &checkpoint.overrides.tokenizer {
        None => checkpoint.tokenizer_dir.clone(),
        Some(source) if source.is_folder()? => source.model_id.clone().into(),
        Some(_) => return Ok(()),
    };
    Tokenizer::load_with_template(&tokenizer_dir, checkpoint.overrides.chat_template.as_deref())?;
    if config.draft.as_ref().is_some_and(|draft| draft.dir.join("tokenizer.json").exists()) {
        machine::draft::check_vocabulary(&Checkpoint { tokenizer_dir, ..checkpoint.clone() }, config)?;
    }
    config.image().map(|_| Tokenizer::load(&checkpoint.dir.join(CLIP_TOKENIZER))).transpose()?;
    Ok(())
}

/// Memory is sold in binary units whatever the label says, so GB means GiB here.
fn bytes(text: &str) -> Result<u64, &'static str> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let shift = match unit.to_ascii_lowercase().trim_end_matches('b').trim_end_matches('i') {
        "m" => Some(20),
        "g" => Some(30),
        "t" => Some(40),
        _ => None,
    };
    let size = number.trim().parse::<f64>().ok().zip(shift).map(|(number, shift)| number * 2f64.powi(shift));
    size.filter(|size| *size >= 1.0).map(|size| size as u64).ok_or("give a size with its unit, such as 512MiB or 24GiB")
}

#[cfg(test)]
mod tests {
    #[test]
    fn sizes_need_a_unit() {
        for (text, size) in [("24GiB", 24 << 30), ("24 GB", 24 << 30), ("1.5g", 3 << 29), ("512Mi", 512 << 20)] {
            assert_eq!(super::bytes(text), Ok(size));
        }
        for text in ["24", "", "GiB", "-1GiB", "0GiB", "24 apples"] {
            assert!(super::bytes(text).is_err(), "{text}");
        }
    }
}
