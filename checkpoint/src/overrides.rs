//! What an operator serves in place of a checkpoint's own settings.

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{Error, Source, json};

/// The keys of `generation_config.json` that give a request its defaults.
pub(crate) const SAMPLING_KEYS: [&str; 6] =
    ["temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty"];
/// The two spellings of RoPE's settings, the one that wins first.
const ROPE_KEYS: [&str; 2] = ["rope_scaling", "rope_parameters"];
const CONTEXT: &str = "max_position_embeddings";

/// Every setting that changes a model's answers and is not in its files. It holds values and no path but the
/// tokenizer's, so it means the same to each process that it is sent to.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
// A release that skipped a field it did not know would serve another model under this one's name.
#[serde(default, deny_unknown_fields)]
pub struct Overrides {
    /// Each key replaces that of `config.json`.
    #[serde(skip_serializing_if = "Map::is_empty")]
    pub config: Map<String, Value>,
    /// Each key replaces that of `preprocessor_config.json`.
    #[serde(skip_serializing_if = "Map::is_empty")]
    pub processor: Map<String, Value>,
    /// Leaves out a vision tower.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub language_model_only: bool,
    /// Where the tokenizer and its chat templates come from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokenizer: Option<Source>,
    /// The text of a template.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub chat_template: Option<String>,
    /// For the template variables that a request leaves out.
    #[serde(skip_serializing_if = "Map::is_empty")]
    pub template_variables: Map<String, Value>,
    /// Leaves out the sampling defaults of `generation_config.json`. Its end tokens still count.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub ignore_generation_config: bool,
    /// Merged over the sampling defaults. Its keys are among [`Self::generation_keys`].
    #[serde(skip_serializing_if = "Map::is_empty")]
    pub generation: Map<String, Value>,
}

impl Overrides {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// A model's own length limit would cut replies unasked, so some keys count only when an operator gives them.
    pub fn generation_keys() -> impl Iterator<Item = &'static str> {
        SAMPLING_KEYS.into_iter().chain(["presence_penalty", "frequency_penalty", "max_new_tokens", "eos_token_id"])
    }

    /// Those of [`Self::generation_keys`] that the `generation_config.json` in `dir` sets.
    pub fn read_generation(dir: &Path) -> Result<Map<String, Value>, Error> {
        let path = dir.join("generation_config.json");
        let mut object = json::read(&path)?.ok_or_else(|| Error::file(&path, "there is no such file"))?;
        object.retain(|key, value| !value.is_null() && Self::generation_keys().any(|known| known == key));
        Ok(object)
    }

    /// A value replaces the old one whole, as in vLLM.
    pub(crate) fn apply_to_config(&self, config: &mut Map<String, Value>) {
        let mut changes = self.config.clone();
        crate::wrapper::flatten(&mut changes);
        let given = |key: &str| changes.contains_key(key);
        // RoPE's base may be nested in either spelling, where it would outrank a new one, or vanish with its object.
        for key in ["rope_theta", "partial_rotary_factor"] {
            for outer in ROPE_KEYS.into_iter().rev().filter(|_| given(key) || ROPE_KEYS.into_iter().any(given)) {
                let nested = config.get_mut(outer).and_then(Value::as_object_mut).and_then(|it| it.remove(key));
                config.extend(nested.filter(|value| !value.is_null()).map(|value| (key.to_owned(), value)));
            }
        }
        if let Some(scaling) = ROPE_KEYS.into_iter().find_map(|key| changes.get(key)) {
            config.retain(|key, _| !ROPE_KEYS.contains(&key.as_str()));
            // A model that was published with linear scaling states the longer context. One that is given it does not.
            if [&scaling["rope_type"], &scaling["type"]].contains(&&Value::from("linear"))
                && let Some((factor, context)) =
                    scaling["factor"].as_f64().zip(config.get(CONTEXT).and_then(Value::as_f64))
            {
                config.insert(CONTEXT.into(), ((factor * context) as u64).into());
            }
        }
        config.extend(changes);
    }

    /// Spelt one way whatever order the keys came in. A template may print a variable, so the order inside one stays.
    pub(crate) fn sorted(mut self) -> Self {
        for map in [&mut self.config, &mut self.processor, &mut self.generation] {
            map.sort_keys();
            map.values_mut().for_each(Value::sort_all_objects);
        }
        self.template_variables.sort_keys();
        self
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn overrides(value: Value) -> Overrides {
        serde_json::from_value(value).unwrap()
    }

    #[test]
    fn new_rope_settings_win_in_either_spelling_and_keep_the_base() {
        let yarn = json!({"rope_type": "yarn", "factor": 4});
        let nested = json!({"rope_parameters": {"rope_type": "default", "rope_theta": 500}});
        for (file, given, expected) in [
            (&nested, json!({"rope_parameters": yarn}), json!({"rope_theta": 500, "rope_parameters": yarn})),
            (&nested, json!({"rope_scaling": yarn}), json!({"rope_theta": 500, "rope_scaling": yarn})),
            (&nested, json!({"rope_theta": 7}), json!({"rope_parameters": {"rope_type": "default"}, "rope_theta": 7})),
            (
                &json!({"rope_scaling": {"type": "llama3"}}),
                json!({"rope_parameters": yarn}),
                json!({"rope_parameters": yarn}),
            ),
            (
                &json!({CONTEXT: 100}),
                json!({"rope_scaling": {"type": "linear", "factor": 2.5}}),
                json!({CONTEXT: 250, "rope_scaling": {"type": "linear", "factor": 2.5}}),
            ),
        ] {
            let mut config = file.as_object().unwrap().clone();
            overrides(json!({"config": given})).apply_to_config(&mut config);
            assert_eq!(Value::from(config), expected);
        }
    }

    #[test]
    fn the_json_is_the_same_whatever_order_the_keys_came_in() {
        let text = |value| serde_json::to_string(&overrides(value).sorted()).unwrap();
        assert_eq!(text(json!({})), "{}");
        assert_eq!(text(json!({"config": {"b": {"d": 1, "c": 2}, "a": 3}})), r#"{"config":{"a":3,"b":{"c":2,"d":1}}}"#);
        assert!(serde_json::from_str::<Overrides>(r#"{"adapter": "a"}"#).is_err());
    }
}
