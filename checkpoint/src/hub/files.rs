//! Which of a model's files are wanted, and what they are called.

use std::path::Path;

use crate::{
    adapter,
    config::{fp4::MODELOPT_FILE, quantization::SIDE_FILES},
    families,
    pipeline::{self, CLIP_TOKENIZER, MODEL_INDEX, T5_TOKENIZER},
};

/// Which of a model's files are wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Files {
    /// `config.json`, and for an encoder the files that say how it pools, or for a tower its processor's.
    /// For a pipeline, each part's config.
    Config,
    /// The configs and the tokenizer's files.
    Metadata,
    /// Those, and the safetensors weights.
    All,
    /// Only the tokenizer's files, for a model that is kept elsewhere.
    Tokenizer,
    /// For a model whose tokenizer is kept elsewhere.
    MetadataWithoutTokenizer,
    AllWithoutTokenizer,
    /// The config and the weights of a LoRA adapter.
    Adapter,
}

/// The names of the wanted files, apart from the weights.
pub(super) struct Names {
    /// For each file that must be there, the names that will do, best first.
    pub required: Vec<Vec<String>>,
    pub optional: Vec<String>,
}

const OPTIONAL: [&str; 10] = [
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    SIDE_FILES[0].0,
    SIDE_FILES[1].0,
    MODELOPT_FILE,
];

fn owned(names: &[&str]) -> Vec<String> {
    names.iter().copied().map(String::from).collect()
}

impl Files {
    pub(crate) fn without_tokenizer(self) -> Self {
        if self.has_weights() { Self::AllWithoutTokenizer } else { Self::MetadataWithoutTokenizer }
    }

    /// Every repository of this kind has one of these.
    pub(super) fn landmarks(self) -> &'static [&'static str] {
        match self {
            Self::Tokenizer => &["tokenizer_config.json"],
            Self::Adapter => &[adapter::CONFIG_FILE],
            _ => &["config.json", MODEL_INDEX],
        }
    }

    pub(super) fn has_weights(self) -> bool {
        matches!(self, Self::All | Self::AllWithoutTokenizer)
    }

    pub(super) fn has_tokenizer(self) -> bool {
        matches!(self, Self::Metadata | Self::All | Self::Tokenizer)
    }

    /// As far as the files that are already in `dir` tell.
    pub(super) fn names(self, dir: &Path) -> Names {
        if self == Self::Adapter {
            let required = [adapter::CONFIG_FILE, adapter::WEIGHT_FILES.single].map(|name| owned(&[name]));
            return Names { required: required.into(), optional: Vec::new() };
        }
        if self != Self::Tokenizer && pipeline::is_in(dir) {
            return self.of_pipeline();
        }
        let config = (self != Self::Tokenizer).then(|| owned(self.landmarks()));
        let tokenizer = self.has_tokenizer().then(|| owned(&["tokenizer.json", "tokenizer.model", "vocab.txt"]));
        let usual = owned(if self == Self::Config { &[] } else { &OPTIONAL });
        Names {
            required: config.into_iter().chain(tokenizer).collect(),
            optional: [usual, families::side_files(dir), families::processor_files(dir)].concat(),
        }
    }

    fn of_pipeline(self) -> Names {
        let mut names = Names { required: pipeline::config_files().map(|it| vec![it]).collect(), optional: Vec::new() };
        for (folder, is_wanted, vocabularies) in [
            (CLIP_TOKENIZER, self != Self::Config, &["tokenizer.json", "merges.txt"][..]),
            (T5_TOKENIZER, self.has_tokenizer(), &["tokenizer.json"]),
        ] {
            if is_wanted {
                names.optional.extend(pipeline::tokenizer_files(folder));
                names.required.push(vocabularies.iter().map(|name| format!("{folder}/{name}")).collect());
            }
        }
        names
    }
}
