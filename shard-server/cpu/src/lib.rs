//! The CPU back end: vectorised, threaded kernels whose results depend on neither batch nor thread count.
//!
//! Operations run at once, so a graph is just a call and a step is finished before it is collected.

mod buffer;
mod footprint;
mod images;
mod kernels;
mod layers;
mod memory;
mod pictures;
mod placement;
mod profile;
mod sampler;
mod sequence;
mod shared_memory;
mod spin;

use std::{ops::Range, sync::Mutex};

pub use footprint::CpuFootprint;
pub use kernels::{
    peak::{Arithmetic, Peaks},
    simd::Isa,
};
pub use profile::{Entry, Operation};
use shardfleet_backend::{
    Activation, AdapterLayout, Adapters, BLOCK_SIZE, Batch, BufferKind, Collective, Gate, Graph, HostLinear,
    HostMatrix, Limits, LoadWeights, LowRank, Masks, Norm, Operations, Pooler, Pooling, Result, Sampling,
    SamplingRules, ScoredToken, Slot, Stepping, Tensors, Usage,
};
pub use shared_memory::{BYTES_PER_RANK as SHARED_MEMORY_BYTES, Segment, SharedMemory};

use crate::{
    buffer::{Buffer, padded},
    footprint::{MAX_PICKS, gathered_logits, sampler_count},
    kernels::{
        adapters::AdapterSlots,
        attention::Attention,
        delta_net::DeltaNet,
        experts::{Experts, Mixer},
        full_attention::FullAttention,
        kv_pool::KvPosition,
        linear::{adapted_linear, linear},
        matrix::Matrix,
        norm::add_norm,
        peak::Work,
        pool::Pool,
        rows::{for_each_row, modulate, pool_spans, soft_cap},
        scratch::Scratch,
    },
    memory::{Arena, Region},
    profile::Profile,
    sampler::Sampler,
    sequence::Sequence,
};

/// Some cores, as one rank of a replica.
pub struct Cpu {
    isa: Isa,
    pool: Pool,
    arena: Arena,
    limits: Limits,
    rank: usize,
    peers: Option<SharedMemory>,
    sequences: Vec<Sequence>,
    batch: Batch,
    /// For each block table, where each row of the batch lives. A model may not use the second.
    places: [Vec<KvPosition>; 2],
    /// The row at which each span starts.
    first_rows: Vec<usize>,
    /// For each row of the batch, the row of a table that is being looked up.
    lookups: Vec<usize>,
    scratch: Scratch,
    adapters: AdapterSlots,
    attention: Attention,
    full_attention: FullAttention,
    /// One for each shape of experts.
    mixers: Vec<Mixer>,
    /// On rank 0: a sampler for each thread, and in a group, room for every rank's logits.
    samplers: Vec<Mutex<Sampler>>,
    all_logits: Region<f32>,
    choices: Vec<ScoredToken>,
    emitted: Vec<f32>,
    profile: Option<Profile>,
}

impl Cpu {
    pub fn new(isa: Isa, threads: usize, rank: usize, limits: Limits) -> Result<Self> {
        let (pool, mut arena) = (Pool::new(threads)?, Arena::default());
        let samplers = 0..sampler_count(rank, &limits, pool.threads());
        Ok(Self {
            sequences: (0..limits.sequences).map(|_| Sequence::with_capacity(limits.sequence_tokens)).collect(),
            batch: Batch::with_limits(&limits),
            places: [(); 2].map(|()| Vec::with_capacity(limits.step_tokens)),
            first_rows: Vec::with_capacity(limits.spans()),
            mixers: Vec::new(),
            lookups: Vec::with_capacity(limits.step_tokens),
            scratch: Scratch::default(),
            adapters: AdapterSlots::default(),
            full_attention: FullAttention::default(),
            attention: Attention::new(&mut arena, pool.threads(), limits.spans(), limits.sequence_tokens)?,
            samplers: samplers.map(|_| Mutex::new(Sampler::new(isa, limits.vocab_size()))).collect(),
            all_logits: arena.resident_zeros(gathered_logits(rank, &limits))?,
            choices: Vec::with_capacity(limits.step_tokens),
            emitted: Vec::with_capacity(limits.sequences * limits.emitted_width),
            peers: None,
            profile: None,
            isa,
            pool,
            arena,
            limits,
            rank,
        })
    }

