//! OpenAI's `/v1/images/generations`, which is also Xinference's.

use std::sync::Arc;

use axum::{
    Extension, Json,
    extract::State,
    response::{IntoResponse, Response},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::{DetailedFailure, Failure};
use crate::{
    api::http::{
        body::UnreadBody,
        image::{ImageFields, OneOrMore},
        reply::{self, Events},
    },
    clock::unix_seconds,
    context::RequestContext,
    error::Error,
    tasks::{
        Tasks,
        image::{self, Image, ImageEvent, ImageFormat, ImageInfo},
    },
};

const NOT_RESUMABLE: &str = "a stream of images cannot be resumed: send the request again with the same `seed`";
const NO_PARTIAL_IMAGES: &str = "no partial images are sent: the stream reports each step instead";
/// A file in base64, under two keys, and again in the body.
const BYTES_PER_BYTE: usize = 6;

#[derive(Deserialize, ToSchema)]
struct OwnFields {
    #[schema(value_type = OneOrMore<String>)]
    prompt: Option<Value>,
    /// Without it, each image has both.
    response_format: Option<ResponseFormat>,
    /// Sends an event for each step, and one for each image.
    stream: Option<bool>,
    /// None are sent.
    partial_images: Option<i64>,
}

// Only the schema is used, since `flatten` loses an error's path.
#[derive(ToSchema)]
#[expect(dead_code)]
struct ImagesRequest {
    #[serde(flatten)]
    own: OwnFields,
    #[serde(flatten)]
    shared: ImageFields,
    /// Xinference's: any of the other fields, as JSON in a string.
    kwargs: Option<String>,
}

#[derive(Clone, Copy, Deserialize, ToSchema, PartialEq)]
#[serde(rename_all = "snake_case")]
#[schema(as = ImageResponseFormat)]
enum ResponseFormat {
    Url,
    B64Json,
}

#[derive(Serialize, ToSchema)]
struct Images {
    created: u64,
    data: Vec<Item>,
    #[serde(flatten)]
    common: Common,
}

#[derive(Serialize, ToSchema)]
#[schema(as = ImageItem)]
struct Item {
    b64_json: Option<String>,
    /// A `data:` URL, which holds the file itself. So it needs no store, and never expires.
    url: Option<String>,
    seed: u64,
}

#[derive(Serialize, ToSchema)]
#[schema(as = ImageFacts)]
struct Common {
    model: String,
    size: String,
    output_format: ImageFormat,
    background: &'static str,
    usage: Usage,
}

#[derive(Serialize, ToSchema)]
#[schema(as = ImageUsage)]
struct Usage {
    input_tokens: usize,
    input_tokens_details: InputTokens,
    /// One for each 16 by 16 pixels, for each step.
    output_tokens: usize,
    total_tokens: usize,
}

#[derive(Serialize, ToSchema)]
#[schema(as = ImageInputTokens)]
struct InputTokens {
    text_tokens: usize,
    image_tokens: usize,
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type")]
#[schema(as = ImageEvent)]
enum Event {
    /// `step` is 0 once the prompt has been encoded.
    #[serde(rename = "image_generation.progress")]
    Progress { index: usize, step: u32, steps: u32 },
    #[serde(rename = "image_generation.completed")]
    Completed {
        index: usize,
        created_at: u64,
        quality: &'static str,
        #[serde(flatten)]
        item: Item,
        #[serde(flatten)]
        common: Common,
    },
}

impl Item {
    fn new(image: &Image, info: &ImageInfo, form: Option<ResponseFormat>) -> Self {
        let base64 = BASE64_STANDARD.encode(&image.file);
        let url = (form != Some(ResponseFormat::B64Json))
            .then(|| format!("data:{};base64,{base64}", info.format.media_type()));
        Self { b64_json: (form != Some(ResponseFormat::Url)).then_some(base64), url, seed: info.seeds[image.index] }
    }
}

impl Common {
    fn new(info: &ImageInfo, images: usize) -> Self {
        let (input_tokens, output_tokens) = (info.prompt_tokens, info.output_tokens(images));
        let input_tokens_details = InputTokens { text_tokens: input_tokens, image_tokens: 0 };
        let usage =
            Usage { input_tokens, input_tokens_details, output_tokens, total_tokens: input_tokens + output_tokens };
        Self {
            model: info.model.clone(),
            size: info.size.to_string(),
            output_format: info.format,
            background: "opaque",
            usage,
        }
    }
}

/// Makes images from text.
#[utoipa::path(post, path = "/v1/images/generations", tag = "images", request_body = ImagesRequest, responses(
    (status = 200, description = "The images, or server-sent events",
        content((Images = "application/json"), (Event = "text/event-stream"))),
    (status = "default", description = "Refused", body = DetailedFailure),
))]
pub(super) async fn generations(
    State(tasks): State<Arc<Tasks>>,
    Extension(context): Extension<RequestContext>,
    body: UnreadBody,
) -> Result<Response, DetailedFailure> {
    let mut body = body.read()?;
    body.hoist("kwargs")?;
    let (fields, OwnFields { prompt, response_format: form, stream, partial_images }) =
        (ImageFields::parse(&body)?, body.parse()?);
    drop(body);
    let params = fields.params("prompt", prompt)?;
    let resumable = context.resumable.as_deref().filter(|_| stream == Some(true));
    if let Some(resumable) = resumable.filter(|it| it.token.is_some()) {
        return Err(Error::invalid(resumable.field, format!("cannot be used: {NOT_RESUMABLE}")).into());
    }
    let warnings = [(partial_images > Some(0)).then_some(NO_PARTIAL_IMAGES), resumable.map(|_| NOT_RESUMABLE)];
    context.warn("x-shardfleet-warning", warnings.into_iter().flatten());
    let (drawing, info) = image::start(&tasks, &context, fields.model.as_deref(), params).await?;
    if stream == Some(true) {
        // OpenAI's events have only base64.
        let form = form.or(Some(ResponseFormat::B64Json));
        return Ok(reply::stream(drawing, Default::default(), Events::default(), move |it, events| {
            write(it, &info, form, events)
        }));
    }
    let images = drawing.collect().await?;
    let bytes = BYTES_PER_BYTE * images.iter().map(|image| image.file.len()).sum::<usize>();
    let render = move || {
        let data = images.iter().map(|image| Item::new(image, &info, form)).collect();
        Json(Images { created: unix_seconds(), data, common: Common::new(&info, images.len()) }).into_response()
    };
    Ok(reply::render(&context, bytes, render).await)
}

fn write(event: Result<ImageEvent, Error>, info: &ImageInfo, form: Option<ResponseFormat>, events: &mut Events) {
    match event {
        Ok(ImageEvent::Progress { index, step }) => {
            events.named("image_generation.progress", &Event::Progress { index, step, steps: info.steps });
        }
        Ok(ImageEvent::Done(image)) => {
            let (item, common) = (Item::new(&image, info, form), Common::new(info, 1));
            let completed =
                Event::Completed { index: image.index, created_at: unix_seconds(), quality: "auto", item, common };
            events.named("image_generation.completed", &completed);
        }
        Err(error) => events.named("error", &Failure::from(error)),
    }
}
