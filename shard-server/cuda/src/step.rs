//! The tables that tell kernels what to work on: each sequence's tokens and blocks, and the step's rows and picks.
//!
//! They never move, so a graph that was recorded for one step serves any other of as many rows.

use std::sync::Arc;

use shardfleet_backend::{BLOCK_SIZE, Batch, BlockTable, Limits, Result, Slot};

use crate::{
    ffi::{driver::Context, memory::Array},
    params::{NONE, Pick, Row},
    upload::Uploader,
};

pub struct Step {
    /// `[slot, sequence_tokens]`. Sampled tokens are appended on the device.
    pub tokens: Array<u32>,
    pub sequence_tokens: usize,
    /// For each [`BlockTable`], `[slot, sequence_pages]`. The second is empty until a pool goes by it.
    pub page_tables: [Array<u32>; 2],
    pub sequence_pages: usize,
    page_counts: Vec<[usize; 2]>,

    pub row_table: Array<Row>,
    pub kept_rows: Array<u32>,
    /// For pooling, the row after each span. Empty for a model that samples.
    pub span_ends: Array<u32>,
    pub picks: Array<Pick>,
    pub pick_rows: Array<u32>,
    /// Room in which to make each of those.
    words: Vec<u32>,

    /// How many rows the next operation works on.
    pub rows: usize,
    /// How many it began with.
    pub all_rows: usize,
    /// The padded count of rows, if a graph can run this step.
    pub bucket: Option<usize>,
    /// How many rows the last layer keeps, unless it keeps all.
    pub kept: Option<usize>,
    pub has_dropped_rows: bool,
    pub pick_count: usize,
    pub span_count: usize,
}

impl Step {
    /// The words in its two large tables: of tokens, and of pages.
    pub fn table_lens(limits: &Limits) -> [usize; 2] {
        [limits.sequence_tokens, limits.sequence_tokens.div_ceil(BLOCK_SIZE)].map(|len| limits.sequences * len)
    }

    pub fn new(context: &Arc<Context>, limits: &Limits) -> Result<Self> {
        let Limits { sequences, sequence_tokens, step_tokens, .. } = *limits;
        let [tokens, page_tables] = Self::table_lens(limits);
        let sequence_pages = sequence_tokens.div_ceil(BLOCK_SIZE);
        Ok(Self {
            // A draft head reads one token past a sequence.
            tokens: Array::unset(context, tokens + 1)?,
            sequence_tokens,
            page_tables: [Array::unset(context, page_tables)?, Array::unset(context, 0)?],
            sequence_pages,
            page_counts: vec![[0; 2]; sequences],
            row_table: Array::unset(context, step_tokens)?,
            kept_rows: Array::unset(context, step_tokens)?,
            span_ends: Array::unset(context, if limits.samples() { 0 } else { sequences })?,
            picks: Array::unset(context, step_tokens)?,
            pick_rows: Array::unset(context, step_tokens)?,
            words: Vec::with_capacity(size_of::<Row>() / size_of::<u32>() * step_tokens),
            rows: 0,
            all_rows: 0,
            bucket: None,
            kept: None,
            has_dropped_rows: false,
            pick_count: 0,
            span_count: 0,
        })
    }

    pub fn open(&mut self, uploader: &mut Uploader, slot: Slot, tokens: &[u32]) {
        uploader.write(&self.tokens, slot.0 * self.sequence_tokens, tokens);
        self.page_counts[slot.0] = [0; 2];
    }

    pub fn add_blocks(&mut self, uploader: &mut Uploader, slot: Slot, table: BlockTable, blocks: &[u32]) {
        let count = &mut self.page_counts[slot.0][table as usize];
        // No position can reach a block beyond these, and writing one would spill into the next slot.
        let blocks = &blocks[..blocks.len().min(self.sequence_pages - *count)];
        uploader.write(&self.page_tables[table as usize], slot.0 * self.sequence_pages + *count, blocks);
        *count += blocks.len();
    }

    pub fn begin(&mut self, uploader: &mut Uploader, batch: &Batch, bucket: Option<usize>) {
        let (rows, outputs) = (batch.rows(), batch.spans.iter().map(|span| span.outputs).sum());
        (self.rows, self.bucket, self.pick_count) = (bucket.unwrap_or(rows), bucket, batch.picks.len());
        self.all_rows = self.rows;
        (self.kept, self.has_dropped_rows) = ((outputs < rows).then_some(outputs), false);

        let positions =
            batch.spans.iter().flat_map(|span| (span.start..span.start + span.count).map(move |at| (span, at)));
        let mut embedded =
            batch.embedded.iter().flat_map(|it| (it.row..it.row + it.count).zip(it.source as u32..)).peekable();
        let real = positions.enumerate().map(|(row, (span, at))| Row {
            slot: span.slot.0 as u32,
            position: at as u32,
            segment: span.second_segment.is_some_and(|first| at >= first).into(),
            rotary: batch.rotary.get(row).copied().unwrap_or([at as u32; 3]),
            embedding: embedded.next_if(|next| next.0 == row).map_or(NONE, |(_, source)| source),
        });
        let padding = std::iter::repeat_n(Row { slot: NONE, ..Row::default() }, self.rows - rows);
        write_all(uploader, &mut self.words, &self.row_table, real.chain(padding));

        let picks = batch.picks.iter().map(|pick| Pick { slot: pick.slot.0 as u32, position: pick.position as u32 });
        write_all(uploader, &mut self.words, &self.picks, picks);
        write_all(uploader, &mut self.words, &self.pick_rows, batch.picks.iter().map(|pick| pick.row as u32));
        self.span_count = batch.spans.len();
        if !self.span_ends.is_empty() {
            let ends = batch.spans.iter().scan(0, |end, span| {
                *end += span.count as u32;
                Some(*end)
            });
            write_all(uploader, &mut self.words, &self.span_ends, ends);
        }
        if self.kept.is_some() {
            let mut end = 0;
            let kept = batch.spans.iter().flat_map(|span| {
                end += span.count as u32;
                end - span.outputs as u32..end
            });
            write_all(uploader, &mut self.words, &self.kept_rows, kept);
        }
    }
}

fn write_all<T: bytemuck::Pod>(
    uploader: &mut Uploader,
    words: &mut Vec<u32>,
    table: &Array<T>,
    values: impl Iterator<Item = T>,
) {
    words.clear();
    values.for_each(|value| words.extend_from_slice(bytemuck::cast_slice(&[value])));
    uploader.write(table, 0, bytemuck::cast_slice(words));
}
