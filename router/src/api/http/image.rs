//! The fields that the HTTP routes for images share.

use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::body::{Body, Unsupported, required};
use crate::{
    error::Error,
    tasks::image::{ImageFormat, ImageParams},
    validate::json::Lenient,
};

/// OpenAI's, then diffusers', then Xinference's.
const UNSUPPORTED: &[Unsupported] = &[
    ("quality", &[r#""auto""#, r#""standard""#]),
    ("style", &[r#""vivid""#]),
    ("background", &[r#""auto""#, r#""opaque""#]),
    ("negative_prompt", &[r#""""#, "[]"]),
    ("prompt_2", &[r#""""#]),
    ("true_cfg_scale", &["1"]),
    ("image", &[]),
    ("strength", &[]),
    ("scheduler", &[]),
    ("sigmas", &[]),
    ("lora_name", &[r#""""#]),
    ("sampler_name", &[r#""default""#]),
];

#[derive(Deserialize, ToSchema)]
pub(crate) struct ImageFields {
    /// The default is the first model that makes images.
    pub model: Option<String>,
    /// Images for each prompt, at most 16 in all. The default is 1.
    #[serde(alias = "num_images_per_prompt")]
    n: Option<i64>,
    /// `1024x768` or `1024*768`, the width first, in multiples of 16. The default, `auto`, is 1024x1024 if that fits.
    size: Option<String>,
    /// Takes the place of that of `size`, as `height` does.
    width: Option<i64>,
    height: Option<i64>,
    /// From 1 to 200. The default is 4 for FLUX.1 schnell, and 28 for dev.
    #[serde(alias = "steps")]
    num_inference_steps: Option<i64>,
    /// The default is 3.5. It has no effect on FLUX.1 schnell.
    guidance_scale: Option<f64>,
    /// The prompt is padded to this many of T5's tokens. The default is 512.
    max_sequence_length: Option<i64>,
    /// One for all images, or a list with one for each. The default, -1, is random.
    #[schema(value_type = Option<OneOrMore<i64>>)]
    seed: Option<Value>,
    pub output_format: Option<ImageFormat>,
    /// A JPEG's quality. The default is 100.
    output_compression: Option<i64>,
}

/// Only the schema is used: an untagged enum could not say what is wrong with a value.
#[derive(ToSchema)]
#[serde(untagged)]
#[expect(dead_code)]
pub(crate) enum OneOrMore<T: ToSchema> {
    One(T),
    More(Vec<T>),
}

fn items(value: Value) -> Vec<Value> {
    if let Value::Array(items) = value { items } else { vec![value] }
}

fn seed(value: Value) -> Result<Option<u64>, Error> {
    if value.is_null() || i64::deserialize(Lenient(&value)).is_ok_and(|seed| seed == -1) {
        return Ok(None);
    }
    let rule = format!("must be a whole number from 0 to {}, or -1 for a random one", u64::MAX);
    u64::deserialize(Lenient(&value)).map(Some).map_err(|_| Error::invalid("seed", rule))
}

impl ImageFields {
    pub fn parse(body: &Body) -> Result<Self, Error> {
        body.refuse(UNSUPPORTED)?;
        body.parse()
    }

    /// `prompts` is the value of `field`.
    pub fn params(&self, field: &'static str, prompts: Option<Value>) -> Result<ImageParams, Error> {
        let text = |item| match item {
            Value::String(text) => Ok(text),
            _ => Err(Error::invalid(field, "must be a text, or a list of texts")),
        };
        Ok(ImageParams {
            field,
            prompts: items(required(field, prompts)?).into_iter().map(text).collect::<Result<_, _>>()?,
            n: self.n,
            size: self.size.clone(),
            width: self.width,
            height: self.height,
            steps: self.num_inference_steps,
            guidance: self.guidance_scale,
            text_length: self.max_sequence_length,
            seeds: self.seed.clone().into_iter().flat_map(items).map(seed).collect::<Result<_, _>>()?,
            format: self.output_format.unwrap_or_default(),
            quality: self.output_compression,
        })
    }
}
