//! Keeps a collector that is down from flooding the log.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Logs when a collector stops and starts taking a signal, and not each failure between.
#[derive(Debug)]
pub struct Outage {
    signal: &'static str,
    is_on: AtomicBool,
}

impl Outage {
    pub fn of(signal: &'static str) -> Self {
        Self { signal, is_on: AtomicBool::new(false) }
    }

    pub fn note(&self, failure: Option<String>) {
        let signal = self.signal;
        match (self.is_on.swap(failure.is_some(), Relaxed), failure) {
            (false, Some(cause)) => tracing::warn!(cause, "{signal} are not reaching the collector at --otlp-endpoint"),
            (true, None) => tracing::info!("{signal} are reaching the collector again"),
            _ => {}
        }
    }
}
