//! Runs a prompt and some decoding steps on the CPU, and says where their time went.

use serde::Serialize;
use shardfleet_backend::BLOCK_SIZE;
use shardfleet_cpu::{Arithmetic, Cpu, Entry, Operation, Peaks};

use crate::{
    Assignment, Failure, Isa,
    runners::{self, Grid, ImageInput, NewSequence, Runner, RunnerType, Step, Work},
};

/// Sequences of one length, which decode together.
#[derive(Clone, Copy)]
pub struct Load {
    pub sequences: usize,
    pub input_tokens: usize,
    pub decoding_steps: usize,
}

impl Load {
    /// The tokens of a sequence at the end. Its prompt gives it one too.
    pub fn total_tokens(self) -> usize {
        self.input_tokens + 1 + self.decoding_steps
    }

    pub fn pool_tokens(self) -> usize {
        self.sequences * self.total_tokens().next_multiple_of(BLOCK_SIZE)
    }
}

#[derive(Serialize)]
pub struct Report {
    pub kernels: &'static str,
    pub threads: usize,
    pub peak_bytes_a_second: f64,
    pub peak_multiply_adds_a_second: Vec<(&'static str, f64)>,
    /// One prompt and one decoding step, one step of an encoder, or an image's three stages.
    pub phases: Vec<Timing>,
}

/// A phase, or one kind of operation in it.
#[derive(Serialize)]
pub struct Timing {
    pub name: String,
    pub seconds: f64,
    /// What its products and attention would take at the peak rates.
    pub least_seconds: f64,
    pub bytes: f64,
    pub multiply_adds: f64,
    /// The slowest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub operations: Vec<Timing>,
}

/// The operations of a step that was run so many times.
struct Phase {
    name: String,
    entries: Vec<Entry>,
    repeats: usize,
}

impl Phase {
    fn end(name: String, runner: &mut dyn Runner<Cpu>, repeats: usize) -> Self {
        Self { name, entries: runner.state().backend.end_profile(), repeats }
    }
}

impl Timing {
    /// The mean over its repeats.
    fn of_phase(Phase { name, entries, repeats }: Phase, peaks: &Peaks) -> Self {
        let total = |name, entries: &[Entry]| {
            let mean = |value: &dyn Fn(&Entry) -> f64| entries.iter().map(value).sum::<f64>() / repeats as f64;
            Self {
                name,
                seconds: mean(&|entry| entry.time.as_secs_f64()),
                least_seconds: mean(&|entry| entry.least_time(peaks).as_secs_f64()),
                bytes: mean(&|entry| entry.work().map_or(0.0, |work| work.bytes as f64)),
                multiply_adds: mean(&|entry| entry.work().map_or(0.0, |work| work.multiply_adds as f64)),
                operations: Vec::new(),
            }
        };
        let mut operations: Vec<_> = entries.chunks(1).map(|one| total(name_of(one[0].operation), one)).collect();
        operations.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        Self { operations, ..total(name, &entries) }
    }
}

fn name_of(operation: Operation) -> String {
    match operation {
        Operation::Product { inputs, outputs } => format!("product {inputs} -> {outputs}"),
        Operation::Embed => "embedding".into(),
        Operation::Experts => "experts".into(),
        Operation::Recur => "delta net".into(),
        Operation::Norm => "norm".into(),
        Operation::Scale => "scaling".into(),
        Operation::RotateAndStore => "rotate and store".into(),
        Operation::Patches => "patches".into(),
        Operation::Copy => "copying".into(),
        Operation::Attend => "attention".into(),
        Operation::Sample => "sampling".into(),
    }
}

/// `assignment` is a whole model, with budgets that hold `load`.
pub fn run(
    assignment: &Assignment,
    isa: Isa,
    threads: usize,
    weights_bytes: usize,
    load: Load,
) -> Result<Report, Failure> {
    // No cache is this large, so reading more would show nothing new.
    const MOST_BYTES: usize = 2 << 30;
    let mut cpu = Cpu::new(isa, threads, 0, assignment.limits()?)?;
    let mut peaks = cpu.measure_peaks(weights_bytes.min(MOST_BYTES))?;
    let mut runner = runners::load(cpu, assignment, None)?;
    runner.state().allocate_kv(load.pool_tokens() / BLOCK_SIZE)?;
    let phases = match RunnerType::of(assignment) {
        RunnerType::Generate => generating,
        RunnerType::Encode => encoding,
        RunnerType::Image => drawing,
    };
    let phases = phases(&mut *runner, assignment, load)?;
    // Weights come from memory, so a product that beat a probe shows that the machine can do more.
    for entry in phases.iter().flat_map(|phase| &phase.entries) {
        if let (Operation::Product { .. } | Operation::Experts, Some(work)) = (entry.operation, entry.work()) {
            peaks.raise(work, entry.time);
        }
    }
    Ok(Report {
        kernels: isa.name(),
        threads,
        peak_bytes_a_second: peaks.bytes,
        peak_multiply_adds_a_second: Arithmetic::ALL.map(|it| (it.name(), peaks.multiply_adds(it))).into(),
        phases: phases.into_iter().map(|phase| Timing::of_phase(phase, &peaks)).collect(),
    })
}

/// Makes the largest square image that the budgets allow, in one step.
fn drawing(runner: &mut dyn Runner<Cpu>, assignment: &Assignment, _: Load) -> Result<Vec<Phase>, Failure> {
    let (text, side) = (assignment.budgets.max_input_tokens, assignment.budgets.image_tokens().isqrt());
    let names =
        [format!("encoding {text} tokens"), format!("a step of {} + {text} tokens", side * side), "decoding".into()];
    let time = |(step, name): (Step, String)| {
        runner.state().backend.start_profile();
        runner.run(&step)?;
        Ok(Phase::end(name, runner, 1))
    };
    ImageInput::plain(text, Grid { columns: side, rows: side }).stages(None).zip(names).map(time).collect()
}

/// Runs a step of all the sequences once for each of `decoding_steps`.
fn encoding(runner: &mut dyn Runner<Cpu>, assignment: &Assignment, load: Load) -> Result<Vec<Phase>, Failure> {
    let (length, blocks) = (load.input_tokens, load.input_tokens.div_ceil(BLOCK_SIZE));
    let work = |sequence: usize| Work {
        sequence: sequence as u64,
        open: Some(random_prompt(assignment, length)),
        new_blocks: ((sequence * blocks) as u32..).take(blocks).collect(),
        count: length,
        ..Work::default()
    };
    let step = Step { reset: true, work: (0..load.sequences).map(work).collect(), ..Step::default() };
    runner.state().backend.start_profile();
    (0..load.decoding_steps).try_for_each(|_| runner.run(&step).map(drop))?;
    let name = format!("a step of {} x {length} tokens", load.sequences);
    Ok(vec![Phase::end(name, runner, load.decoding_steps)])
}

fn generating(runner: &mut dyn Runner<Cpu>, assignment: &Assignment, load: Load) -> Result<Vec<Phase>, Failure> {
    runner.state().backend.start_profile();
    for sequence in 0..load.sequences {
        compute_prompt(runner, assignment, load, sequence)?;
    }
    let name = format!("a prompt of {} tokens", load.input_tokens);
    let prompt = Phase::end(name, runner, load.sequences);

    runner.state().backend.start_profile();
    for start in (load.input_tokens..).take(load.decoding_steps) {
        let work = |sequence| {
            Work { sequence, start, count: 1, sample: true, ..Work::default() }.with_side_pools(assignment.side_pools())
        };
        runner.run(&Step { work: (0..load.sequences as u64).map(work).collect(), ..Step::default() })?;
    }
    let name = format!("a decoding step at batch size {}", load.sequences);
    Ok(vec![prompt, Phase::end(name, runner, load.decoding_steps)])
}

fn random_prompt(assignment: &Assignment, length: usize) -> NewSequence {
    let tokens = (0..length).map(|_| rand::random_range(0..assignment.config.vocab_size as u32)).collect();
    RunnerType::of(assignment).plain_sequence(tokens)
}

fn compute_prompt(
    runner: &mut dyn Runner<Cpu>,
    assignment: &Assignment,
    load: Load,
    sequence: usize,
) -> Result<(), Failure> {
    let (length, chunk) = (load.input_tokens, assignment.budgets.max_batch_prefill_tokens);
    let blocks = load.total_tokens().div_ceil(BLOCK_SIZE);
    for start in (0..length).step_by(chunk) {
        let count = chunk.min(length - start);
        let sample = start + count == length;
        let mut work = Work { sequence: sequence as u64, start, count, sample, ..Work::default() };
        if start == 0 {
            work.open = Some(random_prompt(assignment, length));
            work.new_blocks = ((sequence * blocks) as u32..).take(blocks).collect();
        }
        runner.run(&Step { work: vec![work.with_side_pools(assignment.side_pools())], ..Step::default() })?;
    }
    Ok(())
}