    /// Connects this rank to the others. A group of several must do so before its first step.
    pub fn join(&mut self, peers: SharedMemory) {
        assert!(peers.rank() == self.rank && peers.size() == self.limits.vocab.len());
        self.peers = Some(peers);
    }

    /// Names all that decides the bits of its results, given the model and the division among ranks.
    pub fn arithmetic(&self) -> String {
        /// Goes up whenever a kernel's results change.
        const KERNELS: u32 = 2;
        format!("cpu {} {} {KERNELS}", self.isa.name(), env!("CARGO_PKG_VERSION"))
    }

    /// Measures how fast these threads can read `bytes` of memory, and multiply.
    pub fn measure_peaks(&mut self, bytes: usize) -> Result<Peaks> {
        Peaks::measure(self.isa, &mut self.pool, bytes)
    }

    /// Times the operations of each step from now on.
    pub fn start_profile(&mut self) {
        self.profile = Some(Profile::start());
    }

    pub fn end_profile(&mut self) -> Vec<Entry> {
        self.profile.take().map_or_else(Vec::new, |profile| profile.entries)
    }

    /// Ends an operation. `describe` is called only for a profile.
    fn done(&mut self, describe: impl FnOnce(&Batch) -> (Operation, Option<Work>)) -> Result<()> {
        if let Some(profile) = &mut self.profile {
            let (operation, work) = describe(&self.batch);
            profile.record(operation, work);
        }
        Ok(())
    }

    fn with_room_for_input(&mut self, matrix: Matrix, usage: Usage) -> Result<Matrix> {
        let Limits { step_tokens, widest_input, images, .. } = self.limits;
        self.scratch.reserve(&mut self.arena, &matrix, step_tokens, widest_input)?;
        // An image has more pixels than tokens, and a picture more patches.
        if let (Usage::Product { rows, .. }, true) | (Usage::Unbatched { rows }, _) = (usage, images) {
            self.scratch.reserve(&mut self.arena, &matrix, rows, matrix.inputs())?;
        }
        Ok(matrix)
    }

    /// Embeds the token that is `offset` after each of the batch's.
    fn look_up(&mut self, table: &Matrix, offset: usize, out: &mut Buffer) -> Result<()> {
        let own = &self.limits.vocab[self.rank];
        assert_eq!(table.outputs(), own.len());
        out.set_rows(self.places[0].len());
        let spans = self.batch.spans.iter();
        let tokens = spans.flat_map(|span| {
            let known = &self.sequences[span.slot.0].tokens;
            (span.start..span.start + span.count).map(move |at| known.get(at + offset).unwrap_or(&known[at]))
        });
        self.lookups.clear();
        self.lookups.extend(tokens.map(|&token| token as usize));
        for_each_row(&mut self.pool, out, |row, out| {
            out.fill(0.0);
            if own.contains(&self.lookups[row]) {
                table.add_row(self.lookups[row] - own.start, out);
            }
        });
        self.done(|_| (Operation::Embed, None))
    }

    /// On rank 0, makes the choice of each pick from `logits`, `[rank, pick, stride]`.
    fn choose(&mut self, own_logits: &Buffer, picks: Range<usize>, masks: &Masks) {
        let logits = if self.peers.is_some() { &self.all_logits } else { own_logits.values() };
        let (first, count) = (picks.start, picks.len());
        self.pool.run_each(&mut self.choices[picks], |index, choice, thread| {
            let mut sampler = self.samplers[thread % self.samplers.len()].lock().expect("a panic in a kernel aborts");
            for (rank, part) in self.limits.vocab.iter().enumerate() {
                let row = &logits[(rank * count + index) * own_logits.stride()..];
                sampler.logits()[part.clone()].copy_from_slice(&row[..part.len()]);
            }
            let pick = self.batch.picks[first + index];
            *choice = sampler.choose(&self.sequences[pick.slot.0], pick.position, masks.get(first + index));
        });
    }
}

