//! The life of the thread that owns the device: load, meet the peers, warm up, and run steps.

use std::{
    sync::mpsc::Receiver,
    time::{Duration, Instant},
};

use shardfleet_backend::{BLOCK_SIZE, Backend, Precision};
use shardfleet_checkpoint::DType;
use shardfleet_cpu::{Cpu, Segment, SharedMemory};
use shardfleet_cuda::{Cuda, NCCL_ADVICE};

use crate::{
    Assignment, Device, Failure, Isa, Phase, ShardOptions,
    loader::precision,
    runners::{self, Runner},
    service::{Group, Job, Rendezvous, Session},
    speculation::{DraftModel, Drafter, HeadDrafter, Ngrams, Speculation},
    warm_up::WarmUp,
};

/// A draft model or head that was asked for is used, even if a busy machine has timed its step, or a row, above these shares of a step.
const COSTLIEST_DRAFT: f64 = 0.25;
const COSTLIEST_ROW: f64 = 0.05;

/// A model on its device with no KV pool yet, and the group that it has joined.
type Joined<B> = (Box<dyn Runner<B>>, Group);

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
            let (mut runner, group) = start_cpu(options, *isa, *threads, session, rendezvous, &enter)?;
            enter(Phase::WarmingUp);
            let draft = load_draft(assignment, |it| Ok(Cpu::new(*isa, *threads, 0, it.limits()?)?), |_| Vec::new())?;
            runner.state().allocate_kv(group.blocks())?;
            measure_and_open(&mut *runner, &warm_up, group, draft, "cpu".into())?;
            enter(Phase::Serving);
            serve(&mut *runner, session, &jobs)
        }
        Device::Cuda(cuda) => {
            let (mut runner, mut group) = start_cuda(options, cuda, session, rendezvous, &enter)?;
            enter(Phase::WarmingUp);
            // Its results reach no client, so they need not be the same in every batch.
            let free = shardfleet_cuda::Options { batch_invariant: false, ..cuda.clone() };
            let precision = runner.state().backend.precision();
            let draft =
                load_draft(assignment, |it| Ok(Cuda::new(&free, precision, 0, it.limits()?)?), Cuda::graph_buckets)?;
            match assignment.config.image() {
                Some(_) => warm_up.rehearse_image(&mut *runner)?,
                None => group.set_blocks(size_kv_pool(&mut *runner, &warm_up, group.blocks())?),
            }
            let gpu = runner.state().backend.gpu().to_string();
            measure_and_open(&mut *runner, &warm_up, group, draft, gpu)?;
            enter(Phase::Serving);
            serve(&mut *runner, session, &jobs)
        }
    }
}

/// The draft model, if this rank has one, and the time of one of its steps.
fn load_draft<B: Backend>(
    assignment: &Assignment,
    open: impl FnOnce(&Assignment) -> Result<B, Failure>,
    batch_sizes: impl FnOnce(&B) -> Vec<usize>,
) -> Result<Option<(DraftModel<B>, Duration)>, Failure> {
    let Some(own) = assignment.draft() else { return Ok(None) };
    let backend = open(&own)?;
    let batch_sizes = batch_sizes(&backend);
    let mut model = DraftModel::load(backend, &own, assignment.config.vocab_size)?;
    let step = model.rehearse(&batch_sizes)?;
    Ok(Some((model, step)))
}

/// The libraries and the graphs take memory as they are first used, so the pool is sized after a rehearsal.
fn size_kv_pool(runner: &mut dyn Runner<Cuda>, warm_up: &WarmUp, planned: usize) -> Result<usize, Failure> {
    let buckets = runner.state().backend.graph_buckets();
    runner.state().allocate_kv(1)?;
    warm_up.rehearse(runner, 1, &buckets)?;
    let state = runner.state();
    let shapes = state.kv_shapes();
    let blocks = state.backend.agree_on_blocks(planned, &shapes, warm_up.patience)?;
    state.resize_kv(blocks, Cuda::resize_pool)?;
    tracing::info!(graphs = buckets.len(), "the KV pool holds {} tokens", blocks * BLOCK_SIZE);
    Ok(blocks)
}

fn measure_and_open<B: Backend + 'static>(
    runner: &mut dyn Runner<B>,
    warm_up: &WarmUp,
    group: Group,
    draft: Option<(DraftModel<B>, Duration)>,
    device: String,
) -> Result<(), Failure> {
    let (cost, rank, most) = (warm_up.measure(runner)?, warm_up.assignment.rank, group.max_draft_tokens());
    if most > 0 {
        let (seconds, mut row_cost) = warm_up.row_cost(runner)?;
        let full_row_cost = (warm_up.full_row_seconds(runner)? / seconds).min(COSTLIEST_ROW);
        let head_seconds = warm_up.head_seconds(runner)?;
        runner.follow_guesses();
        if rank == 0 {
            tracing::info!("drafting up to {most} tokens, where a row costs {:.1}% of a step", 100.0 * row_cost);
            let drafter: Box<dyn Drafter> = match (draft, head_seconds) {
                (None, None) => Box::new(Ngrams::default()),
                (None, Some(step)) => {
                    tracing::info!("a step of the draft head costs {:.1}% of a step", 100.0 * step / seconds);
                    row_cost = row_cost.min(COSTLIEST_ROW);
                    Box::new(HeadDrafter::new((step / seconds).min(COSTLIEST_DRAFT)))
                }
                (Some((mut model, step)), _) => {
                    let share = step.as_secs_f64() / seconds;
                    tracing::info!("a step of the draft model costs {:.1}% of a step", 100.0 * share);
                    if share > COSTLIEST_DRAFT {
                        tracing::warn!(
                            "the draft model is too slow to save much: choose one a tenth of the model's size"
                        );
                    }
                    (model.step_cost, row_cost) = (share.min(COSTLIEST_DRAFT), row_cost.min(COSTLIEST_ROW));
                    Box::new(model)
                }
            };
            runner.speculate(Speculation { drafter, most, row_cost, full_row_cost });
        }
    }
    if rank == 0 {
        tracing::info!(arithmetic = group.arithmetic(), "warmed up");
    }
    warm_up.session.open(rank, device, group, cost);
    Ok(())
}

