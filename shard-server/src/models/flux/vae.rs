//! The VAE's decoder, from a latent to pixels.
//!
//! Only two feature maps exist at a time, both in `f32`. A convolution is a product with the patches of a band of
//! pixels, band after band, and its group norm is applied as the patches are gathered. So the norms see the whole
//! image, as they would not in tiles.

use std::ops::Range;

use shardfleet_backend::{
    self as backend, BufferKind, FeatureMap, FullAttention, MOMENT_PARTS, Placement, Tensors, Window,
};
use shardfleet_checkpoint::{Component, VaeSpec};

use super::{Grid, Layout, PipelineOperations};
use crate::{
    Failure,
    loader::{PipelineBuilder, Product, WeightSlice},
};

const EPSILON: f64 = 1e-6;
/// An input that has no norm is scaled down to below this, so that it fits float16.
const LARGEST_INPUT: f32 = 16_384.0;
const COLOURS: usize = 3;

struct GroupNorm {
    weight: Vec<f32>,
    bias: Vec<f32>,
}

struct Convolution<B: Tensors> {
    /// With it comes SiLU.
    norm: Option<GroupNorm>,
    /// Whether its input is first doubled in size.
    doubles: bool,
    size: usize,
    outputs: usize,
    /// The most pixels that it makes at a time.
    band: usize,
    matrix: B::Matrix,
    bias: B::Vector,
}

enum Layer<B: Tensors> {
    Residual {
        first: Convolution<B>,
        second: Convolution<B>,
        shortcut: Option<Convolution<B>>,
    },
    Attention(Attention<B>),
    /// Its result takes the place of the stream.
    Plain(Convolution<B>),
}

/// One head, as wide as the map.
struct Attention<B: Tensors> {
    norm: GroupNorm,
    qkv_matrix: B::Matrix,
    output: B::Matrix,
    /// It holds the normed pixels, and later what they attended to.
    operands: B::Buffer,
    qkv: B::Buffer,
    sums: B::Buffer,
}

/// A buffer for each width that is asked for.
struct ByWidth<B: Tensors>(Vec<(usize, B::Buffer)>);

impl<B: Tensors> ByWidth<B> {
    fn add(
        &mut self,
        builder: &mut impl PipelineBuilder<B>,
        rows: usize,
        width: usize,
        kind: BufferKind,
    ) -> Result<(), Failure> {
        if self.0.iter().all(|(other, _)| *other != width) {
            self.0.push((width, builder.buffer(rows, width, kind)?));
        }
        Ok(())
    }

    fn get(&mut self, width: usize) -> &mut B::Buffer {
        &mut self.0.iter_mut().find(|(other, _)| *other == width).expect("it was made with its convolution").1
    }
}

/// What the layers take turns with.
struct Room<B: Tensors> {
    norm_groups: usize,
    moments: ByWidth<B>,
    affines: ByWidth<B>,
    patches: ByWidth<B>,
    sums: ByWidth<B>,
}

pub struct Vae<B: Tensors> {
    spec: VaeSpec,
    layers: Vec<Layer<B>>,
    last: Convolution<B>,
    last_bias: Vec<f32>,
    room: Room<B>,
    /// The latent, as a product's sums are held.
    latent: B::Buffer,
    maps: [B::Vector; 2],
}

/// Builds the layers in order, and follows the size of the largest image through them.
struct Builder<'a, B: Tensors, P> {
    parts: &'a mut P,
    room: Room<B>,
    band_values: usize,
    /// The narrowest map between the latent and the colours.
    narrowest: usize,
    most_pixels: usize,
    pixels: usize,
    channels: usize,
    /// What each of the two maps must hold, and which of them is the stream.
    lens: [usize; 2],
    stream: usize,
}

