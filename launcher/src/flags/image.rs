//! The flags of a model that makes images.

use anyhow::{Result, bail};
use clap::Args;
use serde::{Deserialize, Serialize};
use shardfleet_checkpoint::{ModelConfig, Task};
use shardfleet_planner::{ImageSize, Plan, TextEncoderDevice};

use super::{as_text, quantize::QuantizeArg};

#[derive(Args, Clone, Default, Serialize, Deserialize)]
#[command(next_help_heading = "Images")]
pub struct ImageArgs {
    /// The most pixels in an image of any shape, which memory is set aside for [default: 1024x1024, or up to 2048x1024 on a GPU with room]
    #[arg(long, env = "SHARDFLEET_MAX_IMAGE_SIZE", value_name = "WIDTHxHEIGHT")]
    pub max_image_size: Option<ImageSize>,
    /// Where CLIP and T5 run: cuda, cpu, or auto for the GPUs if they have room
    #[arg(long, env = "SHARDFLEET_TEXT_ENCODER_DEVICE", default_value = "auto", value_parser = device, value_name = "DEVICE")]
    // The full path keeps clap from reading `None` as "the flag is absent".
    pub text_encoder_device: std::option::Option<TextEncoderDevice>,
    /// Round T5 to fp8, int8 or int4, or with none, leave it [default: as --quantize]
    #[arg(long, env = "SHARDFLEET_QUANTIZE_TEXT_ENCODER", value_parser = str::parse::<QuantizeArg>, value_name = "MODE")]
    #[serde(with = "as_text::optional")]
    quantize_text_encoder: Option<QuantizeArg>,
}

impl ImageArgs {
    pub fn apply(&self, config: &mut ModelConfig) -> Result<()> {
        let Task::Image(spec) = &mut config.task else {
            let given = [
                ("--max-image-size", self.max_image_size.is_some()),
                ("--text-encoder-device", self.text_encoder_device.is_some()),
                ("--quantize-text-encoder", self.quantize_text_encoder.is_some()),
            ];
            for (flag, _) in given.into_iter().filter(|(_, is_given)| *is_given) {
                tracing::info!("{flag} is not needed: this model makes no images");
            }
            return Ok(());
        };
        if config.sum_parts.is_some() {
            bail!("--sum-parts is not supported for a model that makes images: drop it");
        }
        spec.t5_quantize = match self.quantize_text_encoder {
            None => None,
            Some(QuantizeArg::None) => Some(None),
            Some(QuantizeArg::OnLoad(mode) | QuantizeArg::Like(_, mode)) => Some(Some(mode)),
            Some(other) => bail!("--quantize-text-encoder takes none, fp8, int8 or int4, and not {other}"),
        };
        Ok(())
    }

    pub fn pinned_to(&self, plan: &Plan) -> Self {
        let Some(image) = plan.image else { return Self::default() };
        Self {
            max_image_size: Some(image.max_size),
            text_encoder_device: Some(image.text_encoder_device),
            ..self.clone()
        }
    }
}

fn device(text: &str) -> Result<Option<TextEncoderDevice>, &'static str> {
    match &*text.to_ascii_lowercase() {
        "auto" => Ok(None),
        "cpu" => Ok(Some(TextEncoderDevice::Cpu)),
        "cuda" | "gpu" => Ok(Some(TextEncoderDevice::Cuda)),
        _ => Err("give auto, cpu or cuda"),
    }
}
