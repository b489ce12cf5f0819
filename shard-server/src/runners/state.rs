//! What every runner keeps: its device, its KV pools, the open sequences, and the batch that a step becomes.

use std::{collections::HashMap, time::Duration};

use shardfleet_backend::{
    AttentionShape, BLOCK_SIZE, Batch, BlockTable, Limits, PagedAttention, SamplingRules, Slot, Stepping,
};

use super::step::{NewSequence, Placeholder, Step, Work};
use crate::{Assignment, Failure, assignment::SidePools, models::KvGroup};

/// What is needed to check a sequence's work. Its tokens are on the device.
pub struct Sequence {
    pub slot: Slot,
    pub length: usize,
    /// How many more tokens its last draft may have given.
    pub undecided: usize,
    pub prompt_length: usize,
    /// The slot of its adapter.
    pub adapter: Option<usize>,
    pub placeholders: Vec<Placeholder>,
    pub blocks: usize,
    window_blocks: usize,
}

pub struct RunnerState<B: PagedAttention> {
    pub backend: B,
    pub(super) limits: Limits,
    /// Empty until the group has agreed on their size.
    pub(super) kv: Vec<B::KvPool>,
    pub(super) batch: Batch,
    kv_shapes: Vec<AttentionShape>,
    blocks: usize,
    side_pools: SidePools,
    sequences: HashMap<u64, Sequence>,
    free_slots: Vec<Slot>,
}

/// A step that breaks the protocol is a router's bug, and the ranks may no longer agree: the shard ends.
pub fn broken(rule: &str) -> Failure {
    Failure::other(format_args!("the router sent a step that breaks a rule: {rule}"))
}

pub fn require(holds: bool, rule: &str) -> Result<(), Failure> {
    if holds { Ok(()) } else { Err(broken(rule)) }
}

impl<B: PagedAttention + Stepping> RunnerState<B> {
    pub(super) fn new(backend: B, assignment: &Assignment, kv_groups: &[KvGroup]) -> Result<Self, Failure> {
        let (limits, side_pools) = (assignment.limits()?, assignment.side_pools());
        let blocks =
            |group: &KvGroup| if group.options.table == BlockTable::Window { side_pools.window_blocks } else { 0 };
        Ok(Self {
            kv: Vec::new(),
            kv_shapes: kv_groups.iter().map(|group| group.shape(blocks(group), limits.sequence_tokens)).collect(),
            blocks: 0,
            side_pools,
            // At half load a hash map reuses its deleted entries instead of growing.
            sequences: HashMap::with_capacity(2 * limits.sequences),
            free_slots: (0..limits.sequences).rev().map(Slot).collect(),
            batch: Batch::with_limits(&limits),
            backend,
            limits,
        })
    }

    /// The KV pools whose size the group agrees on, each with no blocks. The window pools' follows from the budgets.
    pub fn kv_shapes(&self) -> Vec<AttentionShape> {
        self.kv_shapes.iter().filter(|shape| shape.options.table == BlockTable::Full).cloned().collect()
    }

    /// Makes the KV pools, before the first step.
    pub fn allocate_kv(&mut self, blocks: usize) -> Result<(), Failure> {
        let sized = |shape: &AttentionShape| match shape.options.table {
            BlockTable::Full => AttentionShape { blocks, ..shape.clone() },
            BlockTable::Window => shape.clone(),
        };
        let pools = self.kv_shapes.iter().map(|shape| self.backend.kv_pool(sized(shape)));
        (self.kv, self.blocks) = (pools.collect::<Result<_, _>>()?, blocks);
        Ok(())
    }

    /// Has `resize` give each of those pools another number of blocks. What they hold is lost.
    pub fn resize_kv(
        &mut self,
        blocks: usize,
        resize: impl Fn(&mut B, &mut B::KvPool, usize) -> shardfleet_backend::Result<()>,
    ) -> Result<(), Failure> {
        let mut full =
            self.kv.iter_mut().zip(&self.kv_shapes).filter(|(_, shape)| shape.options.table == BlockTable::Full);
        full.try_for_each(|(pool, _)| resize(&mut self.backend, pool, blocks))?;
        self.blocks = blocks;
        Ok(())
    }

    pub fn open_sequences(&self) -> usize {
        self.sequences.len()
    }

    /// One that has been extended.
    pub(super) fn sequence(&self, sequence: u64) -> &Sequence {
        &self.sequences[&sequence]
    }

    /// The same, with the batch.
    pub(super) fn sequence_and_batch(&mut self, sequence: u64) -> (&Sequence, &mut Batch) {
        (&self.sequences[&sequence], &mut self.batch)
    }

