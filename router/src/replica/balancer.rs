//! Which replica gets a prompt. Pure: it sees token ids and numbers, and no clock, socket or lock.
//!
//! The index is a guess at each replica's prefix cache, made from the prompts that any router has sent there. A wrong
//! guess costs only time.

use std::{collections::HashMap, num::NonZeroUsize};

use lru::LruCache;
use ring::digest::{SHA256, digest};

/// Tokens in one entry of the index.
const SPAN: usize = 16;
/// Entries for one replica, however large its pool: about 4 MiB.
const MOST_ENTRIES: usize = 1 << 16;
/// One more open sequence on a replica is worth computing this many prompt tokens elsewhere.
const TOKENS_PER_SEQUENCE: i64 = 32;
/// Swapping an adapter in is worth this many more open sequences on a replica that has it.
const SEQUENCES_PER_SWAP: i64 = 8;
/// A prefix that this many prompts have branched from is shared, as a system prompt is, and not one conversation's.
const BRANCHES_TO_SHARE: u8 = 2;
/// A shared prefix is computed once more and serves many. A conversation that moves is computed for itself alone.
const CONVERSATION_WEIGHT: i64 = 8;

/// How a replica is chosen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Routing {
    /// By cached prefix and load.
    #[default]
    Affinity,
    RoundRobin,
}

/// A replica that could take the prompt.
#[derive(Clone, Copy)]
pub(crate) struct Candidate<'a> {
    pub id: &'a str,
    /// Changes whenever its cache is lost.
    pub life: u64,
    /// Sequences queued or running.
    pub open: usize,
    /// Whether it would have to swap the sequence's adapter in.
    pub lacks_adapter: bool,
    /// Sequences that can run at once.
    pub max_sequences: usize,
    pub pool_tokens: usize,
    /// Of the pool, by running sequences.
    pub used_tokens: usize,
}

struct Index {
    life: u64,
    /// The hash of a prefix, and how many prompts have left the known text there.
    prefixes: LruCache<u64, u8>,
    last_turn: u64,
}

#[derive(Default)]
pub(crate) struct LoadBalancer {
    routing: Routing,
    indexes: HashMap<String, Index>,
    turns: u64,
}

/// A prompt, as far as choosing needs it.
#[derive(Default)]
pub(crate) struct HashedPrompt {
    /// One for each prefix of whole spans, the same on every router.
    pub hashes: Vec<u64>,
    tokens: usize,
}

impl HashedPrompt {
    pub fn new(salt: &str, prompt: &[u32]) -> Self {
        let hash = |bytes: &[u8]| u64::from_le_bytes(digest(&SHA256, bytes).as_ref().as_chunks().0[0]);
        let mut bytes = Vec::new();
        let chain = |before: &mut u64, span: &[u32]| {
            bytes.clear();
            bytes.extend(before.to_le_bytes().into_iter().chain(span.iter().flat_map(|token| token.to_le_bytes())));
            *before = hash(&bytes);
            Some(*before)
        };
        let hashes = prompt.chunks_exact(SPAN).take(MOST_ENTRIES).scan(hash(salt.as_bytes()), chain).collect();
        Self { hashes, tokens: prompt.len() }
    }
}

impl LoadBalancer {
    pub fn new(routing: Routing) -> Self {
        Self { routing, ..Self::default() }
    }

    /// Picks one of `candidates`, of which there is at least one, and notes that it has the prompt.
    pub fn choose(&mut self, candidates: &[Candidate], prompt: &HashedPrompt) -> usize {
        candidates.iter().for_each(|candidate| _ = self.index(candidate));
        let emptiest = candidates.iter().map(|each| self.indexes[each.id].prefixes.len()).min().unwrap_or(0);
        let rank = |candidate: &Candidate| {
            let index = &self.indexes[candidate.id];
            match self.routing {
                Routing::Affinity => (index.cost(candidate, &prompt.hashes, prompt.tokens, emptiest), index.last_turn),
                Routing::RoundRobin => ((false, 0), index.last_turn),
            }
        };
        let chosen = (0..candidates.len()).min_by_key(|&at| rank(&candidates[at])).expect("there is a candidate");
        self.record(&candidates[chosen], &prompt.hashes);
        chosen
    }

    /// Notes that a replica was given a prompt, by this router or another.
    pub fn record(&mut self, replica: &Candidate, hashes: &[u64]) {
        self.turns += 1;
        self.index(replica).last_turn = self.turns;
        self.index(replica).record(hashes);
    }

