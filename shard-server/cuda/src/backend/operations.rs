//! The operations of a model, as launches.

use shardfleet_backend::{
    Activation, AdapterLayout, Adapters, BufferKind, Gate, HostLinear, HostMatrix, LoadWeights, LowRank, Norm,
    Operations, Result, Usage,
};

use super::Cuda;
use crate::{
    buffer::Buffer,
    ffi::{
        memory::{Array, Ptr},
        nccl::Floats,
    },
    matrix::{Epilogue, Matrix, send_floats},
    params::{
        AddParams, ColumnsParams, EmbedParams, MAP_CAP, MAP_COPY, MAP_MULTIPLY, MAP_SIGMOID, MapParams, NormParams,
        PositionParams, ROW_THREADS, ScaleParams, padded,
    },
};

impl LoadWeights for Cuda {
    fn matrix(&mut self, parts: &[HostLinear<'_>], activation: Activation, usage: Usage) -> Result<Matrix> {
        self.load(parts, Epilogue::Activate(activation), usage)
    }

    fn gated_matrix(&mut self, gate_and_up: [&HostLinear<'_>; 2], gate: Gate, usage: Usage) -> Result<Matrix> {
        self.load(&gate_and_up.map(HostLinear::clone), Epilogue::Gate(gate), usage)
    }

    fn vector(&mut self, values: &HostMatrix<'_>) -> Result<Array<f32>> {
        let vector = Array::unset(&self.context, padded(values.columns.len()))?;
        send_floats(&mut self.uploader, &vector, 0, values)?;
        Ok(vector)
    }
}

impl Adapters for Cuda {
    fn make_adaptable(&mut self, matrix: &mut Matrix, layout: AdapterLayout, slots: usize) -> Result<()> {
        let device = (&self.context, &mut self.uploader);
        matrix.adaptable = Some(self.adapters.add_matrix(device, layout, slots, self.limits.step_tokens)?);
        Ok(())
    }

    fn write_adapter(&mut self, slot: usize, matrices: &[LowRank]) -> Result<()> {
        self.adapters.write(&mut self.uploader, slot, matrices)
    }
}

impl Cuda {
    /// Embeds the token that is `offset` after each of the batch's.
    pub(super) fn look_up(&self, table: &Matrix, offset: usize, out: &Buffer) -> Result<()> {
        let (own, rows) = (&self.limits.vocab[self.rank], self.step.rows);
        assert!(table.dimensions.outputs >= own.len() && table.dimensions.input_stride == out.stride);
        let params = EmbedParams {
            rows: self.step.row_table.ptr(),
            tokens: self.step.tokens.ptr().add(offset),
            table: table.weights(),
            out: out.floats(rows),
            sequence_tokens: self.step.sequence_tokens as u32,
            first_token: own.start as u32,
            token_count: own.len() as u32,
            stride: out.stride as u32,
        };
        self.products.embed(table).launch([rows, 1], params)
    }

    fn map_rows(&self, operation: u32, values: &Buffer, other: Option<&Buffer>, cap: f32) -> Result<()> {
        let rows = self.step.rows;
        assert!(other.is_none_or(|other| [1, values.width].contains(&other.width)));
        let params = MapParams {
            values: values.target(rows, 0),
            other: other.map_or(Ptr::NULL, |other| other.floats(rows)),
            other_stride: other.map_or(0, |other| other.stride as u32),
            one_for_a_row: other.is_some_and(|other| other.width < values.width).into(),
            operation,
            cap,
        };
        self.kernels.map_rows.launch([rows, values.stride.div_ceil(8 * ROW_THREADS as usize)], params)
    }
}

impl Operations for Cuda {
    fn buffer(&mut self, rows: usize, width: usize, kind: BufferKind) -> Result<Buffer> {
        Buffer::new(&self.context, rows, width, kind)
    }

    fn embed(&mut self, table: &Matrix, out: &mut Buffer) -> Result<()> {
        self.look_up(table, 0, out)
    }

    fn add_positions(&mut self, positions: &Matrix, segments: Option<&Matrix>, out: &mut Buffer) -> Result<()> {
        assert!([Some(positions), segments].into_iter().flatten().all(|table| table.dimensions.columns == out.stride));
        let params = PositionParams {
            rows: self.step.row_table.ptr(),
            positions: positions.dense(),
            segments: segments.map_or(Ptr::NULL, Matrix::dense),
            out: out.floats(self.step.rows),
            stride: out.stride as u32,
        };
        self.kernels.add_positions.launch([self.step.rows, 1], params)
    }

    fn add_norm(
        &mut self,
        residual: &mut Buffer,
        delta: Option<&Buffer>,
        norm: &Norm<Array<f32>>,
        out: &mut Buffer,
    ) -> Result<()> {
        let rows = self.step.rows;
        let params = NormParams {
            residual: residual.floats(rows),
            delta: delta.map_or(Ptr::NULL, |delta| delta.floats(rows)),
            weight: norm.weight.range(0, out.stride),
            bias: norm.bias.as_ref().map_or(Ptr::NULL, |bias| bias.range(0, out.stride)),
            out: out.halves(rows),
            width: out.width as u32,
            stride: out.stride as u32,
            centred: norm.centred.into(),
            in_place: norm.in_place.into(),
            epsilon: norm.epsilon,
            weight_offset: 0.0,
        };
        self.kernels.add_norm.launch([rows, 1], params)
    }

    fn linear(&mut self, input: &Buffer, weight: &Matrix, out: &mut Buffer) -> Result<()> {
        let adapters = self.adapters.shrink(weight.adaptable, &self.step, input)?;
        self.products.multiply_adapted(self.step.rows, input, (weight, adapters), out)
    }

    fn scale(&mut self, buffer: &mut Buffer, factor: f32) -> Result<()> {
        let (rows, stride) = (self.step.rows, buffer.stride);
        let params = ScaleParams { values: buffer.floats(rows), stride: stride as u32, factor };
        self.kernels.scale_rows.launch([rows, stride.div_ceil(8 * ROW_THREADS as usize)], params)
    }

    fn soft_cap(&mut self, buffer: &mut Buffer, cap: f32) -> Result<()> {
        self.map_rows(MAP_CAP, buffer, None, cap)
    }

    fn modulate(&mut self, buffer: &mut Buffer, factors: &Buffer, sigmoid: bool) -> Result<()> {
        self.map_rows(if sigmoid { MAP_SIGMOID } else { MAP_MULTIPLY }, buffer, Some(factors), 0.0)
    }

    fn to_operands(&mut self, sums: &Buffer, out: &mut Buffer) -> Result<()> {
        self.map_rows(MAP_COPY, out, Some(sums), 0.0)
    }

    fn all_reduce(&mut self, buffer: &mut Buffer) -> Result<()> {
        let values = Floats { start: buffer.floats(self.step.rows), count: self.step.rows * buffer.stride };
        self.peers.as_mut().map_or(Ok(()), |peers| peers.all_reduce(values))
    }

    fn all_reduce_subtrees(&mut self, first: &mut Buffer, rest: &[Buffer]) -> Result<()> {
        let rows = self.step.rows;
        let subtree = |index: usize| index.checked_sub(1).map_or(&*first, |index| &rest[index]).floats(rows);
        self.peers.as_mut().map_or(Ok(()), |peers| peers.all_reduce_subtrees(rows * first.stride, subtree))
    }

    fn add(&mut self, sums: &mut Buffer, other: &Buffer) -> Result<()> {
        assert_eq!(sums.stride, other.stride);
        let (rows, count) = (self.step.rows, self.step.rows * sums.stride);
        let params = AddParams { sums: sums.floats(rows), other: other.floats(rows), count: count as u64 };
        self.kernels.add_sums.launch([count.div_ceil(8 * ROW_THREADS as usize), 1], params)
    }

    fn copy_columns(&mut self, input: &Buffer, first: usize, out: &mut Buffer) -> Result<()> {
        assert!(first + out.width <= input.width);
        let params = ColumnsParams {
            input: input.halves(self.step.rows).add(first),
            out: out.halves(self.step.rows),
            input_stride: input.stride as u32,
            out_stride: out.stride as u32,
            width: out.width as u32,
        };
        self.kernels.copy_columns.launch([self.step.rows, out.width.div_ceil(ROW_THREADS as usize)], params)
    }

    fn keep_outputs(&mut self, buffers: &mut [Option<&mut Buffer>]) -> Result<()> {
        let Some(kept) = self.step.kept else { return Ok(()) };
        for buffer in buffers.iter().flatten() {
            // Blocks run in any order, so moving rows in place could overwrite one that is yet to move.
            let bytes = kept * buffer.row_bytes();
            self.gather_rows(self.step.kept_rows.ptr(), kept, buffer, self.products.scratch.range(0, bytes))?;
            self.products.scratch.copy_to(buffer.bytes(kept), 0..bytes)?;
        }
        (self.step.rows, self.step.has_dropped_rows) = (kept, true);
        Ok(())
    }
}
