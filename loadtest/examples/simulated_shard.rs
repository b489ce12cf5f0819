//! A shard with no model, so that a router can be measured alone: each step takes a fixed time and invents its tokens.
//!
//! Usage: `simulated_shard ADDRESS SEQUENCES STEP_MILLISECONDS VOCABULARY`

use std::time::Duration;

use anyhow::{Result, bail};
use futures_util::{
    StreamExt, TryStreamExt,
    stream::{BoxStream, Empty},
};
use shardfleet_proto::{
    shard::{
        Attached, Grammar, Group, JoinRequest, Prepared, RouterMessage, ScoredToken, SequenceResult, ShardMessage,
        Step, StepResult, Welcome, router_message,
        shard_message::Kind,
        shard_server::{Shard, ShardServer},
    },
    transport::{Listener, MAX_MESSAGE_BYTES},
};
use tonic::{Request, Response, Status, Streaming, service::Routes};

const BLOCK_SIZE: u32 = 16;
const LONGEST: u32 = 4096;

#[derive(Clone, Copy)]
struct Simulation {
    sequences: u32,
    step_time: Duration,
    vocab_size: u32,
}

impl Simulation {
    fn group(self) -> Group {
        Group {
            id: 1,
            size: 1,
            fingerprint: "simulated".into(),
            dtype: "none".into(),
            device: "simulated".into(),
            vocab_size: self.vocab_size,
            block_size: BLOCK_SIZE,
            num_blocks: self.sequences * LONGEST / BLOCK_SIZE,
            max_sequences: self.sequences,
            max_batch_prefill_tokens: 8192,
            max_input_tokens: LONGEST - 1,
            max_total_tokens: LONGEST,
            ..Group::default()
        }
    }

    async fn run(self, step: Step) -> StepResult {
        tokio::time::sleep(self.step_time).await;
        let sampled = step.work.iter().filter(|work| work.sample).map(|work| SequenceResult {
            sequence: work.sequence,
            tokens: vec![ScoredToken { id: rand::random_range(0..self.vocab_size), ..ScoredToken::default() }],
            ..SequenceResult::default()
        });
        StepResult { id: step.id, sequences: sampled.collect(), ..StepResult::default() }
    }
}

#[tonic::async_trait]
impl Shard for Simulation {
    type StepsStream = BoxStream<'static, Result<ShardMessage, Status>>;
    type JoinStream = Empty<Result<Welcome, Status>>;

    async fn steps(&self, request: Request<Streaming<RouterMessage>>) -> Result<Response<Self::StepsStream>, Status> {
        let simulation = *self;
        let answers = request.into_inner().and_then(move |message| async move {
            let kind = match message.kind {
                Some(router_message::Kind::Step(step)) => Kind::Result(simulation.run(step).await),
                _ => Kind::Attached(Attached { group: Some(simulation.group()), ..Attached::default() }),
            };
            Ok(ShardMessage { kind: Some(kind) })
        });
        Ok(Response::new(answers.boxed()))
    }

    async fn prepare(&self, _: Request<Grammar>) -> Result<Response<Prepared>, Status> {
        Err(Status::invalid_argument("cannot be followed by a simulated shard"))
    }

    async fn join(&self, _: Request<JoinRequest>) -> Result<Response<Self::JoinStream>, Status> {
        Err(Status::unimplemented("a simulated shard has no peers"))
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let [address, sequences, millis, vocab_size] = &std::env::args().skip(1).collect::<Vec<_>>()[..] else {
        bail!("usage: simulated_shard ADDRESS SEQUENCES STEP_MILLISECONDS VOCABULARY");
    };
    let step_time = Duration::from_millis(millis.parse()?);
    let simulation = Simulation { sequences: sequences.parse()?, step_time, vocab_size: vocab_size.parse()? };
    let service = ShardServer::new(simulation).max_decoding_message_size(MAX_MESSAGE_BYTES);
    Ok(Listener::bind(&address.parse()?, None).await?.serve(Routes::new(service)).await?)
}
