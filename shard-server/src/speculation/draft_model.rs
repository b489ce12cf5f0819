//! Guesses with a small model, which has a back end and a KV pool of its own on rank 0's device.
//!
//! It samples by each sequence's own rules and seed. So both models see the same noise, and agree at any temperature
//! about as far as their logits do. It reads a sequence only once guessing is worth that, so under load it is idle.

use std::{
    collections::{HashMap, VecDeque},
    time::{Duration, Instant},
};

use shardfleet_backend::{
    BLOCK_SIZE, Backend, Batch, BlockTable, Limits, Logprobs, Masks, Pick, SamplingRules, ScoredToken, Slot, Span,
};
use shardfleet_checkpoint::Task;

use super::{
    Drafter, RunHead,
    odds::{Calibration, HitRate, Stake},
};
use crate::{Assignment, Failure, loader::CheckpointBuilder, models::Decoder};

struct Sequence {
    tokens: Vec<u32>,
    prompt_length: usize,
    rules: SamplingRules,
    /// How many tokens have come since it was opened.
    pushed: usize,
    /// Those of the last draft that are not yet checked, each with its log-probability.
    guesses: VecDeque<(u32, f32)>,
    hit_rate: HitRate,
    on_device: Option<OnDevice>,
}

struct OnDevice {
    slot: Slot,
    blocks: Vec<u32>,
    /// How many of the tokens there are the sequence's own, and not wrong guesses.
    known: usize,
    /// How many have keys and values.
    computed: usize,
}

/// A sequence that is being guessed for.
struct Draft {
    /// Its place among those that were asked for.
    index: usize,
    sequence: u64,
    stake: Stake,
}

pub struct DraftModel<B: Backend> {
    /// It drops first, as in a runner.
    backend: B,
    model: Decoder<B>,
    kv: Vec<B::KvPool>,
    limits: Limits,
    batch: Batch,
    masks: Masks,
    /// Either model may have spare rows beyond their common vocabulary.
    vocab_size: u32,
    sequences: HashMap<u64, Sequence>,
    free_slots: Vec<Slot>,
    free_blocks: Vec<u32>,
    calibration: Calibration,
    /// The time of one of its steps, as a share of one of the model that it drafts for.
    pub step_cost: f64,
}

impl<B: Backend> DraftModel<B> {
    /// `assignment` is the draft model's, and `vocab_size` that of the model that it drafts for.
    pub fn load(mut backend: B, assignment: &Assignment, vocab_size: usize) -> Result<Self, Failure> {
        let (config, slice, limits) = (&assignment.config, assignment.slice()?, assignment.limits()?);
        let Task::Generate(spec) = &config.task else { return Err(Failure::other("a draft model must generate text")) };
        let (picks, blocks) = (backend.max_picks(), assignment.budgets.max_batch_total_tokens / BLOCK_SIZE);
        let model =
            CheckpointBuilder::run(&mut backend, assignment, picks, |it| Decoder::build(it, config, spec, &slice))?;
        let pools =
            model.stack.kv_groups.iter().map(|group| backend.kv_pool(group.shape(blocks, limits.sequence_tokens)));
        Ok(Self {
            kv: pools.collect::<Result<_, _>>()?,
            batch: Batch::with_limits(&limits),
            masks: Masks::with_limits(&limits),
            vocab_size: vocab_size.min(config.vocab_size) as u32,
            sequences: HashMap::new(),
            free_slots: (0..limits.sequences).rev().map(Slot).collect(),
            free_blocks: (0..blocks as u32).rev().collect(),
            calibration: Calibration::default(),
            step_cost: 0.0,
            backend,
            model,
            limits,
        })
    }

    /// Runs a long step, and one of each of `batch_sizes` twice, which records its graph. Gives the time of one row.
    pub fn rehearse(&mut self, batch_sizes: &[usize]) -> Result<Duration, Failure> {
        let longest = self.limits.step_tokens.min(self.limits.sequence_tokens - 1);
        let decoding = batch_sizes.iter().rev().flat_map(|&size| [(size, 1); 2]);
        let mut best = Duration::MAX;
        for (sequences, count) in [(1, longest)].into_iter().chain(decoding).chain([(1, 1); 4]) {
            for slot in (0..sequences).map(Slot) {
                self.backend.open(slot, &vec![0; count], count, SamplingRules::default());
                // The results are of no use, so they may share a block.
                self.backend.add_blocks(slot, BlockTable::Full, &vec![0; count.div_ceil(BLOCK_SIZE)]);
                add_span(&mut self.batch, slot, 0..count, true);
            }
            let started = Instant::now();
            self.step()?;
            best = best.min(started.elapsed());
        }
        Ok(best)
    }

    /// Runs the batch, and empties it.
    fn step(&mut self) -> Result<Vec<ScoredToken>, Failure> {
        self.model.begin(&mut self.backend, &mut self.kv, &self.batch, &[])?;
        self.model.finish(&mut self.backend, &mut self.kv, &self.batch, &self.masks)?;
        self.batch.spans.clear();
        self.batch.picks.clear();
        Ok(self.backend.collect()?.to_vec())
    }

