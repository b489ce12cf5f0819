//! The life of the thread that owns the device: load, meet the peers, warm up, and run steps.

use std::{
    sync::mpsc::Receiver,
    time::{Duration, Instant},
};

use shardfleet_backend::{BLOCK_SIZE, Backend, MAX_ALTERNATIVES, Precision};
use shardfleet_checkpoint::{DType, Slice, Weights};
use shardfleet_cpu::{Cpu, Segment, SharedMemory};
use shardfleet_cuda::{Cuda, NCCL_ADVICE};
use shardfleet_proto::shard::{Gpu, Group, StepResult};

use crate::{
    Assignment, Device, Failure, Isa, Phase, ShardOptions,
    drafts::{Ngrams, Speculation},
    loader::precision,
    rendezvous::Rendezvous,
    runner::{Loaded, Runner, deadline, limits},
    session::{Job, Session},
    warm_up::WarmUp,
};

const _: () =
    assert!(BLOCK_SIZE == shardfleet_planner::BLOCK_SIZE && MAX_ALTERNATIVES == shardfleet_planner::MAX_ALTERNATIVES);

pub fn run(
    options: &ShardOptions,
    rendezvous: Rendezvous,
    session: &Session,
    jobs: Receiver<Job>,
    enter: impl Fn(Phase),
) -> Result<(), Failure> {
    enter(Phase::Loading);
    let (assignment, patience) = (&options.assignment, options.rendezvous_timeout);
    let warm_up = WarmUp { assignment, session, patience };
    match &options.device {
        Device::Cpu { isa, threads } => {
            let (loaded, group) = start_cpu(options, *isa, *threads, rendezvous, &enter)?;
            enter(Phase::WarmingUp);
            let mut runner = loaded.with_pool(assignment, group.num_blocks as usize)?;
            measure_and_open(&mut runner, &warm_up, group, "cpu".into())?;
            enter(Phase::Serving);
            serve(&mut runner, session, &jobs)
        }
        Device::Cuda(cuda) => {
            let (loaded, group) = start_cuda(options, cuda, rendezvous, &enter)?;
            enter(Phase::WarmingUp);
            let (blocks, buckets) = (group.num_blocks as usize, loaded.backend.graph_buckets());
            let mut runner = loaded.with_pool(assignment, blocks)?;
            warm_up.rehearse(&mut runner, blocks, &buckets)?;
            tracing::info!(graphs = buckets.len(), "the KV pool holds {} tokens", blocks * BLOCK_SIZE);
            let gpu = runner.backend().gpu().to_string();
            measure_and_open(&mut runner, &warm_up, group, gpu)?;
            enter(Phase::Serving);
            serve(&mut runner, session, &jobs)
        }
    }
}

fn measure_and_open<B: Backend>(
    runner: &mut Runner<B>,
    warm_up: &WarmUp,
    group: Group,
    device: String,
) -> Result<(), Failure> {
    let (cost, rank, most) = (warm_up.measure(runner)?, warm_up.assignment.rank, group.max_draft_tokens as usize);
    if most > 0 {
        let row_cost = warm_up.row_cost(runner)?;
        if rank == 0 {
            tracing::info!("drafting up to {most} tokens, where a row costs {:.1}% of a step", 100.0 * row_cost);
            runner.speculate(Speculation { drafter: Box::new(Ngrams::default()), most, row_cost });
        }
    }
    warm_up.session.open(rank, device, group, cost);
    Ok(())
}

fn start_cpu(
    options: &ShardOptions,
    isa: Isa,
    threads: usize,
    rendezvous: Rendezvous,
    enter: impl Fn(Phase),
) -> Result<(Loaded<Cpu>, Group), Failure> {
    let assignment = &options.assignment;
    let mut loaded = Loaded::new(Cpu::new(isa, threads, assignment.rank, limits(assignment)?)?, assignment)?;
    let mut group = describe(assignment, "cpu", options.speculate)?;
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
    Ok((loaded, group))
}

fn start_cuda(
    options: &ShardOptions,
    cuda: &shardfleet_cuda::Options,
    rendezvous: Rendezvous,
    enter: impl Fn(Phase),
) -> Result<(Loaded<Cuda>, Group), Failure> {
    let mut assignment = options.assignment.clone();
    let (config, rank, size) = (&options.assignment.config, assignment.rank, assignment.size);
    let backend = Cuda::new(cuda, precision(assignment.dtype), rank, limits(&assignment)?)?;
    if backend.precision() == Precision::F16 {
        assignment.dtype = DType::F16;
    }
    let gpu = backend.gpu().clone();
    tracing::info!("rank {rank} opened {gpu}, compute capability {}, for {}", gpu.capability, assignment.dtype);
    let mut loaded = Loaded::new(backend, &assignment)?;

    let mut group = describe(&assignment, "cuda", options.speculate)?;
    let (planned, kv_heads) = (group.num_blocks as usize, Slice::of(config, rank, size)?.kv_heads.len());
    group.num_blocks = loaded.backend.pool_blocks(planned, config.kv_layers(), kv_heads, config.head_dim)? as u32;
    if size > 1 {
        enter(Phase::MeetingPeers);
        let advise = |error: shardfleet_backend::Error| {
            let Failure { cause, message } = error.into();
            Failure { cause, message: format!("the ranks could not connect through NCCL: {message}. {NCCL_ADVICE}") }
        };
        let rendezvous = rendezvous.on_gpu(Gpu { uuid: gpu.uuid, shared: cuda.share_gpu, graphs: cuda.graphs });
        let invitation;
        (group, invitation) = rendezvous.meet(group, |_| shardfleet_cuda::invitation().map_err(advise))?;
        loaded.backend.join(&invitation, options.rendezvous_timeout).map_err(advise)?;
    }
    Ok((loaded, group))
}

fn describe(assignment: &Assignment, device: &str, speculate: usize) -> Result<Group, Failure> {
    let Assignment { dir, config, budgets, dtype, size, .. } = assignment;
    Ok(Group {
        id: rand::random(),
        size: *size as u32,
        fingerprint: format!("{}-{}", config.fingerprint(*dtype), Weights::open(dir)?.fingerprint()?),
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
        max_draft_tokens: if config.encoder.is_some() { 0 } else { speculate as u32 },
        row_width: config.row_width() as u32,
    })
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
