//! Floating-point weights. They stay in the mapped file unless they must be rearranged.

use std::ops::Range;

use shardfleet_backend::{HostMatrix, Precision};
use shardfleet_checkpoint::Tensor;

use super::precision;

/// A rectangle of a row-major tensor.
pub struct Dense {
    values: Values,
    stored_as: Precision,
    load_as: Precision,
    stride: usize,
    rows: Range<usize>,
    columns: Range<usize>,
}

enum Values {
    Mapped(Tensor),
    Copied(Vec<u8>),
}

impl Dense {
    pub fn new(tensor: Tensor, [rows, columns]: [usize; 2], load_as: Precision) -> Self {
        let stored_as = precision(tensor.dtype());
        Self { values: Values::Mapped(tensor), stored_as, load_as, stride: columns, rows: 0..rows, columns: 0..columns }
    }

    fn copied(bytes: Vec<u8>, rows: usize, stored_as: Precision, load_as: Precision) -> Self {
        let stride = bytes.len() / stored_as.bytes() / rows;
        Self { values: Values::Copied(bytes), stored_as, load_as, stride, rows: 0..rows, columns: 0..stride }
    }

    pub fn keep(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        Self { rows, columns, ..self }
    }

    pub fn keep_columns(self, columns: Range<usize>) -> Self {
        Self { columns, ..self }
    }

    pub fn of_row(values: impl Iterator<Item = f32>) -> Self {
        Self::copied(values.flat_map(f32::to_le_bytes).collect(), 1, Precision::F32, Precision::F32)
    }

    pub fn first_row(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.columns.len()];
        self.view().read_row(0, &mut values);
        values
    }

    /// Every second row of the rectangle, from its row `first` on.
    pub fn alternate_rows(&self, first: usize) -> Self {
        let (view, row_bytes) =
            (HostMatrix { load_as: self.stored_as, ..self.view() }, self.columns.len() * self.stored_as.bytes());
        let mut bytes = vec![0; self.rows.len() / 2 * row_bytes];
        bytes.chunks_mut(row_bytes).zip((first..).step_by(2)).for_each(|(out, row)| view.copy_row(row, out));
        Self::copied(bytes, self.rows.len() / 2, self.stored_as, self.load_as)
    }

    pub fn view(&self) -> HostMatrix<'_> {
        HostMatrix {
            bytes: match &self.values {
                Values::Mapped(tensor) => tensor.bytes(),
                Values::Copied(bytes) => bytes,
            },
            stored_as: self.stored_as,
            load_as: self.load_as,
            stride: self.stride,
            rows: self.rows.clone(),
            columns: self.columns.clone(),
        }
    }

    /// The rectangle with its rows as columns.
    pub fn transposed(&self) -> Self {
        let bytes = if self.stored_as.bytes() == 2 { self.by_column::<2>() } else { self.by_column::<4>() };
        Self::copied(bytes, self.columns.len(), self.stored_as, self.load_as)
    }

    /// A whole tensor, with each row read as a matrix of so many `columns` and transposed.
    pub fn each_row_transposed(&self, columns: usize) -> Self {
        let (from, size, height) = (self.view().bytes, self.stored_as.bytes(), self.stride / columns);
        let mut bytes = Vec::with_capacity(from.len());
        for row in from.chunks(self.stride * size) {
            for place in (0..columns).flat_map(|column| (column..).step_by(columns).take(height)) {
                bytes.extend_from_slice(&row[place * size..][..size]);
            }
        }
        Self::copied(bytes, self.rows.len(), self.stored_as, self.load_as)
    }

    fn by_column<const N: usize>(&self) -> Vec<u8> {
        /// Columns that are read together, so that each cache line is fetched once.
        const RUN: usize = 32;
        let (values, height) = (self.view().bytes.as_chunks::<N>().0, self.rows.len());
        let mut out = vec![[0; N]; height * self.columns.len()];
        for (out, first) in out.chunks_mut(RUN * height).zip(self.columns.clone().step_by(RUN)) {
            for (place, row) in self.rows.clone().enumerate() {
                for (column, value) in out.chunks_mut(height).zip(&values[row * self.stride + first..]) {
                    column[place] = *value;
                }
            }
        }
        out.into_flattened()
    }

    /// The values of `parts` one after another, as `rows` rows.
    pub fn joined(parts: &[&Self], rows: usize) -> Self {
        let (mut bytes, load_as) = (Vec::new(), parts[0].load_as);
        for part in parts.iter().map(|part| part.view()) {
            for row in 0..part.rows.len() {
                let start = bytes.len();
                bytes.resize(start + part.columns.len() * load_as.bytes(), 0);
                part.copy_row(row, &mut bytes[start..]);
            }
        }
        Self::copied(bytes, rows, load_as, load_as)
    }
}
