//! What a replica tells of a sequence.

use shardfleet_proto::shard;
use shardfleet_scheduler::Finish;

/// What a step gave a sequence.
#[derive(Default)]
pub(crate) struct Update {
    pub prompt_scores: Vec<ScoredToken>,
    pub token: Option<ScoredToken>,
    /// The result of a sequence that samples nothing: an encoder's pooled state or logits.
    pub row: Vec<f32>,
    /// How many of an image's stages are done.
    pub stages: usize,
    /// From its last stage: red, green and blue for each pixel, row after row.
    pub pixels: Vec<u8>,
    pub finish: Option<Finish>,
    pub cached_tokens: usize,
}

impl Update {
    /// The same, had there been no choice but `id`.
    pub fn forcing(&self, id: u32) -> Self {
        let token = Some(ScoredToken { id, ..ScoredToken::default() });
        Self { token, finish: self.finish, cached_tokens: self.cached_tokens, ..Self::default() }
    }
}

/// What becomes of a submission.
pub(crate) enum Event {
    /// It has left the queue.
    Started,
    Advanced(Update),
    /// It must go on elsewhere. It is implicated if it had work in flight when the shards failed.
    Lost {
        implicated: bool,
    },
    /// Its grammar cannot go on, its image has failed, or its encoder cannot give what it asks, for this reason.
    Stuck(String),
    /// It keeps crashing the shards.
    Poisonous,
    /// The shards cannot read its adapter. The log of the router that drives them says why.
    LacksAdapter,
}

impl Event {
    pub fn is_last(&self) -> bool {
        !matches!(self, Self::Started | Self::Advanced(Update { finish: None, .. }))
    }
}

/// A token and how likely it was.
#[derive(Clone, Default)]
pub(crate) struct ScoredToken {
    pub id: u32,
    /// 0 when none was asked for.
    pub logprob: f32,
    /// The likeliest tokens at its position, likeliest first.
    pub alternatives: Vec<Alternative>,
}

#[derive(Clone, Copy)]
pub(crate) struct Alternative {
    pub id: u32,
    pub logprob: f32,
}

impl From<shard::ScoredToken> for ScoredToken {
    fn from(shard::ScoredToken { id, logprob, alternatives }: shard::ScoredToken) -> Self {
        let alternative = |shard::Alternative { id, logprob }| Alternative { id, logprob };
        Self { id, logprob, alternatives: alternatives.into_iter().map(alternative).collect() }
    }
}

impl From<ScoredToken> for shard::ScoredToken {
    fn from(ScoredToken { id, logprob, alternatives }: ScoredToken) -> Self {
        let alternative = |Alternative { id, logprob }| shard::Alternative { id, logprob };
        Self { id, logprob, alternatives: alternatives.into_iter().map(alternative).collect() }
    }
}
