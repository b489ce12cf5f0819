//! The folder of a diffusers pipeline: `model_index.json`, and a folder for each part.

use std::path::Path;

pub(crate) const MODEL_INDEX: &str = "model_index.json";
pub(crate) const SCHEDULER_CONFIG: &str = "scheduler/scheduler_config.json";
pub const CLIP_TOKENIZER: &str = "tokenizer";
pub const T5_TOKENIZER: &str = "tokenizer_2";

pub(crate) fn is_in(dir: &Path) -> bool {
    dir.join(MODEL_INDEX).symlink_metadata().is_ok()
}

/// A part that has weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Component {
    Clip,
    T5,
    Transformer,
    Vae,
}

impl Component {
    pub(crate) const ALL: [Self; 4] = [Self::Clip, Self::T5, Self::Transformer, Self::Vae];

    pub(crate) fn folder(self) -> &'static str {
        match self {
            Self::Clip => "text_encoder",
            Self::T5 => "text_encoder_2",
            Self::Transformer => "transformer",
            Self::Vae => "vae",
        }
    }

    pub(crate) fn config(self) -> String {
        format!("{}/config.json", self.folder())
    }
}

pub(crate) fn config_files() -> impl Iterator<Item = String> {
    [MODEL_INDEX, SCHEDULER_CONFIG].map(String::from).into_iter().chain(Component::ALL.map(Component::config))
}

/// Those that the tokenizer in `folder` may have.
pub(crate) fn tokenizer_files(folder: &str) -> impl Iterator<Item = String> {
    let names = ["tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "tokenizer.json"];
    let older: &[_] = if folder == CLIP_TOKENIZER { &["vocab.json", "merges.txt"] } else { &[] };
    names.into_iter().chain(older.iter().copied()).map(move |name| format!("{folder}/{name}"))
}
