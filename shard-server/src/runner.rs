//! Turns the protocol's steps into a back end's batches, and its choices into results.

use std::{
    collections::{HashMap, VecDeque},
    time::Duration,
};

use shardfleet_backend::{
    BLOCK_SIZE, Backend, Batch, Choice, Limits, Logprobs, Masks, Pick, SamplingRules, Slot, Span,
};
use shardfleet_checkpoint::Slice;
use shardfleet_grammar::Grammars;
use shardfleet_proto::shard::{self as wire, LogprobKind, ScoredToken, SequenceResult, Step, Work};

pub use crate::graph::limits;
use crate::{
    Assignment, Failure,
    constraints::Constraints,
    drafts::{MAX_DRAFT, Speculation},
    graph::{Model, attention_shape},
};

/// What is needed to check a sequence's work. Its tokens are on the device.
struct Sequence {
    slot: Slot,
    length: usize,
    /// How many more tokens its last draft may have given.
    undecided: usize,
    prompt_length: usize,
    blocks: usize,
}

/// What one sequence is owed of a step's choices. The sequence itself may be released before they are collected.
struct Share {
    sequence: u64,
    scores: usize,
    samples: usize,
    /// The guesses at all but the last of those samples, and how many of them may be accepted.
    draft: [u32; MAX_DRAFT],
    usable: usize,
}

/// A model on a device, before the group has agreed on the size of its KV pool.
pub struct Loaded<B: Backend> {
    pub backend: B,
    graph: Model<B>,
    slice: Slice,
    limits: Limits,
}

impl<B: Backend> Loaded<B> {
    pub fn new(mut backend: B, assignment: &Assignment) -> Result<Self, Failure> {
        let (slice, limits) = (Slice::of(&assignment.config, assignment.rank, assignment.size)?, limits(assignment)?);
        Ok(Self { graph: Model::load(&mut backend, assignment, &slice, &limits)?, backend, slice, limits })
    }

    pub fn with_pool(mut self, assignment: &Assignment, blocks: usize) -> Result<Runner<B>, Failure> {
        Ok(Runner {
            kv: self.backend.kv_pool(attention_shape(assignment, &self.slice, blocks))?,
            // At half load a hash map reuses its deleted entries instead of growing.
            sequences: HashMap::with_capacity(2 * self.limits.sequences),
            free_slots: (0..self.limits.sequences).rev().map(Slot).collect(),
            batch: Batch::with_limits(&self.limits),
            constraints: Constraints::default(),
            speculation: None,
            masks: Masks::with_limits(&self.limits),
            shares: VecDeque::with_capacity(2 * self.limits.sequences),
            vocab_size: assignment.config.vocab_size,
            is_leader: assignment.rank == 0,
            blocks,
            model: self,
        })
    }
}

pub struct Runner<B: Backend> {
    model: Loaded<B>,
    kv: B::KvPool,
    blocks: usize,
    vocab_size: usize,
    /// Whether this is the rank whose results the router reads.
    is_leader: bool,
    sequences: HashMap<u64, Sequence>,
    free_slots: Vec<Slot>,
    batch: Batch,
    constraints: Constraints,
    speculation: Option<Speculation>,
    masks: Masks,
    /// One for each work item of a decoder's steps that are not yet collected.
    shares: VecDeque<Share>,
}

/// A step that breaks the protocol is a router's bug, and the ranks may no longer agree: the shard ends.
fn require(holds: bool, rule: &str) -> Result<(), Failure> {
    if holds { Ok(()) } else { Err(Failure::other(format_args!("the router sent a step that breaks a rule: {rule}"))) }
}

impl<B: Backend> Runner<B> {
    pub fn backend(&mut self) -> &mut B {
        &mut self.model.backend
    }

    pub fn open_sequences(&self) -> usize {
        self.sequences.len()
    }

    /// Makes this the rank that enforces grammars.
    pub fn constrain_with(&mut self, grammars: Option<Grammars>) {
        self.constraints = Constraints::new(grammars);
    }

    /// Makes this the rank that offers drafts.
    pub(crate) fn speculate(&mut self, speculation: Speculation) {
        self.speculation = Some(speculation);
    }

    /// Whether it is time to collect, instead of waiting for a step to queue behind the running one.
    pub fn is_idle(&mut self) -> Result<bool, Failure> {
        Ok(self.model.backend.is_idle()?)
    }

    /// Runs `step` with no other in flight.
    pub fn run(&mut self, step: &Step) -> Result<Vec<SequenceResult>, Failure> {
        self.begin(step)?;
        self.finish()?;
        self.collect(step)
    }

