//! Rank 0's sampling: the tables of rules, and the kernel's workspaces.

use std::{ops::Range, sync::Arc};

use shardfleet_backend::{Limits, Logprobs, Masks, Result, SamplingRules, Slot};

use crate::{
    ffi::{
        driver::{Context, Kernel, Module},
        memory::{Array, Ptr},
    },
    params::{
        LOGPROBS_NONE, LOGPROBS_PROCESSED, LOGPROBS_RAW, NONE, Rules, SAMPLE_SHARED_BYTES, SAMPLE_THREADS,
        SampleParams, ScoredToken,
    },
    step::Step,
    upload::Uploader,
};

/// About one for each multiprocessor of a large GPU. Each has rows of workspace as long as the vocabulary.
const MOST_BLOCKS: usize = 128;

/// Every rank's logits for a run of picks: `[rank, pick, stride]`.
pub struct Logits {
    pub start: Ptr<f32>,
    pub stride: usize,
}

pub struct Sampler {
    kernel: Kernel<SampleParams>,
    ranks: usize,
    vocab: usize,
    mask_words: usize,
    rank_starts: Array<u32>,
    rules: Array<Rules>,
    /// Dense, since a request may bias any number of tokens. A slot's row is written only if its rules read it.
    biases: Array<f32>,
    end_tokens: Array<u32>,
    mask_of: Array<u32>,
    masks: Array<u32>,
    joined: Array<f32>,
    processed: Array<f32>,
    counts: Array<u32>,
    pub choices: Array<ScoredToken>,
    /// Room in which to make a row of any of these tables.
    words: Vec<u32>,
}

impl Sampler {
    /// The words in its large tables: `biases`, `masks`, `joined`, `processed` and `counts`.
    pub fn table_lens(limits: &Limits, max_picks: usize) -> [usize; 5] {
        let vocab = limits.vocab_size();
        let workspace = max_picks.min(MOST_BLOCKS) * vocab;
        let joined = if limits.ranks() > 1 { workspace } else { 0 };
        [limits.sequences * vocab, max_picks * vocab.div_ceil(32), joined, workspace, workspace]
    }

    pub fn new(
        context: &Arc<Context>,
        module: &Module,
        uploader: &mut Uploader,
        limits: &Limits,
        max_picks: usize,
    ) -> Result<Self> {
        let (ranks, vocab) = (limits.ranks(), limits.vocab_size());
        let (mask_words, [biases, masks, joined, processed, counts]) =
            (vocab.div_ceil(32), Self::table_lens(limits, max_picks));
        let this = Self {
            kernel: module.kernel("sample", SAMPLE_THREADS, SAMPLE_SHARED_BYTES)?,
            rank_starts: Array::unset(context, ranks + 1)?,
            rules: Array::unset(context, limits.sequences)?,
            biases: Array::unset(context, biases)?,
            end_tokens: Array::unset(context, limits.sequences * mask_words)?,
            mask_of: Array::unset(context, max_picks)?,
            masks: Array::unset(context, masks)?,
            joined: Array::unset(context, joined)?,
            processed: Array::unset(context, processed)?,
            counts: Array::zeros(context, counts)?,
            choices: Array::zeros(context, limits.step_tokens)?,
            words: Vec::with_capacity(vocab.max(max_picks)),
            ranks,
            vocab,
            mask_words,
        };
        let starts: Vec<_> = limits.vocab.iter().map(|part| part.start as u32).chain([vocab as u32]).collect();
        uploader.write(&this.rank_starts, 0, &starts);
        uploader.flush()?;
        Ok(this)
    }

