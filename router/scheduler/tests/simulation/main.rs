//! Drives the real scheduler against a fake shard.
//!
//! A crash takes the router's path. The scheduler forgets every request and hands it back to its client, which submits
//! it again with the tokens and scores that it has received, and with a count of the crashes that it had work in.

mod pictures;
mod properties;
mod shard;
mod side_caches;
mod side_pools;
mod tower;
mod traces;

use std::collections::{HashSet, VecDeque};

use shard::{Output, Shard, alone};
use shardfleet_scheduler::{
    Finish, Limits, Request, RequestId, Resume, STEPS_IN_FLIGHT, Sampled, Scheduler, Step, Work,
};

#[derive(Clone, Copy, Debug, PartialEq)]
enum End {
    Finished(Finish),
    Cancelled,
    Guilty,
    TooLong,
}

struct Client {
    request: Request,
    output: Output,
    /// From its first result.
    cached_tokens: Option<usize>,
    /// Crashes that it had work in since its last result.
    crashes: u32,
    end: Option<End>,
}

struct Simulation {
    scheduler: Scheduler,
    shard: Shard,
    clients: Vec<Client>,
    in_flight: VecDeque<(Step, Vec<Output>)>,
    /// Requests that a crash handed back, and that have not been submitted again.
    handed_back: Vec<RequestId>,
    trace: Vec<String>,
    /// What a token takes, if the scheduler is told of times.
    token_seconds: Option<f64>,
}

impl Simulation {
    fn new(limits: Limits) -> Self {
        Self {
            scheduler: Scheduler::new(limits),
            shard: Shard::new(limits),
            clients: Vec::new(),
            in_flight: VecDeque::new(),
            handed_back: Vec::new(),
            trace: Vec::new(),
            token_seconds: None,
        }
    }

    fn submit(&mut self, request: Request) -> RequestId {
        let id = RequestId(self.clients.len() as u64);
        self.clients.push(Client { request, output: Output::default(), cached_tokens: None, crashes: 0, end: None });
        self.send(id);
        id
    }

    /// Queues an open request from where its client has got to.
    fn send(&mut self, id: RequestId) {
        let Client { request, output, crashes, end: None, .. } = &self.clients[id.0 as usize] else { return };
        let resume =
            Resume { output: output.tokens.clone(), scored: output.scores.len(), stages: 0, crashes: *crashes };
        if self.scheduler.submit(id, request.clone(), resume).is_err() {
            self.end(id, End::TooLong);
        }
    }

    fn resubmit_all(&mut self) {
        std::mem::take(&mut self.handed_back).into_iter().for_each(|id| self.send(id));
    }

    fn cancel(&mut self, id: RequestId) {
        self.scheduler.cancel(id);
        if self.clients[id.0 as usize].end.is_none() {
            self.end(id, End::Cancelled);
        }
    }

    fn end(&mut self, id: RequestId, end: End) {
        assert_eq!(self.clients[id.0 as usize].end.replace(end), None, "{id:?} ended twice");
        self.trace.push(format!("  r{} ends: {end:?}", id.0));
    }

    fn plan(&mut self) -> bool {
        let Some(step) = self.scheduler.plan() else { return false };
        let outputs = self.shard.run(&step, &Vec::from_iter(self.clients.iter().map(|client| &client.request)));
        let load = self.scheduler.load();
        // One prompt may hold its blocks while its first placeholder is encoded, before any step opens it.
        if load.running == self.shard.open_sequences()
            || self.clients.iter().all(|it| it.request.placeholders.is_empty())
        {
            assert_eq!((load.running, load.blocks_used), (self.shard.open_sequences(), self.shard.blocks_held()));
        }
        let releases = step.release.iter().map(|id| format!("release s{}", id.0));
        self.trace.push(releases.chain(step.work.iter().map(describe)).collect::<Vec<_>>().join(" | "));
        self.in_flight.push_back((step, outputs));
        assert!(self.in_flight.len() <= STEPS_IN_FLIGHT);
        true
    }

