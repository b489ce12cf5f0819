//! The flags of one model as keys and values, the way that a TOML file or a launch request gives them.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches, parser::ValueSource};
use serde_json::{Map, Value};

use super::{
    launch::LaunchArgs,
    parse::{is_json, is_switch, read_text, switch},
};

const CONFIG_FORMAT: u64 = 1;
/// A launch request may have any number of unknown keys, and each costs a search.
const MAX_NAMED_KEYS: usize = 32;
/// What describes the host, and so passes from the command line's own model to the others.
const HOST_SETTINGS: [&str; 3] = ["device", "huggingface_hub_cache", "allowed_media_domains"];

/// Flags as keys, with underscores.
pub type Settings = Map<String, Value>;

/// The flags, without their environment variables.
fn command() -> Command {
    LaunchArgs::augment_args(Command::new("model")).no_binary_name(true).mut_args(|arg| arg.env(None))
}

fn key_of(arg: &Arg) -> Option<String> {
    arg.get_long().map(|long| long.replace('-', "_"))
}

fn find<'a>(command: &'a Command, key: &str) -> Option<&'a Arg> {
    let long = key.replace('_', "-");
    let answers =
        |arg: &&Arg| arg.get_long() == Some(&long) || arg.get_all_aliases().unwrap_or_default().contains(&&*long);
    command.get_arguments().find(answers)
}

/// Gives each key its main spelling. Each unknown one is refused with the nearest of the flags and `other_keys`.
pub fn normalize_keys(given: Settings, other_keys: &[&str]) -> Result<Settings> {
    let (command, mut settings, mut unknown) = (command(), Settings::new(), Vec::new());
    for (key, value) in given {
        let Some(main) = find(&command, &key).and_then(key_of) else {
            let key: String = key.chars().take(80).collect();
            let shown = command.get_arguments().filter(|arg| !arg.is_hide_set()).filter_map(key_of);
            let known = shown.chain(other_keys.iter().map(|key| (*key).to_owned()));
            let nearest = known.min_by_key(|known| strsim::damerau_levenshtein(known, &key)).unwrap_or_default();
            unknown.push(format!("{key:?} is not a setting of a model; the nearest is `{nearest}`"));
            if unknown.len() == MAX_NAMED_KEYS {
                break;
            }
            continue;
        };
        if !value.is_null() {
            ensure!(settings.insert(main.clone(), value).is_none(), "`{main}` is given twice, in two spellings");
        }
    }
    ensure!(unknown.is_empty(), "{}. The server's own settings are flags", unknown.join(". "));
    Ok(settings)
}

impl LaunchArgs {
    /// `settings` have been through [`normalize_keys`], and outrank `defaults`. A null one only cancels its default.
    pub fn from_settings(settings: Settings, defaults: &Settings) -> Result<Self> {
        let (command, mut all, mut line) = (command(), defaults.clone(), Vec::new());
        all.extend(settings);
        for (key, value) in all.iter().filter(|(_, value)| !value.is_null()) {
            let arg = find(&command, key).with_context(|| format!("{key:?} is not a setting of a model"))?;
            let list = value.as_array().filter(|_| matches!(arg.get_action(), ArgAction::Append));
            for value in list.map_or(std::slice::from_ref(value), Vec::as_slice) {
                let (flag, text) = (arg.get_long().unwrap_or_default(), text(key, value, arg)?);
                if !is_switch(arg) {
                    line.push(format!("--{flag}={text}"));
                } else if switch(&text).with_context(|| format!("`{key}` must be true or false"))? {
                    line.push(format!("--{flag}"));
                }
            }
        }
        let parsed = command.try_get_matches_from(line).and_then(|matches| Self::from_arg_matches(&matches));
        let args = parsed.map_err(|error| {
            let text = error.to_string();
            let cause = text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
            anyhow!("{}", cause.chars().take(500).collect::<String>())
        })?;
        args.compat.check()?;
        args.replica.check()?;
        Ok(args)
    }
}

fn text(key: &str, value: &Value, arg: &Arg) -> Result<String> {
    Ok(match value {
        Value::String(text) => text.clone(),
        Value::Bool(_) | Value::Number(_) => value.to_string(),
        Value::Object(_) if is_json(arg) => value.to_string(),
        _ => bail!("`{key}` must be a string, a number, true or false"),
    })
}

/// The per-model settings that the command line or the environment gave.
pub struct GivenSettings(Settings);

impl GivenSettings {
    /// What they mean for models from a file or a request. With a model of its own, most are that model's alone.
    pub fn defaults(&self, has_own_model: bool) -> Settings {
        let passes = |key: &str| if has_own_model { HOST_SETTINGS.contains(&key) } else { key != "model_id" };
        self.0.iter().filter(|(key, _)| passes(key)).map(|(key, value)| (key.clone(), value.clone())).collect()
    }
}

impl Args for GivenSettings {
    fn augment_args(command: Command) -> Command {
        command
    }

