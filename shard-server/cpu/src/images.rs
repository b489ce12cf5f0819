//! The operations of a model that makes images.

use std::ops::Range;

use shardfleet_backend::{Factors, FeatureMap, FullAttention, ImageOperations, Norm, Placement, Result, Window};

use crate::{
    Arithmetic, Cpu, Operation,
    buffer::Buffer,
    footprint::BAND_VALUES,
    kernels::{convolution, modulation, peak::Work, rows::for_each_row},
    memory::Region,
};

fn factors(Factors(row, part): Factors<'_, Buffer>, width: usize) -> &[f32] {
    &row.row(0)[part * width..][..width]
}

impl ImageOperations for Cpu {
    const BAND_VALUES: usize = BAND_VALUES;

    fn prepare_attention(&mut self, rows: usize, head_dim: usize) -> Result<()> {
        self.full_attention.reserve((&mut self.arena, self.pool.threads()), rows, head_dim)
    }

    fn zeros(&mut self, len: usize) -> Result<Region<f32>> {
        self.arena.resident_zeros(len)
    }

    fn select_rows(&mut self, buffer: &mut Buffer, rows: usize) {
        buffer.set_rows(rows);
    }

    fn write_rows(&mut self, values: &[f32], out: &mut Buffer) -> Result<()> {
        let width = out.width();
        out.set_rows(values.len() / width);
        for_each_row(&mut self.pool, out, |row, out| out[..width].copy_from_slice(&values[row * width..][..width]));
        self.done(|_| (Operation::Copy, None))
    }

    fn read_rows(&mut self, sums: &Buffer, out: &mut Vec<f32>) -> Result<()> {
        (0..sums.rows()).for_each(|row| out.extend_from_slice(&sums.row(row)[..sums.width()]));
        self.done(|_| (Operation::Copy, None))
    }

    fn copy_rows(&mut self, input: &Buffer, rows: Range<usize>, out: &mut Buffer, first: usize) -> Result<()> {
        let stride = out.stride();
        out.set_rows(first + rows.len());
        out.values_mut()[first * stride..].copy_from_slice(&input.values()[rows.start * stride..rows.end * stride]);
        self.done(|_| (Operation::Copy, None))
    }

    fn modulated_norm(
        &mut self,
        sums: &Buffer,
        shift_and_scale: [Factors<'_, Buffer>; 2],
        epsilon: f32,
        out: &mut Buffer,
    ) -> Result<()> {
        let shift_and_scale = shift_and_scale.map(|part| factors(part, sums.width()));
        modulation::modulated_norm((self.isa, &mut self.pool), sums, shift_and_scale, epsilon, out);
        self.done(|_| (Operation::Norm, None))
    }

    fn add_gated(&mut self, sums: &mut Buffer, delta: &Buffer, gate: Factors<'_, Buffer>) -> Result<()> {
        modulation::add_gated((self.isa, &mut self.pool), sums, delta, factors(gate, delta.width()));
        self.done(|_| (Operation::Scale, None))
    }

    fn norm_and_rotate(
        &mut self,
        qkv: &mut Buffer,
        head_dim: usize,
        norms: &[Norm<Region<f32>>; 2],
        turns: Option<&Buffer>,
    ) -> Result<()> {
        modulation::norm_and_rotate((self.isa, &mut self.pool), qkv, head_dim, norms, turns);
        self.done(|_| (Operation::RotateAndStore, None))
    }

    fn attend_all(&mut self, qkv: &Buffer, attention: &FullAttention<'_, Region<f32>>, out: &mut Buffer) -> Result<()> {
        self.full_attention.run((self.isa, &mut self.pool), qkv, attention, out);
        let multiply_adds = 2 * out.rows() * out.rows() * out.width();
        self.done(|_| (Operation::Attend, Some(Work { arithmetic: Arithmetic::Int16, multiply_adds, bytes: 0 })))
    }

    fn channel_moments(&mut self, (values, map): (&Region<f32>, FeatureMap), out: &mut Buffer) -> Result<()> {
        convolution::channel_moments((self.isa, &mut self.pool), (values, map), out);
        self.done(|_| (Operation::Norm, None))
    }

    fn patches(
        &mut self,
        (values, map): (&Region<f32>, FeatureMap),
        window: &Window<'_, Buffer>,
        pixels: Range<usize>,
        out: &mut Buffer,
    ) -> Result<()> {
        convolution::patches((self.isa, &mut self.pool), (values, map), window, pixels, out);
        self.done(|_| (Operation::Patches, None))
    }

    fn place(&mut self, sums: &Buffer, placement: &Placement<'_, Region<f32>>, map: &mut Region<f32>) -> Result<()> {
        convolution::place((self.isa, &mut self.pool), sums, placement, map);
        self.done(|_| (Operation::Copy, None))
    }
}
