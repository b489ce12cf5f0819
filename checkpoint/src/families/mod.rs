//! The architectures that can be served. Each has one file, which turns `config.json` into a [`ModelConfig`].
//!
//! Nothing outside this folder names a family. docs/new-family.md shows how to add one.

mod bert;
mod chatglm;
mod distilbert;
pub(crate) mod flux;
mod gemma3;
mod gemma4;
mod glm;
mod glm4;
mod glm4_moe;
mod gpt2;
mod gpt_oss;
mod granite;
mod granite_moe;
mod idefics3;
mod layer_kinds;
mod llama;
mod mistral;
mod mixtral;
mod mixture;
mod modernbert;
mod mpnet;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod qwen3_moe;
mod qwen3_next;
mod qwen3_retrieval;
mod qwen3_vl;
mod reader;
mod roberta;
mod vision;

use std::path::Path;

use reader::Reader;
pub(crate) use reader::end_tokens;
pub(crate) use vision::processor_files;

use crate::{
    Error, Overrides,
    config::{ModelConfig, Modules},
    json::{self, Settings},
    pipeline::MODEL_INDEX,
};

/// In the order in which an error lists them.
const FAMILIES: &[&Family] = &[
    &llama::FAMILY,
    &mistral::FAMILY,
    &mixtral::FAMILY,
    &qwen2::FAMILY,
    &qwen3::FAMILY,
    &qwen3_moe::FAMILY,
    &qwen3_next::FAMILY,
    &qwen3_5::DENSE,
    &qwen3_5::MIXTURE,
    &qwen3_vl::DENSE,
    &qwen3_vl::MIXTURE,
    &idefics3::FAMILY,
    &gemma3::FAMILY,
    &gemma4::FAMILY,
    &gemma4::UNIFIED,
    &gpt_oss::FAMILY,
    &phi3::FAMILY,
    &glm::FAMILY,
    &glm4::FAMILY,
    &glm4_moe::FAMILY,
    &chatglm::FAMILY,
    &granite::FAMILY,
    &granite_moe::FAMILY,
    &gpt2::FAMILY,
    &bert::FAMILY,
    &distilbert::FAMILY,
    &roberta::FAMILY,
    &mpnet::FAMILY,
    &modernbert::FAMILY,
];

/// One architecture of transformers.
struct Family {
    /// It is part of every fingerprint, so it never changes.
    name: &'static str,
    classes: Classes,
    read: fn(&Reader<'_>) -> Result<ModelConfig, Error>,
}

/// What `architectures` may say, each beside its `model_type`.
enum Classes {
    /// Whole names.
    Decoder(&'static [(&'static str, &'static str)]),
    /// How names start. They end in one of [`ENCODER_HEADS`].
    Encoder(&'static [(&'static str, &'static str)]),
}

/// A model that was saved with its head for pretraining embeds without it, and fills masks with it.
const ENCODER_HEADS: [&str; 5] =
    ["Model", "ForSequenceClassification", "ForTokenClassification", "ForMaskedLM", "ForPreTraining"];

/// Kinds of model that people often try, and the settings that give each away. Some share a class with a family.
type Kind = (&'static str, &'static [&'static str]);
const LATENT_ATTENTION: Kind = ("models with multi-head latent attention (MLA)", &["kv_lora_rank"]);
/// Unless the text model has settings of its own, it cannot be told from the rest.
const MULTIMODAL: Kind = ("image and audio models", &["vision_config", "visual", "img_processor", "audio_config"]);

/// Reads the `config.json` of the model in `dir`. If it `is_wrapped`, the text model's settings were nested in it.
pub(crate) fn read(
    settings: Settings<'_>,
    dir: &Path,
    is_wrapped: bool,
    overrides: &Overrides,
) -> Result<ModelConfig, Error> {
    let family = Family::of(settings, is_wrapped)?;
    (family.read)(&Reader::new(settings, family, dir, overrides))
}

/// The small files that the model in `dir` may have beside its config, as far as those already there tell.
pub(crate) fn side_files(dir: &Path) -> Vec<String> {
    let path = dir.join("config.json");
    let Some(object) = json::read(&path).ok().flatten() else { return Vec::new() };
    // Some pipelines have a config.json that says nothing, by which the hub counts their downloads.
    if !["architectures", "model_type"].iter().any(|key| object.contains_key(*key)) {
        return vec![MODEL_INDEX.into()];
    }
    match Family::of(Settings { path: &path, object: &object }, false) {
        Ok(family) if matches!(family.classes, Classes::Encoder(_)) || family.name == qwen3::FAMILY.name => {
            Modules::files(dir)
        }
        _ => Vec::new(),
    }
}

impl Family {
    fn of(settings: Settings<'_>, is_wrapped: bool) -> Result<&'static Self, Error> {
        let class = settings.get::<Vec<&str>>("architectures")?.and_then(|names| names.first().copied());
        let name = class.or(settings.get("model_type")?).ok_or_else(|| settings.missing("architectures"))?;
        let is_set = |key: &&str| settings.raw(key).is_some_and(|value| value != 0);
        let other_kind = [LATENT_ATTENTION]
            .into_iter()
            .chain((!is_wrapped).then_some(MULTIMODAL))
            .find(|(_, keys)| keys.iter().any(is_set));
        let subject = match (FAMILIES.iter().find(|family| family.classes.contain(name)), other_kind) {
            (Some(family), None) => return Ok(family),
            (Some(_), Some(MULTIMODAL)) if name.ends_with("ForConditionalGeneration") => {
                return Err(settings.missing("text_config"));
            }
            (_, Some((kind, _))) => format!("{kind}, such as this {name}, are"),
            (None, None) => format!("the architecture {name} is"),
        };
        let (mut decoders, mut encoders) = (Vec::new(), Vec::new());
        for family in FAMILIES {
            match family.classes {
                Classes::Decoder(classes) => decoders.extend(classes.iter().map(|(class, _)| *class)),
                Classes::Encoder(classes) => encoders.extend(classes.iter().map(|(start, _)| *start)),
            }
        }
        let (decoders, encoders, heads) = (decoders.join(", "), encoders.join(", "), ENCODER_HEADS.join(", "));
        Err(settings.unsupported(format!(
            "{subject} not supported. These text decoders are: {decoders}. So are the encoders {encoders}, each as {heads}, \
             and FLUX.1 as a whole diffusers pipeline"
        )))
    }
}

impl Classes {
    /// `name` is a class or a `model_type`.
    fn contain(&self, name: &str) -> bool {
        let has_head = |start| name.strip_prefix(start).is_some_and(|head| ENCODER_HEADS.contains(&head));
        match self {
            // The first Llama conversions wrote LLaMAForCausalLM.
            Self::Decoder(all) => all.iter().any(|&(class, kind)| name.eq_ignore_ascii_case(class) || name == kind),
            Self::Encoder(all) => all.iter().any(|&(start, kind)| has_head(start) || name == kind),
        }
    }
}
