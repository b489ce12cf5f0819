//! A fake group of shards behind real gRPC on Unix sockets, which a test can stall, crash and inspect.
//!
//! Its tokens are bytes. After `say:` in a prompt, it repeats the rest of that line and gives the end token.
//! Otherwise it gives letters that depend on every token so far, the prompt's length and the seed.

use std::{
    collections::HashMap,
    hash::{DefaultHasher, Hash, Hasher},
    path::Path,
    sync::{Arc, Mutex, MutexGuard},
};

use shardfleet_proto::{
    shard::{
        shard_server::{Shard, ShardServer},
        *,
    },
    transport::{Address, ClusterToken, Listener},
};
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Request, Response, Status, Streaming, service::Routes};

pub const END: u32 = 256;
/// A step that computes this token crashes the group.
pub const POISON: char = '!';
/// A regular expression that fails after one token. No other grammar has any effect.
pub const STUCK: &str = "stuck";

type Outbox = mpsc::UnboundedSender<Result<ShardMessage, Status>>;

#[derive(Default)]
pub struct Rank {
    pub epoch: u64,
    pub next_step: u64,
    pub steps: Vec<Step>,
    pub sequences: HashMap<u64, Open>,
    stream: Option<Outbox>,
}

pub struct World {
    pub group: Group,
    pub ranks: Vec<Rank>,
    pub up: bool,
    /// False for older shards, which ignore `Open.payload`.
    pub reads_payload: bool,
    pub crashes: usize,
}

impl World {
    /// Ends every stream and forgets everything, as a restarted group would have.
    pub fn crash(&mut self) {
        self.crashes += 1;
        self.group.id += 1;
        for rank in &mut self.ranks {
            if let Some(stream) = std::mem::take(rank).stream {
                _ = stream.send(Err(Status::unknown("connection reset")));
            }
        }
    }
}

#[derive(Clone)]
pub struct Shards {
    world: Arc<Mutex<World>>,
    stall: watch::Sender<Option<u32>>,
    pub addresses: Vec<Address>,
}

impl Shards {
    pub async fn start(dir: &Path, size: u32, token: Option<ClusterToken>) -> Self {
        let group = Group {
            tower: None,
            draft_head: false,
            makes_images: false,
            text_encoders_on_host: false,
            row_width: 0,
            identity: None,
            arithmetic: String::new(),
            sum_parts: 0,
            adapter_slots: 0,
            max_adapter_rank: 0,
            id: rand::random::<u32>().into(),
            size,
            fingerprint: "fake".into(),
            dtype: "bfloat16".into(),
            device: "cpu".into(),
            vocab_size: END + 1,
            block_size: 4,
            num_blocks: 256,
            window_tokens: 0,
            window_blocks: 0,
            state_slots: 0,
            max_sequences: 4,
            max_draft_tokens: 0,
            max_batch_prefill_tokens: 32,
            max_input_tokens: 199,
            max_total_tokens: 200,
            max_alternatives: 5,
        };
        let addresses = (0..size).map(|rank| Address::Unix(dir.join(format!("{}-{rank}", group.id)))).collect();
        let world = World {
            group,
            ranks: (0..size).map(|_| Rank::default()).collect(),
            up: true,
            reads_payload: true,
            crashes: 0,
        };
        let shards = Self { world: Arc::new(Mutex::new(world)), stall: watch::Sender::default(), addresses };
        for (rank, address) in shards.addresses.iter().enumerate() {
            let listener = Listener::bind(address, token.clone()).await.unwrap();
            tokio::spawn(listener.serve(Routes::new(ShardServer::new(Service { shards: shards.clone(), rank }))));
        }
        shards
    }

    pub fn world(&self) -> MutexGuard<'_, World> {
        self.world.lock().unwrap()
    }

    /// Makes the last rank wait before any step that computes `position` or beyond.
    pub fn stall_at(&self, position: u32) {
        self.stall.send_replace(Some(position));
    }

    pub fn resume(&self) {
        self.stall.send_replace(None);
    }

    /// The rules of the sequence opened last.
    pub fn last_rules(&self) -> SamplingRules {
        let world = self.world();
        let mut work = world.ranks[0].steps.iter().flat_map(|step| &step.work);
        work.rfind(|work| work.open.is_some()).and_then(|work| work.open.clone()?.rules).unwrap()
    }
}

#[derive(Clone)]
struct Service {
    shards: Shards,
    rank: usize,
}

#[tonic::async_trait]
impl Shard for Service {
    type StepsStream = UnboundedReceiverStream<Result<ShardMessage, Status>>;
    type JoinStream = futures_util::stream::Empty<Result<Welcome, Status>>;

    async fn steps(&self, request: Request<Streaming<RouterMessage>>) -> Result<Response<Self::StepsStream>, Status> {
        let mut inbox = request.into_inner();
        let Some(router_message::Kind::Attach(attach)) = inbox.message().await?.and_then(|message| message.kind) else {
            return Err(Status::invalid_argument("attach first"));
        };
        let (outbox, results) = mpsc::unbounded_channel();
        self.attach(attach, outbox.clone())?;
        tokio::spawn(self.clone().serve_steps(inbox, outbox));
        Ok(Response::new(results.into()))
    }

    async fn prepare(&self, request: Request<Grammar>) -> Result<Response<Prepared>, Status> {
        assert_eq!(self.rank, 0);
        match request.into_inner().kind {
            _ if !self.shards.world().up => Err(Status::unavailable("loading")),
            Some(grammar::Kind::Regex(pattern)) if pattern == "(" => Err(Status::invalid_argument("is unbalanced")),
            _ => Ok(Response::new(Prepared {})),
        }
    }

