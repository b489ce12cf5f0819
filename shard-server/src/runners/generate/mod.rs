//! Generation: a step scores prompt tokens, samples new ones under their grammars, and checks drafts.

mod constraints;
mod guessing;
mod pictures;

use std::{collections::VecDeque, ops::Range};

use constraints::Constraints;
use guessing::Guessing;
use pictures::Pictures;
use shardfleet_backend::{Backend, Masks, PagedAttention, Pick, Span};
use shardfleet_checkpoint::DecoderSpec;
use shardfleet_grammar::Grammars;

use super::{
    Runner,
    state::{RunnerState, broken, require},
    step::{AdapterUse, NewSequence, Output, Payload, SequenceResult, Step, Work},
};
use crate::{
    Assignment, Failure,
    loader::CheckpointBuilder,
    models::Decoder,
    speculation::{MAX_DRAFT, Speculation},
};

/// What one sequence is owed of a step's choices. The sequence itself may be released before they are collected.
struct PendingResult {
    sequence: u64,
    scores: usize,
    samples: usize,
    /// The guesses at all but the last of those samples, and how many of them may be accepted.
    draft: [u32; MAX_DRAFT],
    usable: usize,
}

/// A sequence that has sampled, with its places in the step's work and in its results.
struct Stream {
    sequence: u64,
    item: usize,
    result: usize,
    sampled: usize,
}

pub struct GenerateRunner<B: PagedAttention> {
    /// It drops first, since freeing a device's memory may wait for its back end's graphs and collectives.
    state: RunnerState<B>,
    model: Decoder<B>,
    pictures: Option<Pictures<B>>,
    /// Whether the step last begun has anything for the device.
    is_queued: bool,
    constraints: Constraints,
    speculation: Option<Speculation>,
    /// Present if the model has a draft head.
    guessing: Option<Guessing>,
    /// Whether warming up is over, so that the head's steps are as rank 0 decides.
    is_guessing: bool,
    /// Whether the head may guess after the step last begun, and so needs its hidden states.
    head_may_follow: bool,
    masks: Masks,
    /// The digest of the adapter in each slot.
    adapters: Vec<String>,
    /// One for each work item of the steps that are not yet collected.
    pending: VecDeque<PendingResult>,
}

impl<B: Backend> GenerateRunner<B> {
    pub fn load(
        mut backend: B,
        assignment: &Assignment,
        spec: &DecoderSpec,
        grammars: Option<Grammars>,
    ) -> Result<Self, Failure> {
        let (config, slice, picks) = (&assignment.config, assignment.slice()?, backend.max_picks());
        let model =
            CheckpointBuilder::run(&mut backend, assignment, picks, |it| Decoder::build(it, config, spec, &slice))?;
        let pictures = config.vision().map(|spec| Pictures::load(&mut backend, assignment, spec)).transpose()?;
        let state = RunnerState::new(backend, assignment, &model.stack.kv_groups)?;
        Ok(Self {
            constraints: Constraints::new(grammars, state.limits.sequences),
            speculation: None,
            guessing: config.draft_head().map(|_| Guessing::new(&state.limits)),
            is_guessing: false,
            head_may_follow: false,
            adapters: vec![String::new(); config.adapter_slots.map_or(0, |slots| slots.count)],
            masks: Masks::with_limits(&state.limits),
            pending: VecDeque::with_capacity(2 * state.limits.sequences),
            state,
            model,
            pictures,
            is_queued: false,
        })
    }

    fn open(&mut self, id: u64, new: &NewSequence) -> Result<(), Failure> {
        let Payload::Generate { rules, grammar } = &new.payload else {
            return Err(broken("a sequence is of the model's task"));
        };
        self.state.open(id, new, rules.clone())?;
        if let Some(grammar) = grammar {
            self.constraints.open(id, grammar, &rules.end_tokens, &new.tokens[new.prompt_length..]);
        }
        if let Some(speculation) = &mut self.speculation {
            speculation.drafter.open(id, &new.tokens, new.prompt_length, rules);
        }
        Ok(())
    }

    /// Has the adapter in its slot from this step on.
    fn place(&mut self, AdapterUse { slot, digest, matrices }: &AdapterUse) -> Result<usize, Failure> {
        let held = self.adapters.get_mut(*slot).ok_or_else(|| broken("an adapter's slot exists"))?;
        if let Some(matrices) = matrices {
            self.state.backend.write_adapter(*slot, matrices)?;
            held.clone_from(digest);
        }
        require(held == digest, "an adapter is staged before it is used").map(|()| *slot)
    }

