//! Making images: each work item is one stage of one image, and has run by the time that `begin` returns.
//!
//! Every rank keeps each open image's latent, and moves it alike, so nothing but the stage comes from the router.

mod trace;

use std::{collections::HashMap, num::NonZero, rc::Rc, thread};

use shardfleet_backend::{Backend, PagedAttention, SamplingRules};
use shardfleet_checkpoint::{ImageSpec, Slice};
use shardfleet_cpu::{Cpu, Isa};

use self::trace::Trace;
use super::{
    Runner,
    state::{RunnerState, broken, require},
    step::{ImageInput, NewSequence, Output, Payload, SequenceResult, Step, Work},
};
use crate::{
    Assignment, Budgets, Failure,
    assignment::Widths,
    loader::PipelineLoader,
    models::flux::{Conditioning, Layout, Pipeline, TextEncoders, noise, sigmas},
};

const NOT_FINITE: &str = "the image has values that are not finite numbers. The weights may be damaged, or may need \
    more range than --dtype float16 has";

/// An open image.
struct Image {
    tokens: Vec<u32>,
    input: ImageInput,
    next_stage: usize,
    conditioning: Option<Rc<Conditioning>>,
    latent: Vec<f32>,
}

/// The tokens of T5 and of CLIP, and the length that the first are padded to.
type Prompt = (Vec<u32>, Vec<u32>, usize);

pub struct ImageRunner<B: PagedAttention> {
    /// It drops first, since freeing a device's memory may wait for its back end's collectives.
    state: RunnerState<B>,
    model: Pipeline<B>,
    host_text_encoders: Option<(Cpu, TextEncoders<Cpu>)>,
    spec: ImageSpec,
    budgets: Budgets,
    is_leader: bool,
    images: HashMap<u64, Image>,
    /// Several images often have one prompt.
    last_prompt: Option<(Prompt, Rc<Conditioning>)>,
    trace: Trace,
    results: Vec<SequenceResult>,
}

impl<B: Backend> ImageRunner<B> {
    pub fn load(mut backend: B, assignment: &Assignment) -> Result<Self, Failure> {
        let (&Assignment { dtype, budgets, text_encoders_on_host: on_host, .. }, slice) =
            (assignment, assignment.slice()?);
        let (layout, is_leader) = (Layout::of(&assignment.config, &slice, &budgets), assignment.rank == 0);
        let mut loader = PipelineLoader::new(&mut backend, &assignment.dir, dtype);
        let model = Pipeline::build(&mut loader, layout, !on_host, B::BAND_VALUES)?;
        Ok(Self {
            state: RunnerState::new(backend, assignment, &[])?,
            model,
            host_text_encoders: (on_host && is_leader).then(|| load_on_host(assignment)).transpose()?,
            spec: layout.spec.clone(),
            budgets,
            is_leader,
            images: HashMap::new(),
            last_prompt: None,
            trace: Trace::from_env(is_leader),
            results: Vec::new(),
        })
    }

    fn open(&mut self, id: u64, new: &NewSequence) -> Result<(), Failure> {
        let Payload::Image(input @ ImageInput { clip_tokens, text_length, grid, steps, .. }) = &new.payload else {
            return Err(broken("a sequence is of the model's task"));
        };
        let (clip, tokens) = (&self.spec.clip, grid.columns.saturating_mul(grid.rows));
        require((new.tokens.len()..=self.budgets.max_input_tokens).contains(text_length), "a prompt fits its length")?;
        require((1..=self.budgets.image_tokens()).contains(&tokens) && *steps > 0, "an image is within the budgets")?;
        require((1..=clip.positions).contains(&clip_tokens.len()), "CLIP has a position for each token")?;
        require(clip_tokens.iter().all(|&it| (it as usize) < clip.shape.vocab_size), "tokens are in the vocabulary")?;
        self.state.open(id, new, SamplingRules::default())?;
        let (tokens, input) = (new.tokens.clone(), input.clone());
        self.images.insert(id, Image { tokens, input, next_stage: 0, conditioning: None, latent: Vec::new() });
        Ok(())
    }

