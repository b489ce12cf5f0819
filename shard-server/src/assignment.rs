//! What one rank is given to run, and the limits that follow for its back end.

use std::{ops::Range, path::PathBuf};

use serde::{Deserialize, Serialize};
use shardfleet_backend::{BLOCK_SIZE, Limits, SumTree, WINDOW_ALIGNMENT};
use shardfleet_checkpoint::{DType, DraftSpec, Error, ImageSpec, ModelConfig, Slice, Task, VisionSpec};

/// A model, and the part of it that one rank runs.
#[derive(Clone)]
pub struct Assignment {
    pub dir: PathBuf,
    /// For grammars, which need the vocabulary.
    pub tokenizer_dir: PathBuf,
    pub config: ModelConfig,
    pub dtype: DType,
    pub rank: usize,
    pub size: usize,
    pub budgets: Budgets,
    /// Whether rank 0 of a pipeline runs the text encoders on its host, and no rank has them on its GPU.
    pub text_encoders_on_host: bool,
}

/// The limits that a group sets memory aside for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Budgets {
    pub max_input_tokens: usize,
    pub max_total_tokens: usize,
    pub max_batch_prefill_tokens: usize,
    /// The KV pool, in whole blocks.
    pub max_batch_total_tokens: usize,
    pub max_batch_size: usize,
}

impl Budgets {
    /// Those of a draft model with this context. It drafts only for a few sequences, since under load drafts do not pay.
    pub fn of_draft(&self, context: usize) -> Self {
        const SEQUENCES: usize = 32;
        const POOL_TOKENS: usize = 32_768;
        // On a CPU the streams wait while it reads a prompt, so it reads in small pieces.
        let max_batch_prefill_tokens = self.max_batch_prefill_tokens.div_ceil(2);
        let longest = self.max_total_tokens.min(context).min(POOL_TOKENS);
        let pool = (2 * longest.next_multiple_of(BLOCK_SIZE)).min(self.max_batch_total_tokens).min(POOL_TOKENS);
        Self {
            max_input_tokens: longest,
            max_total_tokens: longest,
            max_batch_prefill_tokens,
            max_batch_total_tokens: pool,
            max_batch_size: self.max_batch_size.min(SEQUENCES),
        }
    }

    /// A pipeline's step has the tokens of a prompt, and these of the largest image.
    pub fn image_tokens(&self) -> usize {
        self.max_total_tokens - self.max_input_tokens
    }
}

/// The pools that some models have beside the KV pool. Their sizes follow from the budgets, and are 0 where there is none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SidePools {
    /// How many tokens, its own included, a token may read from the window pool.
    pub window_tokens: usize,
    pub window_blocks: usize,
    pub state_slots: usize,
}

impl SidePools {
    /// The window pool has a whole window for at least this many sequences, unless the KV pool itself is smaller.
    const WHOLE_WINDOWS: usize = 16;
    /// Beyond what the longest request needs, the KV pool has this many blocks for each of the window pool's.
    const FULL_TO_WINDOW: usize = 4;

    pub fn of(config: &ModelConfig, budgets: &Budgets) -> Self {
        // A third of the slots, at least, is left for the prefix cache's snapshots.
        let state_slots = if config.is_recurrent() { budgets.max_batch_size * 3 / 2 + 3 } else { 0 };
        let Some(window) = config.pooled_window() else { return Self { state_slots, ..Self::default() } };
        let (window_tokens, blocks) =
            (window + WINDOW_ALIGNMENT - BLOCK_SIZE, |tokens: usize| tokens.div_ceil(BLOCK_SIZE));
        let (one, pool) = (blocks(window_tokens) + 1, blocks(budgets.max_batch_total_tokens));
        let least =
            (one + blocks(budgets.max_batch_prefill_tokens)).max(one * budgets.max_batch_size.min(Self::WHOLE_WINDOWS));
        let spare = pool.saturating_sub(blocks(budgets.max_total_tokens)) / Self::FULL_TO_WINDOW;
        Self { window_tokens, window_blocks: pool.min(least + spare), state_slots }
    }
}

/// What a decoder sets aside for pictures, in tokens.
#[derive(Clone, Copy)]
pub struct PictureRoom {
    /// The largest tile.
    pub tile: usize,
    /// The embeddings that are kept.
    pub rows: usize,
}

impl PictureRoom {
    /// Enough to spare most requests a second encoding, where their keys and values have gone or cannot be shared.
    const USUAL_ROWS: usize = 8192;