    pub fn open(&mut self, uploader: &mut Uploader, slot: Slot, prompt_length: usize, rules: &SamplingRules) {
        uploader.write(&self.rules, slot.0, &[device_rules(rules, prompt_length)]);
        if !rules.logit_bias.is_empty() {
            let row: &mut [f32] = bytemuck::cast_slice_mut(filled(&mut self.words, self.vocab, 0));
            rules.logit_bias.iter().for_each(|&(token, bias)| row[token as usize] += bias);
            uploader.write(&self.biases, slot.0 * self.vocab, row);
        }
        if rules.min_tokens > 0 {
            let row = filled(&mut self.words, self.mask_words, 0);
            rules.end_tokens.iter().for_each(|&token| row[token as usize / 32] |= 1 << (token % 32));
            uploader.write(&self.end_tokens, slot.0 * self.mask_words, row);
        }
    }

    /// Queues the choices of `picks`, whose tokens also go to `chosen`.
    pub fn choose(
        &mut self,
        uploader: &mut Uploader,
        step: &Step,
        logits: Logits,
        (picks, masks): (Range<usize>, &Masks),
        chosen: Ptr<u32>,
    ) -> Result<()> {
        let params = SampleParams {
            mask_of: self.upload_masks(uploader, picks.clone(), masks)?,
            picks: step.picks.range(picks.start, picks.len()),
            logits: logits.start,
            rank_starts: self.rank_starts.ptr(),
            rules: self.rules.ptr(),
            tokens: step.tokens.ptr(),
            biases: self.biases.ptr(),
            end_tokens: self.end_tokens.ptr(),
            masks: self.masks.ptr(),
            joined: self.joined.ptr(),
            processed: self.processed.ptr(),
            counts: self.counts.ptr(),
            choices: self.choices.range(picks.start, picks.len()),
            chosen,
            count: picks.len() as u32,
            ranks: self.ranks as u32,
            logit_stride: logits.stride as u32,
            vocab: self.vocab as u32,
            mask_words: self.mask_words as u32,
            sequence_tokens: step.sequence_tokens as u32,
        };
        self.kernel.launch([picks.len().min(MOST_BLOCKS), 1], params)
    }

    /// Gives the table that says which mask each of `picks` has, or null if none has one.
    fn upload_masks(&mut self, uploader: &mut Uploader, picks: Range<usize>, masks: &Masks) -> Result<Ptr<u32>> {
        let [first, end] = [picks.start, picks.end].map(|edge| masks.picks.partition_point(|&pick| pick < edge));
        if first == end {
            return Ok(Ptr::NULL);
        }
        let mask_of = filled(&mut self.words, picks.len(), NONE);
        masks.picks[first..end].iter().zip(0..).for_each(|(pick, mask)| mask_of[pick - picks.start] = mask);
        uploader.write(&self.mask_of, 0, mask_of);
        uploader.write(&self.masks, 0, &masks.bits[first * self.mask_words..end * self.mask_words]);
        uploader.flush()?;
        Ok(self.mask_of.ptr())
    }
}

fn filled(words: &mut Vec<u32>, count: usize, value: u32) -> &mut [u32] {
    words.clear();
    words.resize(count, value);
    words
}

fn device_rules(rules: &SamplingRules, prompt_length: usize) -> Rules {
    let narrow = |count: usize| count.try_into().unwrap_or(u32::MAX);
    Rules {
        seed: rules.seed,
        prompt_length: narrow(prompt_length),
        has_bias: (!rules.logit_bias.is_empty()).into(),
        repetition_penalty: rules.repetition_penalty,
        frequency_penalty: rules.frequency_penalty,
        frequency_by_share: rules.frequency_by_share.into(),
        presence_penalty: rules.presence_penalty,
        min_tokens: narrow(rules.min_tokens),
        temperature: rules.temperature,
        top_k: narrow(rules.top_k),
        top_p: rules.top_p,
        min_p: rules.min_p,
        typical_p: rules.typical_p,
        logprobs: match rules.logprobs {
            Logprobs::None => LOGPROBS_NONE,
            Logprobs::Raw => LOGPROBS_RAW,
            Logprobs::Processed => LOGPROBS_PROCESSED,
        },
        alternatives: narrow(rules.alternatives),
    }
}
