//! The connection to Redis. Every call has a deadline, and a failure is an answer like any other.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use redis::{AsyncConnectionConfig, Client, ErrorKind, FromRedisValue, RedisResult, aio::MultiplexedConnection};
use redis::{RedisError, ScriptInvocation};

use crate::sync::lock;

/// Part of every key, and raised by any change to what they hold that an older release would misread.
const FORMAT: u32 = 1;
const TIMEOUT: Duration = Duration::from_secs(1);
const HEARTBEATS_PER_LEASE: u32 = 6;

/// Redis, as routers and shards share it.
pub struct Store {
    client: Client,
    prefix: String,
    /// How long a record or a lease outlives its last heartbeat.
    pub(super) lease: Duration,
    connection: Mutex<Option<MultiplexedConnection>>,
    /// What has been logged of the present outage.
    outage: Mutex<Option<String>>,
}

impl Store {
    /// Fails only for what waiting cannot cure. No message repeats the URL, which may hold a password.
    pub async fn open(url: &str, prefix: &str, lease: Duration) -> Result<Arc<Self>, String> {
        #[allow(deprecated, reason = "the provider with post-quantum key exchange needs a large C build")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let form = "--redis-url is not valid: give redis://[USER:PASSWORD@]HOST:PORT[/DB], or rediss:// for TLS";
        let client = Client::open(url.trim()).map_err(|_| form)?;
        let prefix = format!("{prefix}:v{FORMAT}:");
        let store = Self { client, prefix, lease, connection: Mutex::default(), outage: Mutex::default() };
        let greeting = async { redis::cmd("PING").query_async::<()>(&mut store.connect().await?).await };
        if let Err(error) = greeting.await {
            mistake(&error).map_or(Ok(()), Err)?;
            store.lose(&error);
        }
        Ok(Arc::new(store))
    }

    pub(crate) fn key(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub(super) fn heartbeat(&self) -> Duration {
        self.lease / HEARTBEATS_PER_LEASE
    }

    /// For heartbeats, which also mend the connection.
    pub(super) async fn call<T: FromRedisValue>(&self, script: &ScriptInvocation<'_>) -> Option<T> {
        if lock(&self.connection).is_none() {
            self.connect().await.inspect_err(|error| self.lose(error)).ok()?;
        }
        self.call_if_connected(script).await
    }

    /// For requests, which must not each wait for a Redis that is known to be away.
    pub(crate) async fn call_if_connected<T: FromRedisValue>(&self, script: &ScriptInvocation<'_>) -> Option<T> {
        let mut connection = lock(&self.connection).clone()?;
        let answer = script.invoke_async(&mut connection).await.inspect_err(|error| self.lose(error)).ok()?;
        if lock(&self.outage).take().is_some() {
            tracing::info!("Redis is back");
        }
        Some(answer)
    }

    async fn connect(&self) -> RedisResult<MultiplexedConnection> {
        let config = AsyncConnectionConfig::new().set_connection_timeout(Some(TIMEOUT));
        let config = config.set_response_timeout(Some(TIMEOUT));
        let connection = self.client.get_multiplexed_async_connection_with_config(&config).await?;
        Ok(lock(&self.connection).insert(connection).clone())
    }

    fn lose(&self, error: &RedisError) {
        *lock(&self.connection) = None;
        let problem = mistake(error).unwrap_or_else(|| "Redis does not answer".into());
        if lock(&self.outage).replace(problem.clone()).as_ref() != Some(&problem) {
            tracing::warn!(%error, "{problem}: serving goes on, but nothing joins or changes hands");
        }
    }
}

/// What is wrong with --redis-url, if waiting would not cure `error`.
fn mistake(error: &RedisError) -> Option<String> {
    let text = error.to_string();
    if error.kind() == ErrorKind::AuthenticationFailed || error.code() == Some("NOAUTH") {
        Some("Redis refused the password: give it as --redis-url redis://:PASSWORD@HOST:PORT".into())
    } else if text.contains("invalid peer certificate") {
        Some(format!("cannot trust the server at --redis-url ({text}): set SSL_CERT_FILE to its CA"))
    } else {
        text.contains("DB index is out of range")
            .then(|| "Redis has no such database: lower the /DB of --redis-url".into())
    }
}
