//! What one shard takes of its device. The formulas here mirror what the back ends allocate.

use crate::{Budgets, Hardware, ShardPlan};
use shardfleet_checkpoint::{DType, ModelConfig, Slice};

const MIB: u128 = 1 << 20;
/// The router's share of a machine's memory.
pub const ROUTER_BYTES: u64 = 100 << 20;
/// What each rank of a CPU group of several maps for its collectives.
pub const SHARED_MEMORY_BYTES: u64 = 1 << 20;
/// Code, stacks and gRPC buffers of a CPU shard.
const PROCESS_BYTES: u128 = 10 * MIB;
/// The driver's context, libraries and graphs.
const GPU_RESERVE_BYTES: u128 = 1024 * MIB;
/// The rows of logits that exist at once: on the CPU always, and on a GPU at least.
const MIN_LOGIT_ROWS: u128 = 32;
const MOST_GPU_LOGIT_ROWS: u128 = 256;
/// The rows that a GPU samples at once.
const MOST_SAMPLED_ROWS: u128 = 128;

/// One rank of a group. Sizes are worked out in `u128`, which no config or flag can overflow.
pub(crate) struct Shard<'a> {
    pub config: &'a ModelConfig,
    pub dtype: DType,
    pub hardware: &'a Hardware,
    pub threads: usize,
    pub rank: usize,
    pub group_size: usize,
    pub slice: Slice,
}

impl Shard<'_> {
    pub fn plan(&self, budgets: &Budgets) -> ShardPlan {
        let narrow = |bytes| u64::try_from(bytes).unwrap_or(u64::MAX);
        ShardPlan {
            rank: self.rank,
            slice: self.slice.clone(),
            weights_bytes: narrow(self.weights()),
            workspace_bytes: narrow(if self.hardware.is_cpu() {
                self.cpu_workspace(budgets)
            } else {
                self.gpu_workspace(budgets)
            }),
            kv_bytes: narrow(self.kv_per_token() * wide(budgets.max_batch_total_tokens)),
            kv_bytes_per_token: narrow(self.kv_per_token()),
        }
    }

    /// The values in a row of Q, K, V and the attention output.
    fn attention_width(&self) -> u128 {
        2 * wide(self.slice.heads.len() + self.slice.kv_heads.len()) * wide(self.config.head_dim)
    }

    /// A key and a value of 16 bits. The CPU pads a head to whole tiles.
    fn kv_per_token(&self) -> u128 {
        let head = self.config.head_dim.next_multiple_of(if self.hardware.is_cpu() { 32 } else { 1 });
        wide(self.config.kv_layers()) * wide(self.slice.kv_heads.len()) * 2 * wide(head) * 2
    }

    /// Everything else on a GPU, for the worst step that the budgets allow.
    fn gpu_workspace(&self, budgets: &Budgets) -> u128 {
        let Self { config, slice, .. } = self;
        let (hidden, vocab, mlp) = (wide(config.hidden_size), wide(config.vocab_size), wide(slice.mlp.len()));
        let (sequences, context) = (wide(budgets.max_batch_size), wide(budgets.max_total_tokens));
        let (ranks, in_group) = (wide(self.group_size), self.group_size > 1);

        // The residual and what is added to it are f32, and the rest 16 bits.
        let scratch = (4 * mlp).max(4 * hidden).max(2 * self.attention_width());
        let row = 10 * hidden + 2 * self.attention_width() + 2 * mlp + scratch;
        let activations = (wide(budgets.max_batch_prefill_tokens) + sequences) * row;
        let picks = sequences.clamp(MIN_LOGIT_ROWS, MOST_GPU_LOGIT_ROWS);
        let vocab_parts = if in_group { 1 + ranks } else { 1 };
        let logits = picks * (2 * hidden + 4 * wide(slice.vocab.len()) * vocab_parts + vocab / 8);
        let sampler_rows = picks.min(MOST_SAMPLED_ROWS) * if in_group { 3 } else { 2 } + sequences;
        let sampling = if self.rank == 0 { 4 * vocab * sampler_rows } else { 0 };
        let tokens_and_block_tables = sequences * (4 * context + context / 4);
        let unpacking = self.gpu_unpacking(wide(budgets.max_batch_prefill_tokens) + sequences);
        let results = self.encoder_results(sequences).unwrap_or(logits + sampling);
        activations + results + tokens_and_block_tables + unpacking + GPU_RESERVE_BYTES
    }

    /// The same on the CPU.
    fn cpu_workspace(&self, budgets: &Budgets) -> u128 {
        let Self { config, slice, .. } = self;
        let (hidden, vocab) = (wide(config.hidden_size), wide(config.vocab_size));
        let (sequences, context) = (wide(budgets.max_batch_size), wide(budgets.max_total_tokens));
        let in_group = self.group_size > 1;

        let rows = wide(budgets.max_batch_prefill_tokens) + sequences;
        let activations = rows * (3 * hidden + self.attention_width() + wide(slice.mlp.len()));
        let gathered = if in_group && self.rank == 0 { vocab } else { 0 };
        let logits = MIN_LOGIT_ROWS * (hidden + wide(slice.vocab.len()) + gathered);
        let rope_and_token_ids = context * wide(config.head_dim) + sequences * context;
        let sampling = if self.rank == 0 && config.encoder.is_none() { 7 * vocab } else { 0 };
        let fixed_point_input = rows * hidden.max(wide(slice.mlp.len())) / 2;
        let scratch = wide(self.threads) * (12 * context + sampling) + fixed_point_input;
        let shared = if in_group { SHARED_MEMORY_BYTES.into() } else { 0 };
        let results = self.encoder_results(sequences).unwrap_or(4 * logits);
        4 * (activations + rope_and_token_ids + scratch) + results + shared + PROCESS_BYTES
    }

    /// What an encoder has in place of logits and a sampler: pooled rows, those of its head, and their copy to send.
    fn encoder_results(&self, sequences: u128) -> Option<u128> {
        let row = 2 * wide(self.config.hidden_size + self.config.row_width());
        self.config.encoder.as_ref().map(|_| 4 * sequences * row)
    }
}

pub(crate) fn wide(count: usize) -> u128 {
    count as u128
}
