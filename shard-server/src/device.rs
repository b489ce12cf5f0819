//! The life of the thread that owns the device: load, meet the peers, warm up, and run steps.

use std::{
    sync::mpsc::Receiver,
    time::{Duration, Instant},
};

use shardfleet_backend::{BLOCK_SIZE, Backend, MAX_ALTERNATIVES};
use shardfleet_checkpoint::plan;
use shardfleet_cpu::{Cpu, Segment, SharedMemory};
use shardfleet_proto::shard::{Group, Open, Step, StepCost, StepResult, Work};

use crate::{
    Assignment, Failure, Phase, ShardOptions,
    rendezvous::Rendezvous,
    runner::{Loaded, Runner, deadline, limits},
    session::{Job, Session},
};

const _: () = assert!(BLOCK_SIZE == plan::BLOCK_SIZE && MAX_ALTERNATIVES == plan::MAX_ALTERNATIVES);

pub fn run(
    options: &ShardOptions,
    rendezvous: Rendezvous,
    session: &Session,
    jobs: Receiver<Job>,
    enter: impl Fn(Phase),
) -> Result<(), Failure> {
    let assignment = &options.assignment;
    enter(Phase::Loading);
    let cpu = Cpu::new(options.isa, options.threads, assignment.rank, limits(assignment)?)?;
    let mut loaded = Loaded::new(cpu, assignment)?;

    let mut group = describe(assignment, "cpu");
    if assignment.size > 1 {
        enter(Phase::MeetingPeers);
        // The name is needed only until every rank has opened it.
        let mut segment = None;
        let offer = |group: &Group| Ok(segment.insert(Segment::create(group.id, assignment.size)?).name().into());
        let name;
        (group, name) = rendezvous.meet(group, offer)?;
        let name = String::from_utf8_lossy(&name);
        let _segment = segment.unwrap_or_else(|| Segment::adopt(&name));
        loaded.backend.join(SharedMemory::join(&name, assignment.rank, assignment.size, options.rendezvous_timeout)?);
    }

    enter(Phase::WarmingUp);
    let mut runner = loaded.with_pool(assignment, group.num_blocks as usize)?;
    let cost = warm_up(&mut runner, assignment, options.rendezvous_timeout)?;
    session.open(assignment.rank, group, cost);
    enter(Phase::Serving);
    serve(&mut runner, session, &jobs)
}

fn describe(assignment: &Assignment, device: &str) -> Group {
    let Assignment { config, budgets, dtype, size, .. } = assignment;
    Group {
        id: rand::random(),
        size: *size as u32,
        fingerprint: config.fingerprint(*dtype),
        dtype: dtype.to_string(),
        device: device.to_owned(),
        vocab_size: config.vocab_size as u32,
        block_size: BLOCK_SIZE as u32,
        num_blocks: (budgets.max_batch_total_tokens / BLOCK_SIZE) as u32,
        max_sequences: budgets.max_batch_size as u32,
        max_batch_prefill_tokens: budgets.max_batch_prefill_tokens as u32,
        max_input_tokens: budgets.max_input_tokens as u32,
        max_total_tokens: budgets.max_total_tokens as u32,
        max_alternatives: MAX_ALTERNATIVES as u32,
    }
}

/// Runs steps in order. Where the device queues work, the next forward pass is queued before a step is collected.
fn serve<B: Backend>(runner: &mut Runner<B>, session: &Session, jobs: &Receiver<Job>) -> Result<(), Failure> {
    runner.constrain_with(session.grammars.clone());
    let mut running: Option<(Job, Instant)> = None;
    loop {
        let next = match running {
            Some(_) => next_while_busy(runner, jobs)?,
            None => {
                let Ok(job) = jobs.recv() else { return Ok(()) };
                session.begin_step(deadline(&job.step));
                Some(job)
            }
        };
        let mut started = Instant::now();
        if let Some(job) = &next {
            runner.begin(&job.step)?;
        }
        if let Some((job, began)) = running.take() {
            let sequences = runner.collect(&job.step)?;
            session.end_step(runner.open_sequences());
            let busy_micros = began.elapsed().as_micros().try_into().unwrap_or(u32::MAX);
            let result = StepResult { id: job.step.id, sequences, busy_micros };
            job.answer(result);
            started = Instant::now();
            session.begin_step(next.as_ref().and_then(|job| deadline(&job.step)));
        }
        if let Some(job) = next {
            runner.finish()?;
            running = Some((job, started));
        }
    }
}

/// The next job, if it comes while the device is still busy. The router sends it only on hearing of the step before
/// the running one, so it is rarely there at once.
fn next_while_busy<B: Backend>(runner: &mut Runner<B>, jobs: &Receiver<Job>) -> Result<Option<Job>, Failure> {
    const POLL: Duration = Duration::from_micros(50);
    while !runner.is_idle()? {
        if let Ok(job) = jobs.recv_timeout(POLL) {
            return Ok(Some(job));
        }
    }
    Ok(None)
}

/// Runs every operation, and times a step of one token and a step of a block of them.
fn warm_up<B: Backend>(
    runner: &mut Runner<B>,
    assignment: &Assignment,
    patience: Duration,
) -> Result<StepCost, Failure> {
    let Assignment { config, budgets, .. } = assignment;
    let mut time = |count: usize| -> Result<f64, Failure> {
        let count = count as u32;
        let open = Some(Open { tokens: vec![0; count as usize], prompt_length: count, ..Open::default() });
        let work = vec![Work { sequence: 0, open, new_blocks: vec![0], start: 0, count, sample: true, score: true }];
        let deadline_ms = patience.as_millis().try_into().unwrap_or(u32::MAX);
        let (step, started) = (Step { reset: true, work, deadline_ms, ..Step::default() }, Instant::now());
        runner.run(&step)?;
        Ok(started.elapsed().as_secs_f64())
    };
    let tokens = BLOCK_SIZE.min(budgets.max_total_tokens - 1).min(budgets.max_batch_prefill_tokens);
    let token_seconds = time(tokens)? / tokens as f64;
    let base_seconds = time(1)?;
    runner.run(&Step { reset: true, ..Step::default() })?;

    // Multiply-adds in a layer: for a token, and for a pair of positions. Attention's run slower, at worst by this much.
    const ATTENTION_SLOWDOWN: f64 = 4.0;
    let attention_width = 2 * (config.num_heads + config.num_kv_heads) * config.head_dim;
    let for_token = config.hidden_size * (attention_width + 3 * config.intermediate_size);
    let for_pair = 2 * config.num_heads * config.head_dim;
    let attention_seconds = ATTENTION_SLOWDOWN * token_seconds * for_pair as f64 / for_token as f64;
    Ok(StepCost { base_seconds, token_seconds, attention_seconds })
}
