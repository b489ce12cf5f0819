//! The kinds of file that an image is sent as.

use image_webp::WebPEncoder;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum ImageFormat {
    #[default]
    Png,
    #[serde(alias = "jpg")]
    Jpeg,
    /// Lossless.
    Webp,
}

impl ImageFormat {
    pub const ALL: [Self; 3] = [Self::Png, Self::Jpeg, Self::Webp];

    pub fn media_type(self) -> &'static str {
        match self {
            Self::Png => "image/png",
            Self::Jpeg => "image/jpeg",
            Self::Webp => "image/webp",
        }
    }

    /// `pixels` has red, green and blue for each, row after row. Only a JPEG has a `quality`.
    pub(super) fn encode(
        self,
        pixels: &[u8],
        [width, height]: [u32; 2],
        quality: u8,
    ) -> Result<Vec<u8>, Box<dyn std::error::Error>> {
        let mut file = Vec::new();
        match self {
            Self::Png => {
                let mut encoder = png::Encoder::new(&mut file, width, height);
                encoder.set_color(png::ColorType::Rgb);
                encoder.set_compression(png::Compression::Fast);
                let mut writer = encoder.write_header()?;
                writer.write_image_data(pixels)?;
                writer.finish()?;
            }
            Self::Jpeg => {
                let encoder = jpeg_encoder::Encoder::new(&mut file, quality.max(1));
                encoder.encode(pixels, width.try_into()?, height.try_into()?, jpeg_encoder::ColorType::Rgb)?;
            }
            Self::Webp => WebPEncoder::new(&mut file).encode(pixels, width, height, image_webp::ColorType::Rgb8)?,
        }
        Ok(file)
    }
}
