//! FLUX.1, from the configs of a diffusers pipeline. A setting that is left out has its class's default.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::reader::{MAX_COUNT, MAX_WIDTH};
use crate::{
    Error,
    config::{
        ClipSpec, ImageSpec, ModelConfig, ModelNames, Shift, T5Spec, Task, TextEncoderShape, TransformerSpec, VaeSpec,
    },
    json::{self, Object, Settings},
    pipeline::{Component, MODEL_INDEX, SCHEDULER_CONFIG},
};

const CLASSES: [(&str, &str); 5] = [
    ("text_encoder", "CLIPTextModel"),
    ("text_encoder_2", "T5EncoderModel"),
    ("transformer", "FluxTransformer2DModel"),
    ("vae", "AutoencoderKL"),
    ("scheduler", "FlowMatchEulerDiscreteScheduler"),
];

struct File(PathBuf, Object);

impl File {
    fn read(dir: &Path, name: &str) -> Result<Self, Error> {
        let path = dir.join(name);
        let missing = || Error::file(&path, "there is no such file: give the whole folder of the pipeline");
        let file = Self(path.clone(), json::read(&path)?.ok_or_else(missing)?);
        if file.settings().raw("quantization_config").is_some() {
            let reason = "a quantised pipeline is not supported: serve the original with --quantize";
            return Err(file.settings().unsupported(reason.into()));
        }
        Ok(file)
    }

    fn settings(&self) -> Settings<'_> {
        Settings { path: &self.0, object: &self.1 }
    }
}

/// Refuses any value of `key` but the one that is implemented. `default` is the one that it has if left out.
fn only(config: Settings<'_>, key: &str, implemented: Value, default: Value) -> Result<(), Error> {
    match config.raw(key).unwrap_or(&default) {
        value if *value == implemented => Ok(()),
        value => Err(config.unsupported(format!("{key} {value} is not supported; only {implemented} is"))),
    }
}

fn only_default(config: Settings<'_>, settings: &[(&str, Value)]) -> Result<(), Error> {
    settings.iter().try_for_each(|(key, value)| only(config, key, value.clone(), value.clone()))
}

pub(crate) fn read(dir: &Path) -> Result<ModelConfig, Error> {
    check_classes(File::read(dir, MODEL_INDEX)?.settings())?;
    let [clip, t5, transformer, vae] = Component::ALL.map(|part| File::read(dir, &part.config()));
    let (t5_file, transformer_file) = (t5?, transformer?);
    let spec = ImageSpec {
        clip: read_clip(clip?.settings())?,
        t5: read_t5(t5_file.settings())?,
        transformer: read_transformer(transformer_file.settings())?,
        schedule: read_schedule(File::read(dir, SCHEDULER_CONFIG)?.settings())?,
        vae: read_vae(vae?.settings())?,
        t5_quantize: None,
    };
    // Variants that fill in or follow another image have more inputs.
    let config = transformer_file.settings();
    only(config, "in_channels", spec.token_values().into(), 64.into())?;
    only(config, "out_channels", spec.token_values().into(), spec.token_values().into())?;
    only(config, "joint_attention_dim", spec.t5.shape.hidden_size.into(), 4096.into())?;
    only(config, "pooled_projection_dim", spec.clip.shape.hidden_size.into(), 768.into())?;
    // Diffusers' own configs state no precision.
    let dtype = ["dtype", "torch_dtype"].into_iter().find_map(|key| t5_file.1.get(key)?.as_str()?.parse().ok());
    Ok(ModelConfig {
        family: "Flux",
        vision: Default::default(),
        vocab_size: spec.t5.shape.vocab_size,
        hidden_size: spec.transformer.hidden_size(),
        max_position_embeddings: ImageSpec::TEXT_TOKENS,
        task: Task::Image(Box::new(spec)),
        layers: Vec::new(),
        names: ModelNames { prefix: "", embedding: "", positions: None, layers: "", transposed: false },
        unused_tensors: Some(Vec::new()),
        window_pool: false,
        tie_word_embeddings: false,
        dtype,
        end_tokens: Vec::new(),
        quantization: None,
        fp8_kv_cache: false,
        sum_parts: None,
        adapter_slots: None,
        draft: None,
        draft_head: None,
        unservable: None,
    })
}

