//! Drives the real scheduler against a fake shard.

mod properties;
mod shard;
mod traces;

use std::collections::VecDeque;

use shard::{Output, Shard, alone};
use shardfleet_scheduler::{Finish, Limits, Request, RequestId, STEPS_IN_FLIGHT, Sampled, Scheduler, Step, Work};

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
    cached_tokens: usize,
    end: Option<End>,
}

struct Simulation {
    scheduler: Scheduler,
    shard: Shard,
    clients: Vec<Client>,
    in_flight: VecDeque<(Step, Vec<Output>)>,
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
            trace: Vec::new(),
            token_seconds: None,
        }
    }

    fn submit(&mut self, request: Request) -> RequestId {
        let id = RequestId(self.clients.len() as u64);
        let end = self.scheduler.submit(id, request.clone()).err().map(|_| End::TooLong);
        self.clients.push(Client { request, output: Output::default(), cached_tokens: 0, end });
        id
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
        let outputs = self.shard.run(&step);
        let load = self.scheduler.load();
        assert_eq!((load.running, load.blocks_used), (self.shard.open_sequences(), self.shard.blocks_held()));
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
            self.scheduler.record_time(&step, seconds * step.work.iter().map(|work| work.count).sum::<usize>() as f64);
        }
        for progress in self.scheduler.commit(step, &sampled) {
            let client = &mut self.clients[progress.request.0 as usize];
            assert_eq!(client.end, None, "progress after the end");
            client.output.scores.extend(&outputs[progress.work].scores[progress.scores]);
            client.output.tokens.extend(progress.token);
            client.cached_tokens = progress.cached_tokens;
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

    /// Loses the shard, and brings back one with `limits`.
    fn crash(&mut self, limits: Limits) {
        self.trace.push("  crash".into());
        self.in_flight.clear();
        let speculate = self.shard.speculate;
        self.shard = Shard::new(limits);
        self.shard.speculate = speculate;
        self.scheduler.crash().into_iter().for_each(|id| self.end(id, End::Guilty));
        self.scheduler.resize(limits).into_iter().for_each(|id| self.end(id, End::TooLong));
    }

    /// Runs until idle, checks what must hold after any history, and returns the trace.
    fn check(&mut self) -> String {
        assert!((0..100_000).any(|_| !self.turn()), "the scheduler never goes idle");
        let load = self.scheduler.load();
        assert_eq!((load.queued, load.running, load.blocks_used, self.shard.open_sequences()), (0, 0, 0, 0));
        for Client { request, output, end, cached_tokens } in &self.clients {
            let expected = alone(request);
            assert!(expected.tokens.starts_with(&output.tokens) && expected.scores.starts_with(&output.scores));
            assert!(*cached_tokens < request.prompt.len());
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
