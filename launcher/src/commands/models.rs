//! `shardfleet models`: lists, launches and stops the models of a running server, over gRPC.

use std::io::{Write, stdout};

use anyhow::{Result, anyhow};
use clap::{Args, Subcommand};
use shardfleet_proto::v1::{
    FleetRequest, LaunchModelRequest, StopModelRequest, models_client::ModelsClient,
    text_generation_client::TextGenerationClient,
};

use super::client;

#[derive(Args)]
pub struct ModelsArgs {
    #[command(subcommand)]
    action: Action,
    /// The server
    #[arg(long, global = true, default_value = "http://127.0.0.1:3000")]
    url: String,
    /// The server's admin key
    #[arg(long, global = true, env = "SHARDFLEET_ADMIN_KEY", hide_env_values = true, value_name = "KEY")]
    admin_key: Option<String>,
    /// An API key, which is enough to list
    #[arg(long, global = true, env = "API_KEY", hide_env_values = true, value_name = "KEY")]
    api_key: Option<String>,
}

#[derive(Subcommand)]
enum Action {
    /// Print each model with its state, replicas and load
    List,
    /// Launch a model, and print its served name once it has generated
    Launch {
        /// A hub id, or a folder on the server
        model: String,
        /// The served name [default: the model as typed, or a folder's last part]
        #[arg(long, visible_alias = "served-model-name", value_name = "NAME")]
        model_uid: Option<String>,
        /// Copies of the model
        #[arg(long, alias = "replica", value_name = "N")]
        replicas: Option<u32>,
        /// Any per-model flag of `serve`, such as --set max-total-tokens=2048; may be repeated
        #[arg(long, value_parser = setting, value_name = "FLAG=VALUE")]
        set: Vec<(String, String)>,
        /// Return as soon as the launch is accepted
        #[arg(long)]
        no_wait: bool,
    },
    /// Let a model's requests finish, then stop it
    Stop {
        /// The served name
        name: String,
    },
}

fn setting(text: &str) -> Result<(String, String), &'static str> {
    let (flag, value) = text.split_once('=').ok_or("give FLAG=VALUE")?;
    Ok((flag.trim_start_matches('-').to_owned(), value.to_owned()))
}

pub async fn run(args: ModelsArgs) -> Result<()> {
    let connection = client::connect(&args.url, args.admin_key.or(args.api_key).as_deref()).await?;
    let refused = |status| anyhow!(client::printable(&client::refusal(&args.url, &status).to_string()));
    let text = match args.action {
        Action::List => {
            let fleet = TextGenerationClient::new(connection).fleet(FleetRequest {}).await.map_err(refused)?;
            table(fleet.into_inner().models)
        }
        Action::Launch { model, model_uid, replicas, set, no_wait } => {
            let is_folder = model.starts_with(['/', '.']) || std::path::Path::new(&model).is_dir();
            let last_part = model.trim_end_matches('/').rsplit('/').next().filter(|_| is_folder);
            let model_name = match last_part {
                // No model may have such a name, so it takes that of the folder.
                Some("." | "..") => {
                    std::fs::canonicalize(&model)?.file_name().unwrap_or_default().display().to_string()
                }
                part => part.unwrap_or(&model).to_owned(),
            };
            let request = LaunchModelRequest {
                model_name,
                model_uid,
                model_path: is_folder
                    .then(|| std::path::absolute(&model))
                    .transpose()?
                    .map(|at| at.display().to_string()),
                replica: replicas,
                settings: set.into_iter().collect(),
                no_wait,
                ..LaunchModelRequest::default()
            };
            ModelsClient::new(connection).launch_model(request).await.map_err(refused)?.into_inner().model_uid + "\n"
        }
        Action::Stop { name } => {
            ModelsClient::new(connection).stop_model(StopModelRequest { model_uid: name }).await.map_err(refused)?;
            String::new()
        }
    };
    Ok(stdout().write_all(client::printable(&text).as_bytes())?)
}

fn table(models: Vec<shardfleet_proto::v1::Model>) -> String {
    let mut rows = vec![["NAME", "STATE", "REPLICAS", "RUNNING", "QUEUED", "CAUSE"].map(String::from)];
    rows.extend(models.into_iter().map(|model| {
        let ready = model.replicas.iter().filter(|replica| replica.state == "ready").count();
        let running: u64 = model.replicas.iter().map(|replica| replica.running).sum();
        let queued: u64 = model.replicas.iter().map(|replica| replica.queued).sum();
        let replicas = format!("{ready}/{}", model.replicas.len());
        [model.name, model.state, replicas, running.to_string(), queued.to_string(), model.cause.unwrap_or_default()]
    }));
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let line = |row: &[String; 6]| {
        let cells = row.iter().enumerate().map(|(column, cell)| format!("{cell:0$}  ", width(column)));
        cells.collect::<String>().trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}
