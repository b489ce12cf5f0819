//! The graphs, and the layers that they are made of. They read only specs, and run on any back end and any rank.
//!
//! A rank holds some attention heads, some MLP columns and some of the vocabulary. The matrices that read those parts
//! give partial sums, so each is followed by an all-reduce; the residual stream is whole on every rank.

mod decoder;
mod draft_head;
mod encoder;
mod encoder_heads;
pub mod flux;
mod layers;
mod relative_bias;
mod tower;

pub use decoder::Decoder;
pub use encoder::Encoder;
pub use layers::KvGroup;
pub use tower::{Tile, Tower};