    pub(super) fn is_open(&self, sequence: u64) -> bool {
        self.sequences.contains_key(&sequence)
    }

    /// Closes the sequences that `step` releases, and starts an empty batch for it.
    pub(super) fn start_batch(&mut self, step: &Step) {
        if step.reset {
            self.free_slots.extend(self.sequences.drain().map(|(_, sequence)| sequence.slot));
        }
        let released = step.release.iter().filter_map(|id| self.sequences.remove(id));
        self.free_slots.extend(released.map(|sequence| sequence.slot));
        self.batch.spans.clear();
        self.batch.states.clear();
        self.batch.adapters.clear();
        self.batch.picks.clear();
        self.batch.embedded.clear();
        self.batch.rotary.clear();
        self.batch.patience = step.deadline.unwrap_or(Duration::MAX);
    }

    pub(super) fn check_batch(&self) -> Result<(), Failure> {
        require(self.batch.rows() <= self.limits.step_tokens, "a step keeps within its token budget")
    }

    pub(super) fn check_tokens<'a>(&self, mut tokens: impl Iterator<Item = &'a u32>) -> Result<(), Failure> {
        let vocab_size = self.limits.vocab_size();
        require(tokens.all(|&token| (token as usize) < vocab_size), "tokens are in the vocabulary")
    }

    pub(super) fn open(&mut self, id: u64, new: &NewSequence, rules: SamplingRules) -> Result<(), Failure> {
        let (length, prompt_length) = (new.tokens.len(), new.prompt_length);
        let biased = rules.logit_bias.iter().map(|bias| &bias.0);
        self.check_tokens(new.tokens.iter().chain(&rules.end_tokens).chain(biased))?;
        require((1..=length).contains(&prompt_length), "a sequence starts with its prompt")?;
        require(length <= self.limits.sequence_tokens, "a sequence fits max_total_tokens")?;
        require(!self.is_open(id), "a sequence opens once")?;
        let slot = self.free_slots.pop().ok_or_else(|| broken("at most max_sequences are open"))?;
        self.backend.open(slot, &new.tokens, prompt_length, rules);
        self.sequences.insert(
            id,
            Sequence {
                slot,
                length,
                undecided: 0,
                prompt_length,
                adapter: None,
                placeholders: Vec::new(),
                blocks: 0,
                window_blocks: 0,
            },
        );
        Ok(())
    }

    /// Gives the sequence of `work` its new blocks, once it is known to have the tokens and the room.
    pub(super) fn extend(&mut self, work: &Work) -> Result<&mut Sequence, Failure> {
        let sequence = self.sequences.get_mut(&work.sequence).ok_or_else(|| broken("work is for an open sequence"))?;
        let end = work.start + work.count;
        sequence.length = end.clamp(sequence.length, sequence.length + sequence.undecided);
        sequence.blocks += work.new_blocks.len();
        require(work.count > 0 && end <= sequence.length, "work computes known tokens")?;
        require(end + work.draft.len() <= sequence.blocks * BLOCK_SIZE, "blocks cover the work")?;
        require(work.new_blocks.iter().all(|&block| (block as usize) < self.blocks), "blocks are in the pool")?;
        self.backend.add_blocks(sequence.slot, BlockTable::Full, &work.new_blocks);
        if let pool @ 1.. = self.side_pools.window_blocks {
            sequence.window_blocks += work.new_window_blocks.len();
            require(end + work.draft.len() <= sequence.window_blocks * BLOCK_SIZE, "window blocks cover the work")?;
            require(
                work.new_window_blocks.iter().all(|&block| (block as usize) < pool),
                "window blocks are in their pool",
            )?;
            self.backend.add_blocks(sequence.slot, BlockTable::Window, &work.new_window_blocks);
        }
        Ok(sequence)
    }

    /// Tells the batch which states the span of `work` reads and writes, if the model has any.
    pub(super) fn add_state(&mut self, work: &Work) -> Result<(), Failure> {
        let slots @ 1.. = self.side_pools.state_slots else { return Ok(()) };
        let (state, saves) = (work.state, work.state.saves.iter().flatten());
        require(state.source.is_some() == (work.start > 0), "only a sequence's first token has no state before it")?;
        require(state.saves[0].is_some_and(|own| own.after == work.count), "work has a state slot")?;
        require(saves.clone().all(|save| (1..=work.count).contains(&save.after)), "a snapshot is within its work")?;
        require(
            saves.map(|save| save.slot).chain(state.source).all(|slot| (slot as usize) < slots),
            "states are in their pool",
        )?;
        self.batch.states.push(state);
        Ok(())
    }
}
