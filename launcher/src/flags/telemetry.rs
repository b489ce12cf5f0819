//! The flags for logs, and for exporting traces and metrics.

use clap::{Args, builder::BoolishValueParser};
use tracing::level_filters::LevelFilter;

#[derive(Args, Clone)]
#[command(next_help_heading = "Logs")]
pub struct LogArgs {
    /// For every process: error, warn, info, debug or trace
    #[arg(long, global = true, env = "LOG_LEVEL", default_value = "info", value_parser = level, value_name = "LEVEL")]
    pub log_level: LevelFilter,
    /// Log one JSON object a line
    #[arg(long, global = true, env = "JSON_OUTPUT", value_parser = BoolishValueParser::new())]
    pub json_output: bool,
    /// Which of its model's replicas a child of `serve` belongs to
    #[arg(long, global = true, hide = true)]
    pub log_replica: Option<usize>,
}

impl LogArgs {
    /// These flags for a shard, with the index of its replica if the model has several.
    pub fn for_child(&self, replica: Option<usize>) -> Vec<String> {
        let mut flags = vec![format!("--log-level={}", self.log_level)];
        flags.extend(self.json_output.then(|| "--json-output".to_owned()));
        flags.extend(replica.map(|replica| format!("--log-replica={replica}")));
        flags
    }
}

fn level(text: &str) -> Result<LevelFilter, &'static str> {
    let text = match text {
        "" => "info",
        _ if text.eq_ignore_ascii_case("warning") => "warn",
        _ => text,
    };
    text.parse().map_err(|_| "give error, warn, info, debug or trace")
}

#[derive(Args)]
#[command(next_help_heading = "Telemetry")]
pub struct TelemetryArgs {
    /// A collector that takes traces and metrics as OTLP over gRPC, such as http://localhost:4317
    #[arg(long, env = "OTLP_ENDPOINT", alias = "otlp-traces-endpoint", hide_env_values = true, value_name = "URL")]
    pub otlp_endpoint: Option<String>,
    /// The service.name of what is exported [default: OTEL_SERVICE_NAME, or shardfleet-router or shardfleet-tokenizer]
    #[arg(long, env = "OTLP_SERVICE_NAME", value_name = "NAME")]
    pub otlp_service_name: Option<String>,
}