impl<B: Tensors, P: PipelineBuilder<B>> Builder<'_, B, P> {
    /// The rows of a buffer of patches that are so wide.
    fn band(&self, width: usize) -> usize {
        (self.band_values / width.max(9 * self.narrowest)).clamp(1, self.most_pixels)
    }

    fn hold(&mut self, map: usize, channels: usize) {
        self.lens[map] = self.lens[map].max(self.pixels * channels);
    }

    fn group_norm(&mut self, name: &str, channels: usize) -> Result<GroupNorm, Failure> {
        let [weight, bias] = ["weight", "bias"].map(|it| self.parts.floats(&format!("{name}.{it}"), &[channels]));
        Ok(GroupNorm { weight: weight?, bias: bias? })
    }

    /// Also gives its bias.
    fn convolution(
        &mut self,
        (name, norm): (&str, Option<&str>),
        [outputs, inputs, size]: [usize; 3],
    ) -> Result<(Convolution<B>, Vec<f32>), Failure> {
        let (width, bias) = (size * size * inputs, self.parts.floats(&format!("{name}.bias"), &[outputs])?);
        let [patch_rows, sum_rows] = [width, 9 * outputs].map(|width| self.band(width));
        self.room.moments.add(self.parts, MOMENT_PARTS, 2 * inputs, BufferKind::Sums)?;
        self.room.affines.add(self.parts, 2, inputs, BufferKind::Sums)?;
        self.room.patches.add(self.parts, patch_rows, width, BufferKind::Operands)?;
        self.room.sums.add(self.parts, sum_rows, outputs, BufferKind::Sums)?;
        let band = patch_rows.min(sum_rows);
        let convolution = Convolution {
            norm: norm.map(|name| self.group_norm(name, inputs)).transpose()?,
            doubles: false,
            size,
            outputs,
            band,
            matrix: self.parts.kernel(&format!("{name}.weight"), [outputs, inputs, size], band)?,
            bias: self.parts.vector(&bias)?,
        };
        Ok((convolution, bias))
    }

    fn plain(&mut self, name: &str, outputs: usize, doubles: bool) -> Result<Layer<B>, Failure> {
        let (convolution, _) = self.convolution((name, None), [outputs, self.channels, 3])?;
        (self.pixels, self.channels, self.stream) =
            (self.pixels * if doubles { 4 } else { 1 }, outputs, 1 - self.stream);
        self.hold(self.stream, outputs);
        Ok(Layer::Plain(Convolution { doubles, ..convolution }))
    }

    fn residual(&mut self, path: &str, outputs: usize) -> Result<Layer<B>, Failure> {
        let inputs = std::mem::replace(&mut self.channels, outputs);
        (0..2).for_each(|map| self.hold(map, outputs));
        let mut normed = |number: u8, inputs| {
            let names = (format!("{path}.conv{number}"), format!("{path}.norm{number}"));
            Ok::<_, Failure>(self.convolution((&names.0, Some(&names.1)), [outputs, inputs, 3])?.0)
        };
        let (first, second) = (normed(1, inputs)?, normed(2, outputs)?);
        let shortcut = (inputs != outputs)
            .then(|| self.convolution((&format!("{path}.conv_shortcut"), None), [outputs, inputs, 1]));
        Ok(Layer::Residual { first, second, shortcut: shortcut.transpose()?.map(|(it, _)| it) })
    }

    fn attention(&mut self, path: &str) -> Result<Layer<B>, Failure> {
        let (rows, width, product) = (self.pixels, self.channels, Product::new(self.pixels, None));
        let qkv = ["to_q", "to_k", "to_v"].map(|name| WeightSlice::outputs(name, [width; 2], 0..width, true));
        self.parts.prepare_attention(rows, width)?;
        Ok(Layer::Attention(Attention {
            norm: self.group_norm(&format!("{path}group_norm"), width)?,
            qkv_matrix: self.parts.matrix(path, &qkv, product)?,
            output: self.parts.matrix(path, &[WeightSlice::whole("to_out.0", [width; 2], true)], product)?,
            operands: self.parts.buffer(rows, width, BufferKind::Operands)?,
            qkv: self.parts.buffer(rows, 3 * width, BufferKind::Operands)?,
            sums: self.parts.buffer(rows, width, BufferKind::Sums)?,
        }))
    }
}

