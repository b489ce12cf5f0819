//! How the ranks of a group find one another, and later learn that one has gone.
//!
//! Each rank calls rank 0 and keeps the call open. Nothing on that link is on the path of a step.

use std::{collections::BTreeMap, time::Duration};

use shardfleet_cuda::COLLECTIVES_VERSION;
use shardfleet_proto::{
    shard::{Gpu, Group, JoinRequest, PROTOCOL_VERSION, Welcome, shard_client::ShardClient},
    transport::{Address, Credentials},
};
use tokio::{
    runtime::Handle,
    sync::mpsc,
    time::{Instant, sleep, timeout_at},
};
use tonic::{Code, Status, Streaming};

use super::group;
use crate::{Cause, Failure, ShardOptions};

const RETRY_INTERVAL: Duration = Duration::from_millis(25);
/// How long a rank waits for rank 0 before it says so.
const REMINDER: Duration = Duration::from_secs(3);
/// Rank 0 knows who is missing, so the others let it give up first.
const FOLLOWER_MARGIN: Duration = Duration::from_secs(2);

/// A rank that has called rank 0.
pub struct JoiningRank {
    pub request: JoinRequest,
    pub link: mpsc::Sender<Result<Welcome, Status>>,
}

pub struct Rendezvous {
    runtime: Handle,
    rank: usize,
    master: Option<Address>,
    credentials: Credentials,
    timeout: Duration,
    gpu: Option<Gpu>,
    joiners: mpsc::Receiver<JoiningRank>,
    lost: mpsc::Sender<Failure>,
}

impl Rendezvous {
    /// Also gives, on rank 0, the queue for the ranks that call. `lost` hears of the first peer to leave.
    pub fn new(options: &ShardOptions, lost: mpsc::Sender<Failure>) -> (Self, Option<mpsc::Sender<JoiningRank>>) {
        let (rank, size) = (options.assignment.rank, options.assignment.size);
        let (calls, joiners) = mpsc::channel(size);
        let (master, credentials, timeout) =
            (options.master.clone(), options.credentials.clone(), options.rendezvous_timeout);
        let rendezvous =
            Self { runtime: Handle::current(), rank, master, credentials, timeout, gpu: None, joiners, lost };
        (rendezvous, (rank == 0 && size > 1).then_some(calls))
    }

    /// Tells the other ranks which GPU this one has opened.
    pub fn on_gpu(self, uuid: String, options: &shardfleet_cuda::Options) -> Self {
        let &shardfleet_cuda::Options { share_gpu: shared, graphs, batch_invariant, .. } = options;
        Self { gpu: Some(Gpu { uuid, shared, graphs, batch_invariant, collectives: COLLECTIVES_VERSION }), ..self }
    }

    /// Blocks until the group is whole. Returns the group as all ranks see it, and what `offer` made of its id on rank 0.
    pub fn meet(
        mut self,
        group::Group(own): group::Group,
        offer: impl FnOnce(u64) -> Result<Vec<u8>, Failure>,
    ) -> Result<(group::Group, Vec<u8>), Failure> {
        let welcome = self
            .runtime
            .clone()
            .block_on(async { if self.rank == 0 { self.lead(own, offer).await } else { self.follow(own).await } })?;
        let group = welcome.group.ok_or_else(|| Failure::other("rank 0 did not describe the group"))?;
        Ok((group::Group(group), welcome.collective))
    }

