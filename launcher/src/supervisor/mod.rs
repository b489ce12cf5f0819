//! Keeps a group of shard processes running.
//!
//! The group is the unit of failure: when one rank dies or freezes, all are killed and started again at the same
//! addresses. The router only reconnects.

mod child;
pub mod heartbeat;
mod report;

use std::{os::unix::fs::PermissionsExt, path::PathBuf, time::Duration};

use anyhow::{Context, Result, anyhow};
use shardfleet_checkpoint::host::oom_kill_count;
use shardfleet_proto::transport::Address;
use shardfleet_router::ReplicaHandle;
use shardfleet_shard::Phase;
use tempfile::TempDir;
use tokio::{
    task::JoinSet,
    time::{Instant, timeout_at},
};
use tokio_util::sync::CancellationToken;

use self::{child::RankExit, report::FailureReport};
use crate::{flags::ShardSpec, machine::placement::RankPlacement};

/// Failures in a row, with no token served to a client, that make a crash loop. One request that kills every group it
/// meets accounts for four.
const CRASH_LOOP: u32 = 8;
const FIRST_BACK_OFF: Duration = Duration::from_millis(100);
/// How long the ranks that only followed leave for the one that failed first to be noticed.
const ROOT_CAUSE_WAIT: Duration = Duration::from_millis(500);

pub struct GroupSpec {
    /// The served name, and which of its replicas this is, for the log.
    pub model: String,
    pub replica: usize,
    pub ranks: Vec<RankPlacement>,
    /// These stay flags, so that a shard can log before it has read its spec.
    pub log_flags: Vec<String>,
    pub step_timeout: Duration,
}

pub struct Supervisor {
    group: GroupSpec,
    /// One for each rank. Every restart gets the same.
    shards: Vec<ShardSpec>,
    /// Private to this instance, so servers cannot collide and other users cannot connect.
    _sockets: TempDir,
    ranks: JoinSet<RankExit>,
    kill: CancellationToken,
    /// Cancelled when the group is killed for good, and not for a failure.
    stopping: CancellationToken,
    oom_kills: Option<u64>,
}

impl Supervisor {
    /// `describe` makes the spec of a rank, given the addresses of all.
    pub fn start(group: GroupSpec, describe: impl Fn(usize, &[Address]) -> Result<ShardSpec>) -> Result<Self> {
        // A socket's path may have only 107 bytes.
        let parent =
            Some(std::env::temp_dir()).filter(|dir| dir.as_os_str().len() < 64).unwrap_or(PathBuf::from("/tmp"));
        let private = std::fs::Permissions::from_mode(0o700);
        let sockets = tempfile::Builder::new().prefix("shardfleet-").permissions(private).tempdir_in(&parent);
        let sockets = sockets.with_context(|| format!("cannot make sockets in {}: set TMPDIR", parent.display()))?;
        let address = |rank| Address::Unix(sockets.path().join(format!("{rank}.sock")));
        let addresses: Vec<_> = (0..group.ranks.len()).map(address).collect();
        let shards = group.ranks.iter().enumerate().map(|(rank, place)| Ok(place.apply(describe(rank, &addresses)?)));
        let shards = shards.collect::<Result<_>>()?;
        let mut supervisor = Self {
            group,
            shards,
            _sockets: sockets,
            ranks: JoinSet::new(),
            kill: CancellationToken::new(),
            stopping: CancellationToken::new(),
            oom_kills: None,
        };
        supervisor.start_group()?;
        Ok(supervisor)
    }

    pub fn addresses(&self) -> Vec<Address> {
        self.shards.iter().map(|shard| shard.listen.clone()).collect()
    }

    pub fn devices(&self) -> Vec<String> {
        self.group.ranks.iter().map(RankPlacement::device).collect()
    }

    /// Restarts the group after each failure. Returns the report of a failure at start, or of a crash loop.
    pub async fn keep_alive(&mut self, replica: &ReplicaHandle) -> anyhow::Error {
        let (mut has_served, mut failures, mut tokens) = (false, 0, 0);
        loop {
            let exits = self.failure().await;
            has_served |= exits.iter().all(|ended| ended.phase == Phase::Serving);
            let report = FailureReport::new(exits, &self.group.ranks, oom_kill_count() > self.oom_kills);
            if !has_served {
                return anyhow!("{report}");
            }
            failures = if replica.tokens_served() > tokens { 1 } else { failures + 1 };
            tokens = replica.tokens_served();
            if failures == CRASH_LOOP {
                return anyhow!(
                    "{report}\ngiving up: a crash loop of {CRASH_LOOP} failures with no token served between them"
                );
            }
            let back_off = FIRST_BACK_OFF * (1 << (failures - 1));
            tracing::error!(model = self.group.model, replica = self.group.replica, "{report}");
            replica.note_failure(report.to_string().lines().take(2).collect::<Vec<_>>().join("; "));
            tracing::info!(failures, "restarting the group in {:.1} s", back_off.as_secs_f32());
            tokio::time::sleep(back_off).await;
            if let Err(error) = self.start_group() {
                return error;
            }
        }
    }

    /// Kills the group, and waits until it is gone.
    pub async fn stop(mut self) {
        self.stopping.cancel();
        self.kill_group().await;
    }

    fn start_group(&mut self) -> Result<()> {
        (self.kill, self.oom_kills) = (CancellationToken::new(), oom_kill_count());
        for shard in &self.shards {
            let child = child::Child::spawn(&self.group, shard)?;
            self.ranks.spawn(child.watch(self.kill.clone(), self.stopping.clone()));
        }
        Ok(())
    }

    /// Waits until a rank fails, kills the rest, and gives how each ended, in that order.
    async fn failure(&mut self) -> Vec<RankExit> {
        let mut exits = Vec::from_iter(self.next_exit().await);
        let deadline = Instant::now() + ROOT_CAUSE_WAIT;
        while exits.iter().all(|ended| !ended.blames().is_empty()) {
            let Ok(Some(ended)) = timeout_at(deadline, self.next_exit()).await else { break };
            exits.push(ended);
        }
        exits.extend(self.kill_group().await);
        exits
    }

    async fn kill_group(&mut self) -> Vec<RankExit> {
        self.kill.cancel();
        std::mem::take(&mut self.ranks).join_all().await
    }

    async fn next_exit(&mut self) -> Option<RankExit> {
        Some(self.ranks.join_next().await?.expect("watching a child does not panic"))
    }
}
