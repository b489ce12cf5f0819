//! The gRPC service of images, `shardfleet.v1.ImageGeneration`.

use std::sync::Arc;

use futures_util::{StreamExt, stream::BoxStream};
use serde::{Deserialize, de::value::StrDeserializer};
use shardfleet_proto::v1::{
    self, ImagesEvent, ImagesRequest, ImagesResponse, image_generation_server::ImageGeneration, images_event::Kind,
};
use tonic::{Request, Response, Status};

use super::{context::context_of, deadline::Deadline};
use crate::{
    error::Error,
    tasks::{
        Tasks,
        image::{self, Drawing, Image, ImageEvent, ImageFormat, ImageInfo, ImageParams},
    },
};

pub(super) struct Service(pub Arc<Tasks>);

impl Service {
    async fn start(&self, request: Request<ImagesRequest>) -> Result<(Drawing, Arc<ImageInfo>, Deadline), Status> {
        let (deadline, context, request) = (Deadline::of(&request), context_of(&request)?, request.into_inner());
        let format = match request.output_format.as_str() {
            "" => ImageFormat::default(),
            name => ImageFormat::deserialize(StrDeserializer::<serde::de::value::Error>::new(name))
                .map_err(|_| Error::invalid("output_format", "must be png, jpeg or webp"))?,
        };
        let params = ImageParams {
            field: "prompt",
            prompts: vec![request.prompt],
            n: request.n.map(i64::from),
            size: None,
            width: request.width.map(i64::from),
            height: request.height.map(i64::from),
            steps: request.num_inference_steps.map(i64::from),
            guidance: request.guidance_scale.map(f64::from),
            text_length: request.max_sequence_length.map(i64::from),
            seeds: request.seeds.into_iter().map(Some).collect(),
            format,
            quality: request.output_compression.map(i64::from),
        };
        let (drawing, info) = deadline.bound(image::start(&self.0, &context, Some(&request.model), params)).await??;
        Ok((drawing, info, deadline))
    }
}

fn message(Image { index, file }: Image, info: &ImageInfo) -> v1::Image {
    let (media_type, width, height) = (info.format.media_type().into(), info.size.width, info.size.height);
    v1::Image { index: index as u32, data: file, media_type, width, height, seed: info.seeds[index] }
}

#[tonic::async_trait]
impl ImageGeneration for Service {
    type GenerateImagesStreamStream = BoxStream<'static, Result<ImagesEvent, Status>>;

    async fn generate_images(&self, request: Request<ImagesRequest>) -> Result<Response<ImagesResponse>, Status> {
        let (drawing, info, deadline) = self.start(request).await?;
        let images = deadline.bound(drawing.collect()).await??.into_iter().map(|image| message(image, &info)).collect();
        Ok(Response::new(ImagesResponse { images, prompt_tokens: info.prompt_tokens as u32 }))
    }

    async fn generate_images_stream(
        &self,
        request: Request<ImagesRequest>,
    ) -> Result<Response<Self::GenerateImagesStreamStream>, Status> {
        let stream =
            futures_util::stream::try_unfold(self.start(request).await?, |(mut drawing, info, deadline)| async move {
                let kind = deadline.bound(drawing.next()).await?.transpose()?.map(|event| match event {
                    ImageEvent::Progress { index, step } => {
                        Kind::Progress(v1::ImageProgress { index: index as u32, step, steps: info.steps })
                    }
                    ImageEvent::Done(image) => Kind::Image(message(image, &info)),
                });
                Ok(kind.map(|kind| (ImagesEvent { kind: Some(kind) }, (drawing, info, deadline))))
            });
        Ok(Response::new(stream.boxed()))
    }
}
