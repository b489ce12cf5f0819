//! Finds a rank's part of each weight in the checkpoint.

use std::ops::Range;

use shardfleet_backend::{HostMatrix, Precision};
use shardfleet_checkpoint::{DType, Tensor, Weights};

use crate::{Assignment, Failure};

pub struct Loader {
    weights: Weights,
    load_as: Precision,
}

/// A rectangle of a mapped tensor. Dropping it returns the pages that were read.
pub struct Part {
    tensor: Tensor,
    load_as: Precision,
    stride: usize,
    rows: Range<usize>,
    columns: Range<usize>,
}

impl Loader {
    pub fn open(assignment: &Assignment) -> Result<Self, Failure> {
        Ok(Self { weights: Weights::open(&assignment.dir)?, load_as: precision(assignment.dtype) })
    }

    /// The weight of `module`, whole.
    pub fn matrix(&self, module: &str, outputs: usize, inputs: usize) -> Result<Part, Failure> {
        let tensor = self.weights.tensor(&format!("{module}.weight"), &[outputs, inputs])?;
        Ok(Part { tensor, load_as: self.load_as, stride: inputs, rows: 0..outputs, columns: 0..inputs })
    }

    /// A norm's weight. These are too small for rounding to save anything.
    pub fn vector(&self, module: &str, width: usize) -> Result<Part, Failure> {
        let tensor = self.weights.tensor(&format!("{module}.weight"), &[width])?;
        Ok(Part { tensor, load_as: Precision::F32, stride: width, rows: 0..1, columns: 0..width })
    }
}

impl Part {
    /// Keeps some outputs: the rank then makes its own part of the result.
    pub fn outputs(self, rows: Range<usize>) -> Self {
        Self { rows, ..self }
    }

    /// Keeps some inputs: the ranks' results must then be summed.
    pub fn inputs(self, columns: Range<usize>) -> Self {
        Self { columns, ..self }
    }

    pub fn view(&self) -> HostMatrix<'_> {
        HostMatrix {
            bytes: self.tensor.bytes(),
            stored_as: precision(self.tensor.dtype()),
            load_as: self.load_as,
            stride: self.stride,
            rows: self.rows.clone(),
            columns: self.columns.clone(),
        }
    }
}

pub fn precision(dtype: DType) -> Precision {
    match dtype {
        DType::Bf16 => Precision::Bf16,
        DType::F16 => Precision::F16,
        DType::F32 => Precision::F32,
    }
}