fn check_classes(index: Settings<'_>) -> Result<(), Error> {
    let class: &str = index.get("_class_name")?.ok_or_else(|| index.missing("_class_name"))?;
    if class != "FluxPipeline" {
        let reason =
            format!("the pipeline {class} is not supported; only FluxPipeline is, as in FLUX.1-schnell and -dev");
        return Err(index.unsupported(reason));
    }
    CLASSES.into_iter().try_for_each(|(part, class)| match index.raw(part).map(|entry| &entry[1]) {
        Some(found) if found == class => Ok(()),
        Some(found) => {
            Err(index.unsupported(format!("a {part} of the class {found} is not supported; only {class} is")))
        }
        None => Err(index.missing(part)),
    })
}

fn read_clip(config: Settings<'_>) -> Result<ClipSpec, Error> {
    only_default(config, &[("hidden_act", json!("quick_gelu"))])?;
    let hidden_size = config.size("hidden_size", MAX_WIDTH, Some(512))?;
    let heads = config.size("num_attention_heads", MAX_COUNT, Some(8))?;
    if !hidden_size.is_multiple_of(heads) {
        return Err(config.invalid(format!("{heads} heads do not divide a hidden_size of {hidden_size}")));
    }
    Ok(ClipSpec {
        shape: TextEncoderShape {
            vocab_size: config.size("vocab_size", MAX_WIDTH, Some(49_408))?,
            hidden_size,
            intermediate_size: config.size("intermediate_size", MAX_WIDTH, Some(2048))?,
            layers: config.size("num_hidden_layers", MAX_COUNT, Some(12))?,
            heads,
            head_dim: hidden_size / heads,
            epsilon: config.positive("layer_norm_eps")?.unwrap_or(1e-5) as f32,
        },
        positions: config.size("max_position_embeddings", MAX_COUNT, Some(77))?,
        // The published configs say 2, which is wrong, and which transformers takes to mean the highest.
        end_token: Some(config.get("eos_token_id")?.unwrap_or(49_407)).filter(|&id| id != 2),
    })
}

fn read_t5(config: Settings<'_>) -> Result<T5Spec, Error> {
    only(config, "feed_forward_proj", json!("gated-gelu"), json!("relu"))?;
    only_default(config, &[("dense_act_fn", json!("gelu_new"))])?;
    let spec = T5Spec {
        shape: TextEncoderShape {
            vocab_size: config.size("vocab_size", MAX_WIDTH, Some(32_128))?,
            hidden_size: config.size("d_model", MAX_WIDTH, Some(512))?,
            intermediate_size: config.size("d_ff", MAX_WIDTH, Some(2048))?,
            layers: config.size("num_layers", MAX_COUNT, Some(6))?,
            heads: config.size("num_heads", MAX_COUNT, Some(8))?,
            head_dim: config.size("d_kv", MAX_COUNT, Some(64))?,
            epsilon: config.positive("layer_norm_epsilon")?.unwrap_or(1e-6) as f32,
        },
        buckets: config.size("relative_attention_num_buckets", MAX_COUNT, Some(32))?,
        max_distance: config.size("relative_attention_max_distance", MAX_WIDTH, Some(128))?,
        pad_token: config.get("pad_token_id")?.unwrap_or(0),
    };
    if !(1..spec.max_distance).contains(&(spec.buckets / 4)) {
        return Err(config.invalid("relative_attention_num_buckets must be from 4 to 4 times the distance".into()));
    }
    if spec.pad_token as usize >= spec.shape.vocab_size {
        return Err(config.invalid(format!("pad_token_id {} is not in the vocabulary", spec.pad_token)));
    }
    Ok(spec)
}

