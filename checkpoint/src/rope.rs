//! Rotary position embeddings: the settings, in the spellings of transformers 4 and 5, and the frequencies they give.

use std::f64::consts::TAU;

use crate::{Error, json::Settings};

const DEFAULT_THETA: f64 = 10_000.0;

/// How positions rotate queries and keys.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rope {
    pub theta: f64,
    pub scaling: RopeScaling,
}

/// How the frequencies are slowed to stretch the context.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RopeScaling {
    None,
    Linear {
        factor: f64,
    },
    /// Slows long wavelengths by `factor`, keeps short ones, and blends those between.
    Llama3 {
        factor: f64,
        low_freq_factor: f64,
        high_freq_factor: f64,
        original_context: f64,
    },
}

impl Default for Rope {
    fn default() -> Self {
        Self { theta: DEFAULT_THETA, scaling: RopeScaling::None }
    }
}

impl Rope {
    pub(crate) fn read(config: Settings<'_>, context: usize) -> Result<Self, Error> {
        // transformers 5 nests everything in rope_parameters, yet lets a rope_scaling beside it win.
        let (scaling, parameters) = (config.nested("rope_scaling")?, config.nested("rope_parameters")?);
        let scaling = scaling.filter(|scaling| !scaling.object.is_empty());
        let mut theta = None;
        for settings in [scaling, parameters, Some(config)].into_iter().flatten() {
            theta = theta.or(settings.positive("rope_theta")?);
            if let Some(share) = settings.positive("partial_rotary_factor")?.filter(|&share| share != 1.0) {
                return Err(config.unsupported(format!("partial_rotary_factor {share} is not supported; only 1 is")));
            }
        }
        let scaling = scaling.or(parameters).map_or(Ok(RopeScaling::None), |it| RopeScaling::read(it, context))?;
        Ok(Self { theta: theta.unwrap_or(DEFAULT_THETA), scaling })
    }

    /// The angle a position of each of a head's `head_dim / 2` pairs.
    pub fn inverse_frequencies(&self, head_dim: usize) -> Vec<f32> {
        let frequency = |pair: usize| {
            // Rounded to f32 where transformers rounds: a position multiplies any difference by thousands.
            let exponent = (2 * pair) as f32 / head_dim as f32;
            self.scaling.apply(1.0 / self.theta.powf(exponent.into()) as f32)
        };
        (0..head_dim / 2).map(frequency).collect()
    }
}

impl RopeScaling {
    fn read(settings: Settings<'_>, context: usize) -> Result<Self, Error> {
        let needed = |key| settings.positive(key)?.ok_or_else(|| settings.missing(&format!("RoPE's {key}")));
        match settings.get("rope_type")?.or(settings.get("type")?) {
            Some("default") => Ok(Self::None),
            None => {
                match settings.object.keys().find(|key| !["rope_theta", "partial_rotary_factor"].contains(&&***key)) {
                    Some(key) => {
                        Err(settings.unsupported(format!("the RoPE setting {key} needs a rope_type beside it")))
                    }
                    None => Ok(Self::None),
                }
            }
            Some("linear") => Ok(Self::Linear { factor: needed("factor")? }),
            Some("llama3") => {
                let (low_freq_factor, high_freq_factor) = (needed("low_freq_factor")?, needed("high_freq_factor")?);
                if high_freq_factor <= low_freq_factor {
                    return Err(settings.invalid("RoPE's high_freq_factor must exceed its low_freq_factor".into()));
                }
                let original_context = settings.positive("original_max_position_embeddings")?.unwrap_or(context as f64);
                Ok(Self::Llama3 { factor: needed("factor")?, low_freq_factor, high_freq_factor, original_context })
            }
            Some(other) => Err(settings
                .unsupported(format!("the RoPE type {other:?} is not supported; default, linear and llama3 are"))),
        }
    }

    fn apply(self, frequency: f32) -> f32 {
        match self {
            Self::None => frequency,
            Self::Linear { factor } => frequency / factor as f32,
            Self::Llama3 { factor, low_freq_factor, high_freq_factor, original_context } => {
                let turns = original_context as f32 / (TAU as f32 / frequency);
                let kept =
                    ((turns - low_freq_factor as f32) / (high_freq_factor - low_freq_factor) as f32).clamp(0.0, 1.0);
                (1.0 - kept) * frequency / factor as f32 + kept * frequency
            }
        }
    }
}