    fn commit(&mut self) -> bool {
        let Some((step, outputs)) = self.in_flight.pop_front() else { return false };
        let sampled = outputs.iter().map(|Output { tokens, offer, .. }| {
            tokens.split_last().map(|(&token, accepted)| Sampled { accepted: accepted.len(), token, offer })
        });
        let sampled: Vec<_> = sampled.collect();
        if let Some(seconds) = self.token_seconds {
            self.scheduler.record_time(
                &step,
                seconds * (step.work.iter().map(|work| work.count).sum::<usize>() + step.encoding_tokens()) as f64,
            );
        }
        for progress in self.scheduler.commit(step, &sampled) {
            let client = &mut self.clients[progress.request.0 as usize];
            assert_eq!(client.end, None, "progress after the end");
            client.output.scores.extend(&outputs[progress.work].scores[progress.scores]);
            client.output.tokens.extend(progress.token);
            client.cached_tokens.get_or_insert(progress.cached_tokens);
            client.crashes = 0;
            if let Some(finish) = progress.finish {
                self.end(progress.request, End::Finished(finish));
            }
        }
        true
    }

    /// Fills the pipeline and lands one step, as the engine does.
    fn turn(&mut self) -> bool {
        while self.plan() {}
        self.commit()
    }

    /// Loses the shard, and brings back one with `limits`, to which every request returns at once.
    fn crash(&mut self, limits: Limits) {
        self.lose_shard(limits);
        self.resubmit_all();
    }

    /// The same, but leaves the requests in `handed_back`.
    fn lose_shard(&mut self, limits: Limits) {
        self.trace.push("  crash".into());
        let in_flight = self.in_flight.drain(..).flat_map(|(step, _)| Vec::from_iter(step.requests()));
        for id in in_flight.collect::<HashSet<_>>() {
            self.clients[id.0 as usize].crashes += 1;
        }
        let speculate = self.shard.speculate;
        self.shard = Shard::new(limits);
        self.shard.speculate = speculate;
        self.scheduler.crash().into_iter().for_each(|id| self.end(id, End::Guilty));
        let load = self.scheduler.load();
        assert_eq!((load.queued, load.running, load.blocks_used), (0, 0, 0), "a crash leaves nothing behind");
        self.scheduler.resize(limits);
        let open = (0..).zip(&self.clients).filter(|(_, client)| client.end.is_none());
        self.handed_back = open.map(|(id, _)| RequestId(id)).collect();
    }

    fn cached_tokens(&self) -> Vec<usize> {
        self.clients.iter().map(|client| client.cached_tokens.expect("it has had a result")).collect()
    }

    /// Runs until idle, checks what must hold after any history, and returns the trace.
    fn check(&mut self) -> String {
        self.resubmit_all();
        assert!((0..100_000).any(|_| !self.turn()), "the scheduler never goes idle");
        let load = self.scheduler.load();
        assert_eq!((load.queued, load.running, load.blocks_used, self.shard.open_sequences()), (0, 0, 0, 0));
        assert_eq!((load.window_blocks_used, load.states_used), (0, 0));
        for Client { request, output, end, cached_tokens, .. } in &self.clients {
            let expected = alone(request);
            assert!(expected.tokens.starts_with(&output.tokens) && expected.scores.starts_with(&output.scores));
            assert!(cached_tokens.unwrap_or(0) < request.prompt.len());
            if let End::Finished(finish) = end.expect("every request ends") {
                assert_eq!(*output, expected);
                let at_end_token = output.tokens.last().is_some_and(|last| request.end_tokens.contains(last));
                assert_eq!(finish == Finish::EndToken, at_end_token);
            }
        }
        self.trace.join("\n")
    }
}

fn describe(work: &Work) -> String {
    let mut text = format!("r{} {}..{}", work.request.0, work.start, work.start + work.count);
    if !work.draft.is_empty() {
        text += &format!(" draft {}", work.draft.len());
    }
    if work.open.is_some() {
        text += &format!(" as s{}", work.sequence.0);
    }
    if !work.new_blocks.is_empty() {
        text += &format!(" +{:?}", work.new_blocks.iter().map(|block| block.0).collect::<Vec<_>>());
    }
    text + if work.scores.is_empty() { "" } else { " score" } + if work.sample { " sample" } else { "" }
}