    /// Adds `work` to the batch, whose earlier spans have so many rows and outputs. Returns how many outputs this has.
    fn add(&mut self, work: &Work, [rows, first_output]: [usize; 2]) -> Result<usize, Failure> {
        let (start, count, drafted) = (work.start, work.count, work.draft.len());
        let (end, longest) = (start + count, self.state.limits.sequence_tokens);
        let adapter = work.adapter.as_ref().map(|adapter| self.place(adapter)).transpose()?;
        let sequence = self.state.extend(work)?;
        sequence.adapter = sequence.adapter.or(adapter);
        if work.open.is_some() {
            require(pictures::are_in_order(&work.placeholders, sequence.prompt_length), "a prompt holds its tiles")?;
            sequence.placeholders.clone_from(&work.placeholders);
        }
        let has_room = end == sequence.length && end + drafted < longest;
        require(!work.sample || has_room, "a sample extends its sequence, within max_total_tokens")?;
        require(
            drafted <= if work.sample && work.open.is_none() { MAX_DRAFT } else { 0 },
            "a short draft extends a stream",
        )?;
        (sequence.length, sequence.undecided) = (sequence.length + usize::from(work.sample), drafted);
        let (slot, adapter, scores) = (sequence.slot, sequence.adapter, scored(work, sequence.prompt_length));

        let mut draft = [0; MAX_DRAFT];
        if drafted > 0 {
            self.state.check_tokens(work.draft.iter())?;
            self.state.backend.guess(slot, end, &work.draft);
            draft[..drafted].copy_from_slice(&work.draft);
        }
        self.state.add_state(work)?;
        let samples = usize::from(work.sample) + drafted;
        let outputs = if work.score || self.guessing.is_some() { count + drafted } else { samples };
        let (span, (sequence, batch)) =
            (Span::new(slot, start, count + drafted, outputs), self.state.sequence_and_batch(work.sequence));
        match &self.pictures {
            Some(pictures) => pictures.add(batch, (span, rows), work, &sequence.placeholders)?,
            None => batch.spans.push(span),
        }
        batch.adapters.resize(batch.spans.len(), adapter);
        let pending = PendingResult { sequence: work.sequence, scores: scores.len(), samples, draft, usable: drafted };
        self.pending.push_back(pending);
        let positions = scores.chain(end..end + samples);
        // The row at one position predicts the token at the next.
        let row_for = |position: usize| first_output + (position - 1) - (end + drafted - outputs);
        self.state.batch.picks.extend(positions.map(|position| Pick { row: row_for(position), slot, position }));
        Ok(outputs)
    }

    /// On the rank that offers drafts, one for each of `streams`. The others run the head for as long as that asks.
    fn drafts(&mut self, step: &Step, streams: &[Stream]) -> Result<Vec<Vec<u32>>, Failure> {
        let Self { state, model, speculation, guessing, is_guessing, .. } = self;
        let (mut head, items) =
            (guessing.as_mut().filter(|_| *is_guessing && Guessing::may_follow(&step.work)), step.work.len());
        head.iter_mut().for_each(|head| head.start(state, &step.work));
        let Some(speculation) = speculation else {
            while let Some(head) = &mut head
                && head.step((state, model), &mut vec![0; items])?.is_some()
            {}
            return Ok(Vec::new());
        };
        let mut run_head = |places: &[usize]| {
            let Some(head) = &mut head else { return Ok(Vec::new()) };
            let (mut sampled, wanted) = (vec![0; items], places.iter().map(|&place| &streams[place]));
            wanted.clone().for_each(|stream| sampled[stream.item] = stream.sampled as u32);
            let guesses = head.step((state, model), &mut sampled)?;
            Ok(wanted.map(|stream| guesses.as_ref()?[stream.item]).collect())
        };
        let sequences: Vec<_> = streams.iter().map(|stream| stream.sequence).collect();
        let offers = speculation.offer(&sequences, items, &mut run_head)?;
        // Asking for none lets the other ranks go on.
        run_head(&[]).map(|_| offers)
    }
}

impl<B: Backend> Runner<B> for GenerateRunner<B> {
    fn state(&mut self) -> &mut RunnerState<B> {
        &mut self.state
    }

    fn speculate(&mut self, speculation: Speculation) {
        self.speculation = Some(speculation);
    }

    fn follow_guesses(&mut self) {
        self.is_guessing = self.guessing.is_some();
    }

