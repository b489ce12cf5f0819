//! The flags for LoRA adapters: which to serve from the start, and how much room to set aside.

use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use clap::{Args, value_parser};
use serde::{Deserialize, Serialize};
use shardfleet_checkpoint::{AdapterSlots, ModelConfig, Source, Task};
use shardfleet_router::Adapter;

/// The highest rank of any slot.
pub const MAX_RANK: usize = 512;
const USUAL_RANK: usize = 16;
const USUAL_SLOTS: usize = 8;

#[derive(Args, Clone, Default)]
#[command(next_help_heading = "LoRA adapters")]
pub struct AdapterList {
    /// Adapters to serve beside the model, each as NAME=PATH. PATH is a folder, or a hub id with an optional @REVISION
    #[arg(long, env = "SHARDFLEET_LORA_MODULES", value_parser = module, value_name = "NAME=PATH")]
    lora_modules: Vec<Modules>,
    /// TGI's form of that: ID, ID@REVISION or NAME=PATH, with commas between
    #[arg(long, env = "LORA_ADAPTERS", value_name = "ID,...")]
    lora_adapters: Option<String>,
}

#[derive(Args, Clone, Default, Serialize, Deserialize)]
#[command(next_help_heading = "LoRA adapters")]
pub struct LoraArgs {
    /// A launcher's shards need only the room. Its router tells them of each adapter as it is wanted.
    #[command(flatten)]
    #[serde(skip)]
    pub adapters: AdapterList,
    /// Set room aside for adapters that are loaded later; naming an adapter does that too
    #[arg(long, env = "SHARDFLEET_ENABLE_LORA", value_parser = clap::builder::BoolishValueParser::new())]
    enable_lora: bool,
    /// How many adapters can run in one batch; others are swapped in as needed [default: 8, or the number named if fewer]
    #[arg(long, env = "SHARDFLEET_MAX_LORAS", value_parser = value_parser!(u16).range(1..=1024), value_name = "N")]
    max_loras: Option<u16>,
    /// The highest rank of an adapter, at most 512 [default: 16, or that of the adapters named if higher]
    #[arg(long, env = "SHARDFLEET_MAX_LORA_RANK", value_parser = value_parser!(u16).range(1..=MAX_RANK as i64), value_name = "N")]
    max_lora_rank: Option<u16>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct NamedSource {
    pub name: String,
    pub source: Source,
}

impl NamedSource {
    pub fn new(name: &str, path: &str) -> Self {
        let (model_id, revision) = match path.split_once('@').filter(|_| !Path::new(path).exists()) {
            Some((id, revision)) => (id, Some(revision.to_owned())),
            None => (path, None),
        };
        Self { name: name.to_owned(), source: Source { model_id: model_id.to_owned(), revision } }
    }
}

/// What one word of --lora-modules names. A variable or a YAML file may put several in one.
#[derive(Clone)]
struct Modules(Vec<NamedSource>);

fn module(text: &str) -> Result<Modules, String> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Fields {
        name: String,
        path: String,
        /// vLLM only shows it in its list of models.
        #[serde(rename = "base_model_name")]
        _base: Option<String>,
    }
    let text = text.trim();
    // Deployment templates often set a variable to nothing.
    if text.is_empty() {
        return Ok(Modules(Vec::new()));
    }
    if text.starts_with(['{', '[']) {
        let list = if text.starts_with('[') {
            serde_json::from_str(text)
        } else {
            serde_json::from_str(text).map(|it| vec![it])
        };
        let list: Vec<Fields> = list.map_err(|error| format!("give JSON with a name and a path ({error})"))?;
        return Ok(Modules(list.iter().map(|it| NamedSource::new(&it.name, &it.path)).collect()));
    }
    let named = |text: &str| text.split_once('=').map(|(name, path)| NamedSource::new(name.trim(), path.trim()));
    let one = named(text).ok_or("give NAME=PATH, such as sql=/adapters/sql, and name the model before this flag")?;
    let several: Option<Vec<_>> = text.split([',', ' ']).filter(|word| !word.is_empty()).map(named).collect();
    Ok(Modules(several.filter(|_| !Path::new(&one.source.model_id).exists()).unwrap_or_else(|| vec![one])))
}

