//! What a shard tells its peers and its routers of the group that it is in.

use shardfleet_backend::{BLOCK_SIZE, MAX_ALTERNATIVES};
use shardfleet_checkpoint::{Weights, digest_of};
use shardfleet_proto::shard as proto;

use crate::{Assignment, Failure, ShardOptions, assignment::PictureRoom, runners::RunnerType};

pub struct Group(pub(super) proto::Group);

impl Group {
    /// The group as one rank sees it, once it has loaded and before the ranks have met.
    /// `arithmetic` is its back end's account of what decides the bits.
    pub fn describe(
        assignment: &Assignment,
        (device, arithmetic): (&str, &str),
        options: &ShardOptions,
    ) -> Result<Self, Failure> {
        let Assignment { dir, config, budgets, dtype, size, .. } = assignment;
        let ShardOptions { manifest, overrides, speculate, .. } = options;
        // Only now is it known that what was hashed is what was loaded.
        manifest.verify()?;
        let identity = proto::Identity {
            model: manifest.model_digest(config, *dtype, budgets.max_total_tokens),
            tokenizer: manifest.tokenizer_digest(config),
            overrides: overrides.digest(),
        };
        tracing::info!(fingerprint = %identity, "loaded the model");
        let pools = assignment.side_pools();
        // A tower is no part of the identity, so replicas may differ in its settings.
        let arithmetic =
            config.vision().map_or(arithmetic.to_owned(), |it| format!("{arithmetic}, {:?}", it.tower.normalization));
        Ok(Self(proto::Group {
            id: rand::random(),
            size: *size as u32,
            fingerprint: format!("{}-{}", config.fingerprint(*dtype), Weights::open(dir)?.fingerprint()?),
            dtype: dtype.to_string(),
            device: device.to_owned(),
            vocab_size: config.vocab_size as u32,
            block_size: BLOCK_SIZE as u32,
            num_blocks: (budgets.max_batch_total_tokens / BLOCK_SIZE) as u32,
            max_sequences: budgets.max_batch_size as u32,
            max_batch_prefill_tokens: budgets.max_batch_prefill_tokens as u32,
            max_input_tokens: budgets.max_input_tokens as u32,
            max_total_tokens: budgets.max_total_tokens as u32,
            max_alternatives: MAX_ALTERNATIVES as u32,
            max_draft_tokens: if RunnerType::of(assignment).samples() { *speculate as u32 } else { 0 },
            row_width: config.row_width() as u32,
            identity: Some(identity),
            arithmetic: digest_of(&match config.sum_parts {
                Some(parts) => format!("{arithmetic}, in {parts} parts"),
                None => format!("{arithmetic}, on {size} ranks"),
            }),
            window_tokens: pools.window_tokens as u32,
            window_blocks: pools.window_blocks as u32,
            state_slots: pools.state_slots as u32,
            sum_parts: config.sum_parts.unwrap_or(0) as u32,
            adapter_slots: config.adapter_slots.map_or(0, |slots| slots.count as u32),
            max_adapter_rank: config.adapter_slots.map_or(0, |slots| slots.rank as u32),
            tower: tower(assignment),
            draft_head: config.draft_head().is_some(),
            makes_images: config.image().is_some(),
            text_encoders_on_host: assignment.text_encoders_on_host,
        }))
    }

    pub fn arithmetic(&self) -> &str {
        &self.0.arithmetic
    }

    /// Of the KV pool.
    pub fn blocks(&self) -> usize {
        self.0.num_blocks as usize
    }

    pub fn set_blocks(&mut self, blocks: usize) {
        self.0.num_blocks = blocks as u32;
    }

    pub fn max_draft_tokens(&self) -> usize {
        self.0.max_draft_tokens as usize
    }
}

fn tower(assignment: &Assignment) -> Option<proto::Tower> {
    let (spec, [decoder, _]) = (assignment.config.vision()?, assignment.config.multiply_adds());
    let room = PictureRoom::of(spec, &assignment.budgets);
    // Ranks divide the decoder's work, and each does all of the tower's.
    let cost = |multiply_adds: usize| (1e6 * (multiply_adds * assignment.size) as f64 / decoder as f64) as u64;
    let [for_token, for_pair] = spec.tower.multiply_adds();
    Some(proto::Tower {
        layers: spec.tower.layers as u32,
        rows: room.rows as u32,
        max_tile_tokens: room.tile as u32,
        token_pixels: spec.preprocessing.token_pixels as u32,
        bidirectional: spec.bidirectional,
        token_cost: cost(for_token),
        pair_cost: cost(for_pair),
    })
}

/// A group's arithmetic, from its ranks' in order. Where all agree it is theirs, whatever their number.
pub(super) fn joint_arithmetic(of_ranks: &[&str]) -> String {
    if of_ranks.iter().all(|id| *id == of_ranks[0]) { of_ranks[0].to_owned() } else { digest_of(&of_ranks.join(" ")) }
}