    /// Gives the pixels, if this is the last stage and the rank that decodes.
    fn run_stage(&mut self, work: &Work) -> Result<Result<Vec<u8>, String>, Failure> {
        let mut image = self.images.remove(&work.sequence).ok_or_else(|| broken("work is for an open sequence"))?;
        let ImageInput { grid, steps, guidance, seed, noise_index, .. } = image.input;
        require(work.stage == image.next_stage && work.stage <= steps + 1, "an image's stages come in order")?;
        let mut colours = Vec::new();
        match (&image.conditioning, &mut self.model.vae) {
            (None, _) => {
                image.conditioning = Some(self.condition(&image)?);
                image.latent = noise(seed, noise_index, self.spec.vae.latent_channels, grid);
            }
            (Some(conditioning), _) if work.stage <= steps => {
                let sigmas = &sigmas(self.spec.schedule, steps, grid.tokens())[work.stage - 1..];
                let (backend, latent) = (&mut self.state.backend, (&image.latent[..], grid));
                let velocity = self.model.transformer.velocity(backend, latent, conditioning, [sigmas[0], guidance])?;
                image.latent.iter_mut().zip(velocity).for_each(|(value, it)| *value += (sigmas[1] - sigmas[0]) * it);
                self.trace.write(&image.input, &format!("latent-{}", work.stage), &image.latent);
            }
            (Some(_), Some(vae)) => {
                colours = vae.decode(&mut self.state.backend, &image.latent, grid)?;
                self.trace.write(&image.input, "decoded", &colours);
            }
            (Some(_), None) => {}
        }
        // They would round to black pixels.
        let is_finite = [&image.latent, &colours].iter().all(|it| it.iter().fold(true, |all, it| all & it.is_finite()));
        self.images.insert(work.sequence, Image { next_stage: work.stage + 1, ..image });
        Ok(if is_finite { Ok(colours.into_iter().map(to_byte).collect()) } else { Err(NOT_FINITE.into()) })
    }

    fn condition(&mut self, Image { tokens, input, .. }: &Image) -> Result<Rc<Conditioning>, Failure> {
        let (prompt, length) = ((tokens.clone(), input.clip_tokens.clone(), input.text_length), input.text_length);
        if let Some((_, conditioning)) = self.last_prompt.as_ref().filter(|(last, _)| *last == prompt) {
            return Ok(conditioning.clone());
        }
        let (backend, tokens) = (&mut self.state.backend, [&input.clip_tokens[..], tokens]);
        let encoded = match (&mut self.model.text_encoders, &mut self.host_text_encoders) {
            (Some(encoders), _) => Some(encoders.encode(backend, tokens, length)?),
            (_, Some((cpu, encoders))) => Some(encoders.encode(cpu, tokens, length)?),
            (None, None) => None,
        };
        if let Some(encoded) = &encoded {
            self.trace.write(input, "clip", encoded.pooled.as_deref().unwrap_or_default());
            self.trace.write(input, "t5", &encoded.states);
        }
        let conditioning = Rc::new(self.model.transformer.condition(backend, encoded, length)?);
        Ok(self.last_prompt.insert((prompt, conditioning)).1.clone())
    }
}

/// Whole, on every core that the shard may use.
fn load_on_host(
    Assignment { dir, config, dtype, budgets, .. }: &Assignment,
) -> Result<(Cpu, TextEncoders<Cpu>), Failure> {
    let (whole, threads) = (Slice::of(config, 0, 1)?, thread::available_parallelism().map_or(1, NonZero::get));
    let mut cpu = Cpu::new(Isa::available()[0], threads, 0, Widths::of(config, &whole).of_text_encoders(budgets))?;
    let encoders =
        TextEncoders::build(&mut PipelineLoader::new(&mut cpu, dir, *dtype), Layout::of(config, &whole, budgets))?;
    Ok((cpu, encoders))
}

/// A cast saturates, and cuts off the fraction.
fn to_byte(colour: f32) -> u8 {
    (127.5 * colour + 128.0) as u8
}

impl<B: Backend> Runner<B> for ImageRunner<B> {
    fn state(&mut self) -> &mut RunnerState<B> {
        &mut self.state
    }

    fn begin(&mut self, step: &Step) -> Result<(), Failure> {
        self.state.start_batch(step);
        self.images.retain(|&id, _| self.state.is_open(id));
        require(step.work.len() <= 1, "a step has one image")?;
        let Some(work) = step.work.first() else { return Ok(()) };
        work.open.as_ref().map_or(Ok(()), |new| self.open(work.sequence, new))?;
        self.state.backend.begin(&self.state.batch)?;
        let output = Output::Stage(self.run_stage(work)?);
        self.results.extend(self.is_leader.then_some(SequenceResult { sequence: work.sequence, output }));
        Ok(())
    }

    fn finish(&mut self) -> Result<(), Failure> {
        Ok(())
    }

    fn collect(&mut self, _: &Step) -> Result<Vec<SequenceResult>, Failure> {
        Ok(std::mem::take(&mut self.results))
    }
}
