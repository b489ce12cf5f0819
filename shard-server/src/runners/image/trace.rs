//! Writes what each part of the pipeline gives to files, so that it can be compared with another implementation.

use std::{env, fs, path::PathBuf};

use crate::runners::step::ImageInput;

/// The folder that `SHARDFLEET_IMAGE_TRACE` names, on the rank that has every part.
pub struct Trace(Option<PathBuf>);

impl Trace {
    pub fn from_env(is_leader: bool) -> Self {
        Self(env::var_os("SHARDFLEET_IMAGE_TRACE").filter(|folder| is_leader && !folder.is_empty()).map(PathBuf::from))
    }

    pub fn write(&self, ImageInput { seed, noise_index, .. }: &ImageInput, part: &str, values: &[f32]) {
        let Some(path) = self.0.as_ref().map(|folder| folder.join(format!("{seed}-{noise_index}-{part}.f32"))) else {
            return;
        };
        if let Err(error) = fs::write(&path, values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>()) {
            tracing::warn!("cannot write {}: {error}", path.display());
        }
    }
}