impl<B: Tensors> Vae<B> {
    pub fn build(parts: &mut impl PipelineBuilder<B>, layout: Layout<'_>, band_values: usize) -> Result<Self, Failure> {
        parts.open(Component::Vae)?;
        let (spec, pixels) = (layout.spec.vae.clone(), 4 * layout.image_tokens);
        let [moments, affines, patches, sums] = [(); 4].map(|()| ByWidth(Vec::new()));
        let latent = parts.buffer(pixels, spec.latent_channels, BufferKind::Sums)?;
        let mut builder = Builder {
            parts,
            room: Room { norm_groups: spec.norm_groups, moments, affines, patches, sums },
            band_values,
            narrowest: spec.widths.iter().copied().fold(usize::MAX, usize::min),
            most_pixels: layout.image_tokens * layout.spec.token_pixels().pow(2),
            pixels,
            channels: spec.latent_channels,
            lens: [pixels * spec.latent_channels, 0],
            stream: 0,
        };
        let mut layers = vec![
            builder.plain("decoder.conv_in", spec.widths[0], false)?,
            builder.residual("decoder.mid_block.resnets.0", spec.widths[0])?,
            builder.attention("decoder.mid_block.attentions.0.")?,
            builder.residual("decoder.mid_block.resnets.1", spec.widths[0])?,
        ];
        for (level, &width) in spec.widths.iter().enumerate() {
            for index in 0..spec.residual_blocks {
                layers.push(builder.residual(&format!("decoder.up_blocks.{level}.resnets.{index}"), width)?);
            }
            if level + 1 < spec.widths.len() {
                layers.push(builder.plain(&format!("decoder.up_blocks.{level}.upsamplers.0.conv"), width, true)?);
            }
        }
        let names = ("decoder.conv_out", Some("decoder.conv_norm_out"));
        let (last, last_bias) = builder.convolution(names, [COLOURS, builder.channels, 3])?;
        let Builder { parts, room, lens, .. } = builder;
        Ok(Self { spec, layers, last, last_bias, room, latent, maps: [parts.zeros(lens[0])?, parts.zeros(lens[1])?] })
    }
}

/// What a convolution reads, and how it has been scaled.
#[derive(Clone, Copy)]
struct Input {
    map: FeatureMap,
    factor: f32,
}

impl<B: Tensors> Convolution<B> {
    fn output(&self, FeatureMap { width, height, .. }: FeatureMap) -> FeatureMap {
        let zoom = if self.doubles { 2 } else { 1 };
        FeatureMap { width: zoom * width, height: zoom * height, channels: self.outputs }
    }

    /// The pixels of each band. Their order lets a 1 by 1 convolution write over its own input.
    fn bands(&self, input: FeatureMap) -> Vec<Range<usize>> {
        let pixels = self.output(input).pixels();
        let mut bands: Vec<_> =
            (0..pixels).step_by(self.band).map(|first| first..pixels.min(first + self.band)).collect();
        if self.outputs > input.channels {
            bands.reverse();
        }
        bands
    }
}

impl<B: PipelineOperations> Room<B> {
    /// Writes the affine that applies `norm` to this map, or with none, that scales it to fit float16.
    fn prepare(
        &mut self,
        backend: &mut B,
        (values, map): (&B::Vector, FeatureMap),
        norm: Option<&GroupNorm>,
    ) -> backend::Result<Input> {
        let (channels, buffer, mut parts) = (map.channels, self.moments.get(2 * map.channels), Vec::new());
        backend.channel_moments((values, map), buffer)?;
        backend.read_rows(buffer, &mut parts)?;
        let (mut affine, mut factor) = (vec![0.0; 2 * channels], 1.0);
        if let Some(GroupNorm { weight, bias }) = norm {
            let (mut totals, group) = (vec![0.0; 2 * channels], channels / self.norm_groups);
            for part in parts.chunks(2 * channels) {
                totals.iter_mut().zip(part).for_each(|(total, value)| *total += f64::from(*value));
            }
            let mean = |first: usize| totals[first..][..group].iter().sum::<f64>() / (group * map.pixels()) as f64;
            for channel in 0..channels {
                let [mean, squares] = [0, channels].map(|start| mean(start + channel / group * group));
                let scale = f64::from(weight[channel]) / ((squares - mean * mean).abs() + EPSILON).sqrt();
                (affine[channel], affine[channels + channel]) = (scale as f32, bias[channel] - (mean * scale) as f32);
            }
        } else {
            let largest =
                parts.chunks(2 * channels).flat_map(|part| &part[channels..]).copied().fold(0.0, f32::max).sqrt();
            factor = (LARGEST_INPUT / largest).log2().floor().min(0.0).exp2();
            affine[..channels].fill(factor);
        }
        backend.write_rows(&affine, self.affines.get(channels))?;
        Ok(Input { map, factor })
    }

    /// The sums of a band, without the bias, and scaled as the input is.
    fn band(
        &mut self,
        backend: &mut B,
        convolution: &Convolution<B>,
        (values, map): (&B::Vector, FeatureMap),
        pixels: Range<usize>,
    ) -> backend::Result<&B::Buffer> {
        let &Convolution { size, doubles, outputs, .. } = convolution;
        let (patches, sums) = (self.patches.get(size * size * map.channels), self.sums.get(outputs));
        let window =
            Window { size, doubled: doubles, affine: self.affines.get(map.channels), silu: convolution.norm.is_some() };
        backend.patches((values, map), &window, pixels, patches)?;
        backend.linear(patches, &convolution.matrix, sums)?;
        Ok(sums)
    }

