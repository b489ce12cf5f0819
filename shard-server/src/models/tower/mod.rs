//! The vision tower of every family: from a tile's pixels to an embedding for each of its tokens.
//!
//! It takes one tile at a time and one layer at a time, so that steps can come between its layers, and no batch can
//! change its bits. Every rank has all of it, and so they are the same on any number of ranks.

mod connector;
mod patches;

use connector::Connector;
use patches::Patches;
pub use patches::Tile;
use shardfleet_backend::{
    self as backend, BufferKind, FullAttention, ImageOperations, Norm, Operations, PictureOperations, Tensors,
};
use shardfleet_checkpoint::TowerSpec;

use super::layers::projections;
use crate::{
    Failure,
    assignment::PictureRoom,
    loader::{PipelineBuilder, Product, WeightSlice, ungated},
};

/// Patches that the host prepares at a time.
const BAND: usize = 1024;

pub trait TowerOperations: Operations + ImageOperations + PictureOperations {}

impl<B: Operations + ImageOperations + PictureOperations> TowerOperations for B {}

pub struct Tower<B: Tensors> {
    pub spec: TowerSpec,
    pub room: PictureRoom,
    patch_embedding: B::Matrix,
    /// On the host, since each size of tile has positions of its own.
    patch_bias: Vec<f32>,
    positions: Vec<f32>,
    layers: Vec<Layer<B>>,
    final_norm: Norm<B::Vector>,
    connector: Connector<B>,
    buffers: Buffers<B>,
    /// What it has made, and then what each of its deepstack layers has.
    pub embeddings: Vec<B::Buffer>,
}

struct Layer<B: Tensors> {
    norms: [Norm<B::Vector>; 2],
    qkv: B::Matrix,
    attention_output: B::Matrix,
    mlp_input: B::Matrix,
    mlp_output: B::Matrix,
}

struct Buffers<B: Tensors> {
    /// For a band.
    patches: B::Buffer,
    positions: B::Buffer,
    /// It and `turns` are all that lasts from one layer to the next.
    stream: B::Buffer,
    turns: Option<B::Buffer>,
    delta: B::Buffer,
    /// A branch's input, and then attention's output.
    normed: B::Buffer,
    qkv: B::Buffer,
    activated: B::Buffer,
}

impl<B: Tensors> Tower<B> {
    /// `width` is the decoder's.
    pub fn build(
        builder: &mut impl PipelineBuilder<B>,
        spec: &TowerSpec,
        width: usize,
        room: PictureRoom,
    ) -> Result<Self, Failure> {
        Self::load(builder, spec, width, room).map_err(|Failure { cause, message }| Failure {
            cause,
            message: format!("{message}. That is in the vision tower, which --language-model-only leaves out"),
        })
    }

    fn load(
        builder: &mut impl PipelineBuilder<B>,
        spec: &TowerSpec,
        width: usize,
        room: PictureRoom,
    ) -> Result<Self, Failure> {
        let &TowerSpec { hidden_size: hidden, intermediate_size: mlp, patch_size: side, epsilon, names, .. } = spec;
        let (root, rows) = (builder.root(names.roots), room.tile * spec.patches());
        let (band, product) = (rows.min(BAND), Product::unbatched(rows));
        let layer = |index| {
            let path = &format!("{root}{}.{index}.", names.layers);
            let [first, second] = names.norms.map(|name| builder.norm(&format!("{path}{name}"), hidden, true, epsilon));
            let qkv = projections::slices(names.qkv, &vec![(hidden, 0..hidden); 3], hidden, true);
            let input = WeightSlice::outputs(names.mlp[0], [mlp, hidden], 0..mlp, true);
            Ok(Layer {
                norms: [first?, second?],
                qkv: builder.matrix(path, &qkv, product)?,
                attention_output: builder.matrix(
                    path,
                    &[WeightSlice::whole(names.output, [hidden; 2], true)],
                    product,
                )?,
                mlp_input: builder.matrix(path, &[input], product.then(ungated(spec.activation)))?,
                mlp_output: builder.matrix(path, &[WeightSlice::whole(names.mlp[1], [hidden, mlp], true)], product)?,
            })
        };
        let layers = (0..spec.layers).map(layer).collect::<Result<_, Failure>>()?;
        let kernel: Vec<_> = [hidden, 3].into_iter().chain(spec.frames).chain([side; 2]).collect();
        let (patches, positions) = (format!("{root}{}", names.patches), format!("{root}{}.weight", names.positions));
        let mut buffer = |rows, width, kind| builder.buffer(rows, width, kind);
        let this = Self {
            embeddings: (0..=spec.deepstack().len())
                .map(|_| buffer(room.rows, width, BufferKind::Operands))
                .collect::<Result<_, _>>()?,
            buffers: Buffers {
                patches: buffer(band, kernel[1..].iter().product(), BufferKind::Operands)?,
                positions: buffer(band, hidden, BufferKind::Sums)?,
                stream: buffer(rows, hidden, BufferKind::Sums)?,
                turns: spec.rope_theta.map(|_| buffer(rows, spec.head_dim(), BufferKind::Sums)).transpose()?,
                delta: buffer(rows, hidden, BufferKind::Sums)?,
                normed: buffer(rows, hidden, BufferKind::Operands)?,
                qkv: buffer(rows, 3 * hidden, BufferKind::Operands)?,
                activated: buffer(rows, mlp, BufferKind::Operands)?,
            },
            patch_embedding: builder.tensor(&format!("{patches}.weight"), &kernel, false, Product::unbatched(band))?,
            patch_bias: builder.floats(&format!("{patches}.bias"), &[hidden])?,
            positions: builder.floats(&positions, &[spec.position_side.pow(2), hidden])?,
            final_norm: Norm {
                in_place: true,
                ..builder.norm(&format!("{root}{}", names.final_norm), hidden, true, epsilon)?
            },
            connector: Connector::build(builder, spec, [room.tile, width])?,
            spec: spec.clone(),
            layers,
            room,
        };
        builder.prepare_attention(rows, spec.head_dim())?;
        builder.check_unread(&format!("{root}{}.", names.layers))?;
        Ok(this)
    }
}

