//! The steps that a shard runs before it takes any from a router. Every rank of a group runs the same ones.

use std::time::{Duration, Instant};

use shardfleet_backend::{BLOCK_SIZE, Backend};

use crate::{
    Assignment, Failure,
    assignment::PictureRoom,
    runners::{Encoding, Grid, ImageInput, Output, Runner, RunnerType, Step, StepCost, Tile, Work},
    service::Session,
};

pub struct WarmUp<'a> {
    pub assignment: &'a Assignment,
    pub session: &'a Session,
    /// How long a step may wait for the other ranks.
    pub patience: Duration,
}

/// Attention's multiply-adds can be this much slower than those of a product.
const ATTENTION_SLOWDOWN: f64 = 4.0;
/// In tokens. A larger one takes no other kernels of ours, and far longer.
const REHEARSED_TILE: usize = 64;

impl WarmUp<'_> {
    /// Runs the largest step that the budgets allow, some smaller ones, and a decoding step of each of
    /// `batch_sizes` twice.
    ///
    /// A GPU's libraries load kernels, connect ranks and take memory when they first meet a shape, and a back end
    /// records a graph the second time.
    pub fn rehearse<B: Backend>(
        &self,
        runner: &mut dyn Runner<B>,
        blocks: usize,
        batch_sizes: &[usize],
    ) -> Result<(), Failure> {
        let budgets = &self.assignment.budgets;
        let (sequences, longest) = (budgets.max_batch_size, self.longest());
        let step_of = |rows: usize| {
            let mut spare = rows.saturating_sub(sequences);
            let length = |_| {
                let extra = spare.min(longest - 1);
                spare -= extra;
                1 + extra
            };
            (0..sequences.min(rows)).map(length).collect()
        };
        // NCCL has other algorithms, with other buffers, for other sizes of message.
        let most = budgets.max_batch_prefill_tokens + sequences;
        let sizes = std::iter::successors(Some(most), |&rows| (rows > 1).then(|| rows.div_ceil(8)));
        let decoding = batch_sizes.iter().rev().flat_map(|&size| [vec![1; size], vec![1; size]]);
        // Steps with adapters have graphs of their own.
        let adapted = decoding.clone().filter(|_| self.assignment.config.adapter_slots.is_some()).map(|it| (it, true));
        for (lengths, has_adapter) in sizes.map(step_of).chain(decoding).map(|it| (it, false)).chain(adapted) {
            let mut step = self.step(&lengths, blocks, false);
            step.work[0].adapter = has_adapter.then(Default::default);
            // A library may also block in a call, where only the watchdog can end the wait.
            self.session.begin_step(Some(self.patience));
            runner.run(&step)?;
            runner.rehearse_head(&step)?;
            self.session.end_step(0);
        }
        let Some(spec) = self.assignment.config.vision() else { return Ok(()) };
        let (columns, side) =
            (PictureRoom::of(spec, budgets).tile.min(REHEARSED_TILE), spec.preprocessing.token_pixels);
        let tile = Some(Tile { columns, rows: 1, pixels: vec![0; 3 * columns * side * side].into() });
        let encodings = vec![Encoding { tile, stages: spec.tower.layers, first_row: 0 }];
        runner.run(&Step { encodings, deadline: Some(self.patience), ..Step::default() }).map(drop)
    }

    /// Runs every operation, and times a step of one token and a step of a block of them.
    pub fn measure<B: Backend>(&self, runner: &mut dyn Runner<B>) -> Result<StepCost, Failure> {
        let Assignment { config, budgets, .. } = self.assignment;
        if config.image().is_some() {
            return self.measure_stages(runner);
        }
        let mut time = |count: usize| -> Result<f64, Failure> {
            let (step, started) = (self.step(&[count], 1, true), Instant::now());
            runner.run(&step)?;
            Ok(started.elapsed().as_secs_f64())
        };
        let tokens = BLOCK_SIZE.min(self.longest()).min(budgets.max_batch_prefill_tokens);
        let token_seconds = time(tokens)? / tokens as f64;
        let base_seconds = time(1)?;
        runner.run(&Step { reset: true, ..Step::default() })?;

        let [for_token, for_pair] = config.multiply_adds();
        let attention_seconds = ATTENTION_SLOWDOWN * token_seconds * for_pair as f64 / for_token as f64;
        Ok(StepCost { base: base_seconds, token: token_seconds, attention: attention_seconds })
    }

    /// Makes the largest image that the budgets allow, for the same reason as [`Self::rehearse`].
    pub fn rehearse_image<B: Backend>(&self, runner: &mut dyn Runner<B>) -> Result<(), Failure> {
        let budgets = &self.assignment.budgets;
        let rows = (1..=budgets.image_tokens().isqrt()).rfind(|&it| budgets.image_tokens().is_multiple_of(it));
        let grid = Grid { columns: budgets.image_tokens() / rows.unwrap_or(1), rows: rows.unwrap_or(1) };
        self.draw(runner, ImageInput::plain(budgets.max_input_tokens, grid)).map(drop)
    }

    /// Makes a small image. Each of its stages is to be within the cost, at any size.
    fn measure_stages<B: Backend>(&self, runner: &mut dyn Runner<B>) -> Result<StepCost, Failure> {
        let Assignment { config, budgets, .. } = self.assignment;
        let (text, side) = (budgets.max_input_tokens.min(16), budgets.image_tokens().isqrt().min(2));
        let mut input = ImageInput::plain(text, Grid { columns: side, rows: side });
        // Or the prompt of the image before might spare it the encoding.
        input.clip_tokens.push(0);
        let [encoding, step, decoding] = self.draw(runner, input)?;
        let token = step / (text + side * side) as f64;
        // In each block, a token takes 12 multiply-adds for each square of the width, and a pair 2 for each column.
        let attention = ATTENTION_SLOWDOWN * token / (6 * config.hidden_size) as f64;
        let base = encoding * budgets.max_input_tokens as f64 / text as f64;
        Ok(StepCost { base, token: token.max(decoding / (side * side) as f64), attention })
    }

    /// The seconds that each of its three stages takes.
    fn draw<B: Backend>(&self, runner: &mut dyn Runner<B>, input: ImageInput) -> Result<[f64; 3], Failure> {
        let mut seconds = [0.0; 3];
        for (step, seconds) in input.stages(Some(self.patience)).zip(&mut seconds) {
            let started = Instant::now();
            if let Some(Output::Stage(Err(fault))) = runner.run(&step)?.pop().map(|result| result.output) {
                return Err(Failure::other(format_args!("the trial image failed: {fault}")));
            }
            *seconds = started.elapsed().as_secs_f64();
        }
        runner.run(&Step { reset: true, ..Step::default() })?;
        Ok(seconds)
    }

    /// The seconds of a step of one row, and what one more sampling row adds, as a share of that.
    pub fn row_cost<B: Backend>(&self, runner: &mut dyn Runner<B>) -> Result<(f64, f64), Failure> {
        // Rows cost next to nothing until the arithmetic outlasts reading the weights, and more than this after.
        const LEAST: f64 = 0.005;
        let rows = self.assignment.budgets.max_batch_size.min(BLOCK_SIZE);
        let mut best = [f64::MAX; 2];
        for _ in 0..3 {
            for (best, rows) in best.iter_mut().zip([1, rows]) {
                let (step, started) = (self.step(&vec![1; rows], 1, false), Instant::now());
                runner.run(&step)?;
                *best = best.min(started.elapsed().as_secs_f64());
            }
        }
        runner.run(&Step { reset: true, ..Step::default() })?;
        // A row cannot cost more than a step of its own, whatever a busy machine has measured.
        Ok((best[0], ((best[1] / best[0] - 1.0) / rows.max(2).saturating_sub(1) as f64).clamp(LEAST, 1.0)))
    }

    /// The seconds that a row adds to a step that has many already, or 0 if no step can.
    pub fn full_row_seconds<B: Backend>(&self, runner: &mut dyn Runner<B>) -> Result<f64, Failure> {
        const MANY: usize = 32;
        if self.longest().min(self.assignment.budgets.max_batch_prefill_tokens) < 2 * MANY {
            return Ok(0.0);
        }
        let mut best = [f64::MAX; 2];
        for _ in 0..2 {
            for (best, rows) in best.iter_mut().zip([MANY, 2 * MANY]) {
                let (step, started) = (self.step(&[rows], rows.div_ceil(BLOCK_SIZE), false), Instant::now());
                runner.run(&step)?;
                *best = best.min(started.elapsed().as_secs_f64());
            }
        }
        runner.run(&Step { reset: true, ..Step::default() })?;
        Ok((best[1] - best[0]).max(0.0) / MANY as f64)
    }

    /// The seconds of a step of the model's draft head, if it has one.
    pub fn head_seconds<B: Backend>(&self, runner: &mut dyn Runner<B>) -> Result<Option<f64>, Failure> {
        if self.assignment.config.draft_head().is_none() {
            return Ok(None);
        }
        let mut best = f64::MAX;
        for _ in 0..3 {
            let step = self.step(&[1], 1, false);
            let started = runner.run(&step).map(|_| Instant::now())?;
            runner.rehearse_head(&step)?;
            best = best.min(started.elapsed().as_secs_f64());
        }
        runner.run(&Step { reset: true, ..Step::default() }).map(|_| Some(best))
    }

    fn samples(&self) -> bool {
        RunnerType::of(self.assignment).samples()
    }

    /// The longest prompt that leaves room for what it samples.
    fn longest(&self) -> usize {
        self.assignment.budgets.max_total_tokens - usize::from(self.samples())
    }

    /// Opens and computes prompts of these lengths. Their results are of no use, so they may share the `blocks`.
    fn step(&self, lengths: &[usize], blocks: usize, score: bool) -> Step {
        let (mut ids, sample) = ((0..blocks as u32).cycle(), self.samples());
        let work = lengths.iter().zip(0..).map(|(&count, sequence)| {
            let open = Some(RunnerType::of(self.assignment).plain_sequence(vec![0; count]));
            let new_blocks = ids.by_ref().take(count.div_ceil(BLOCK_SIZE)).collect();
            Work { sequence, open, new_blocks, start: 0, count, sample, score: score && sample, ..Work::default() }
                .with_side_pools(self.assignment.side_pools())
        });
        Step { reset: true, work: work.collect(), deadline: Some(self.patience), ..Step::default() }
    }
}
