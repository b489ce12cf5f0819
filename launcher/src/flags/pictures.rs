//! vLLM's flags for pictures in chat.

use clap::{Args, builder::BoolishValueParser};
use serde_json::{Map, Value};
use shardfleet_checkpoint::Overrides;
use shardfleet_router::PictureRules;

use super::parse::json_object;

#[derive(Args, Default, Clone)]
#[command(next_help_heading = "Pictures in chat")]
pub struct PictureArgs {
    /// The hosts that a router may fetch pictures from, and any private addresses or networks that they have [default: none]
    #[arg(long, env = "SHARDFLEET_ALLOWED_MEDIA_DOMAINS", value_delimiter = ',', value_name = "HOST")]
    allowed_media_domains: Vec<String>,
    /// The most pictures in one request, as in {"image": 4}; 0 is --language-model-only [default: 64]
    #[arg(long, env = "SHARDFLEET_LIMIT_MM_PER_PROMPT", value_parser = most_pictures, value_name = "JSON")]
    limit_mm_per_prompt: Option<MostPictures>,
    /// Keys that replace those of preprocessor_config.json, such as {"max_pixels": 1048576}
    #[arg(long, env = "SHARDFLEET_MM_PROCESSOR_KWARGS", value_parser = json_object, value_name = "JSON")]
    mm_processor_kwargs: Option<Map<String, Value>>,
    /// Serve only text, and load no vision tower
    #[arg(long, env = "SHARDFLEET_LANGUAGE_MODEL_ONLY", value_parser = BoolishValueParser::new())]
    language_model_only: bool,
}

/// Absent where the flag limits only video or audio, which are refused anyway.
#[derive(Clone, Copy)]
struct MostPictures(Option<usize>);

impl PictureArgs {
    fn most(&self) -> Option<usize> {
        self.limit_mm_per_prompt?.0
    }

    pub fn rules(&self) -> PictureRules {
        let domains = self.allowed_media_domains.iter().map(|host| host.trim().to_owned()).filter(|it| !it.is_empty());
        PictureRules::new(self.most(), &Vec::from_iter(domains))
    }

    pub(super) fn apply(&self, overrides: Overrides) -> Overrides {
        let processor = self.mm_processor_kwargs.clone().unwrap_or_default();
        Overrides { processor, language_model_only: self.language_model_only || self.most() == Some(0), ..overrides }
    }
}

/// vLLM has had three spellings: `image=4,video=1`, `{"image": 4}` and `{"image": {"count": 4}}`.
fn most_pictures(text: &str) -> Result<MostPictures, String> {
    let image = match json_object(text) {
        Ok(mut limits) => limits.remove("image").unwrap_or_default(),
        Err(_) if text.contains('=') => text.split(',').find_map(|pair| pair.trim().strip_prefix("image=")).into(),
        Err(problem) => return Err(problem),
    };
    let count = if image.is_object() { &image["count"] } else { &image };
    let number = count.as_u64().or_else(|| count.as_str()?.trim().parse().ok());
    match number {
        None if !count.is_null() => Err(r#"give a whole number of pictures, as in '{"image": 4}'"#.into()),
        _ => Ok(MostPictures(number.map(|most| most as usize))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_of_vllms_spellings_gives_the_count() {
        let most = |text| most_pictures(text).map(|most| most.0).ok();
        assert_eq!(["video=1, image=4", r#"{"image": 4}"#, r#"{"image": {"count": 4}}"#].map(most), [Some(Some(4)); 3]);
        assert_eq!(["", "video=1", r#"{"audio": 0}"#].map(most), [Some(None); 3]);
        assert_eq!(["4", "image=many", r#"{"image": -1}"#].map(most), [None; 3]);
    }
}
