//! What a graph asks for when it wants a matrix.

use std::ops::Range;

/// What a matrix is for, which decides where it is found and what it is rounded to.
#[derive(Clone, Copy)]
pub enum Role {
    /// Part of the layer of this index.
    Layer(usize),
    /// A router or a gate of that layer, which is small and never rounded.
    Gate(usize),
    /// A decoder's token embeddings, and the output layer that they are tied to.
    Embedding {
        tied_to: Option<&'static str>,
    },
    OutputLayer,
    /// One of an encoder's tables, as errors call it. It is always dense.
    EncoderTable(&'static str),
    /// Any other, which is small and never rounded.
    Other,
}

/// A rank's rectangle of a module's matrix.
#[derive(Clone)]
pub struct WeightSlice {
    pub module: &'static str,
    /// The whole matrix's outputs and inputs.
    pub shape: [usize; 2],
    pub outputs: Range<usize>,
    pub inputs: Range<usize>,
    pub bias: bool,
    /// Whether its product is kept as sums, as a partial sum must be.
    pub summed: bool,
}

impl WeightSlice {
    /// Some outputs, from every input, as in a column-parallel layer: the rank makes its own part of the result.
    pub fn outputs(module: &'static str, shape: [usize; 2], outputs: Range<usize>, bias: bool) -> Self {
        Self { module, shape, outputs, inputs: 0..shape[1], bias, summed: false }
    }

    /// Every output, from some inputs, as in a row-parallel layer: the ranks' results must then be summed. The rank
    /// with the first input adds the bias.
    pub fn inputs(module: &'static str, shape: [usize; 2], inputs: Range<usize>, bias: bool) -> Self {
        Self { module, shape, outputs: 0..shape[0], bias: bias && inputs.start == 0, inputs, summed: true }
    }

    /// All of a matrix, on every rank, with its product as sums.
    pub fn whole(module: &'static str, shape: [usize; 2], bias: bool) -> Self {
        Self::inputs(module, shape, 0..shape[1], bias)
    }
}