    /// Queues the forward pass of `step`. This allocates only to copy a new sequence's bias and end tokens.
    pub fn begin(&mut self, step: &Step) -> Result<(), Failure> {
        if step.reset {
            self.free_slots.extend(self.sequences.drain().map(|(_, sequence)| sequence.slot));
        }
        let released = step.release.iter().filter_map(|id| self.sequences.remove(id));
        self.free_slots.extend(released.map(|sequence| sequence.slot));

        self.constraints.retain(|id| self.sequences.contains_key(&id));
        if let Some(speculation) = &mut self.speculation {
            speculation.drafter.retain(&|id| self.sequences.contains_key(&id));
        }

        self.batch.spans.clear();
        self.batch.picks.clear();
        self.batch.patience = deadline(step).unwrap_or(Duration::MAX);
        let mut outputs = 0;
        for work in &step.work {
            if let Some(open) = &work.open {
                self.open(work.sequence, open)?;
            }
            outputs += self.add(work, outputs)?;
        }
        require(self.batch.rows() <= self.model.limits.step_tokens, "a step keeps within its token budget")?;
        if !step.work.is_empty() {
            self.model.graph.begin(&mut self.model.backend, &mut self.kv, &self.batch)?;
        }
        Ok(())
    }

    /// Queues the sampling of the step last begun. The step before it must have been collected.
    pub fn finish(&mut self) -> Result<(), Failure> {
        self.masks.clear();
        let mut pick = 0;
        for share in &mut self.shares {
            if share.samples > 0 {
                let draft = &share.draft[..share.usable];
                share.usable = self.constraints.mask(share.sequence, pick + share.scores, draft, &mut self.masks);
            }
            pick += share.scores + share.samples;
        }
        if !self.batch.spans.is_empty() {
            self.model.graph.finish(&mut self.model.backend, &self.batch, &self.masks)?;
        }
        Ok(())
    }

    /// Waits for `step`, the oldest not yet collected.
    pub fn collect(&mut self, step: &Step) -> Result<Vec<SequenceResult>, Failure> {
        if self.model.limits.emitted_width > 0 { self.collect_rows(step) } else { self.collect_choices(step) }
    }

    fn collect_rows(&mut self, step: &Step) -> Result<Vec<SequenceResult>, Failure> {
        if step.work.is_empty() {
            return Ok(Vec::new());
        }
        self.model.backend.collect()?;
        let rows = if self.is_leader { self.model.backend.emitted() } else { &[] };
        let result = |(work, row): (&Work, &[f32])| SequenceResult {
            sequence: work.sequence,
            row: row.to_vec(),
            ..SequenceResult::default()
        };
        Ok(step.work.iter().zip(rows.chunks(self.model.limits.emitted_width)).map(result).collect())
    }

    fn collect_choices(&mut self, step: &Step) -> Result<Vec<SequenceResult>, Failure> {
        let mut choices = if step.work.is_empty() { &[] } else { self.model.backend.collect()? };
        let mut results = Vec::new();
        for Share { sequence, scores, samples, draft, usable } in self.shares.drain(..step.work.len()) {
            let Some(own) = choices.split_off(..scores + samples).filter(|own| !own.is_empty()) else { continue };
            let (scored, sampled) = own.split_at(scores);
            let accepted = sampled.iter().zip(&draft[..usable]).take_while(|(choice, guess)| choice.token == **guess);
            let sampled = &sampled[..samples.min(accepted.count() + 1)];
            let offer = self.speculation.as_mut().filter(|_| samples > 0).map(|speculation| {
                sampled.iter().for_each(|choice| speculation.drafter.push(sequence, choice.token));
                speculation.offer(sequence, step.work.len())
            });
            results.push(SequenceResult {
                sequence,
                prompt_scores: scored.iter().map(scored_token).collect(),
                tokens: sampled.iter().map(scored_token).collect(),
                error: self.constraints.advance(sequence, sampled).err().unwrap_or_default(),
                offer: offer.unwrap_or_default(),
                row: Vec::new(),
            });
        }
        Ok(results)
    }

    fn open(&mut self, id: u64, open: &wire::Open) -> Result<(), Failure> {
        let (length, prompt_length) = (open.tokens.len(), open.prompt_length as usize);
        let rules = open.rules.as_ref().map(sampling_rules).unwrap_or_default();
        let mut tokens = open.tokens.iter().chain(&rules.end_tokens).chain(rules.logit_bias.iter().map(|bias| &bias.0));
        require(tokens.all(|&token| (token as usize) < self.vocab_size), "tokens are in the vocabulary")?;
        require((1..=length).contains(&prompt_length), "a sequence starts with its prompt")?;
        require(length <= self.model.limits.sequence_tokens, "a sequence fits max_total_tokens")?;
        require(!self.sequences.contains_key(&id), "a sequence opens once")?;
        let Some(slot) = self.free_slots.pop() else { return require(false, "at most max_sequences are open") };
        self.model.backend.open(slot, &open.tokens, prompt_length, rules);
        self.constraints.open(id, open);
        if let Some(speculation) = &mut self.speculation {
            speculation.drafter.open(id, &open.tokens);
        }
        self.sequences.insert(id, Sequence { slot, length, undecided: 0, prompt_length, blocks: 0 });
        Ok(())
    }