impl AdapterList {
    /// With sound names, no two alike.
    pub fn sources(&self) -> Result<Vec<NamedSource>> {
        let entries = self.lora_adapters.iter().flat_map(|list| list.split(',')).map(str::trim);
        let of_tgi = entries.filter(|entry| !entry.is_empty()).map(|entry| match entry.split_once('=') {
            Some((name, path)) => NamedSource::new(name.trim(), path.trim()),
            None => NamedSource::new(&NamedSource::new("", entry).source.model_id, entry),
        });
        let all: Vec<_> = self.lora_modules.iter().flat_map(|modules| modules.0.clone()).chain(of_tgi).collect();
        for (index, NamedSource { name, .. }) in all.iter().enumerate() {
            Adapter::check_name(name).map_err(|rule| anyhow!("the adapter's name {name:?} {rule}"))?;
            ensure!(all[..index].iter().all(|other| other.name != *name), "two adapters are named {name:?}");
        }
        Ok(all)
    }
}

impl LoraArgs {
    /// Sets the room aside. Unless its rank was given, the adapters that are named may yet raise that.
    pub fn apply(&self, config: &mut ModelConfig) -> Result<()> {
        let named = self.adapters.sources()?.len();
        if !self.enable_lora && named == 0 {
            for (flag, value) in [("--max-loras", self.max_loras), ("--max-lora-rank", self.max_lora_rank)] {
                value
                    .inspect(|_| tracing::info!("{flag} is not needed: no adapter is named, and --enable-lora is off"));
            }
            return Ok(());
        }
        ensure!(
            matches!(config.task, Task::Generate(_)),
            "only a model that generates text takes LoRA adapters: merge the adapter into this one"
        );
        let usual = if named == 0 { USUAL_SLOTS } else { named.min(USUAL_SLOTS) };
        let (count, rank) =
            (self.max_loras.map_or(usual, usize::from), self.max_lora_rank.map_or(USUAL_RANK, usize::from));
        config.adapter_slots = Some(AdapterSlots { count, rank });
        Ok(())
    }

    /// The highest rank that an adapter that is named may have.
    pub fn rank_limit(&self) -> usize {
        self.max_lora_rank.map_or(MAX_RANK, usize::from)
    }

    /// Settings that give exactly these slots.
    pub fn of_slots(slots: Option<AdapterSlots>) -> Self {
        let (max_loras, max_lora_rank) = slots.map(|it| (it.count as u16, it.rank as u16)).unzip();
        Self { adapters: AdapterList::default(), enable_lora: slots.is_some(), max_loras, max_lora_rank }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_spelling_gives_a_name_a_place_and_a_revision() {
        let lora_modules = [
            "f=/f g=/g,h=/h i",
            "j=/j, k=/k",
            r#"[{"name": "l", "path": "/l"}]"#,
            "a=/x=y",
            r#"{"name": "b", "path": "org/b@v1", "base_model_name": "m"}"#,
        ];
        let lora_adapters = Some("org/c, org/d@v2,e=/e,".to_owned());
        let list = AdapterList { lora_modules: lora_modules.map(|text| module(text).unwrap()).into(), lora_adapters };
        let spell =
            |it: NamedSource| format!("{} {} {}", it.name, it.source.model_id, it.source.revision.unwrap_or_default());
        let found: Vec<_> = list.sources().unwrap().into_iter().map(spell).collect();
        assert_eq!(
            found,
            [
                "f /f g=/g,h=/h i ",
                "j /j ",
                "k /k ",
                "l /l ",
                "a /x=y ",
                "b org/b v1",
                "org/c org/c ",
                "org/d org/d v2",
                "e /e "
            ]
        );
    }
}
