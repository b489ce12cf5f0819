//! The same for a pipeline or a vision tower, whose buffers follow from the largest image or tile.

use std::ops::Range;

use shardfleet_backend::{BufferKind, Footprint, Limits};
use shardfleet_checkpoint::{Component, DType, ModelConfig, Quantization, Slice, TowerSpec};
use shardfleet_cpu::CpuFootprint;

use super::Counter;
use crate::{
    Budgets, Failure,
    assignment::{PictureRoom, Widths},
    loader::{HostTable, PipelineBuilder, Product, Then, WeightSlice},
    models::{
        Tower,
        flux::{Layout, Pipeline, TextEncoders},
    },
};

/// What one rank of a pipeline allocates on its device.
pub struct PipelineFootprint {
    pub parameters: u64,
    pub weights_bytes: u64,
    pub workspace_bytes: u64,
}

struct Survey<'a> {
    counter: Counter,
    device: &'a dyn Footprint,
    buffer_bytes: usize,
    attention_bytes: usize,
    /// The most values in the input of an unbatched product so far.
    largest_input: usize,
}

impl PipelineFootprint {
    /// Without `text_encoders` they are on the host, and are not counted.
    pub fn of_rank(
        (config, dtype, slice): (&ModelConfig, DType, &Slice),
        budgets: &Budgets,
        text_encoders: bool,
        device: &dyn Footprint,
    ) -> Self {
        let (mut survey, layout) = (Survey::new(dtype, device), Layout::of(config, slice, budgets));
        Pipeline::build(&mut survey, layout, text_encoders, device.band_values()).expect("counting cannot fail");
        if device.is_host() {
            // Each open image's latent and text, and the values of one that is being decoded.
            let open = layout.image_tokens * layout.spec.token_values() + layout.text_tokens * config.hidden_size;
            let colours =
                if slice.rank() == 0 { 4 * layout.image_tokens * layout.spec.token_pixels().pow(2) } else { 0 };
            survey.buffer_bytes += (budgets.max_batch_size * open + colours) * size_of::<f32>();
        }
        survey.finish(slice.rank(), &Widths::of(config, slice).limits(budgets))
    }

    /// A tower that feeds a decoder of this width. Every rank has all of it.
    pub fn of_tower(
        (spec, width, dtype): (&TowerSpec, usize, DType),
        room: PictureRoom,
        device: &dyn Footprint,
    ) -> Self {
        let mut survey = Survey::new(dtype, device);
        Tower::build(&mut survey, spec, width, room).expect("counting cannot fail");
        survey.with_overhead(0)
    }

    /// What the text encoders take of the host, where they are kept there.
    pub fn of_text_encoders(config: &ModelConfig, dtype: DType, budgets: &Budgets) -> Self {
        let (whole, device) = (Slice::of(config, 0, 1).expect("any model fits one rank"), CpuFootprint::PLAIN);
        let mut survey = Survey::new(dtype, &device);
        TextEncoders::build(&mut survey, Layout::of(config, &whole, budgets)).expect("counting cannot fail");
        survey.finish(0, &Widths::of(config, &whole).of_text_encoders(budgets))
    }
}

impl<'a> Survey<'a> {
    fn new(dtype: DType, device: &'a dyn Footprint) -> Self {
        Self { counter: Counter::new(dtype, None), device, buffer_bytes: 0, attention_bytes: 0, largest_input: 0 }
    }

    fn finish(self, rank: usize, limits: &Limits) -> PipelineFootprint {
        let overhead = self.device.overhead_bytes(rank, limits, &self.counter.matrices, &[]);
        self.with_overhead(overhead)
    }

    fn with_overhead(self, overhead: usize) -> PipelineFootprint {
        PipelineFootprint {
            parameters: self.counter.parameters as u64,
            weights_bytes: self.counter.weights_bytes_on(self.device) as u64,
            workspace_bytes: (self.buffer_bytes + self.attention_bytes + overhead) as u64,
        }
    }
}

impl PipelineBuilder<Counter> for Survey<'_> {
    fn open(&mut self, _: Component) -> Result<(), Failure> {
        Ok(())
    }

    fn matrix(&mut self, _: &str, parts: &[WeightSlice], product: Product) -> Result<(), Failure> {
        let is_gated = matches!(product.then, Then::Gate(_));
        self.counter.count_matrix(parts, is_gated, product.quantize.map(Quantization::OnLoad));
        // The CPU rounds inputs to 16 bits, in room that it takes anew each time that it has too little.
        let input = product.rows * parts[0].inputs.len();
        if product.is_unbatched && self.device.is_host() && input > self.largest_input {
            (self.largest_input, self.buffer_bytes) = (input, self.buffer_bytes + input * size_of::<i16>());
        }
        Ok(())
    }

    fn tensor(&mut self, _: &str, shape: &[usize], transposed: bool, product: Product) -> Result<(), Failure> {
        let [first, rest] = [shape[0], shape[1..].iter().product()];
        self.matrix(
            "",
            &[WeightSlice::whole("", if transposed { [rest, first] } else { [first, rest] }, false)],
            product,
        )
    }

    fn root(&self, roots: &[&'static str]) -> &'static str {
        roots[0]
    }

    fn kernel(&mut self, _: &str, [outputs, inputs, size]: [usize; 3], _: usize) -> Result<(), Failure> {
        self.counter.count_matrix(&[WeightSlice::whole("", [outputs, inputs * size * size], false)], false, None);
        Ok(())
    }

    fn table(&mut self, _: &[&str], [_, width]: [usize; 2], rows: Range<usize>) -> Result<HostTable, Failure> {
        self.counter.parameters += rows.len() * width;
        if self.device.is_host() {
            self.counter.weights_bytes += rows.len() * width * self.counter.dtype.bytes();
        }
        Ok(HostTable::default())
    }

    fn floats(&mut self, _: &str, shape: &[usize]) -> Result<Vec<f32>, Failure> {
        self.counter.count_floats(shape.iter().product());
        Ok(vec![0.0; shape.iter().product()])
    }

    /// Its values were counted as they were read.
    fn vector(&mut self, _: &[f32]) -> Result<(), Failure> {
        Ok(())
    }

    fn zeros(&mut self, len: usize) -> Result<(), Failure> {
        self.buffer_bytes += len * size_of::<f32>();
        Ok(())
    }

    fn buffer(&mut self, rows: usize, width: usize, kind: BufferKind) -> Result<(), Failure> {
        self.buffer_bytes += self.device.buffer_bytes(rows, width, kind);
        Ok(())
    }

    fn prepare_attention(&mut self, rows: usize, head_dim: usize) -> Result<(), Failure> {
        self.attention_bytes = self.attention_bytes.max(self.device.full_attention_bytes(rows, head_dim));
        Ok(())
    }

    fn check_unread(&self, _: &str) -> Result<(), Failure> {
        Ok(())
    }
}