    pub fn of(spec: &VisionSpec, budgets: &Budgets) -> Self {
        let tile = spec.preprocessing.tile_tokens().min(budgets.max_input_tokens);
        Self { tile, rows: tile.max(Self::USUAL_ROWS.min(budgets.max_total_tokens)) }
    }
}

impl Assignment {
    /// Of the draft model, which rank 0 holds whole.
    pub fn draft(&self) -> Option<Self> {
        let DraftSpec { dir, config } = *self.config.draft.clone().filter(|_| self.rank == 0)?;
        let budgets = self.budgets.of_draft(config.max_position_embeddings);
        Some(Self { dir, config, budgets, size: 1, ..self.clone() })
    }

    pub fn side_pools(&self) -> SidePools {
        SidePools::of(&self.config, &self.budgets)
    }

    pub fn slice(&self) -> Result<Slice, Error> {
        Slice::of(&self.config, self.rank, self.size)
    }

    /// The worst step of the rank.
    pub fn limits(&self) -> Result<Limits, Error> {
        Ok(Widths::of(&self.config, &self.slice()?).limits(&self.budgets))
    }
}

/// The part of a rank's [`Limits`] that no budget changes.
pub(crate) struct Widths {
    widest_input: usize,
    emitted_width: usize,
    images: bool,
    pictures: bool,
    vocab: Vec<Range<usize>>,
    hidden_size: usize,
    sum_tree: Option<SumTree>,
}

impl Widths {
    pub fn of(config: &ModelConfig, slice: &Slice) -> Self {
        let attended = config.attention_layers().map(|attention| slice.heads(attention).len() * attention.head_dim);
        let recurred = config
            .layers
            .iter()
            .filter_map(|layer| layer.delta_net())
            .map(|it| slice.value_heads(it).len() * it.value_dim);
        let columns =
            config.layers.iter().flat_map(|layer| layer.mlp.widths()).map(|width| slice.mlp_columns(width).len());
        let in_pipeline = config.image().into_iter().flat_map(|spec| widest_inputs(spec, slice));
        Self {
            widest_input: attended
                .chain(recurred)
                .chain(columns)
                .chain(in_pipeline)
                .fold(config.hidden_size, usize::max),
            emitted_width: emitted_width(config),
            pictures: config.vision().is_some(),
            images: config.image().is_some(),
            vocab: slice.vocab_of_group(config),
            hidden_size: config.image().into_iter().flat_map(text_widths).fold(config.hidden_size, usize::max),
            sum_tree: sum_tree(config, slice),
        }
    }

    pub fn limits(&self, budgets: &Budgets) -> Limits {
        Limits {
            sequences: budgets.max_batch_size,
            sequence_tokens: budgets.max_total_tokens,
            step_tokens: budgets.max_batch_prefill_tokens + budgets.max_batch_size,
            widest_input: self.widest_input,
            emitted_width: self.emitted_width,
            images: self.images,
            pictures: self.pictures,
            vocab: self.vocab.clone(),
            hidden_size: self.hidden_size,
            sum_tree: self.sum_tree.clone(),
        }
    }

    /// Those of a device that has only a pipeline's text encoders.
    pub fn of_text_encoders(&self, budgets: &Budgets) -> Limits {
        Limits { sequences: 1, step_tokens: budgets.max_input_tokens, ..self.limits(budgets) }
    }
}

/// A model that answers yes or no emits both logits, and its runner makes one of them.
pub(crate) fn emitted_width(config: &ModelConfig) -> usize {
    match &config.task {
        Task::Encode(spec) if spec.answers.is_some() => 2,
        _ => config.row_width(),
    }
}

fn text_widths(spec: &ImageSpec) -> [usize; 2] {
    [spec.clip.shape.hidden_size, spec.t5.shape.hidden_size]
}

/// Of each of a pipeline's parts.
fn widest_inputs(spec: &ImageSpec, slice: &Slice) -> impl Iterator<Item = usize> + use<> {
    let own =
        [spec.transformer.intermediate_size(), spec.t5.shape.intermediate_size].map(|it| slice.mlp_columns(it).len());
    let patches = spec.vae.widths.iter().fold(0, |widest, width| widest.max(9 * width));
    let whole = (slice.rank() == 0).then_some([spec.clip.shape.intermediate_size, patches]);
    text_widths(spec).into_iter().chain(own).chain(whole.into_iter().flatten())
}

/// The order that `--sum-parts` fixes.
pub(crate) fn sum_tree(config: &ModelConfig, slice: &Slice) -> Option<SumTree> {
    config.sum_parts.map(|_| SumTree::new(&slice.parts_of_group()))
}