    /// The hash of each prefix that a replica is taken to have and its count of branches, the least recently used first.
    pub fn export(&mut self, replica: &Candidate) -> (Vec<u64>, Vec<u8>) {
        self.index(replica).prefixes.iter().rev().map(|(hash, branches)| (*hash, *branches)).unzip()
    }

    /// Adds what another router has exported.
    pub fn import(&mut self, replica: &Candidate, hashes: &[u64], branches: &[u8]) {
        let prefixes = &mut self.index(replica).prefixes;
        for (&hash, &theirs) in hashes.iter().zip(branches) {
            let ours = prefixes.get_or_insert_mut(hash, || 0);
            *ours = theirs.max(*ours);
        }
    }

    /// Drops the indexes of replicas that have gone.
    pub fn retain(&mut self, is_present: impl Fn(&str) -> bool) {
        self.indexes.retain(|id, _| is_present(id));
    }

    /// It starts empty with each life of the replica.
    fn index(&mut self, candidate: &Candidate) -> &mut Index {
        if self.indexes.get(candidate.id).is_none_or(|index| index.life != candidate.life) {
            let entries = NonZeroUsize::new((candidate.pool_tokens / SPAN).min(MOST_ENTRIES));
            let prefixes = LruCache::new(entries.unwrap_or(NonZeroUsize::MIN));
            self.indexes.insert(candidate.id.to_owned(), Index { life: candidate.life, prefixes, last_turn: 0 });
        }
        self.indexes.get_mut(candidate.id).expect("it was just made sure of")
    }
}

impl Index {
    fn known(&self, hashes: &[u64]) -> usize {
        hashes.iter().take_while(|hash| self.prefixes.contains(hash)).count()
    }

    /// Whether the prompt would have to queue, and then a cost in tokens. Less is better.
    fn cost(&self, candidate: &Candidate, hashes: &[u64], prompt_tokens: usize, emptiest: usize) -> (bool, i64) {
        let known = self.known(hashes);
        let is_shared = known > 0 && self.prefixes.peek(&hashes[known - 1]) >= Some(&BRANCHES_TO_SHARE);
        // Otherwise every conversation with one system prompt would settle in one cache, and overflow it.
        let is_crowded = self.prefixes.len() == self.prefixes.cap().get() || self.prefixes.len() > emptiest + 2 * known;
        let weight = if is_shared { i64::from(!is_crowded) } else { CONVERSATION_WEIGHT };
        let lacks_room = candidate.used_tokens + prompt_tokens - known * SPAN > candidate.pool_tokens;
        let queue = candidate.open.saturating_sub(candidate.max_sequences) as i64;
        let swap = i64::from(candidate.lacks_adapter) * SEQUENCES_PER_SWAP;
        let load = (candidate.open as i64 + swap + queue * CONVERSATION_WEIGHT) * TOKENS_PER_SEQUENCE;
        (candidate.open >= candidate.max_sequences || lacks_room, load - weight * (known * SPAN) as i64)
    }

