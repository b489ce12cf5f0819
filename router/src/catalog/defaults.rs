//! The sampling values that a model's authors recommend in `generation_config.json`.

use std::{io::ErrorKind, path::Path};

use serde::Deserialize;

use crate::sequence::SamplingOptions;

/// What a request gets for a value that it leaves out. A length limit is not among them: it would cut replies unasked.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
pub struct GenerationDefaults {
    temperature: Option<f64>,
    top_k: Option<i64>,
    top_p: Option<f64>,
    min_p: Option<f64>,
    typical_p: Option<f64>,
    repetition_penalty: Option<f64>,
}

impl GenerationDefaults {
    /// Reads the file in a checkpoint's folder, if there is one. A value that a request could not have is an error.
    pub fn load(dir: &Path) -> Result<Self, String> {
        let path = dir.join("generation_config.json");
        let failed = |cause: &dyn std::fmt::Display| format!("cannot use {}: {cause}", path.display());
        let text = match std::fs::read_to_string(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Self::default()),
            read => read.map_err(|error| failed(&error))?,
        };
        let mut json = serde_json::Deserializer::from_str(text.trim_start_matches('\u{feff}'));
        let defaults: Self = serde_path_to_error::deserialize(&mut json).map_err(|error| failed(&error))?;
        let mut trial = SamplingOptions { model_defaults: true, ..SamplingOptions::default() };
        defaults.fill(&mut trial);
        trial.validate(0).map_err(|error| failed(&error))?;
        Ok(defaults)
    }

    pub(crate) fn fill(&self, sampling: &mut SamplingOptions) {
        if sampling.model_defaults {
            sampling.temperature = sampling.temperature.or(self.temperature);
            sampling.top_k = sampling.top_k.or(self.top_k);
            sampling.top_p = sampling.top_p.or(self.top_p);
            sampling.min_p = sampling.min_p.or(self.min_p);
            sampling.typical_p = sampling.typical_p.or(self.typical_p);
            sampling.repetition_penalty = sampling.repetition_penalty.or(self.repetition_penalty);
        }
    }
}
