//! The precisions that weights come in.

use std::{fmt, str::FromStr};

/// The precision of a weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize)]
pub enum DType {
    #[serde(rename = "bfloat16")]
    Bf16,
    #[serde(rename = "float16")]
    F16,
    #[serde(rename = "float32")]
    F32,
}

impl DType {
    /// The size of one value.
    pub const fn bytes(self) -> usize {
        match self {
            Self::Bf16 | Self::F16 => 2,
            Self::F32 => 4,
        }
    }
}

impl FromStr for DType {
    type Err = String;

    /// Accepts the spellings of PyTorch, safetensors and vLLM.
    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().trim_start_matches("torch.") {
            "bfloat16" | "bf16" => Ok(Self::Bf16),
            "float16" | "f16" | "fp16" | "half" => Ok(Self::F16),
            "float32" | "f32" | "fp32" | "float" => Ok(Self::F32),
            _ => Err(format!("the dtype {text:?} is not supported; bfloat16, float16 and float32 are")),
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Bf16 => "bfloat16",
            Self::F16 => "float16",
            Self::F32 => "float32",
        })
    }
}