fn start_cpu(
    options: &ShardOptions,
    isa: Isa,
    threads: usize,
    session: &Session,
    rendezvous: Rendezvous,
    enter: impl Fn(Phase),
) -> Result<Joined<Cpu>, Failure> {
    let assignment = &options.assignment;
    let backend = Cpu::new(isa, threads, assignment.rank, assignment.limits()?)?;
    let mut runner = runners::load(backend, assignment, session.grammars.clone())?;
    let mut group = Group::describe(assignment, ("cpu", &runner.state().backend.arithmetic()), options)?;
    if assignment.size > 1 {
        enter(Phase::MeetingPeers);
        // The name is needed only until every rank has opened it.
        let mut segment = None;
        let offer =
            |id| Ok(segment.insert(Segment::create(id, assignment.size).map_err(Failure::of_host)?).name().into());
        let name;
        (group, name) = rendezvous.meet(group, offer)?;
        let name = String::from_utf8_lossy(&name);
        let _segment = segment.unwrap_or_else(|| Segment::adopt(&name));
        runner.state().backend.join(SharedMemory::join(
            &name,
            assignment.rank,
            assignment.size,
            options.rendezvous_timeout,
        )?);
    }
    Ok((runner, group))
}

fn start_cuda(
    options: &ShardOptions,
    cuda: &shardfleet_cuda::Options,
    session: &Session,
    rendezvous: Rendezvous,
    enter: impl Fn(Phase),
) -> Result<Joined<Cuda>, Failure> {
    let mut assignment = options.assignment.clone();
    let (rank, size) = (assignment.rank, assignment.size);
    let backend = Cuda::new(cuda, precision(assignment.dtype), rank, assignment.limits()?)?;
    if backend.precision() == Precision::F16 {
        assignment.dtype = DType::F16;
    }
    let gpu = backend.gpu().clone();
    tracing::info!("rank {rank} opened {gpu}, compute capability {}, for {}", gpu.capability, assignment.dtype);
    let mut runner = runners::load(backend, &assignment, session.grammars.clone())?;

    let mut arithmetic = runner.state().backend.arithmetic();
    if assignment.text_encoders_on_host {
        arithmetic += &format!(", text encoders on {}", Isa::available()[0].name());
    }
    let mut group = Group::describe(&assignment, ("cuda", &arithmetic), options)?;
    if size > 1 {
        enter(Phase::MeetingPeers);
        let advise = |error: shardfleet_backend::Error| {
            let Failure { cause, message } = error.into();
            Failure { cause, message: format!("the ranks could not connect through NCCL: {message}. {NCCL_ADVICE}") }
        };
        let rendezvous = rendezvous.on_gpu(gpu.uuid, cuda);
        let invitation;
        (group, invitation) = rendezvous.meet(group, |_| shardfleet_cuda::invitation().map_err(advise))?;
        runner.state().backend.join(&invitation, options.rendezvous_timeout).map_err(advise)?;
    }
    Ok((runner, group))
}

/// Runs steps in order. Where the device queues work, the next forward pass is queued before a step is collected.
fn serve<B: Backend>(runner: &mut dyn Runner<B>, session: &Session, jobs: &Receiver<Job>) -> Result<(), Failure> {
    let mut running: Option<(Job, Instant)> = None;
    loop {
        let next = match running {
            Some(_) if runner.may_overlap() => next_while_busy(runner, jobs)?,
            Some(_) => None,
            None => {
                let Ok(job) = jobs.recv() else { return Ok(()) };
                session.begin_step(job.step.deadline);
                Some(job)
            }
        };
        let mut started = Instant::now();
        if let Some(job) = &next {
            runner.begin(&job.step)?;
        }
        if let Some((job, began)) = running.take() {
            let sequences = runner.collect(&job.step)?;
            session.end_step(runner.state().open_sequences());
            job.answer(sequences, began.elapsed());
            started = Instant::now();
            session.begin_step(next.as_ref().and_then(|job| job.step.deadline));
        }
        if let Some(job) = next {
            runner.finish()?;
            running = Some((job, started));
        }
    }
}

/// The next job, if it comes while the device is still busy. The router sends it only on hearing of the step before
/// the running one, so it is rarely there at once.
fn next_while_busy<B: Backend>(runner: &mut dyn Runner<B>, jobs: &Receiver<Job>) -> Result<Option<Job>, Failure> {
    const POLL: Duration = Duration::from_micros(50);
    while !runner.state().backend.is_idle()? {
        if let Ok(job) = jobs.recv_timeout(POLL) {
            return Ok(Some(job));
        }
    }
    Ok(None)
}
