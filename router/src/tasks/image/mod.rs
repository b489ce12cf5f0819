//! Making images. Every refusal happens in [`start`], before a reply's first byte.
//!
//! `params` validates the request. Each image is a sequence with a flight of its own, and `drawing` follows them.

mod drawing;
mod format;
mod params;

use std::sync::Arc;

pub(crate) use drawing::{Drawing, Image, ImageEvent};
pub(crate) use format::ImageFormat;
pub(crate) use params::{ImageParams, MAX_IMAGES};
use params::{Size, Validated};
use shardfleet_proto::shard::ImageInput;
use shardfleet_scheduler::{Request, Stages};
use shardfleet_tokenizer::{Passage, Passages};

use super::{Tasks, queued_too_long, refund_if_refused, replaced};
use crate::{
    catalog::{Model, Pipeline, Purpose, Task},
    context::RequestContext,
    error::Error,
    replica::Flight,
    sequence::{Payload, SequenceSpec},
};

/// What an API needs, beside the files, to write a reply.
pub(crate) struct ImageInfo {
    pub model: String,
    pub size: Size,
    pub steps: u32,
    pub format: ImageFormat,
    quality: u8,
    /// Of each image.
    pub seeds: Vec<u64>,
    /// T5's, in all prompts.
    pub prompt_tokens: usize,
    /// In the latent of one image.
    image_tokens: usize,
}

impl ImageInfo {
    /// What so many images count for against a key's tokens: each of their tokens, once for every step.
    pub fn output_tokens(&self, images: usize) -> usize {
        images * self.image_tokens * self.steps as usize
    }
}

pub(crate) async fn start(
    tasks: &Arc<Tasks>,
    context: &RequestContext,
    model: Option<&str>,
    params: ImageParams,
) -> Result<(Drawing, Arc<ImageInfo>), Error> {
    let RequestContext { caller, record, .. } = context;
    record.begin("generate_content");
    let model = tasks.catalog.find_for(model, Purpose::Image, record)?;
    let Task::Image(pipeline) = &model.task else { return Err(replaced()) };
    let group = model.accepting()?;
    let Validated { size, steps, guidance, text_length, quality, noises } = params.validate(pipeline, &group)?;
    // One image on each replica keeps them all busy. More would only take other requests' share of the steps.
    let permit = tasks.admission.admit(caller, &model, noises.len().min(model.replicas.all().len().max(1)))?;
    let mut prompts = Vec::new();
    for text in &params.prompts {
        prompts.push(
            record.during("tokenize", tokenize(tasks, (&model, pipeline), params.field, text, text_length)).await?,
        );
    }
    let prompt_tokens = prompts.iter().map(|[t5, _]| t5.len()).sum();
    let mut charge = tasks.accept(context, prompt_tokens).await?;
    record.draws();

    let [columns, rows] = [size.width, size.height].map(|side| side / pipeline.token_pixels as u32);
    let flight = |(index, &(seed, noise_index)): (usize, &(u64, u32))| {
        let [prompt, clip_tokens] = prompts[index * prompts.len() / noises.len()].clone();
        let input = ImageInput { clip_tokens, text_length, columns, rows, steps, guidance, seed, noise_index };
        let (payload, count) = Payload::image(input);
        let stages = Some(Stages { count: count as usize, tokens: (text_length + columns * rows) as usize });
        let request = Request { prompt, owner: caller.owner, stages, ..Request::default() };
        Flight::new(model.replicas.clone(), SequenceSpec::new(&group, request, payload), None, record.clone())
    };
    let mut flights: Vec<_> = noises.iter().enumerate().map(flight).collect();
    flights.iter_mut().take(permit.places).for_each(Flight::launch);
    if let Some(most) = tasks.max_queue_time {
        let started =
            tokio::time::timeout(most, flights[0].start()).await.unwrap_or_else(|_| Err(queued_too_long(most)));
        refund_if_refused(context, &mut charge, started).await?;
    }
    let info = Arc::new(ImageInfo {
        model: model.key.name.clone(),
        size,
        steps,
        format: params.format,
        quality,
        seeds: noises.iter().map(|&(seed, _)| seed).collect(),
        prompt_tokens,
        image_tokens: (columns * rows) as usize,
    });
    Ok((Drawing::new((tasks, context), info.clone(), flights, permit, charge), info))
}

/// T5's tokens, of which there may be at most `text_length`, and as many of CLIP's as it has positions for.
async fn tokenize(
    tasks: &Tasks,
    (model, pipeline): (&Model, &Pipeline),
    field: &str,
    text: &str,
    text_length: u32,
) -> Result<[Vec<u32>; 2], Error> {
    // transformers drops white space at the end, of which some `tokenizer.json` files would make a token.
    let text = text.trim().to_owned();
    let cut_to = |max_tokens| {
        let (texts, passages) = (vec![text.clone()], vec![Passage::default()]);
        Passages { texts, passages, max_tokens, ..Passages::default() }
    };
    let failed = |error| Error::encoding(field, error);
    let t5 = model.async_tokenizer.encode_passages(cut_to(text_length)).await.map_err(failed)?.remove(0);
    if t5.full_length > text_length && !tasks.limits.auto_truncate {
        let lengths = format!("has {} tokens, but `max_sequence_length` is {text_length}", t5.full_length);
        return Err(Error::invalid(field, lengths + ": shorten it, or serve with --auto-truncate"));
    }
    let (tokenizer, passages) = (pipeline.clip_tokenizer.clone(), cut_to(pipeline.clip_positions as u32));
    let clip = tasks.workers.run(text.len(), move || tokenizer.encode_passages(&passages)).await?;
    Ok([t5.ids, clip.map_err(failed)?.remove(0).ids])
}