    /// Adds up to `room` rows of what it has not yet read of a sequence, if there is a place for that and for `most`
    /// guesses. Says whether they reach its end, and so give a guess.
    fn catch_up(&mut self, id: u64, most: usize, room: usize) -> bool {
        let Sequence { tokens, prompt_length, rules, guesses, on_device, .. } =
            self.sequences.get_mut(&id).expect("it is open");
        let (length, held) = (tokens.len(), on_device.as_ref().map_or(0, |it| it.blocks.len()));
        let wanted = (length + most).div_ceil(BLOCK_SIZE).saturating_sub(held);
        let has_place = wanted <= self.free_blocks.len() && (on_device.is_some() || !self.free_slots.is_empty());
        if room == 0 || !has_place || length + most > self.limits.sequence_tokens {
            return false;
        }
        let OnDevice { slot, blocks, known, computed } = on_device.get_or_insert_with(|| {
            let slot = self.free_slots.pop().expect("there is one");
            self.backend.open(slot, tokens, *prompt_length, rules.clone());
            OnDevice { slot, blocks: Vec::new(), known: length, computed: 0 }
        });
        blocks.extend(self.free_blocks.drain(self.free_blocks.len() - wanted..));
        self.backend.add_blocks(*slot, BlockTable::Full, &blocks[held..]);
        if *known < length {
            self.backend.guess(*slot, *known, &tokens[*known..]);
        }
        // The last token is computed again if it must be, for its logits.
        let start = (*computed).min(*known).min(length - 1);
        (*known, *computed) = (length, length.min(start + room));
        guesses.clear();
        add_span(&mut self.batch, *slot, start..*computed, *computed == length);
        *computed == length
    }

    fn close(&mut self, is_closing: impl Fn(u64) -> bool) {
        for OnDevice { slot, blocks, .. } in
            self.sequences.extract_if(|&id, _| is_closing(id)).filter_map(|it| it.1.on_device)
        {
            self.free_slots.push(slot);
            self.free_blocks.extend(blocks);
        }
    }
}

fn add_span(batch: &mut Batch, slot: Slot, positions: std::ops::Range<usize>, samples: bool) {
    batch.spans.push(Span::new(slot, positions.start, positions.len(), samples.into()));
    batch.picks.extend(samples.then_some(Pick { row: batch.picks.len(), slot, position: positions.end }));
}

impl<B: Backend> Drafter for DraftModel<B> {
    fn open(&mut self, sequence: u64, tokens: &[u32], prompt_length: usize, rules: &SamplingRules) {
        let mut rules = SamplingRules { logprobs: Logprobs::Raw, alternatives: 0, ..rules.clone() };
        rules.logit_bias.retain(|&(token, _)| token < self.vocab_size);
        rules.end_tokens.retain(|&token| token < self.vocab_size);
        // A token that it has no row for only makes its guesses worse.
        let tokens = tokens.iter().map(|&token| token.min(self.vocab_size - 1)).collect();
        let (guesses, hit_rate) = Default::default();
        self.close(|id| id == sequence);
        self.sequences
            .insert(sequence, Sequence { tokens, prompt_length, rules, pushed: 0, guesses, hit_rate, on_device: None });
    }

    fn retain(&mut self, is_open: &dyn Fn(u64) -> bool) {
        self.close(|id| !is_open(id));
    }

    fn push(&mut self, sequence: u64, token: u32) {
        let Some(sequence) = self.sequences.get_mut(&sequence) else { return };
        let was_right = sequence.guesses.pop_front().map(|(guess, logprob)| {
            self.calibration.learn(logprob, guess == token);
            guess == token
        });
        match (was_right, &mut sequence.on_device) {
            (Some(true), Some(on_device)) => on_device.known += 1,
            _ => sequence.guesses.clear(),
        }
        sequence.hit_rate.learn(was_right);
        sequence.tokens.push(token.min(self.vocab_size - 1));
        sequence.pushed += 1;
    }

    fn propose(
        &mut self,
        sequences: &[u64],
        most: usize,
        price: f64,
        _: RunHead<'_>,
    ) -> Result<Vec<Vec<u32>>, Failure> {
        let (mut offers, mut drafts) = (vec![Vec::new(); sequences.len()], Vec::new());
        for (index, &sequence) in sequences.iter().enumerate() {
            // A first token does not wait for the prompt to be read.
            let Some(own) = self.sequences.get(&sequence).filter(|it| it.pushed > 1) else { continue };
            let (stake, room) =
                (Stake::new(own.hit_rate, price, self.step_cost), self.limits.step_tokens - self.batch.rows());
            if stake.is_worth_starting() && self.catch_up(sequence, most, room) {
                drafts.push(Draft { index, sequence, stake });
            }
        }
        while !self.batch.spans.is_empty() {
            let mut choices = self.step()?.into_iter();
            drafts.retain_mut(|Draft { index, sequence, stake }| {
                let ScoredToken { token, logprob, .. } = choices.next().expect("each draft has a pick");
                let Sequence { guesses, on_device, .. } = self.sequences.get_mut(sequence).expect("it is open");
                guesses.push_back((token, logprob));
                let is_offered = token < self.vocab_size && stake.add(self.calibration.chance(logprob));
                offers[*index].extend(is_offered.then_some(token));
                let goes_on = is_offered && guesses.len() < most && stake.is_worth_extending();
                if let Some(OnDevice { slot, computed, .. }) = on_device.as_mut().filter(|_| goes_on) {
                    add_span(&mut self.batch, *slot, *computed..*computed + 1, true);
                    *computed += 1;
                }
                goes_on
            });
        }
        Ok(offers)
    }
}
