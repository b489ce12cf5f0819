//! The operations of a model that makes images, as launches.

use std::ops::Range;

use shardfleet_backend::{
    Factors, FeatureMap, FullAttention, ImageOperations, MOMENT_PARTS, Norm, Placement, Result, Window,
};

use super::{Cuda, blame};
use crate::{
    buffer::Buffer,
    ffi::{
        memory::{Array, Pinned, Ptr},
        nccl::Nccl,
    },
    footprint::BAND_VALUES,
    images::Images,
    params::{
        FullAttentionParams, GatedSumParams, HeadNormParams, MomentParams, NormParams, PlaceParams, ROTATED_HEAD,
        ROW_THREADS, WindowParams,
    },
};

const FOR_IMAGES: &str = "the limits were those of a model that makes images or takes pictures";
/// What one copy brings back from the GPU.
const READ_BYTES: usize = 8 << 20;
/// What a block of most of these kernels takes.
pub(super) const BLOCK_VALUES: usize = 8 * ROW_THREADS as usize;

fn factors(Factors(row, part): Factors<'_, Buffer>, of: &Buffer) -> Ptr<f32> {
    assert!(of.width == of.stride && (part + 1) * of.width <= row.width);
    row.floats(1).add(part * of.width)
}

impl Cuda {
    pub(super) fn images(&self) -> &Images {
        self.images.as_ref().expect(FOR_IMAGES)
    }
}

impl ImageOperations for Cuda {
    const BAND_VALUES: usize = BAND_VALUES;

    fn prepare_attention(&mut self, _: usize, _: usize) -> Result<()> {
        Ok(())
    }

    fn zeros(&mut self, len: usize) -> Result<Array<f32>> {
        Array::zeros(&self.context, len)
    }

    fn select_rows(&mut self, _: &mut Buffer, rows: usize) {
        self.step.rows = rows;
    }

    fn write_rows(&mut self, values: &[f32], out: &mut Buffer) -> Result<()> {
        self.step.rows = values.len() / out.width;
        let written = out.write(&mut self.uploader, self.precision, values);
        written.map_err(|error| blame(self.nccl(), error, self.uploader.patience))
    }

    fn read_rows(&mut self, sums: &Buffer, out: &mut Vec<f32>) -> Result<()> {
        let (peers, patience) = (self.peers.as_ref().map(|peers| &peers.nccl), self.uploader.patience);
        let received = match &mut self.received {
            Some(received) => received,
            absent => absent.insert(Pinned::new(&self.context, READ_BYTES)?),
        };
        let most = READ_BYTES / sums.row_bytes();
        for first in (0..self.step.rows).step_by(most) {
            let count = most.min(self.step.rows - first);
            received.fetch(sums.floats(first + count).add(first * sums.stride), count * sums.stride)?;
            let bytes = received.contents(patience, || peers.map_or(Ok(()), Nccl::check_health));
            let floats: &[f32] = bytemuck::cast_slice(bytes.map_err(|error| blame(peers, error, patience))?);
            floats.chunks(sums.stride).take(count).for_each(|row| out.extend_from_slice(&row[..sums.width]));
        }
        Ok(())
    }

    fn copy_rows(&mut self, input: &Buffer, rows: Range<usize>, out: &mut Buffer, first: usize) -> Result<()> {
        assert_eq!(input.row_bytes(), out.row_bytes());
        self.step.rows = first + rows.len();
        input.copy_rows(rows.clone(), out.rows(first, rows.len()))
    }