impl<B: TowerOperations> Tower<B> {
    /// Makes `tile` the one that its layers work on.
    pub fn start(&mut self, backend: &mut B, tile: &Tile) -> backend::Result<()> {
        let (source, Buffers { patches, positions, stream, turns, delta, .. }) =
            (Patches { spec: &self.spec, tile }, &mut self.buffers);
        let (rows, mut values) = (tile.tokens() * self.spec.patches(), Vec::new());
        for band in (0..rows).step_by(BAND).map(|first| first..rows.min(first + BAND)) {
            values.clear();
            source.positions(band.clone(), [&self.positions, &self.patch_bias], &mut values);
            backend.write_rows(&values, positions)?;
            values.clear();
            source.values(band.clone(), &mut values);
            backend.write_rows(&values, patches)?;
            backend.linear(patches, &self.patch_embedding, delta)?;
            backend.add(delta, positions)?;
            backend.copy_rows(delta, 0..band.len(), stream, band.start)?;
        }
        let turns = turns.as_mut().zip(self.spec.rope_theta);
        turns.map_or(Ok(()), |(turns, theta)| backend.write_rows(&source.turns(theta), turns))
    }

    /// Takes that tile, of so many `tokens`, through one layer. Any embeddings that this gives go from `first_row` on.
    pub fn forward(&mut self, backend: &mut B, index: usize, tokens: usize, first_row: usize) -> backend::Result<()> {
        let (layer, Buffers { stream, turns, delta, normed, qkv, activated, .. }) =
            (&self.layers[index], &mut self.buffers);
        let (head_dim, rows) = (self.spec.head_dim(), tokens * self.spec.patches());
        backend.select_rows(stream, rows);
        backend.add_norm(stream, None, &layer.norms[0], normed)?;
        backend.linear(normed, &layer.qkv, qkv)?;
        turns.iter().try_for_each(|turns| backend.rotate_halves(qkv, turns))?;
        backend.attend_all(
            qkv,
            &FullAttention { head_dim, scale: (head_dim as f32).sqrt().recip(), bias: None },
            normed,
        )?;
        backend.linear(normed, &layer.attention_output, delta)?;

        backend.add_norm(stream, Some(delta), &layer.norms[1], normed)?;
        backend.linear(normed, &layer.mlp_input, activated)?;
        backend.linear(activated, &layer.mlp_output, delta)?;
        backend.add(stream, delta)?;

        let deepstack = self.spec.deepstack().iter().position(|&layer| layer == index);
        for deepstack in deepstack.map(Some).into_iter().chain((index + 1 == self.layers.len()).then_some(None)) {
            backend.select_rows(stream, rows);
            if deepstack.is_none() {
                backend.add_norm(stream, None, &self.final_norm, normed)?;
            }
            self.connector.forward(backend, [stream, normed], deepstack)?;
            let embeddings = &mut self.embeddings[deepstack.map_or(0, |index| index + 1)];
            backend.copy_rows(&self.connector.result, 0..tokens, embeddings, first_row)?;
            backend.select_rows(embeddings, self.room.rows);
        }
        Ok(())
    }
}