fn read_transformer(config: Settings<'_>) -> Result<TransformerSpec, Error> {
    only_default(config, &[("patch_size", json!(1))])?;
    let rope_axes: [u16; 3] = config.get("axes_dims_rope")?.unwrap_or([16, 56, 56]);
    let (rope_axes, head_dim) = (rope_axes.map(usize::from), config.size("attention_head_dim", MAX_COUNT, Some(128))?);
    if rope_axes.iter().sum::<usize>() != head_dim || rope_axes.iter().any(|axis| axis % 2 == 1) {
        return Err(config.invalid(format!("axes_dims_rope must be even, and add up to the head size of {head_dim}")));
    }
    if !head_dim.is_multiple_of(16) {
        return Err(config.unsupported(format!("attention_head_dim {head_dim} is not supported; multiples of 16 are")));
    }
    Ok(TransformerSpec {
        double_blocks: config.size("num_layers", MAX_COUNT, Some(19))?,
        single_blocks: config.size("num_single_layers", MAX_COUNT, Some(38))?,
        heads: config.size("num_attention_heads", MAX_COUNT, Some(24))?,
        head_dim,
        rope_axes,
        guidance: config.get("guidance_embeds")?.unwrap_or(false),
    })
}

fn read_schedule(config: Settings<'_>) -> Result<Shift, Error> {
    let off =
        ["invert_sigmas", "use_karras_sigmas", "use_exponential_sigmas", "use_beta_sigmas", "stochastic_sampling"];
    only_default(config, &off.map(|key| (key, json!(false))))?;
    let others = [
        ("num_train_timesteps", json!(1000)),
        ("shift_terminal", Value::Null),
        ("time_shift_type", json!("exponential")),
    ];
    only_default(config, &others)?;
    if config.get("use_dynamic_shifting")? != Some(true) {
        return Ok(Shift::Fixed(config.positive("shift")?.unwrap_or(1.0) as f32));
    }
    let base = (config.size("base_image_seq_len", MAX_WIDTH, Some(256))?, config.get("base_shift")?.unwrap_or(0.5));
    let top = (config.size("max_image_seq_len", MAX_WIDTH, Some(4096))?, config.get("max_shift")?.unwrap_or(1.15));
    if base.0 == top.0 {
        return Err(config.invalid("base_image_seq_len and max_image_seq_len must differ".into()));
    }
    Ok(Shift::Dynamic([base, top]))
}

fn read_vae(config: Settings<'_>) -> Result<VaeSpec, Error> {
    only(config, "use_post_quant_conv", json!(false), json!(true))?;
    only_default(
        config,
        &[("act_fn", json!("silu")), ("out_channels", json!(3)), ("mid_block_add_attention", json!(true))],
    )?;
    let widths: Vec<u16> = config.get("block_out_channels")?.ok_or_else(|| config.missing("block_out_channels"))?;
    only(config, "up_block_types", vec!["UpDecoderBlock2D"; widths.len()].into(), json!(["UpDecoderBlock2D"]))?;
    let spec = VaeSpec {
        latent_channels: config.size("latent_channels", MAX_COUNT, Some(4))?,
        widths: widths.into_iter().rev().map(usize::from).collect(),
        residual_blocks: 1 + config.size("layers_per_block", 64, Some(1))?,
        norm_groups: config.size("norm_num_groups", MAX_COUNT, Some(32))?,
        scale: config.positive("scaling_factor")?.unwrap_or(0.18215) as f32,
        shift: config.get("shift_factor")?.ok_or_else(|| config.missing("shift_factor"))?,
    };
    if !(1..=6).contains(&spec.widths.len()) || spec.widths.iter().any(|it| *it == 0 || it % spec.norm_groups > 0) {
        return Err(config.invalid("block_out_channels must be from 1 to 6 multiples of norm_num_groups".into()));
    }
    if !spec.latent_channels.is_multiple_of(4) {
        return Err(config.unsupported("latent_channels must be a multiple of 4".into()));
    }
    Ok(spec)
}