    /// Adds `work` to the batch, whose earlier spans have `first_output` outputs. Returns how many this one has.
    fn add(&mut self, work: &Work, first_output: usize) -> Result<usize, Failure> {
        let Some(sequence) = self.sequences.get_mut(&work.sequence) else {
            return require(false, "work is for an open sequence").map(|()| 0);
        };
        let (slot, start, count) = (sequence.slot, work.start as usize, work.count as usize);
        let (end, drafted) = (start + count, work.draft.len());
        sequence.length = end.clamp(sequence.length, sequence.length + sequence.undecided);
        sequence.blocks += work.new_blocks.len();
        require(count > 0 && end <= sequence.length, "work computes known tokens")?;
        require(end + drafted <= sequence.blocks * BLOCK_SIZE, "blocks cover the work")?;
        require(work.new_blocks.iter().all(|&block| (block as usize) < self.blocks), "blocks are in the pool")?;
        let has_room = end == sequence.length && end + drafted < self.model.limits.sequence_tokens;
        require(!work.sample || has_room, "a sample extends its sequence, within max_total_tokens")?;
        require(
            drafted <= if work.sample && work.open.is_none() { MAX_DRAFT } else { 0 },
            "a short draft extends a stream",
        )?;
        require(work.draft.iter().all(|&token| (token as usize) < self.vocab_size), "tokens are in the vocabulary")?;
        self.model.backend.add_blocks(slot, &work.new_blocks);
        if self.model.limits.emitted_width > 0 {
            let is_whole = start == 0 && end == sequence.length && !work.sample && !work.score;
            require(is_whole, "an encoder computes a whole sequence, and neither samples nor scores")?;
            let second_segment = work.open.as_ref().and_then(|open| open.second_segment).map(|at| at as usize);
            self.batch.spans.push(Span { slot, start, count, outputs: count, second_segment });
            return Ok(count);
        }
        let mut draft = [0; MAX_DRAFT];
        if drafted > 0 {
            self.model.backend.guess(slot, end, &work.draft);
            draft[..drafted].copy_from_slice(&work.draft);
        }
        (sequence.length, sequence.undecided) = (sequence.length + usize::from(work.sample), drafted);

        let samples = usize::from(work.sample) + drafted;
        let outputs = if work.score { count + drafted } else { samples };
        self.batch.spans.push(Span { slot, start, count: count + drafted, outputs, second_segment: None });
        let scores = scored(work, sequence.prompt_length);
        self.shares.push_back(Share { sequence: work.sequence, scores: scores.len(), samples, draft, usable: drafted });
        let positions = scores.chain(end..end + samples);
        // The row at one position predicts the token at the next.
        let row_for = |position: usize| first_output + (position - 1) - (end + drafted - outputs);
        self.batch.picks.extend(positions.map(|position| Pick { row: row_for(position), slot, position }));
        Ok(outputs)
    }
}

pub(crate) fn deadline(step: &Step) -> Option<Duration> {
    (step.deadline_ms > 0).then(|| Duration::from_millis(step.deadline_ms.into()))
}

/// The positions of the prompt tokens that `work` scores.
fn scored(work: &Work, prompt_length: usize) -> std::ops::Range<usize> {
    let first = work.start as usize + 1;
    if work.score { first..prompt_length.min(first + work.count as usize) } else { 0..0 }
}

fn sampling_rules(rules: &wire::SamplingRules) -> SamplingRules {
    SamplingRules {
        logit_bias: rules.logit_bias.iter().map(|(&token, &bias)| (token, bias)).collect(),
        repetition_penalty: rules.repetition_penalty,
        frequency_penalty: rules.frequency_penalty,
        frequency_by_share: rules.frequency_by_share,
        presence_penalty: rules.presence_penalty,
        min_tokens: rules.min_tokens as usize,
        end_tokens: rules.end_tokens.clone(),
        temperature: rules.temperature,
        top_k: rules.top_k as usize,
        top_p: rules.top_p,
        min_p: rules.min_p,
        typical_p: rules.typical_p,
        seed: rules.seed,
        logprobs: match rules.logprobs() {
            LogprobKind::None => Logprobs::None,
            LogprobKind::Raw => Logprobs::Raw,
            LogprobKind::Processed => Logprobs::Processed,
        },
        alternatives: rules.alternatives as usize,
    }
}

fn scored_token(choice: &Choice) -> ScoredToken {
    let alternatives = choice.alternatives().iter().map(|&(id, logprob)| wire::Alternative { id, logprob });
    ScoredToken { id: choice.token, logprob: choice.logprob, alternatives: alternatives.collect() }
}
