//! What only the plan of a pipeline has, and the flags that set it.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct ImagePlan {
    /// An image of any shape may have as many pixels.
    pub max_size: ImageSize,
    pub text_encoder_device: TextEncoderDevice,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TextEncoderDevice {
    Cpu,
    Cuda,
}

/// In pixels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ImageSize {
    pub width: usize,
    pub height: usize,
}

impl FromStr for ImageSize {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let side = |text: &str| text.trim().parse().ok().filter(|side| (16..=4096).contains(side));
        let (width, height) = text.split_once(['x', 'X', '*', '×']).unwrap_or((text, text));
        let size = side(width).zip(side(height)).map(|(width, height)| Self { width, height });
        size.ok_or("give a width and a height from 16 to 4096, such as 1024x1024")
    }
}

impl fmt::Display for ImageSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}x{}", self.width, self.height))
    }
}

impl fmt::Display for TextEncoderDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::Cpu { "cpu" } else { "cuda" })
    }
}
