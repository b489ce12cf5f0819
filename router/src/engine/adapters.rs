//! Which LoRA adapter each of a group's slots holds, and the sequences that wait for theirs.
//!
//! A sequence reaches the scheduler only with a [`Lease`] on its adapter's slot, and a slot changes hands only when it
//! has no lease. Waiting sequences go in order of arrival. One that finds no slot keeps newcomers from the least used,
//! so that this empties. Sequences without an adapter never pass through here.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use futures_util::future::join_all;
use shardfleet_proto::{
    shard::{AdapterUse, StageRequest, adapters_client::AdaptersClient},
    transport::Connection,
};
use tokio::{task::JoinSet, time::timeout};
use tonic::{Code, Status};

use crate::sequence::Adapter;

/// A shard may have to download the adapter first.
const STAGE_TIMEOUT: Duration = Duration::from_secs(300);

pub(super) type Lease = Arc<AdapterUse>;

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Staging,
    /// All that wait for it may start, whoever else waits. Otherwise two adapters would swap for each request.
    JustStaged,
    Ready,
}

struct Slot {
    /// Its digest is empty while it holds nothing.
    lease: Lease,
    phase: Phase,
    last_used: u64,
}

impl Slot {
    fn empty(index: usize) -> Self {
        Self {
            lease: Arc::new(AdapterUse { slot: index as u32, digest: String::new() }),
            phase: Phase::Ready,
            last_used: 0,
        }
    }

    fn users(&self) -> usize {
        Arc::strong_count(&self.lease) - 1
    }
}

/// The policy. It is pure, and `T` is whatever waits.
pub(super) struct SlotTable<T> {
    slots: Vec<Slot>,
    waiting: VecDeque<(Arc<Adapter>, T)>,
    turns: u64,
}

impl<T> SlotTable<T> {
    pub fn new(slots: usize) -> Self {
        Self { slots: (0..slots).map(Slot::empty).collect(), waiting: VecDeque::new(), turns: 0 }
    }

    pub fn push(&mut self, adapter: Arc<Adapter>, waiter: T) {
        self.waiting.push_back((adapter, waiter));
    }

    pub fn retain(&mut self, keeps: impl Fn(&T) -> bool) {
        self.waiting.retain(|(_, waiter)| keeps(waiter));
    }

    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    /// Of the adapters that are in a slot or on their way to one.
    pub fn digests(&self) -> impl Iterator<Item = &str> {
        self.slots.iter().map(|slot| &*slot.lease.digest).filter(|digest| !digest.is_empty())
    }

    /// Gives those that may start now. `stage` is to bring an adapter to a slot, and then to call [`Self::staged`].
    pub fn admit(&mut self, mut stage: impl FnMut(usize, &Adapter)) -> Vec<(T, Lease)> {
        let mut admitted = Vec::new();
        self.scan(&mut stage, &mut admitted);
        // Those that a slot was staged for may all have left, and then nothing else would offer it to the others.
        if self.slots.iter().any(|slot| slot.phase == Phase::JustStaged) {
            self.slots
                .iter_mut()
                .filter(|slot| slot.phase == Phase::JustStaged)
                .for_each(|slot| slot.phase = Phase::Ready);
            self.scan(&mut stage, &mut admitted);
        }
        admitted
    }

    fn scan(&mut self, stage: &mut impl FnMut(usize, &Adapter), admitted: &mut Vec<(T, Lease)>) {
        let mut emptying = Vec::<(usize, Arc<Adapter>)>::new();
        for _ in 0..self.waiting.len() {
            let (adapter, waiter) = self.waiting.pop_front().expect("each is put back behind the rest");
            let is_open = |index: usize| emptying.iter().all(|(other, _)| *other != index);
            if let Some(index) = self.slots.iter().position(|slot| slot.lease.digest == adapter.digest) {
                let slot = &mut self.slots[index];
                if slot.phase == Phase::JustStaged || (slot.phase == Phase::Ready && is_open(index)) {
                    self.turns += 1;
                    slot.last_used = self.turns;
                    admitted.push((waiter, slot.lease.clone()));
                    continue;
                }
            } else if emptying.iter().all(|(_, other)| other.digest != adapter.digest) {
                let slots = self.slots.iter_mut().enumerate();
                let candidates = slots.filter(|(index, slot)| slot.phase == Phase::Ready && is_open(*index));
                match candidates.min_by_key(|(_, slot)| (slot.users(), slot.last_used)) {
                    Some((index, slot)) if slot.users() == 0 => {
                        slot.lease = Arc::new(AdapterUse { slot: index as u32, digest: adapter.digest.clone() });
                        slot.phase = Phase::Staging;
                        stage(index, &adapter);
                    }
                    Some((index, _)) => emptying.push((index, adapter.clone())),
                    None => {}
                }
            }
            self.waiting.push_back((adapter, waiter));
        }
    }

    /// If it has failed, gives those that waited for it.
    pub fn staged(&mut self, index: usize, has_succeeded: bool) -> Vec<T> {
        if has_succeeded {
            self.slots[index].phase = Phase::JustStaged;
            return Vec::new();
        }
        let failed = std::mem::replace(&mut self.slots[index], Slot::empty(index));
        let (own, others): (VecDeque<_>, _) = self.waiting.drain(..).partition(|it| it.0.digest == failed.lease.digest);
        self.waiting = others;
        own.into_iter().map(|(_, waiter)| waiter).collect()
    }
}

