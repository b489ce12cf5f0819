//! A step's beginning, and its results: sampled tokens or pooled rows.

use std::{ops::Range, time::Instant};

use shardfleet_backend::{
    Batch, Collective, Error, Graph, Masks, Pooler, Pooling, Result, Sampling, SamplingRules, ScoredToken, Slot,
    Stepping,
};

use super::{Cuda, POOL_THREADS, blame};
use crate::{
    buffer::Buffer,
    download::StepOutput,
    ffi::{
        driver::Recording,
        nccl::{Floats, Nccl},
    },
    footprint::max_picks,
    matrix::Matrix,
    params::{self, AppendParams, PoolParams, ROW_THREADS},
    peers::Peers,
    sampler::Logits,
};

impl Sampling for Cuda {
    fn max_picks(&self) -> usize {
        max_picks(&self.limits)
    }

    fn guess(&mut self, slot: Slot, first: usize, tokens: &[u32]) {
        self.uploader.write(&self.step.tokens, slot.0 * self.step.sequence_tokens + first, tokens);
    }

    fn embed_next(&mut self, table: &Matrix, out: &mut Buffer) -> Result<()> {
        self.step.rows = self.step.all_rows;
        self.look_up(table, 1, out)
    }

    fn share(&mut self, words: &mut [u32]) -> Result<()> {
        let Some(peers) = &mut self.peers else { return Ok(()) };
        peers.share(words, self.chosen.range(0, words.len()), self.uploader.patience)
    }

    fn gather(&mut self, input: &Buffer, picks: Range<usize>, out: &mut Buffer) -> Result<()> {
        assert_eq!(input.row_bytes(), out.row_bytes());
        self.step.rows = picks.len();
        self.gather_rows(
            self.step.pick_rows.range(picks.start, picks.len()),
            picks.len(),
            input,
            out.bytes(picks.len()),
        )
    }

    fn sample(&mut self, logits: &Buffer, picks: Range<usize>, masks: &Masks) -> Result<()> {
        let (count, stride) = (picks.len(), logits.stride);
        let (mut start, chosen) = (logits.floats(count), self.chosen.range(0, count));
        if let Some(Peers { nccl: peers, .. }) = &mut self.peers {
            let (part, all) = (Floats { start, count: count * stride }, peers.size() * count * stride);
            start = self.all_logits.range(0, all);
            peers.all_gather(&part, Some(&mut Floats { start, count: all }))?;
        }
        if let Some(sampler) = &mut self.sampler {
            sampler.choose(&mut self.uploader, &self.step, Logits { start, stride }, (picks.clone(), masks), chosen)?;
        }
        if let Some(Peers { nccl: peers, .. }) = &mut self.peers {
            peers.broadcast(&mut Floats { start: chosen.cast(), count }, 0)?;
        }
        let params = AppendParams {
            picks: self.step.picks.range(picks.start, count),
            chosen,
            tokens: self.step.tokens.ptr(),
            sequence_tokens: self.step.sequence_tokens as u32,
            count: count as u32,
        };
        self.kernels.append_tokens.launch([count.div_ceil(ROW_THREADS as usize), 1], params)
    }
}

impl Pooler for Cuda {
    fn pool(&mut self, input: &Buffer, pooling: Pooling, out: &mut Buffer) -> Result<()> {
        assert_eq!(input.stride, out.stride);
        let (input, spans) = (input.floats(self.step.rows), self.step.span_count);
        let pooling = match pooling {
            Pooling::First => params::POOL_FIRST,
            Pooling::Last => params::POOL_LAST,
            Pooling::Mean => params::POOL_MEAN,
            Pooling::Max => params::POOL_MAX,
        };
        self.step.rows = spans;
        let params =
            PoolParams { span_ends: self.step.span_ends.range(0, spans), input, out: out.target(spans, 0), pooling };
        self.kernels.pool_rows.launch([spans, out.stride.div_ceil(8 * POOL_THREADS as usize)], params)
    }

    fn emit(&mut self, rows: &Buffer) -> Result<()> {
        assert_eq!(rows.width, self.limits.emitted_width);
        self.output = StepOutput::Rows(rows.floats(self.step.span_count), self.step.span_count);
        Ok(())
    }

    fn emitted(&self) -> &[f32] {
        &self.download.rows
    }
}

impl Stepping for Cuda {
    fn open(&mut self, slot: Slot, tokens: &[u32], prompt_length: usize, rules: SamplingRules) {
        self.step.open(&mut self.uploader, slot, tokens);
        if let Some(sampler) = &mut self.sampler {
            sampler.open(&mut self.uploader, slot, prompt_length, &rules);
        }
    }

    fn begin(&mut self, batch: &Batch) -> Result<()> {
        self.uploader.patience = batch.patience;
        self.step.begin(&mut self.uploader, batch, self.graphs.bucket(batch));
        self.adapters.plan(&mut self.uploader, batch, &self.step);
        for attention in &mut self.attention {
            attention.plan(&mut self.uploader, &batch.spans, &self.step);
        }
        if let Some(scanner) = &mut self.scanner {
            scanner.plan(&mut self.uploader, batch, &self.step);
        }
        self.uploader.flush().map_err(|error| blame(self.nccl(), error, batch.patience))
    }

    /// Only layers are recorded. The few launches after them are queued while the layers run.
    fn run(&mut self, graph: Graph, operations: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let (Graph::Layers | Graph::HeadKeys | Graph::Head, Some(rows)) = (graph, self.step.bucket) else {
            return operations(self);
        };
        let key = (graph, rows, self.adapters.are_used);
        match self.graphs.seen.get(&key) {
            Some(Some(recording)) => recording.replay(),
            Some(None) => {
                let recording = Recording::capture(self.context.clone(), || operations(self))?;
                self.graphs.seen.entry(key).or_default().insert(recording).replay()
            }
            None => {
                self.graphs.seen.insert(key, None);
                operations(self)
            }
        }
    }

    fn finish(&mut self) -> Result<()> {
        let earlier = self.finished.replace((Instant::now(), self.uploader.patience));
        assert!(earlier.is_none(), "a step is collected before the next is finished");
        let count = self.step.pick_count;
        let output = match &self.sampler {
            Some(sampler) => StepOutput::Choices(sampler.choices.range(0, count), count),
            None => std::mem::take(&mut self.output),
        };
        self.download.start(output)
    }

    /// A step that is overdue counts as run, so that `collect` can say why it is not.
    fn is_idle(&mut self) -> Result<bool> {
        let Some((finished, patience)) = self.finished.filter(|_| self.options.overlap) else { return Ok(true) };
        self.nccl().map_or(Ok(()), Nccl::check_health)?;
        Ok(self.download.has_arrived()? || finished.elapsed() > patience)
    }

    fn collect(&mut self) -> Result<&[ScoredToken]> {
        let (finished, patience) = self.finished.take().expect("a step was finished");
        let (peers, left) = (self.peers.as_ref().map(|peers| &peers.nccl), patience.saturating_sub(finished.elapsed()));
        self.download.wait(left, || peers.map_or(Ok(()), Nccl::check_health)).map_err(|error| match peers {
            None if self.context.is_stuck() => {
                Error::Device(format!("the GPU did not finish a step within {:.1} s", patience.as_secs_f32()))
            }
            _ => blame(peers, error, patience),
        })
    }
}