    fn augment_args_for_update(command: Command) -> Command {
        command
    }
}

impl FromArgMatches for GivenSettings {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = |arg: &Arg| {
            let id = arg.get_id().as_str();
            matches.value_source(id).filter(|source| *source != ValueSource::DefaultValue)?;
            let values: Vec<_> = matches.get_raw(id)?.map(|value| value.to_string_lossy()).collect();
            Some((key_of(arg)?, values.join(",").into()))
        };
        Ok(Self(command().get_arguments().filter_map(given).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|updated| *self = updated)
    }
}

/// The models of a TOML file, in order.
pub fn read_config(path: &Path, defaults: &Settings) -> Result<Vec<LaunchArgs>> {
    let text = read_text(path).map_err(anyhow::Error::msg);
    text.and_then(|text| parse_config(&text, defaults))
        .with_context(|| format!("cannot use --config {}", path.display()))
}

fn parse_config(text: &str, defaults: &Settings) -> Result<Vec<LaunchArgs>> {
    let mut file: Settings =
        toml::from_str(text).context("it is not TOML, and the name of a YAML file must end in .yaml")?;
    let version = file.remove("version").unwrap_or(CONFIG_FORMAT.into());
    let is_known = version == CONFIG_FORMAT || version.as_str().is_some_and(|text| text.parse() == Ok(CONFIG_FORMAT));
    ensure!(
        is_known,
        "its `version` is {version}, and this release reads {CONFIG_FORMAT}: write `version = {CONFIG_FORMAT}`"
    );
    let models = file.remove("models").and_then(|models| serde_json::from_value::<Vec<Settings>>(models).ok());
    if let Some(key) = file.keys().next() {
        bail!(
            "{key:?} is not `version` or `models`: put a model's settings under [[models]], and give others as flags"
        );
    }
    let models = models.filter(|models| !models.is_empty()).context("it has no [[models]] table")?;
    let parse = |settings| {
        let settings = normalize_keys(settings, &[])?;
        ensure!(settings.contains_key("model_id"), "it has no `model_id`");
        LaunchArgs::from_settings(settings, defaults)
    };
    models.into_iter().zip(1..).map(|(settings, at)| parse(settings).with_context(|| format!("model {at}"))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_takes_flags_and_their_aliases_as_keys() {
        let text = "[[models]]\nmodel_id = 'a'\nmax-model-len = 99\ngpus = [1, 0]\nshare_gpus = true\n\
                    [[models]]\nmodel_id = 'b'\ndata_parallel_size = 3\nshare_gpus = false";
        let defaults = Settings::from_iter([("replicas".into(), "2".into())]);
        let [a, b] = &parse_config(text, &defaults).unwrap()[..] else { panic!("not two models") };
        assert_eq!((a.replicas, a.replica.plan_options().max_total_tokens, b.replicas), (2, Some(99), 3));
        assert_eq!((&a.replica.gpu.selection.gpus.join(" ")[..], a.replica.gpu.selection.share_gpus), ("1 0", true));
        assert!(!b.replica.gpu.selection.share_gpus);
    }

    #[test]
    fn a_file_takes_a_quoted_version_lists_of_names_and_tables_for_json() {
        let text =
            "version = '1'\n[[models]]\nmodel = 'a'\nserved_model_name = ['b', 'c,d']\nhf_overrides.rope_theta = 5";
        let [a] = &parse_config(text, &Settings::new()).unwrap()[..] else { panic!("not one model") };
        assert_eq!(a.name.served_model_name, ["b", "c,d"]);
        assert_eq!(a.model.overrides().unwrap().config["rope_theta"], 5);
    }

    #[test]
    fn each_mistake_in_a_file_is_named() {
        for (text, expected) in [
            ("model: a", "not TOML"),
            ("", "no [[models]]"),
            ("version = 2", "this release reads 1"),
            ("port = 1", "\"port\" is not"),
            ("[[models]]\nreplicas = 2", "model 1: it has no `model_id`"),
            ("[[models]]\nmodel_id = 'a'\nnum_shards = 2", "the nearest is `num_shard`"),
            ("[[models]]\nmodel_id = 'a'\nnum_shards = 2\nthread = 1", "`num_shard`. \"thread\" is not"),
            ("[[models]]\nmodel_id = 'a'\nreplicas = 0", "from 1 to 256"),
            ("[[models]]\nmodel_id = 'a'\nreplicas = [1]", "`replicas` must be"),
            ("[[models]]\nmodel_id = 'a'\nshare_gpus = 7", "true or false"),
            ("[[models]]\nmodel_id = 'a'\nnum_shard = 1\ntensor_parallel_size = 1", "twice"),
            ("[[models]]\nmodel_id = 'a'\nenable_sleep_mode = true", "cannot be honoured"),
        ] {
            let error = format!("{:#}", parse_config(text, &Settings::new()).err().expect(text));
            assert!(error.contains(expected), "{error}");
        }
    }
}
