//! Placement and failover, against replicas whose every answer is scripted.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
    time::Duration,
};

use shardfleet_proto::shard::{Grammar, ReplicaReport};
use shardfleet_scheduler::{Request, Resume};
use tonic::Status;

use super::{set::Placement, *};
use crate::{
    engine::EventStream,
    sequence::{Event, Group, Payload, SamplingParams, ScoredToken, SequenceSpec, Submission, Update},
    sync::lock,
    telemetry::{ReplicaMetrics, RequestRecord},
};

#[derive(Default)]
struct Scripted {
    report: ReplicaReport,
    /// The events that answer each submission.
    answers: Mutex<VecDeque<Vec<Event>>>,
    received: Mutex<Vec<Resume>>,
}

#[tonic::async_trait]
impl RemoteRouter for Scripted {
    fn id(&self) -> &str {
        "scripted"
    }

    fn report(&self, _: &str) -> Option<Arc<ReplicaReport>> {
        Some(Arc::new(self.report.clone()))
    }

    fn forward(&self, _: &str, submission: Submission) -> EventStream {
        lock(&self.received).push(submission.resume);
        let (events, stream) = EventStream::detached();
        lock(&self.answers).pop_front().unwrap().into_iter().for_each(|event| _ = events.send(event));
        stream
    }

    async fn prepare(&self, _: &str, _: Grammar) -> Result<(), Status> {
        Ok(())
    }
}

fn ready(fingerprint: &str, max_total_tokens: u32, draining: bool) -> Scripted {
    let group = Some(Group { fingerprint: fingerprint.into(), max_total_tokens, ..Group::default() });
    let report = ReplicaReport { state: "ready".into(), group, draining, ..ReplicaReport::default() };
    Scripted { report, ..Scripted::default() }
}

/// Each replica's id is its index.
fn set_of(remotes: impl IntoIterator<Item = Arc<Scripted>>) -> Arc<ReplicaSet> {
    let set = ReplicaSet::new(
        false,
        Routing::RoundRobin,
        Duration::from_secs(30),
        Default::default(),
        tokio::sync::broadcast::Sender::new(1),
    );
    set.share(remotes.into_iter().enumerate().map(|(index, remote)| {
        let key = ModelKey { name: "m".into(), model_id: "m".into(), ..ModelKey::default() };
        Replica::new(index.to_string(), key, false, Driver::Remote(remote), ReplicaMetrics::new(Arc::default()))
    }));
    Arc::new(set)
}

/// It needs 10 tokens on weights "a".
fn spec() -> SequenceSpec {
    let request = Request { prompt: vec![1; 4], max_tokens: 6, ..Request::default() };
    let group = Group { fingerprint: "a".into(), ..Group::default() };
    SequenceSpec::new(&group, request, Payload::generate(SamplingParams::GREEDY))
}

#[test]
fn a_sequence_goes_where_it_can_finish_and_to_a_draining_replica_only_as_a_last_resort() {
    let place =
        |remotes: Vec<Scripted>| match set_of(remotes.into_iter().map(Arc::new)).place(&spec().scheduling, None, &[]) {
            Placement::On(replica) => replica.id.clone(),
            Placement::Later(_) => "later".into(),
            Placement::Nowhere(error) => error.to_string(),
        };
    let unfit = || vec![ready("b", 10, false), ready("a", 9, false), ready("a", 10, true)];
    assert_eq!(place(unfit().into_iter().chain([ready("a", 10, false)]).collect()), "3");
    assert_eq!(place(unfit()), "2");
    assert!(place(vec![ready("a", 9, false)]).contains("token limits"));
    assert!(place(vec![ready("b", 10, false)]).contains("another model"));
}

#[tokio::test]
async fn a_flight_continues_on_like_arithmetic_if_it_can_and_is_counted_if_not() {
    let token = |id| {
        let token = Some(ScoredToken { id, ..ScoredToken::default() });
        Event::Advanced(Update { token, ..Update::default() })
    };
    let remote = |arithmetic: &str, answer: Vec<Event>| {
        let mut remote = Scripted { answers: Mutex::new([answer].into()), ..ready("a", 10, false) };
        remote.report.group.as_mut().unwrap().arithmetic = arithmetic.into();
        Arc::new(remote)
    };
    // In turn, the second replica would be next.
    for (third, expected, counted) in [("x", 3, 0), ("z", 2, 1)] {
        let first = remote("x", vec![token(1), Event::Lost { implicated: false }]);
        let set = set_of([first, remote("y", vec![token(2)]), remote(third, vec![token(3)])]);
        let mut flight = Flight::new(set.clone(), spec(), None, RequestRecord::default());
        for id in [1, expected] {
            assert_eq!(flight.next().await.unwrap().token.unwrap().id, id);
        }
        assert_eq!(set.all().iter().map(|replica| replica.metrics.inexact_failovers()).sum::<u64>(), counted);
    }
}

#[tokio::test]
async fn a_flight_carries_its_progress_and_only_the_crashes_that_it_may_have_caused() {
    let token = |id, cached_tokens| {
        let token = Some(ScoredToken { id, ..ScoredToken::default() });
        Event::Advanced(Update { token, cached_tokens, ..Update::default() })
    };
    let lost = |implicated| Event::Lost { implicated };
    let answers = [vec![lost(true)], vec![lost(false)], vec![token(7, 2), lost(true)], vec![token(8, 4)]];
    let remote = Arc::new(Scripted { answers: Mutex::new(answers.into()), ..ready("a", 10, false) });

    let mut flight = Flight::new(set_of([remote.clone()]), spec(), None, RequestRecord::default());
    for id in [7, 8] {
        let update = flight.next().await.unwrap();
        assert_eq!((update.token.unwrap().id, update.cached_tokens), (id, 2), "only the first cache hit is a saving");
    }
    let received: Vec<_> = lock(&remote.received).iter().map(|it| (it.output.clone(), it.crashes)).collect();
    assert_eq!(received, [(vec![], 0), (vec![], 1), (vec![], 1), (vec![7], 1)]);
}