    fn modulated_norm(
        &mut self,
        sums: &Buffer,
        [shift, scale]: [Factors<'_, Buffer>; 2],
        epsilon: f32,
        out: &mut Buffer,
    ) -> Result<()> {
        let params = NormParams {
            residual: sums.floats(self.step.rows),
            delta: Ptr::NULL,
            weight: factors(scale, sums),
            bias: factors(shift, sums),
            out: out.halves(self.step.rows),
            width: out.width as u32,
            stride: out.stride as u32,
            centred: 1,
            in_place: 0,
            epsilon,
            weight_offset: 1.0,
        };
        self.kernels.add_norm.launch([self.step.rows, 1], params)
    }

    fn add_gated(&mut self, sums: &mut Buffer, delta: &Buffer, gate: Factors<'_, Buffer>) -> Result<()> {
        let (rows, stride, gate) = (self.step.rows, sums.stride, factors(gate, sums));
        let params = GatedSumParams { sums: sums.floats(rows), delta: delta.floats(rows), gate, stride: stride as u32 };
        self.images().add_gated.launch([rows, stride.div_ceil(BLOCK_VALUES)], params)
    }

    fn norm_and_rotate(
        &mut self,
        qkv: &mut Buffer,
        head_dim: usize,
        [queries, keys]: &[Norm<Array<f32>>; 2],
        turns: Option<&Buffer>,
    ) -> Result<()> {
        assert_eq!(head_dim, ROTATED_HEAD as usize);
        let (rows, width) = (self.step.rows, qkv.width / 3);
        let params = HeadNormParams {
            qkv: qkv.halves(rows),
            query_norm: queries.weight.range(0, head_dim),
            key_norm: keys.weight.range(0, head_dim),
            turns: turns.map_or(Ptr::NULL, |turns| turns.floats(rows)),
            heads: (width / head_dim) as u32,
            epsilon: queries.epsilon,
        };
        self.images().norm_and_rotate.launch([rows, (2 * width).div_ceil(BLOCK_VALUES)], params)
    }

    fn attend_all(&mut self, qkv: &Buffer, attention: &FullAttention<'_, Array<f32>>, out: &mut Buffer) -> Result<()> {
        let &FullAttention { head_dim, scale, bias } = attention;
        let (rows, heads) = (self.step.rows, out.width / head_dim);
        assert!(qkv.width == 3 * out.width && bias.is_none_or(|(_, reach)| rows <= reach + 1));
        let params = FullAttentionParams {
            qkv: qkv.halves(rows),
            out: out.halves(rows),
            bias: bias.map_or(Ptr::NULL, |(table, reach)| table.range(0, heads * (2 * reach + 1))),
            reach: bias.map_or(0, |(_, reach)| reach as u32),
            rows: rows as u32,
            heads: heads as u32,
            scale,
        };
        let (variant, kernel) = self.images().attention(head_dim, bias.is_some())?;
        kernel.launch(variant.grid(rows, heads), params)
    }

    fn channel_moments(&mut self, (values, map): (&Array<f32>, FeatureMap), out: &mut Buffer) -> Result<()> {
        assert!(map.channels.is_multiple_of(8) && out.width == 2 * map.channels);
        self.step.rows = MOMENT_PARTS;
        let params = MomentParams {
            map: values.range(0, map.values()),
            out: out.floats(MOMENT_PARTS),
            pixels: map.pixels() as u32,
            channels: map.channels as u32,
        };
        self.images().channel_moments.launch([MOMENT_PARTS, 1], params)
    }

    fn patches(
        &mut self,
        (values, map): (&Array<f32>, FeatureMap),
        &Window { size, doubled, affine, silu }: &Window<'_, Buffer>,
        pixels: Range<usize>,
        out: &mut Buffer,
    ) -> Result<()> {
        assert!(affine.stride == map.channels && out.stride == size * size * map.channels);
        self.step.rows = pixels.len();
        let params = WindowParams {
            map: values.range(0, map.values()),
            affine: affine.floats(2),
            out: out.halves(pixels.len()),
            width: map.width as u32,
            height: map.height as u32,
            channels: map.channels as u32,
            size: size as u32,
            doubled: doubled.into(),
            silu: silu.into(),
            first_pixel: pixels.start as u32,
            values: (pixels.len() * out.stride) as u32,
        };
        self.images().gather_patches.launch([(params.values as usize).div_ceil(BLOCK_VALUES), 1], params)
    }

    fn place(&mut self, sums: &Buffer, placement: &Placement<'_, Array<f32>>, map: &mut Array<f32>) -> Result<()> {
        assert_eq!(sums.width, sums.stride);
        let (&Placement { first_pixel, factor, bias, accumulate }, values) = (placement, self.step.rows * sums.width);
        let params = PlaceParams {
            sums: sums.floats(self.step.rows),
            bias: bias.map_or(Ptr::NULL, |bias| bias.range(0, sums.width)),
            map: map.range(first_pixel * sums.width, values),
            values: values as u32,
            channels: sums.width as u32,
            factor,
            accumulate: accumulate.into(),
        };
        self.images().place_pixels.launch([values.div_ceil(BLOCK_VALUES), 1], params)
    }
}
