//! How a decoder takes pictures: what a router makes of each, and the vision tower that turns it into embeddings.

pub use shardfleet_pictures::{Filter, Markup, Preprocessing, Sizing};

use super::{Activation, Projections};

/// Whether a model takes pictures.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Vision {
    #[default]
    Absent,
    /// It has a tower, which is not loaded for this reason. Its text is served all the same.
    Unused(String),
    Used(Box<VisionSpec>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct VisionSpec {
    pub preprocessing: Preprocessing,
    pub tower: TowerSpec,
    /// Whether the tokens of a tile see one another both ways in the decoder.
    pub bidirectional: bool,
    /// With M-RoPE, how many pairs of a head turn by a token's row, and how many by its column.
    pub mrope_section: Option<[usize; 2]>,
}

/// A pre-norm transformer over patches, with layer norms, and biases throughout.
#[derive(Clone, Debug, PartialEq)]
pub struct TowerSpec {
    /// For red, green and blue: what multiplies a byte, and what is then added to it.
    pub normalization: [[f32; 2]; 3],
    pub patch_size: usize,
    /// Where its patches come from video, how many copies of a picture each takes.
    pub frames: Option<usize>,
    /// The side of the square table of positions, which is interpolated to a tile's patches.
    pub position_side: usize,
    /// Present if queries and keys also turn by a patch's row and column.
    pub rope_theta: Option<f64>,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub layers: usize,
    pub heads: usize,
    pub activation: Activation,
    pub epsilon: f32,
    /// The side of the square of patches that becomes one token.
    pub merge: usize,
    pub connector: Connector,
    pub names: TowerNames,
}

/// How a token's patches become an embedding of the decoder, after the tower's final norm.
#[derive(Clone, Debug, PartialEq)]
pub enum Connector {
    /// This module, over the patches side by side.
    Linear(&'static str),
    /// Their mean, a norm that adds one to its weight, and a bare tensor `[inputs, outputs]`.
    Mean { norm: &'static str, matrix: &'static str },
    /// Two modules with a GELU between them, over the patches side by side.
    Mlp {
        path: &'static str,
        modules: [&'static str; 2],
        /// After each of these layers a like one, with a norm first, gives rows to add after a layer of the decoder.
        deepstack: Vec<usize>,
        /// Followed by the number of such a one.
        deepstack_path: &'static str,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TowerNames {
    /// What the tower's names may start with, and the connector's. The first that a checkpoint uses is taken.
    pub roots: &'static [&'static str],
    pub connector_roots: &'static [&'static str],
    pub patches: &'static str,
    pub positions: &'static str,
    pub final_norm: &'static str,
    /// Followed by a layer's number, and then by one of the names below.
    pub layers: &'static str,
    pub norms: [&'static str; 2],
    pub qkv: Projections,
    pub output: &'static str,
    pub mlp: [&'static str; 2],
}

impl TowerSpec {
    pub fn head_dim(&self) -> usize {
        self.hidden_size / self.heads
    }

    /// In each token.
    pub fn patches(&self) -> usize {
        self.merge * self.merge
    }

    pub fn deepstack(&self) -> &[usize] {
        if let Connector::Mlp { deepstack, .. } = &self.connector { deepstack } else { &[] }
    }

    /// Those of one layer for each token of a tile, and for each pair of tokens.
    pub fn multiply_adds(&self) -> [usize; 2] {
        let (patches, hidden) = (self.patches(), self.hidden_size);
        [4 * hidden + 2 * self.intermediate_size, 2 * patches].map(|width| patches * hidden * width)
    }
}
