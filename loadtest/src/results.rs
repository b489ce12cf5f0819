//! All the figures of a server, as they are printed, saved and read back.

use std::path::Path;

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    args::Server,
    client::Client,
    numbers::rounded,
    prompts::Task,
    report::{self, Kind, Report},
    targets::Targets,
};

/// Of the JSON. Raised by a change that an older release would misread.
const VERSION: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
pub struct Results {
    version: u32,
    pub name: String,
    pub url: String,
    pub model: Option<String>,
    task: Task,
    pub seed: u64,
    pub targets: Option<Targets>,
    /// The highest rate that met the targets, with no miss at a lower one.
    pub highest_rate: Option<f64>,
    pub workloads: Vec<Report>,
}

impl Results {
    pub fn new(
        server: &Server,
        client: &Client,
        seed: u64,
        targets: Option<Targets>,
        mut workloads: Vec<Report>,
    ) -> Self {
        let order = |report: &Report| report.rate.filter(|_| report.kind == Kind::Rate).unwrap_or(0.0);
        workloads.sort_by(|a, b| order(a).total_cmp(&order(b)));
        let rates = workloads.iter().filter(|report| report.kind == Kind::Rate && !report.interrupted);
        let highest_rate = rates.take_while(|report| report.meets_targets == Some(true)).last().and_then(|r| r.rate);
        let (Server { name, url }, model) = (server.clone(), client.model.clone());
        Self { version: VERSION, name, url, model, task: client.task, seed, targets, highest_rate, workloads }
    }

    pub fn of_kind(&self, kind: Kind) -> impl Iterator<Item = &Report> {
        self.workloads.iter().filter(move |report| report.kind == kind)
    }

    /// The targets, if they were tried at several rates.
    pub fn searched_targets(&self) -> Option<Targets> {
        self.targets.filter(|_| self.workloads.iter().any(|report| report.kind != Kind::Workload))
    }

    fn text(&self) -> String {
        let mut text = report::table(&self.workloads);
        if let Some(targets) = self.searched_targets() {
            let rate = self.highest_rate.map_or("none".into(), |rate| format!("{} req/s", rounded(rate)));
            text += &format!("\nhighest rate with {}: {rate}", targets.describe());
        }
        text
    }
}

pub fn text(all: &[Results]) -> String {
    match all {
        [only] => only.text(),
        _ => all.iter().map(|results| format!("{}\n{}", results.name, results.text())).collect::<Vec<_>>().join("\n\n"),
    }
}

pub fn json(all: &[Results]) -> serde_json::Result<String> {
    match all {
        [only] => serde_json::to_string_pretty(only),
        _ => serde_json::to_string_pretty(&json!({ "version": VERSION, "servers": all })),
    }
}

/// Reads what [`json`] wrote.
pub fn read(path: &Path) -> anyhow::Result<Vec<Results>> {
    let parse = || {
        let mut saved: Value = serde_json::from_reader(std::io::BufReader::new(std::fs::File::open(path)?))?;
        ensure!(saved["version"] == VERSION, "its `version` is {}, and this release reads {VERSION}", saved["version"]);
        let servers = saved.get_mut("servers").map(Value::take);
        Ok(serde_json::from_value(servers.unwrap_or_else(|| json!([saved])))?)
    };
    parse().with_context(|| format!("--compare {} must be the output of `bench --json`", path.display()))
}