    fn may_overlap(&self) -> bool {
        !self.head_may_follow
    }

    fn rehearse_head(&mut self, step: &Step) -> Result<(), Failure> {
        let Some(guessing) = self.guessing.as_mut().filter(|_| Guessing::may_follow(&step.work)) else { return Ok(()) };
        guessing.start(&self.state, &step.work);
        guessing.step((&mut self.state, &mut self.model), &mut vec![1; step.work.len()]).map(drop)
    }

    /// This allocates only for pictures, and to copy a new sequence's bias and end tokens.
    fn begin(&mut self, step: &Step) -> Result<(), Failure> {
        self.state.start_batch(step);
        self.constraints.retain(|id| self.state.is_open(id));
        if let Some(speculation) = &mut self.speculation {
            speculation.drafter.retain(&|id| self.state.is_open(id));
        }
        for encoding in &step.encodings {
            let pictures = self.pictures.as_mut().ok_or_else(|| broken("only a model with a tower takes pictures"))?;
            pictures.encode(&mut self.state.backend, encoding)?;
        }
        let (mut rows, mut outputs) = (0, 0);
        for work in &step.work {
            if let Some(new) = &work.open {
                self.open(work.sequence, new)?;
            }
            outputs += self.add(work, [rows, outputs])?;
            rows += work.count + work.draft.len();
        }
        self.state.check_batch()?;
        if self.state.batch.adapters.iter().all(Option::is_none) {
            self.state.batch.adapters.clear();
        }
        self.is_queued = uses_device(step);
        self.head_may_follow = self.is_guessing && Guessing::may_follow(&step.work);
        if !step.work.is_empty() {
            let embeddings = self.pictures.as_ref().map_or(&[][..], |pictures| &pictures.tower.embeddings);
            self.model.begin(&mut self.state.backend, &mut self.state.kv, &self.state.batch, embeddings)?;
        } else if self.is_queued {
            self.state.backend.begin(&self.state.batch)?;
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<(), Failure> {
        self.masks.clear();
        self.constraints.start_masks();
        let mut pick = 0;
        for pending in &mut self.pending {
            if pending.samples > 0 {
                let draft = &pending.draft[..pending.usable];
                pending.usable = self.constraints.mask(pending.sequence, pick + pending.scores, draft, &mut self.masks);
            }
            pick += pending.scores + pending.samples;
        }
        if self.is_queued {
            self.model.finish(&mut self.state.backend, &mut self.state.kv, &self.state.batch, &self.masks)?;
        }
        Ok(())
    }

    fn collect(&mut self, step: &Step) -> Result<Vec<SequenceResult>, Failure> {
        let mut choices = if uses_device(step) { self.state.backend.collect()? } else { &[] };
        let (mut results, mut streams) = (Vec::new(), Vec::new());
        for (item, pending) in self.pending.drain(..step.work.len()).enumerate() {
            let PendingResult { sequence, scores, samples, draft, usable } = pending;
            let Some(own) = choices.split_off(..scores + samples).filter(|own| !own.is_empty()) else { continue };
            let (scored, sampled) = own.split_at(scores);
            let accepted = sampled.iter().zip(&draft[..usable]).take_while(|(choice, guess)| choice.token == **guess);
            let sampled = &sampled[..samples.min(accepted.count() + 1)];
            if let Some(speculation) = self.speculation.as_mut().filter(|_| samples > 0) {
                sampled.iter().for_each(|choice| speculation.drafter.push(sequence, choice.token));
                streams.push(Stream { sequence, item, result: results.len(), sampled: sampled.len() });
            }
            let followed = self.constraints.advance(sequence, sampled);
            let output = Output::Tokens {
                sampled: sampled.to_vec(),
                prompt_scores: scored.to_vec(),
                draft: Vec::new(),
                host_time: followed.clone().unwrap_or_default(),
                halt: followed.err(),
            };
            results.push(SequenceResult { sequence, output });
        }
        for (stream, offer) in streams.iter().zip(self.drafts(step, &streams)?) {
            if let Output::Tokens { draft, .. } = &mut results[stream.result].output {
                *draft = offer;
            }
        }
        Ok(results)
    }
}

fn uses_device(step: &Step) -> bool {
    !step.work.is_empty() || !step.encodings.is_empty()
}

/// The positions of the prompt tokens that `work` scores.
fn scored(work: &Work, prompt_length: usize) -> Range<usize> {
    let first = work.start + 1;
    if work.score { first..prompt_length.min(first + work.count) } else { 0..0 }
}
