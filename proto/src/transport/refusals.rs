//! Logs refused connections. Peers try again many times a second, so each peer and cause gets a line a minute.

use std::{
    collections::BTreeMap,
    fmt::Display,
    sync::{Mutex, PoisonError},
    time::{Duration, Instant},
};

const QUIET_TIME: Duration = Duration::from_secs(60);
/// Past this many lines within [`QUIET_TIME`], further ones are left out.
const MAX_LINES: usize = 256;

pub(super) fn log(message: &'static str, peer: impl Display, cause: &str) {
    static RECENT: Mutex<RecentLines> = Mutex::new(RecentLines(BTreeMap::new()));
    let line = format!("{message} {peer} {cause}");
    if RECENT.lock().unwrap_or_else(PoisonError::into_inner).admit(line, Instant::now()) {
        tracing::warn!(%peer, cause, "{message}");
    }
}

struct RecentLines(BTreeMap<String, Instant>);

impl RecentLines {
    fn admit(&mut self, line: String, now: Instant) -> bool {
        self.0.retain(|_, logged| now - *logged < QUIET_TIME);
        let is_due = self.0.len() < MAX_LINES && !self.0.contains_key(&line);
        if is_due {
            self.0.insert(line, now);
        }
        is_due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_returns_after_the_quiet_time_and_many_peers_cannot_flood() {
        let (mut recent, start) = (RecentLines(BTreeMap::new()), Instant::now());
        let times = [Duration::ZERO, QUIET_TIME / 2, QUIET_TIME];
        assert_eq!(times.map(|time| recent.admit("a".into(), start + time)), [true, false, true]);
        let admitted = (0..1000).filter(|peer| recent.admit(peer.to_string(), start + QUIET_TIME * 2));
        assert_eq!(admitted.count(), MAX_LINES);
    }
}