    fn record(&mut self, hashes: &[u64]) {
        if let Some(last_known) = self.known(hashes).checked_sub(1)
            && let Some(branches) = self.prefixes.peek_mut(&hashes[last_known])
        {
            *branches = branches.saturating_add(1);
        }
        // The end first, so that it is forgotten first, as in the cache itself.
        for &hash in hashes.iter().rev() {
            self.prefixes.get_or_insert(hash, || 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{
        prelude::*,
        test_runner::{Config, RngSeed},
    };

    use super::*;

    fn replicas(open: [usize; 3]) -> Vec<Candidate<'static>> {
        let replica = |(id, open)| Candidate {
            id,
            life: 1,
            open,
            lacks_adapter: false,
            max_sequences: 8,
            pool_tokens: 4096,
            used_tokens: 0,
        };
        ["a", "b", "c"].into_iter().zip(open).map(replica).collect()
    }

    fn text(seed: u32, length: u32) -> Vec<u32> {
        (0..length).map(|at| seed * 10_000 + at).collect()
    }

    #[test]
    fn conversations_with_one_system_prompt_spread_and_each_stays_put() {
        let mut balancer = LoadBalancer::default();
        let mut turn = |user: u32, turns: u32, open| {
            balancer.choose(&replicas(open), &HashedPrompt::new("", &[text(0, 64), text(user, 48 * turns)].concat()))
        };
        let homes: Vec<_> = (1..=18).map(|user| turn(user, 1, [0; 3])).collect();
        assert!((0..3).all(|replica| homes.iter().filter(|&&home| home == replica).count() >= 4), "{homes:?}");
        for (turns, open) in [(2, [5, 0, 2]), (3, [0, 7, 0]), (4, [1, 1, 6])] {
            assert_eq!((1..=18).map(|user| turn(user, turns, open)).collect::<Vec<_>>(), homes);
        }
    }

    #[test]
    fn routers_that_tell_one_another_choose_as_one_does_and_a_newcomer_moves_nobody() {
        let (mut alone, mut routers) = (LoadBalancer::default(), [(); 3].map(|()| LoadBalancer::default()));
        let prompt = |user, turns: u32| HashedPrompt::new("", &[text(0, 64), text(user, 48 * turns)].concat());
        let (all, mut homes) = (replicas([0; 3]), Vec::new());
        for user in 1..=18 {
            let (prompt, chooser) = (prompt(user, 1), user as usize % 3);
            let home = routers[chooser].choose(&all[..2], &prompt);
            (0..3).filter(|&at| at != chooser).for_each(|at| routers[at].record(&all[home], &prompt.hashes));
            assert_eq!(home, alone.choose(&all[..2], &prompt));
            homes.push(home);
        }
        let mut late = LoadBalancer::default();
        for replica in &all {
            let (hashes, branches) = routers[0].export(replica);
            late.import(replica, &hashes, &branches);
        }
        assert_eq!((1..=18).map(|user| late.choose(&all, &prompt(user, 2))).collect::<Vec<_>>(), homes);
        assert_eq!(late.choose(&all, &prompt(19, 1)), 2);
    }

    #[test]
    fn a_hot_prefix_stays_until_its_replica_is_full() {
        let (mut balancer, mut open) = (LoadBalancer::default(), [0; 3]);
        for user in 1..=12 {
            open[balancer
                .choose(&replicas(open), &HashedPrompt::new("", &[text(0, 1024), text(user, 20)].concat()))] += 1;
        }
        assert_eq!(open, [8, 4, 0]);
    }

    #[test]
    fn a_full_pool_a_restart_and_another_salt_each_end_the_affinity() {
        let (prompt, busy) = (text(1, 200), replicas([1, 0, 1]));
        let changed = |first| [&[first], &busy[1..]].concat();
        for (candidates, salt, expected) in [
            (busy.clone(), "", 0),
            (busy.clone(), "other", 1),
            (changed(Candidate { life: 2, ..busy[0] }), "", 1),
            (changed(Candidate { used_tokens: 4096, ..busy[0] }), "", 1),
        ] {
            let mut balancer = LoadBalancer::default();
            assert_eq!(balancer.choose(&replicas([0; 3]), &HashedPrompt::new("", &prompt)), 0);
            assert_eq!(balancer.choose(&candidates, &HashedPrompt::new(salt, &prompt)), expected);
        }
    }

    #[test]
    fn a_replica_that_has_the_adapter_wins_until_it_is_full() {
        for (open, expected) in [([0, 7, 0], 1), ([0, 8, 1], 0)] {
            let mut candidates = replicas(open);
            (candidates[0].lacks_adapter, candidates[2].lacks_adapter) = (true, true);
            assert_eq!(LoadBalancer::default().choose(&candidates, &HashedPrompt::new("", &text(1, 40))), expected);
        }
    }

    #[test]
    fn round_robin_looks_at_nothing() {
        let mut balancer = LoadBalancer::new(Routing::RoundRobin);
        assert_eq!(
            [(); 4].map(|()| balancer.choose(&replicas([9, 0, 0]), &HashedPrompt::new("", &text(1, 99)))),
            [0, 1, 2, 0]
        );
    }

    proptest! {
        #![proptest_config(Config { cases: 40, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn nothing_queues_beside_a_free_seat_and_the_index_is_bounded(
            requests in prop::collection::vec((0..9u32, 1..4000u32, prop::array::uniform3(0..12usize)), 1..30),
        ) {
            let mut balancer = LoadBalancer::default();
            for (seed, length, open) in requests {
                let chosen = balancer.choose(&replicas(open), &HashedPrompt::new("", &text(seed, length)));
                prop_assert!(open[chosen] < 8 || open.iter().all(|&open| open >= 8));
                prop_assert!(balancer.indexes.values().all(|index| index.prefixes.len() <= 4096 / SPAN));
            }
            balancer.retain(|id| id == "a");
            prop_assert_eq!(balancer.indexes.len(), 1);
        }
    }
}
