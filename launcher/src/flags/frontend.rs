//! The flags of a router, which `serve` and `router` share.

use std::time::Duration;

use clap::{Args, builder::BoolishValueParser};
use shardfleet_proto::transport::Address;
use shardfleet_router::{ResponseStoreLimits, RouterOptions, Routing};

use super::{
    credentials::CredentialArgs,
    fleet::FleetArgs,
    guards::GuardArgs,
    limits::{KeyLimitArgs, LimitArgs},
    parse::{positive, timeout},
    service::{AddressArgs, GraceArgs},
    telemetry::TelemetryArgs,
};

#[derive(Args)]
#[command(next_help_heading = "Router")]
pub struct FrontendArgs {
    /// The most queued and running requests; more get 429 [default: what the replicas can run at once, at least 128]
    #[arg(long, env = "MAX_CONCURRENT_REQUESTS", value_parser = positive, value_name = "N")]
    pub max_concurrent_requests: Option<usize>,
    /// How long a request may wait to start; after that it gets 503, before any byte of a stream
    #[arg(long, env = "SHARDFLEET_MAX_QUEUE_TIME", value_parser = timeout, value_name = "SECONDS")]
    pub max_queue_time: Option<Duration>,
    /// How a replica is chosen: affinity, by cached prefix and load, or round-robin
    #[arg(long, env = "SHARDFLEET_ROUTING", default_value = "affinity", value_parser = routing, value_name = "POLICY")]
    pub routing: Routing,
    /// The largest request body
    #[arg(long, env = "PAYLOAD_LIMIT", default_value = "32000000", value_parser = positive, value_name = "BYTES")]
    pub payload_limit: usize,
    /// The memory for all request bodies, prompts and unread replies together; more get 429 [default: 256 MiB, or eight times --payload-limit]
    #[arg(long, env = "SHARDFLEET_MAX_BYTES_IN_FLIGHT", value_parser = positive, value_name = "BYTES")]
    max_bytes_in_flight: Option<usize>,
    /// The memory for pictures in chat once they are scaled, in use or cached; more get 429
    #[arg(long, env = "SHARDFLEET_MAX_PICTURE_BYTES", default_value = "1073741824", value_parser = positive, value_name = "BYTES")]
    max_picture_bytes: usize,
    /// The memory for responses of /v1/responses, which later requests may refer to; 0 keeps none
    #[arg(long, env = "SHARDFLEET_RESPONSE_STORE_BYTES", default_value = "134217728", value_name = "BYTES")]
    response_store_bytes: usize,
    /// How long such a response is kept after its last use
    #[arg(long, env = "SHARDFLEET_RESPONSE_STORE_TIME", default_value = "86400", value_parser = timeout, value_name = "SECONDS")]
    response_store_time: Duration,
    /// A `shardfleet tokenizer` that renders and encodes prompts [default: in process]
    #[arg(long, env = "SHARDFLEET_TOKENIZER_URL", value_name = "ADDRESS")]
    pub tokenizer_url: Option<Address>,
    /// How long a step may take beyond ten times its expected time
    #[arg(long, env = "SHARDFLEET_STEP_TIMEOUT", default_value = "10", value_parser = timeout, value_name = "SECONDS")]
    pub step_timeout: Duration,
    /// How long open requests wait for shards that are restarting
    #[arg(long, env = "SHARDFLEET_RESTART_TIMEOUT", default_value = "300", value_parser = timeout, value_name = "SECONDS")]
    pub restart_timeout: Duration,
    /// Log no line for each request
    #[arg(long, env = "SHARDFLEET_DISABLE_LOG_REQUESTS", aliases = ["no-enable-log-requests", "disable-uvicorn-access-log"], value_parser = BoolishValueParser::new())]
    pub disable_log_requests: bool,
    #[command(flatten)]
    pub grace: GraceArgs,
    #[command(flatten)]
    pub credentials: CredentialArgs,
    #[command(flatten)]
    pub fleet: FleetArgs,
    /// Where other routers' calls arrive; off loopback it needs --cluster-token
    #[arg(long, env = "SHARDFLEET_PEER_LISTEN", default_value = "127.0.0.1:0", value_name = "ADDRESS")]
    pub peer_listen: Address,
    #[command(flatten)]
    pub address: AddressArgs,
    #[command(flatten)]
    pub guards: GuardArgs,
    #[command(flatten)]
    pub keys: KeyLimitArgs,
    #[command(flatten)]
    pub limits: LimitArgs,
    #[command(flatten)]
    pub telemetry: TelemetryArgs,
}

impl FrontendArgs {
    pub fn router_options(&self) -> RouterOptions {
        RouterOptions {
            max_concurrent_requests: self.max_concurrent_requests,
            payload_limit: self.payload_limit,
            max_bytes_in_flight: self.max_bytes_in_flight(),
            max_picture_bytes: self.max_picture_bytes,
            limits: self.limits.limits(),
            key_limits: self.keys.limits(),
            response_store: ResponseStoreLimits { bytes: self.response_store_bytes, age: self.response_store_time },
            share_prefix_cache: self.keys.share_prefix_cache,
            max_queue_time: self.max_queue_time,
            restart_timeout: self.restart_timeout,
            routing: self.routing,
            log_requests: !self.disable_log_requests,
        }
    }

    /// By default there is room for the largest body, with the copies that parsing makes of it.
    fn max_bytes_in_flight(&self) -> usize {
        self.max_bytes_in_flight.unwrap_or(self.payload_limit.saturating_mul(8).max(256 << 20))
    }

    pub fn has_admin_key(&self) -> bool {
        self.guards.admin_key.is_some()
    }
}

fn routing(text: &str) -> Result<Routing, &'static str> {
    match text {
        "affinity" => Ok(Routing::Affinity),
        "round-robin" => Ok(Routing::RoundRobin),
        _ => Err("give affinity or round-robin"),
    }
}