    /// Convolves the map `from` into the map `to`, or with `accumulate`, onto it. Gives the shape of the result.
    fn convolve(
        &mut self,
        backend: &mut B,
        convolution: &Convolution<B>,
        (maps, shape): (&mut [B::Vector; 2], FeatureMap),
        (from, to, accumulate): (usize, usize, bool),
    ) -> backend::Result<FeatureMap> {
        let Input { map, factor } = self.prepare(backend, (&maps[from], shape), convolution.norm.as_ref())?;
        for pixels in convolution.bands(map) {
            let placement = Placement {
                first_pixel: pixels.start,
                factor: factor.recip(),
                bias: Some(&convolution.bias),
                accumulate,
            };
            let sums = self.band(backend, convolution, (&maps[from], map), pixels)?;
            backend.place(sums, &placement, &mut maps[to])?;
        }
        Ok(convolution.output(map))
    }

    fn attend(
        &mut self,
        backend: &mut B,
        layer: &mut Attention<B>,
        (values, map): (&mut B::Vector, FeatureMap),
    ) -> backend::Result<()> {
        self.prepare(backend, (values, map), Some(&layer.norm))?;
        let window = Window { size: 1, doubled: false, affine: self.affines.get(map.channels), silu: false };
        backend.patches((values, map), &window, 0..map.pixels(), &mut layer.operands)?;
        backend.linear(&layer.operands, &layer.qkv_matrix, &mut layer.qkv)?;
        let attention =
            FullAttention { head_dim: map.channels, scale: (map.channels as f32).sqrt().recip(), bias: None };
        backend.attend_all(&layer.qkv, &attention, &mut layer.operands)?;
        backend.linear(&layer.operands, &layer.output, &mut layer.sums)?;
        backend.place(&layer.sums, &Placement { first_pixel: 0, factor: 1.0, bias: None, accumulate: true }, values)
    }
}

impl<B: PipelineOperations> Vae<B> {
    /// Red, green and blue for each pixel, from about -1 to 1. `latent` is `[token, channel, y, x]`.
    pub fn decode(&mut self, backend: &mut B, latent: &[f32], grid: Grid) -> backend::Result<Vec<f32>> {
        let Self { spec, room, maps, .. } = self;
        let mut shape = FeatureMap { width: 2 * grid.columns, height: 2 * grid.rows, channels: spec.latent_channels };
        let unpacked = (0..shape.values()).map(|at| {
            let (y, x, channel) =
                (at / shape.channels / shape.width, at / shape.channels % shape.width, at % shape.channels);
            let token = y / 2 * grid.columns + x / 2;
            latent[(token * shape.channels + channel) * 4 + y % 2 * 2 + x % 2] / spec.scale + spec.shift
        });
        backend.write_rows(&unpacked.collect::<Vec<_>>(), &mut self.latent)?;
        backend.place(
            &self.latent,
            &Placement { first_pixel: 0, factor: 1.0, bias: None, accumulate: false },
            &mut maps[0],
        )?;

        let mut stream = 0;
        for layer in &mut self.layers {
            let other = 1 - stream;
            match layer {
                Layer::Residual { first, second, shortcut } => {
                    let hidden = room.convolve(backend, first, (maps, shape), (stream, other, false))?;
                    if let Some(shortcut) = shortcut {
                        room.convolve(backend, shortcut, (maps, shape), (stream, stream, false))?;
                    }
                    shape = room.convolve(backend, second, (maps, hidden), (other, stream, true))?;
                }
                Layer::Attention(attention) => room.attend(backend, attention, (&mut maps[stream], shape))?,
                Layer::Plain(convolution) => {
                    shape = room.convolve(backend, convolution, (maps, shape), (stream, other, false))?;
                    stream = other;
                }
            }
        }

        let (source, mut colours) = ((&maps[stream], shape), Vec::with_capacity(COLOURS * shape.pixels()));
        room.prepare(backend, source, self.last.norm.as_ref())?;
        for first in (0..shape.pixels()).step_by(self.last.band) {
            let sums = room.band(backend, &self.last, source, first..shape.pixels().min(first + self.last.band))?;
            backend.read_rows(sums, &mut colours)?;
        }
        for pixel in colours.as_chunks_mut::<COLOURS>().0 {
            pixel.iter_mut().zip(&self.last_bias).for_each(|(colour, bias)| *colour += bias);
        }
        Ok(colours)
    }
}
