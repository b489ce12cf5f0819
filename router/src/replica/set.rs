//! The replicas of one model, and which of them a sequence should run on.

use std::{
    borrow::Cow,
    cmp::Reverse,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use shardfleet_proto::shard::Prefixes;
use shardfleet_scheduler::Request;
use tokio::sync::{broadcast, watch};

use super::{
    balancer::{Candidate, HashedPrompt, LoadBalancer, Routing},
    handle::{Replica, ReplicaStatus},
};
use crate::{
    engine::State,
    error::Error,
    sequence::{Adapter, Group, Scheduling},
    sync::lock,
};

pub(crate) struct ReplicaSet {
    /// Whether the model was found through Redis, so that replicas may yet join it.
    pub discovered: bool,
    /// The router's, told of every change of state.
    pub changes: watch::Sender<()>,
    /// How long a sequence waits for a replica to come back.
    pub(super) restart_timeout: Duration,
    /// Why even open requests fail.
    closed: OnceLock<String>,
    /// Whether the fleet has only other revisions of the model, so that waiting for this one is in vain.
    replaced: AtomicBool,
    replicas: Mutex<Vec<Arc<Replica>>>,
    routing: Routing,
    balancer: Mutex<LoadBalancer>,
    /// The router's. Other routers listen, so that all agree on where a conversation lives.
    placements: broadcast::Sender<Prefixes>,
}

/// Where a sequence can run.
pub(super) enum Placement {
    On(Arc<Replica>),
    /// Nowhere yet, but perhaps on this replica when it is back.
    Later(Option<Arc<Replica>>),
    Nowhere(Error),
}

impl ReplicaSet {
    pub fn new(
        discovered: bool,
        routing: Routing,
        restart_timeout: Duration,
        changes: watch::Sender<()>,
        placements: broadcast::Sender<Prefixes>,
    ) -> Self {
        let (closed, replaced, replicas) = Default::default();
        let balancer = Mutex::new(LoadBalancer::new(routing));
        Self { discovered, changes, restart_timeout, closed, replaced, replicas, routing, balancer, placements }
    }

    /// Takes in another router's placement, or all that it knows, if that is of a replica here in its present life.
    pub fn learn(&self, Prefixes { replica, group, hashes, branches }: &Prefixes) {
        self.with_candidate(replica, |balancer, replica| match branches.is_empty() {
            _ if replica.life != *group => {}
            true => balancer.record(replica, hashes),
            false => balancer.import(replica, hashes, branches),
        });
    }

    pub fn known_prefixes(&self, id: &str) -> Option<Prefixes> {
        self.with_candidate(id, |balancer, replica| {
            let (hashes, branches) = balancer.export(replica);
            Prefixes { replica: id.to_owned(), group: replica.life, hashes, branches }
        })
    }

    fn with_candidate<T>(&self, id: &str, act: impl FnOnce(&mut LoadBalancer, &Candidate) -> T) -> Option<T> {
        let replica = lock(&self.replicas).iter().find(|replica| replica.id == id).cloned()?;
        let candidate = candidate(&replica, &replica.status(), None)?;
        Some(act(&mut lock(&self.balancer), &candidate))
    }

    /// It notes the prompt even where there is no choice, since another replica may come.
    fn choose(&self, candidates: &[Candidate], request: &Request) -> usize {
        // Nothing of a whole sequence or of an image is cached, so only load counts.
        let is_cached = self.routing == Routing::Affinity && !request.whole && request.stages.is_none();
        let prompt = match is_cached {
            true => HashedPrompt::new(&request.cache_salt, &keyed_prompt(request)),
            false => HashedPrompt::default(),
        };
        let chosen = lock(&self.balancer).choose(candidates, &prompt);
        if !prompt.hashes.is_empty() {
            let Candidate { id, life, .. } = candidates[chosen];
            let placed = Prefixes { replica: id.to_owned(), group: life, hashes: prompt.hashes, branches: Vec::new() };
            // It fails if nobody listens.
            _ = self.placements.send(placed);
        }
        chosen
    }

    pub fn all(&self) -> Vec<Arc<Replica>> {
        lock(&self.replicas).clone()
    }

    pub fn pin(&self, replica: Arc<Replica>) {
        lock(&self.replicas).push(replica);
    }

    /// Replaces the replicas that were found through Redis.
    pub fn share(&self, found: impl Iterator<Item = Arc<Replica>>) {
        let mut replicas = lock(&self.replicas);
        replicas.retain(|replica| replica.pinned);
        replicas.extend(found);
        lock(&self.balancer).retain(|id| replicas.iter().any(|replica| replica.id == id));
    }

    pub fn set_replaced(&self, replaced: bool) {
        if self.replaced.swap(replaced, Relaxed) != replaced {
            self.changes.send_replace(());
        }
    }

    /// Gives the model up for good. Requests end, and are refused, with `reason`.
    pub fn close(&self, reason: String) {
        let reason = self.closed.get_or_init(|| reason);
        let pinned = self.all().into_iter().filter(|replica| replica.pinned);
        pinned.filter_map(|replica| replica.engine()).for_each(|engine| engine.stop(reason.clone()));
        self.changes.send_replace(());
    }

    pub fn closed(&self) -> Option<&String> {
        self.closed.get()
    }

    pub fn statuses(&self) -> Vec<(Arc<Replica>, ReplicaStatus)> {
        self.all().into_iter().map(|replica| (replica.clone(), replica.status())).collect()
    }

    /// The replica that is the best hope for a new request.
    pub fn best(&self) -> Result<ReplicaStatus, Error> {
        let rank = |status: &ReplicaStatus| {
            let longest = status.group.as_ref().map(|group| group.max_total_tokens);
            (status.draining, status.state.distance(), Reverse(longest), status.open)
        };
        match self.all().iter().map(|replica| replica.status()).min_by_key(rank) {
            None => Err(Error::Unavailable("the model has no replica".into())),
            Some(best) if best.draining => Err(Error::Unavailable("the model's replicas are all draining".into())),
            Some(best) => Ok(best),
        }
    }

    pub fn group_where(&self, is_wanted: impl Fn(&Group) -> bool) -> Option<Arc<Group>> {
        self.all().iter().filter_map(|replica| replica.status().group).find(|group| is_wanted(group))
    }

    /// How many sequences its replicas can run at once.
    pub fn max_sequences(&self) -> usize {
        self.all().iter().filter_map(|replica| replica.status().group).map(|group| group.max_sequences as usize).sum()
    }

    /// A sequence that has begun with some `arithmetic` goes to a replica with the same, if one is ready.
    pub(super) fn place(
        &self,
        scheduling: &Scheduling,
        arithmetic: Option<&str>,
        shunned: &[Arc<Replica>],
    ) -> Placement {
        if let Some(reason) = self.closed.get() {
            return Placement::Nowhere(Error::Unavailable(reason.clone()));
        }
        let (all, tokens) = (self.statuses(), &scheduling.request);
        let suits = |group: &Group| {
            scheduling.can_run_on(group)
                && tokens.stages.map_or(tokens.prompt.len() + tokens.max_tokens, |it| it.tokens)
                    <= group.max_total_tokens as usize
        };
        let usable = |(replica, status): &&(Arc<Replica>, ReplicaStatus)| {
            let is_shunned = shunned.iter().any(|other| Arc::ptr_eq(other, replica));
            status.state.is_ready() && status.group.as_deref().is_some_and(suits) && !is_shunned
        };
        let mut ready: Vec<_> = all.iter().filter(usable).collect();
        // A draining replica is the last resort of a request that was accepted already.
        if ready.iter().any(|(_, status)| !status.draining) {
            ready.retain(|(_, status)| !status.draining);
        }
        let is_alike = |status: &ReplicaStatus| status.group.as_ref().map(|group| &*group.arithmetic) == arithmetic;
        if ready.iter().any(|(_, status)| is_alike(status)) {
            ready.retain(|(_, status)| is_alike(status));
        }
        if !ready.is_empty() {
            let candidates: Vec<_> = ready
                .iter()
                .filter_map(|(replica, status)| candidate(replica, status, scheduling.adapter.as_deref()))
                .collect();
            return Placement::On(ready[self.choose(&candidates, tokens)].0.clone());
        }
        let hope = all.iter().find(|(_, status)| match status.state {
            State::Starting | State::Restarting(_) => true,
            State::Ready => status.group.as_deref().is_some_and(suits),
            _ => false,
        });
        if let Some((replica, _)) = hope {
            return Placement::Later(Some(replica.clone()));
        }
        if self.discovered {
            let is_other = |status: &ReplicaStatus| {
                status.state.is_ready()
                    && status.group.as_ref().is_some_and(|group| !scheduling.fingerprint.matches(group))
            };
            if self.replaced.load(Relaxed) || (!all.is_empty() && all.iter().all(|(_, status)| is_other(status))) {
                let reason = "the revision of the model that this request began on has no replica left, and a request \
                              cannot continue on another: send it again";
                return Placement::Nowhere(Error::Unavailable(reason.into()));
            }
            return Placement::Later(None);
        }
        Placement::Nowhere(Error::Unavailable(match all.iter().min_by_key(|(_, status)| status.state.distance()) {
            Some((_, ReplicaStatus { state: State::Ready, group: Some(group), .. })) => {
                if scheduling.can_run_on(group) {
                    "the shards restarted with token limits that this request exceeds: see /info".into()
                } else if !scheduling.has_tower_on(group) {
                    "the shards restarted with no room for this request's pictures".into()
                } else if scheduling.fingerprint.matches(group) {
                    "the shards restarted with no slot that takes the adapter: see --max-lora-rank".into()
                } else {
                    "the shards restarted with another model or precision: send the request again".into()
                }
            }
            Some((_, status)) => status.state.to_string(),
            None => "the model has no replica".into(),
        }))
    }
}

/// Every picture has the same tokens, so the start of each tile's key stands in for the first of them.
fn keyed_prompt(request: &Request) -> Cow<'_, [u32]> {
    let mut prompt = Cow::from(&request.prompt[..]);
    for placeholder in &request.placeholders {
        prompt.to_mut()[placeholder.start] = u32::from_le_bytes(placeholder.key.as_chunks().0[0]);
    }
    prompt
}

fn candidate<'a>(replica: &'a Replica, status: &ReplicaStatus, adapter: Option<&Adapter>) -> Option<Candidate<'a>> {
    let group = status.group.as_ref()?;
    Some(Candidate {
        id: &replica.id,
        life: group.id,
        open: status.open,
        lacks_adapter: adapter.is_some_and(|adapter| !replica.holds_adapter(&adapter.digest)),
        max_sequences: group.max_sequences as usize,
        pool_tokens: group.num_blocks as usize * group.block_size as usize,
        used_tokens: status.blocks_used * group.block_size as usize,
    })
}