impl Tensors for Cpu {
    type Matrix = Matrix;
    type Vector = Region<f32>;
    type Buffer = Buffer;
    type Experts = Experts;
    type DeltaNet = DeltaNet;
}

impl LoadWeights for Cpu {
    const TAKES_ROTATED: bool = true;

    fn matrix(&mut self, parts: &[HostLinear<'_>], activation: Activation, usage: Usage) -> Result<Matrix> {
        let matrix = Matrix::stacked(self.isa, &mut self.arena, &mut self.pool, parts, activation)?;
        self.with_room_for_input(matrix, usage)
    }

    fn gated_matrix(&mut self, gate_and_up: [&HostLinear<'_>; 2], gate: Gate, usage: Usage) -> Result<Matrix> {
        let matrix = Matrix::gated(self.isa, &mut self.arena, &mut self.pool, gate_and_up, gate)?;
        self.with_room_for_input(matrix, usage)
    }

    fn vector(&mut self, values: &HostMatrix<'_>) -> Result<Region<f32>> {
        let mut vector = self.arena.zeros(padded(values.columns.len()))?;
        values.read_row(0, &mut vector);
        Ok(vector)
    }
}

impl Adapters for Cpu {
    fn make_adaptable(&mut self, matrix: &mut Matrix, layout: AdapterLayout, slots: usize) -> Result<()> {
        matrix.adaptable = Some(self.adapters.add_matrix(&mut self.arena, layout, slots, self.limits.step_tokens)?);
        Ok(())
    }

    fn write_adapter(&mut self, slot: usize, matrices: &[LowRank]) -> Result<()> {
        self.adapters.write(&mut self.pool, slot, matrices);
        Ok(())
    }
}

impl Operations for Cpu {
    fn buffer(&mut self, rows: usize, width: usize, _: BufferKind) -> Result<Buffer> {
        Buffer::new(&mut self.arena, rows, width)
    }

    fn embed(&mut self, table: &Matrix, out: &mut Buffer) -> Result<()> {
        self.look_up(table, 0, out)
    }

    fn add_positions(&mut self, positions: &Matrix, segments: Option<&Matrix>, out: &mut Buffer) -> Result<()> {
        self.lookups.clear();
        for span in &self.batch.spans {
            let segment = |position| usize::from(span.second_segment.is_some_and(|second| position >= second));
            self.lookups.extend((span.start..span.start + span.count).map(segment));
        }
        for_each_row(&mut self.pool, out, |row, out| {
            if let Some(segments) = segments {
                segments.add_row(self.lookups[row], out);
            }
            positions.add_row(self.places[0][row].position, out);
        });
        self.done(|_| (Operation::Embed, None))
    }

    fn add_norm(
        &mut self,
        residual: &mut Buffer,
        delta: Option<&Buffer>,
        norm: &Norm<Region<f32>>,
        out: &mut Buffer,
    ) -> Result<()> {
        add_norm(self.isa, &mut self.pool, residual, delta, norm, out);
        self.done(|_| (Operation::Norm, None))
    }

    fn linear(&mut self, input: &Buffer, weight: &Matrix, out: &mut Buffer) -> Result<()> {
        let (room, whole) = (&mut self.scratch, (std::slice::from_ref(weight), &[input.rows()][..]));
        match weight.adaptable.and_then(|index| self.adapters.shrink((self.isa, &mut self.pool), index, input)) {
            None => linear(&mut self.pool, room, input, weight, out),
            adapters => adapted_linear((&mut self.pool, room), input, whole, adapters, out),
        }
        self.done(|_| {
            let ([inputs, outputs], work) = weight.work(input.rows());
            (Operation::Product { inputs, outputs }, work)
        })
    }

    fn scale(&mut self, buffer: &mut Buffer, factor: f32) -> Result<()> {
        for_each_row(&mut self.pool, buffer, |_, row| row.iter_mut().for_each(|value| *value *= factor));
        self.done(|_| (Operation::Scale, None))
    }

    fn soft_cap(&mut self, buffer: &mut Buffer, cap: f32) -> Result<()> {
        soft_cap((self.isa, &mut self.pool), buffer, cap);
        self.done(|_| (Operation::Scale, None))
    }

    fn modulate(&mut self, buffer: &mut Buffer, factors: &Buffer, sigmoid: bool) -> Result<()> {
        modulate((self.isa, &mut self.pool), buffer, factors, sigmoid);
        self.done(|_| (Operation::Scale, None))
    }

    fn to_operands(&mut self, sums: &Buffer, out: &mut Buffer) -> Result<()> {
        self.copy_columns(sums, 0, out)
    }

    fn all_reduce(&mut self, buffer: &mut Buffer) -> Result<()> {
        self.peers.as_mut().map_or(Ok(()), |peers| peers.all_reduce(buffer.values_mut()))
    }

    fn all_reduce_subtrees(&mut self, first: &mut Buffer, rest: &[Buffer]) -> Result<()> {
        let (Some(peers), Some(tree)) = (&mut self.peers, &self.limits.sum_tree) else { return Ok(()) };
        peers.all_reduce_subtrees(tree, first.values_mut(), rest.iter().map(Buffer::values))
    }

    fn add(&mut self, sums: &mut Buffer, other: &Buffer) -> Result<()> {
        for_each_row(&mut self.pool, sums, |row, sums| sums.iter_mut().zip(other.row(row)).for_each(|(a, b)| *a += b));
        Ok(())
    }

    fn copy_columns(&mut self, input: &Buffer, first: usize, out: &mut Buffer) -> Result<()> {
        let width = out.width();
        out.set_rows(input.rows());
        for_each_row(&mut self.pool, out, |row, out| out[..width].copy_from_slice(&input.row(row)[first..][..width]));
        Ok(())
    }

    fn keep_outputs(&mut self, buffers: &mut [Option<&mut Buffer>]) -> Result<()> {
        for buffer in buffers.iter_mut().flatten() {
            let (stride, mut end, mut kept) = (buffer.stride(), 0, 0);
            for span in &self.batch.spans {
                end += span.count;
                buffer.values_mut().copy_within((end - span.outputs) * stride..end * stride, kept * stride);
                kept += span.outputs;
            }
            buffer.set_rows(kept);
        }
        for span in &mut self.batch.spans {
            span.start += span.count - span.outputs;
            span.count = span.outputs;
        }
        self.adapters.plan(self.isa, &self.batch.spans, &self.batch.adapters);
        Ok(())
    }
}

impl Sampling for Cpu {
    fn max_picks(&self) -> usize {
        MAX_PICKS
    }

    fn guess(&mut self, slot: Slot, first: usize, tokens: &[u32]) {
        let known = &mut self.sequences[slot.0].tokens;
        known.truncate(first);
        known.extend_from_slice(tokens);
    }

    fn embed_next(&mut self, table: &Matrix, out: &mut Buffer) -> Result<()> {
        self.look_up(table, 1, out)
    }

    fn share(&mut self, words: &mut [u32]) -> Result<()> {
        let Some(peers) = &mut self.peers else { return Ok(()) };
        let bits = &mut [0f32; MAX_PICKS][..words.len()];
        bits.iter_mut().zip(&*words).for_each(|(bits, &word)| *bits = f32::from_bits(word));
        peers.broadcast(bits, 0)?;
        words.iter_mut().zip(bits).for_each(|(word, bits)| *word = bits.to_bits());
        Ok(())
    }

    fn gather(&mut self, input: &Buffer, picks: Range<usize>, out: &mut Buffer) -> Result<()> {
        out.set_rows(picks.len());
        for (row, pick) in self.batch.picks[picks].iter().enumerate() {
            out.row_mut(row).copy_from_slice(input.row(pick.row));
        }
        Ok(())
    }

    fn sample(&mut self, logits: &Buffer, picks: Range<usize>, masks: &Masks) -> Result<()> {
        if let Some(peers) = &mut self.peers {
            peers.all_gather(logits.values(), (self.rank == 0).then_some(&mut self.all_logits))?;
        }
        let mut tokens = [0f32; MAX_PICKS];
        let tokens = &mut tokens[..picks.len()];
        if self.rank == 0 {
            self.choose(logits, picks.clone(), masks);
            for (token, choice) in tokens.iter_mut().zip(&self.choices[picks.clone()]) {
                *token = f32::from_bits(choice.token);
            }
        }
        if let Some(peers) = &mut self.peers {
            peers.broadcast(tokens, 0)?;
        }
        for (pick, token) in self.batch.picks[picks].iter().zip(tokens) {
            let sequence = &mut self.sequences[pick.slot.0];
            match sequence.tokens.get_mut(pick.position) {
                // A guess, or a scored token, which is written over itself.
                Some(known) => *known = token.to_bits(),
                None => sequence.tokens.push(token.to_bits()),
            }
        }
        self.done(|_| (Operation::Sample, None))
    }
}

impl Pooler for Cpu {
    fn pool(&mut self, input: &Buffer, pooling: Pooling, out: &mut Buffer) -> Result<()> {
        pool_spans(input, &self.batch.spans, pooling, out);
        Ok(())
    }

    fn emit(&mut self, rows: &Buffer) -> Result<()> {
        self.emitted.clear();
        for row in 0..rows.rows() {
            self.emitted.extend_from_slice(&rows.row(row)[..self.limits.emitted_width]);
        }
        Ok(())
    }

    fn emitted(&self) -> &[f32] {
        &self.emitted
    }
}

impl Stepping for Cpu {
    fn open(&mut self, slot: Slot, tokens: &[u32], prompt_length: usize, rules: SamplingRules) {
        let sequence = &mut self.sequences[slot.0];
        tokens.clone_into(&mut sequence.tokens);
        sequence.tables.iter_mut().for_each(Vec::clear);
        sequence.prompt_length = prompt_length;
        sequence.rules = rules;
    }

    fn begin(&mut self, batch: &Batch) -> Result<()> {
        self.batch.spans.clone_from(&batch.spans);
        self.batch.picks.clone_from(&batch.picks);
        self.batch.states.clone_from(&batch.states);
        self.batch.adapters.clone_from(&batch.adapters);
        self.batch.embedded.clone_from(&batch.embedded);
        self.adapters.plan(self.isa, &batch.spans, &batch.adapters);
        self.places.iter_mut().for_each(Vec::clear);
        self.first_rows.clear();
        for span in &batch.spans {
            let first_row = self.places[0].len();
            self.first_rows.push(first_row);
            for (places, blocks) in
                self.places.iter_mut().zip(&self.sequences[span.slot.0].tables).filter(|(_, it)| !it.is_empty())
            {
                places.extend((span.start..span.start + span.count).zip(first_row..).map(|(position, row)| {
                    let rotary = batch.rotary.get(row).copied().unwrap_or([position as u32; 3]);
                    KvPosition { position, block: blocks[position / BLOCK_SIZE], rotary }
                }));
            }
        }
        self.choices.resize(if self.rank == 0 { batch.picks.len() } else { 0 }, ScoredToken::default());
        self.emitted.clear();
        self.profile.iter_mut().for_each(Profile::start_step);
        if let Some(peers) = &mut self.peers {
            peers.set_patience(batch.patience);
        }
        Ok(())
    }

    fn run(&mut self, _: Graph, operations: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        operations(self)
    }

    fn finish(&mut self) -> Result<()> {
        Ok(())
    }

    fn is_idle(&mut self) -> Result<bool> {
        Ok(true)
    }

    fn collect(&mut self) -> Result<&[ScoredToken]> {
        Ok(&self.choices)
    }
}