    async fn lead(
        &mut self,
        mut group: Group,
        offer: impl FnOnce(u64) -> Result<Vec<u8>, Failure>,
    ) -> Result<Welcome, Failure> {
        let deadline = Instant::now() + self.timeout;
        let mut present: BTreeMap<usize, JoiningRank> = BTreeMap::new();
        while present.len() + 1 < group.size as usize {
            let called = timeout_at(deadline, self.joiners.recv()).await;
            present.retain(|_, joiner| !joiner.link.is_closed());
            let Ok(Some(joiner)) = called else {
                return Err(
                    self.absent((1..group.size as usize).filter(|rank| !present.contains_key(rank)).collect(), "")
                );
            };
            let rank = joiner.request.rank as usize;
            let taken = present.contains_key(&rank).then(|| format!("two shards were started with --rank {rank}"));
            match disagreement(&group, &joiner.request).or(taken) {
                Some(reason) => {
                    tracing::warn!("refused a shard: {reason}");
                    let _ = joiner.link.try_send(Err(Status::failed_precondition(reason)));
                }
                None => _ = present.insert(rank, joiner),
            }
        }
        let gpus = present.iter().map(|(rank, joiner)| (*rank, &joiner.request.gpu));
        let gpus: Vec<_> =
            [(0, &self.gpu)].into_iter().chain(gpus).flat_map(|(rank, gpu)| Some((rank, gpu.as_ref()?))).collect();
        if let Some(reason) = gpu_conflict(&gpus) {
            present.values().for_each(|joiner| _ = joiner.link.try_send(Err(Status::failed_precondition(&reason))));
            return Err(Failure::other(reason));
        }
        let pools = present.values().filter_map(|joiner| Some(joiner.request.group.as_ref()?.num_blocks));
        group.num_blocks = pools.fold(group.num_blocks, u32::min);
        let pools = present.values().filter_map(|joiner| Some(joiner.request.group.as_ref()?.window_blocks));
        group.window_blocks = pools.fold(group.window_blocks, u32::min);
        let others = present.values().filter_map(|joiner| Some(&*joiner.request.group.as_ref()?.arithmetic));
        group.arithmetic = group::joint_arithmetic(&[&*group.arithmetic].into_iter().chain(others).collect::<Vec<_>>());
        let welcome = Welcome { collective: offer(group.id)?, group: Some(group) };
        for (rank, joiner) in present {
            let _ = joiner.link.try_send(Ok(welcome.clone()));
            self.watch(rank, async move { joiner.link.closed().await });
        }
        Ok(welcome)
    }

    async fn follow(&self, own: Group) -> Result<Welcome, Failure> {
        let master = self.master.as_ref().ok_or_else(|| Failure::other("every rank but 0 needs --master-addr"))?;
        let request = JoinRequest {
            protocol_version: PROTOCOL_VERSION,
            rank: self.rank as u32,
            group: Some(own),
            gpu: self.gpu.clone(),
        };
        let deadline = Instant::now() + self.timeout + FOLLOWER_MARGIN;
        let (mut last_error, mut reminder) = (String::new(), Some(Instant::now() + REMINDER));
        while let Ok(attempt) = timeout_at(deadline, self.call(master, request.clone())).await {
            match attempt {
                Ok((welcome, mut link)) => {
                    self.watch(0, async move { _ = link.message().await });
                    return Ok(welcome);
                }
                Err(status)
                    if matches!(
                        status.code(),
                        Code::FailedPrecondition | Code::Unauthenticated | Code::Unimplemented
                    ) =>
                {
                    return Err(Failure::other(format_args!("{master} refused this rank: {}", status.message())));
                }
                Err(status) => last_error = format!(" ({})", status.message()),
            }
            if Instant::now() > deadline {
                break;
            }
            if reminder.take_if(|due| Instant::now() > *due).is_some() {
                tracing::info!("waiting for rank 0 at --master-addr {master}{last_error}");
            }
            sleep(RETRY_INTERVAL).await;
        }
        Err(self.absent(vec![0], &last_error))
    }

    async fn call(&self, master: &Address, request: JoinRequest) -> Result<(Welcome, Streaming<Welcome>), Status> {
        let connection =
            master.connect_with(&self.credentials).await.map_err(|e| Status::unavailable(e.to_string()))?;
        let mut link = ShardClient::new(connection).join(request).await?.into_inner();
        let welcome = link.message().await?.ok_or_else(|| Status::unavailable("rank 0 gave up on the group"))?;
        Ok((welcome, link))
    }

    fn watch(&self, rank: usize, gone: impl Future<Output = ()> + Send + 'static) {
        let lost = self.lost.clone();
        self.runtime.spawn(async move {
            gone.await;
            let _ = lost.try_send(Failure::departure(rank));
        });
    }

    fn absent(&self, ranks: Vec<usize>, detail: &str) -> Failure {
        let names: Vec<String> = ranks.iter().map(|rank| format!("rank {rank}")).collect();
        let message = format!(
            "{} did not complete the group within {} s{detail}: check that every rank is running with the same \
             --num-shard and with rank 0's address as --master-addr, or raise --rendezvous-timeout",
            names.join(" and "),
            self.timeout.as_secs_f32(),
        );
        Failure { cause: Cause::Peers(ranks), message }
    }
}

