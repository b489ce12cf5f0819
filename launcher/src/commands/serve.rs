//! `shardfleet serve`: a router in this process, over shard processes that it supervises.

use std::{path::PathBuf, sync::Arc};

use anyhow::{Result, anyhow, ensure};
use clap::{Arg, Args};

use crate::{
    flags::{
        FrontendArgs, LaunchArgs, LogArgs,
        line::is_yaml,
        settings::{GivenSettings, Settings, read_config},
    },
    hosting::{Frontend, HostContext, ModelManager, resources::Resources},
    signals::Signals,
};

pub const HELP: &str = "\
{about}

Examples:
  shardfleet serve HuggingFaceTB/SmolLM2-135M-Instruct
  shardfleet serve Qwen/Qwen2.5-7B-Instruct --num-shard 2 --hostname 0.0.0.0 --api-key KEY

Only the model is needed. `shardfleet plan` takes the same flags, and shows what would be chosen for the rest.

{usage-heading} {usage}

{all-args}";

/// The ids of the flags that most people need.
pub const EVERYDAY: [&str; 9] =
    ["model", "model_id", "device", "quantize", "num_shard", "max_total_tokens", "hostname", "port", "api_key"];

/// Headings appear in the order of their first flags, and the model is the first of all.
pub fn everyday_first(flag: Arg) -> Arg {
    if EVERYDAY.contains(&flag.get_id().as_str()) { flag.help_heading("Everyday flags") } else { flag }
}

#[derive(Args)]
pub struct ServeArgs {
    // First, since the fields after it take their values out of the matches.
    #[command(flatten)]
    given: GivenSettings,
    #[command(flatten)]
    pub launch: LaunchArgs,
    /// A TOML file with a [[models]] table for each model, which may also stand in place of MODEL; or a .yaml file whose keys are flags
    #[arg(long, env = "SHARDFLEET_CONFIG", help_heading = "Several models", value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where to remember launched models, so that they come back after a restart
    #[arg(long, env = "SHARDFLEET_STATE_DIR", help_heading = "Several models", value_name = "FOLDER")]
    pub state_dir: Option<PathBuf>,
    #[command(flatten)]
    pub frontend: FrontendArgs,
}

/// The models that the flags name.
pub struct Models {
    /// That of the command line, or only its settings.
    pub launch: LaunchArgs,
    pub has_own: bool,
    /// Those of the TOML file.
    pub listed: Vec<LaunchArgs>,
    /// For each model that does not set its own.
    pub defaults: Settings,
}

impl ServeArgs {
    /// A file of flags has been read into the command line by now.
    pub fn models_file(&self) -> Option<PathBuf> {
        self.config.clone().filter(|path| !is_yaml(path))
    }

    /// It is an error to name no model, unless one `may_come_later`.
    pub fn into_models(self, may_come_later: bool) -> Result<(Models, FrontendArgs)> {
        let config = self.models_file();
        let Self { launch, given, frontend, .. } = self;
        launch.compat.check()?;
        let named = launch.model.source().ok().map(|source| PathBuf::from(source.model_id));
        let named_file = named.clone().filter(|path| path.extension() == Some("toml".as_ref()) && !path.is_dir());
        ensure!(named_file.is_none() || config.is_none(), "give one TOML file, as MODEL or as --config");
        let (has_own, config) = (named.is_some() && named_file.is_none(), config.or(named_file));
        if !has_own && config.is_none() && !may_come_later {
            launch.model.source()?;
        }
        let defaults = given.defaults(has_own);
        ensure!(
            !defaults.contains_key("served_model_name"),
            "--served-model-name needs --model-id: it names one model"
        );
        ensure!(
            has_own || launch.replica.lora.adapters.sources()?.is_empty(),
            "--lora-modules and --lora-adapters need --model-id: an adapter belongs to one model"
        );
        let listed = config.map(|path| read_config(&path, &defaults)).transpose()?.unwrap_or_default();
        Ok((Models { launch, has_own, listed, defaults }, frontend))
    }
}

pub async fn run(args: ServeArgs, log: &LogArgs) -> Result<()> {
    let state_dir = args.state_dir.clone();
    let outlives_models = args.frontend.has_admin_key() || args.frontend.fleet.is_on();
    let (Models { launch, has_own, listed, defaults }, frontend_args) =
        args.into_models(state_dir.is_some() || outlives_models)?;

    let signals = Signals::listen(frontend_args.grace.graceful_termination_timeout)?;
    // The models of other machines take the defaults, and not the settings of this one's own.
    let of_fleet =
        frontend_args.fleet.is_on().then(|| LaunchArgs::from_settings(Settings::new(), &defaults)).transpose()?;
    let frontend = Frontend::bind(&frontend_args, &of_fleet.as_ref().unwrap_or(&launch).model).await?;
    if !has_own && listed.is_empty() {
        tracing::info!("no model was named: /health fails until one is launched, restored or found");
    }
    let host = HostContext {
        router: frontend.router.clone(),
        models: frontend.models.clone(),
        log: log.clone(),
        defaults,
        grace: frontend_args.grace.graceful_termination_timeout,
        outlives_models,
        resources: Resources::default(),
    };
    let (manager, mut failures) = ModelManager::new(host, state_dir.as_deref())?;
    manager.start(has_own.then_some(launch).into_iter().chain(listed).collect())?;
    frontend.router.set_lifecycle(Arc::new(manager.clone()));
    let failed = async { failures.recv().await.unwrap_or_else(|| anyhow!("the supervisor has gone")) };
    let outcome = frontend.run(signals, failed).await;
    manager.close().await;
    outcome
}
