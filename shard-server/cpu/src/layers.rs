//! The operations that only some kinds of layer use: attention, experts and recurrence.

use shardfleet_backend::{
    AttentionShape, BlockTable, HostDeltaNet, MixExperts, Norm, PagedAttention, Recurrence, Result, Routing, Slot,
};

use crate::{
    Cpu, Operation,
    buffer::Buffer,
    kernels::{
        attention::Queries,
        delta_net::{DeltaNet, Spans},
        experts::{self, Experts, Mixer},
        kv_pool::KvPool,
        matrix::Matrix,
    },
    memory::Region,
};

impl PagedAttention for Cpu {
    type KvPool = KvPool;

    fn kv_pool(&mut self, shape: AttentionShape) -> Result<KvPool> {
        KvPool::new(&mut self.arena, &mut self.pool, shape, self.limits.sequence_tokens)
    }

    fn add_blocks(&mut self, slot: Slot, table: BlockTable, blocks: &[u32]) {
        self.sequences[slot.0].tables[table as usize].extend_from_slice(blocks);
    }

    fn rotate_and_store(
        &mut self,
        qkv: &mut Buffer,
        norms: Option<&[Norm<Region<f32>>; 2]>,
        pool: &mut KvPool,
        layer: usize,
    ) -> Result<()> {
        let places = &self.places[pool.table() as usize];
        pool.rotate_and_store((self.isa, &mut self.pool), qkv, norms, places, layer);
        self.done(|_| (Operation::RotateAndStore, None))
    }

    fn rotate_queries(&mut self, qkv: &mut Buffer, norm: Option<&Norm<Region<f32>>>, pool: &KvPool) -> Result<()> {
        pool.rotate_queries((self.isa, &mut self.pool), qkv, norm, &self.places[0]);
        self.done(|_| (Operation::RotateAndStore, None))
    }

    fn attend(&mut self, qkv: &Buffer, pool: &KvPool, layer: usize, out: &mut Buffer) -> Result<()> {
        let (spans, sequences) = (&self.batch.spans, &self.sequences);
        let queries = |index: usize| {
            let span = spans[index];
            Queries {
                positions: span.start..span.start + span.count,
                bidirectional: span.bidirectional,
                blocks: &sequences[span.slot.0].tables[pool.table() as usize],
            }
        };
        self.attention.run((self.isa, &mut self.pool), (spans.len(), queries), qkv, (pool, layer), out);
        self.done(|batch| (Operation::Attend, Some(pool.work(&batch.spans, layer))))
    }
}

impl MixExperts for Cpu {
    fn experts(&mut self, routing: Routing, inputs: Vec<Matrix>, outputs: Vec<Matrix>) -> Result<Experts> {
        let experts = Experts { routing, inputs, outputs };
        let (shape, threads, step_tokens) = (experts.shape(), self.pool.threads(), self.limits.step_tokens);
        for matrix in experts.inputs.iter().chain(&experts.outputs) {
            let (pairs, widest) = (Mixer::pairs(shape, step_tokens), shape.hidden.max(shape.columns));
            self.scratch.reserve(&mut self.arena, matrix, pairs, widest)?;
        }
        if self.mixers.iter().all(|mixer| mixer.shape != shape) {
            self.mixers.push(Mixer::new(&mut self.arena, threads, shape, step_tokens)?);
        }
        Ok(experts)
    }

    fn mix_experts(&mut self, input: &Buffer, logits: &Buffer, experts: &Experts, out: &mut Buffer) -> Result<()> {
        let mixer = self.mixers.iter_mut().find(|mixer| mixer.shape == experts.shape()).expect("it was made for them");
        let read = mixer.mix((&mut self.pool, &mut self.scratch), [input, logits], experts, out);
        self.done(|_| (Operation::Experts, experts::work(experts, input.rows(), read)))
    }
}

impl Recurrence for Cpu {
    fn delta_net(&mut self, net: HostDeltaNet) -> Result<DeltaNet> {
        DeltaNet::new(&mut self.arena, net)
    }

    fn recur(
        &mut self,
        inputs: [&Buffer; 2],
        net: &mut DeltaNet,
        convolved: &mut Buffer,
        out: &mut Buffer,
    ) -> Result<()> {
        let spans = Spans { spans: &self.batch.spans, states: &self.batch.states, first_rows: &self.first_rows };
        net.run((self.isa, &mut self.pool), spans, inputs, convolved, out);
        self.done(|_| (Operation::Recur, None))
    }
}