/// Why a rank cannot be part of `group`, if it cannot.
fn disagreement(group: &Group, request: &JoinRequest) -> Option<String> {
    let (rank, theirs) = (request.rank, request.group.clone().unwrap_or_default());
    let both_have_identities = group.identity.is_some() && theirs.identity.is_some();
    let settings = |group: &Group| {
        let identity = group.identity.as_ref().filter(|_| both_have_identities);
        [
            ("--num-shard", group.size.to_string()),
            ("--device", group.device.clone()),
            ("--dtype", group.dtype.clone()),
            ("--max-total-tokens (or --max-image-size)", group.max_total_tokens.to_string()),
            (
                "the fingerprint of the model's files, --quantize and the flags that override them",
                identity.map_or_else(|| group.fingerprint.clone(), ToString::to_string),
            ),
            ("--max-input-tokens", group.max_input_tokens.to_string()),
            ("--max-batch-prefill-tokens", group.max_batch_prefill_tokens.to_string()),
            ("--max-batch-size", group.max_sequences.to_string()),
            ("--speculate", group.max_draft_tokens.to_string()),
            ("--draft-head", group.draft_head.to_string()),
            ("--sum-parts", group.sum_parts.to_string()),
            ("--max-loras", group.adapter_slots.to_string()),
            ("--max-lora-rank", group.max_adapter_rank.to_string()),
            ("--text-encoder-device", if group.text_encoders_on_host { "cpu" } else { &group.device }.to_owned()),
        ]
    };
    let differing = settings(group).into_iter().zip(settings(&theirs)).find(|(ours, theirs)| ours != theirs);
    if let Some(((flag, ours), (_, theirs))) = differing {
        return Some(format!("{flag} is {theirs} on rank {rank} and {ours} on rank 0: give every rank the same"));
    }
    (!(1..group.size).contains(&rank)).then(|| format!("--rank {rank} is not one of 1 to {}", group.size - 1))
}

/// Why these ranks' GPUs cannot form a group, if they cannot.
fn gpu_conflict(gpus: &[(usize, &Gpu)]) -> Option<String> {
    let mut pairs = gpus.iter().enumerate().flat_map(|(index, a)| gpus[index + 1..].iter().map(move |b| (a, b)));
    pairs.find_map(|((first, a), (second, b))| {
        if a.uuid == b.uuid && !(a.shared && b.shared) {
            return Some(format!(
                "ranks {first} and {second} both opened {}: give each its own with --gpus, or pass --share-gpus",
                a.uuid
            ));
        }
        if a.collectives != b.collectives {
            return Some(format!("ranks {first} and {second} are of different releases: start a group's GPUs on one"));
        }
        let switches = [
            ("--no-cuda-graphs", a.graphs != b.graphs),
            ("--no-batch-invariance", a.batch_invariant != b.batch_invariant),
        ];
        let (flag, _) = switches.into_iter().find(|(_, differs)| *differs)?;
        Some(format!("only one of ranks {first} and {second} has {flag}: give every rank the same"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_share_a_gpu_only_if_both_ask_to() {
        let gpu = |uuid: &str, shared| Gpu { uuid: uuid.into(), shared, graphs: true, ..Gpu::default() };
        let conflict = |gpus: &[Gpu]| gpu_conflict(&gpus.iter().enumerate().collect::<Vec<_>>()).unwrap_or_default();
        assert_eq!(conflict(&[gpu("GPU-a", false), gpu("GPU-b", true), gpu("GPU-b", true)]), "");
        let clash = conflict(&[gpu("GPU-a", false), gpu("GPU-b", true), gpu("GPU-b", false)]);
        assert!(clash.starts_with("ranks 1 and 2 both opened GPU-b"), "{clash}");
        assert!(conflict(&[gpu("GPU-a", false), Gpu::default()]).contains("--no-cuda-graphs"));
        let beside = |other: Gpu| conflict(&[gpu("GPU-a", false), other]);
        assert!(beside(Gpu { batch_invariant: true, ..gpu("GPU-b", false) }).contains("--no-batch-invariance"));
        assert!(beside(Gpu { collectives: 1, ..gpu("GPU-b", false) }).contains("different releases"));
    }
}
