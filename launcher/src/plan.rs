//! `shardfleet plan`: what `serve` would choose, here or on described hardware.

use std::io::Write;

use anyhow::{Result, bail};
use clap::Args;
use shardfleet_checkpoint::{
    Files, ModelConfig, fetch,
    host::Host,
    plan::{Hardware, plan},
};

use crate::{model::this_machine, options::Device, serve::ServeArgs};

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
    #[arg(long, requires = "gpu_memory", value_parser = crate::options::positive, value_name = "N")]
    gpu_count: Option<usize>,
    /// The share of each such GPU to use [default: 1]
    #[arg(long, requires = "gpu_memory", value_parser = fraction, value_name = "FRACTION")]
    cuda_memory_fraction: Option<f64>,
    #[command(flatten)]
    serve: ServeArgs,
}

impl PlanArgs {
    fn hardware(&self) -> Result<Hardware> {
        Ok(match (self.gpu_memory, self.memory, self.serve.replica.device) {
            (Some(_), _, Device::Cpu) => bail!("--gpu-memory describes GPUs, but --device is cpu: drop one of them"),
            (None, _, Device::Cuda) => {
                bail!("--device cuda: describe the GPUs, such as --gpu-count 2 --gpu-memory 24GiB")
            }
            (Some(memory_bytes), ..) => Hardware::Gpus {
                count: self.gpu_count.unwrap_or(1),
                memory_bytes,
                fraction: self.cuda_memory_fraction.unwrap_or(1.0),
            },
            (None, Some(memory_bytes), _) => Hardware::Cpu { memory_bytes, cores: Host::probe().cores },
            (None, None, device) => this_machine(device)?,
        })
    }
}

pub async fn run(args: PlanArgs) -> Result<()> {
    args.serve.foreign.check()?;
    args.serve.replica.check()?;
    let (hardware, replica) = (args.hardware()?, &args.serve.replica);
    let checkpoint = fetch(&args.serve.model.source()?, Files::Config, &args.serve.model.hub()).await?;
    let config = ModelConfig::load_for_planning(&checkpoint.dir)?;
    let plan = plan(&config, config.weight_dtype(&checkpoint.dir, replica.dtype)?, &hardware, &replica.wishes())?;
    let text = if args.json { serde_json::to_string_pretty(&plan)? } else { plan.to_string() };
    Ok(writeln!(std::io::stdout(), "{}", text.trim_end())?)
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

fn fraction(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|share| *share > 0.0 && *share <= 1.0).ok_or("give a number above 0 and up to 1")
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