/// The calls that stage adapters on a group's shards. Dropping it cancels them.
#[derive(Default)]
pub(super) struct Stager {
    ranks: Vec<AdaptersClient<Connection>>,
    epoch: u64,
    calls: JoinSet<(usize, Result<(), StageError>)>,
}

pub(super) enum StageError {
    /// Another attempt would fail too.
    Unreadable,
    ShardsLost,
}

impl Stager {
    pub fn new(ranks: Vec<AdaptersClient<Connection>>, epoch: u64) -> Self {
        Self { ranks, epoch, calls: JoinSet::new() }
    }

    pub fn start(&mut self, slot: usize, adapter: &Adapter) {
        tracing::debug!(adapter = adapter.name, slot, "swapping an adapter in");
        let request = StageRequest { epoch: self.epoch, slot: slot as u32, adapter: Some(adapter.into()) };
        let (mut ranks, name) = (self.ranks.clone(), adapter.name.clone());
        self.calls.spawn(async move {
            // Every call is seen through even if another fails: one left on its way could land after the slot's next.
            let answers =
                timeout(STAGE_TIMEOUT, join_all(ranks.iter_mut().map(|rank| rank.stage(request.clone())))).await;
            let late = |_| Some(Status::failed_precondition(format!("that took over {STAGE_TIMEOUT:?}")));
            let outcome = match answers.map_or_else(late, |answers| answers.into_iter().find_map(Result::err)) {
                None => Ok(()),
                Some(refusal) if refusal.code() == Code::FailedPrecondition => {
                    tracing::warn!(adapter = name, cause = refusal.message(), "the shards cannot read an adapter");
                    Err(StageError::Unreadable)
                }
                Some(_) => Err(StageError::ShardsLost),
            };
            (slot, outcome)
        });
    }

    /// The next slot whose call has ended. Safe to cancel.
    pub async fn next(&mut self) -> (usize, Result<(), StageError>) {
        match self.calls.join_next().await {
            Some(ended) => ended.expect("a call does not panic"),
            None => std::future::pending().await,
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

    /// Each request is its adapter's number, and runs until it is ended.
    struct Simulation {
        table: SlotTable<u8>,
        held: Vec<String>,
        staging: VecDeque<(usize, String)>,
        running: VecDeque<Lease>,
        started: Vec<u8>,
    }

    impl Simulation {
        fn new(slots: usize) -> Self {
            let (staging, running, started) = Default::default();
            Self { table: SlotTable::new(slots), held: vec![String::new(); slots], staging, running, started }
        }

        fn arrive(&mut self, number: u8) {
            let (name, model_id) = Default::default();
            self.table.push(
                Arc::new(Adapter { name, model_id, revision: None, digest: number.to_string(), rank: 1 }),
                number,
            );
            self.settle();
        }

        fn land(&mut self, succeeds: bool) {
            if let Some((slot, digest)) = self.staging.pop_front() {
                self.held[slot] = if succeeds { digest } else { "broken".into() };
                self.table.staged(slot, succeeds);
            }
            self.settle();
        }

        fn end_oldest(&mut self) {
            self.running.pop_front();
            self.settle();
        }

        fn settle(&mut self) {
            for (number, lease) in self.table.admit(|slot, it| self.staging.push_back((slot, it.digest.clone()))) {
                assert_eq!(lease.digest, number.to_string());
                self.started.push(number);
                self.running.push_back(lease);
            }
            for lease in &self.running {
                assert_eq!(self.held[lease.slot as usize], lease.digest);
                assert!(self.staging.iter().all(|(slot, _)| *slot != lease.slot as usize), "a slot in use is swapped");
            }
            let is_moving = !self.running.is_empty() || !self.staging.is_empty();
            assert!(is_moving || self.table.waiting() == 0, "nothing would wake those that wait");
        }
    }

    #[test]
    fn a_busy_adapter_gives_way_and_its_requests_start_together() {
        let mut simulation = Simulation::new(1);
        simulation.arrive(1);
        simulation.land(true);
        [2, 1, 2, 1].into_iter().for_each(|number| simulation.arrive(number));
        assert_eq!(simulation.started, [1]);
        for _ in 0..3 {
            simulation.end_oldest();
            simulation.land(true);
        }
        assert_eq!(simulation.started, [1, 2, 2, 1, 1]);
    }

    proptest! {
        #![proptest_config(Config { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn a_slot_in_use_keeps_its_adapter_and_none_waits_for_ever(
            slots in 1..4usize,
            events in prop::collection::vec((0..6, 0..6u8), 1..80),
        ) {
            let mut simulation = Simulation::new(slots);
            for (event, number) in events {
                match event {
                    0 | 1 => simulation.arrive(number),
                    2 | 3 => simulation.land(number > 0),
                    4 => simulation.end_oldest(),
                    _ => {
                        simulation.table.retain(|other| *other != number);
                        simulation.settle();
                    }
                }
            }
            // Requests for the others never stop coming.
            simulation.arrive(9);
            for round in 0..200 {
                simulation.arrive(round % 3);
                simulation.land(true);
                simulation.end_oldest();
            }
            prop_assert!(simulation.started.contains(&9));
        }
    }
}