    async fn join(&self, _: Request<JoinRequest>) -> Result<Response<Self::JoinStream>, Status> {
        Err(Status::unimplemented("routers do not join"))
    }
}

impl Service {
    fn attach(&self, attach: Attach, outbox: Outbox) -> Result<(), Status> {
        let mut world = self.shards.world();
        if !world.up {
            return Err(Status::unavailable("loading"));
        }
        let (group, reads_payload) = (Some(world.group.clone()), world.reads_payload);
        let rank = &mut world.ranks[self.rank];
        if attach.epoch < rank.epoch {
            return Err(Status::aborted("stale epoch"));
        }
        rank.epoch = attach.epoch;
        let attached = Attached {
            device: "cpu".into(),
            rank: self.rank as u32,
            reads_payload,
            group,
            // The last rank is the slowest.
            cost: Some(StepCost {
                base_seconds: 0.0,
                token_seconds: self.rank as f64 / 1024.0,
                attention_seconds: 0.0,
            }),
            next_step: rank.next_step,
            recent_steps: rank.steps[rank.steps.len().saturating_sub(2)..].to_vec(),
        };
        _ = outbox.send(Ok(ShardMessage { kind: Some(shard_message::Kind::Attached(attached)) }));
        if let Some(replaced) = rank.stream.replace(outbox) {
            _ = replaced.send(Err(Status::aborted("replaced")));
        }
        Ok(())
    }

    async fn serve_steps(self, mut inbox: Streaming<RouterMessage>, outbox: Outbox) {
        while let Ok(Some(RouterMessage { kind: Some(router_message::Kind::Step(mut step)) })) = inbox.message().await {
            if self.rank + 1 == self.shards.addresses.len() {
                let reach = step.work.iter().map(|work| work.start + work.count).max().unwrap_or(0);
                _ = self.shards.stall.subscribe().wait_for(|stall| stall.is_none_or(|at| reach <= at)).await;
            }
            let mut world = self.shards.world();
            if world.reads_payload {
                step.work.iter_mut().filter_map(|work| work.open.as_mut()).for_each(unpack);
            }
            let rank = &mut world.ranks[self.rank];
            if !rank.stream.as_ref().is_some_and(|current| current.same_channel(&outbox)) {
                return;
            }
            let id = step.id;
            let Some(mut sequences) = rank.run(step) else { return world.crash() };
            sequences.retain(|result| self.rank == 0 && result.tokens.len() + result.prompt_scores.len() > 0);
            let result = StepResult { id, sequences, busy_micros: 0 };
            _ = outbox.send(Ok(ShardMessage { kind: Some(shard_message::Kind::Result(result)) }));
        }
    }
}

impl Rank {
    /// `None` is a crash.
    pub fn run(&mut self, step: Step) -> Option<Vec<SequenceResult>> {
        assert_eq!(step.id, self.next_step);
        self.next_step += 1;
        if step.reset {
            self.sequences.clear();
        }
        step.release.iter().for_each(|id| assert!(self.sequences.remove(id).is_some()));
        let results = step.work.iter().map(|work| self.compute(work)).collect();
        self.steps.push(step);
        results
    }

    fn compute(&mut self, work: &Work) -> Option<SequenceResult> {
        if let Some(open) = &work.open {
            assert!(self.sequences.insert(work.sequence, open.clone()).is_none());
        }
        let Open { tokens, prompt_length, rules, .. } = self.sequences.get_mut(&work.sequence).unwrap();
        let (rules, prompt_length) = (rules.as_ref().unwrap(), *prompt_length as usize);
        let (start, end) = (work.start as usize, (work.start + work.count) as usize);
        if tokens[start..end].contains(&POISON.into()) {
            return None;
        }
        let scored = |position: usize, id| ScoredToken {
            id,
            logprob: -(position as f32),
            alternatives: (0..rules.alternatives).map(|at| Alternative { id: 65 + at, logprob: -0.5 }).collect(),
        };
        let mut result = SequenceResult { sequence: work.sequence, ..Default::default() };
        if end > prompt_length && rules.grammar == Some(Grammar { kind: Some(grammar::Kind::Regex(STUCK.into())) }) {
            result.error = "is stuck".into();
        }
        if work.score {
            result.prompt_scores = (start + 1..prompt_length.min(end + 1)).map(|at| scored(at, tokens[at])).collect();
        }
        if work.sample {
            assert_eq!(end, tokens.len());
            tokens.push(next_token(tokens, prompt_length, rules));
            result.tokens.push(scored(end, tokens[end]));
        }
        Some(result)
    }
}

/// Leaves the rules where a shard of either release has them. A router must not send them twice.
fn unpack(open: &mut Open) {
    if let Some(payload::Task::Generate(rules)) = open.payload.take().and_then(|payload| payload.task) {
        assert_eq!(open.rules.replace(rules), None);
    }
}

fn next_token(tokens: &[u32], prompt_length: usize, rules: &SamplingRules) -> u32 {
    let prompt = &tokens[..prompt_length];
    if let Some(at) = prompt.windows(4).position(|window| window == b"say:".map(u32::from)) {
        let mut line = prompt[at + 4..].iter().take_while(|&&token| token != u32::from(b'\n'));
        return line.nth(tokens.len() - prompt_length).copied().unwrap_or(END);
    }
    let mut hasher = DefaultHasher::new();
    (tokens, prompt_length, (rules.temperature > 0.0).then_some(rules.seed)).hash(&mut hasher);
    u32::from(b'a') + (hasher.finish() % 26) as u32
}
