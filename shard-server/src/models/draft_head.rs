//! A model's own head for multi-token prediction.
//!
//! At each position it takes the model's final hidden state there and the token that follows, and guesses the one after.
//! Its layer has keys and values in the model's pool, so a prefix that is cached has them too.

use shardfleet_backend::{self as backend, BufferKind, Graph, Norm, Sampling, Stepping, Tensors};
use shardfleet_checkpoint::{DraftHeadSpec, ModelConfig};

use super::layers::{Buffers, LayerOperations, Stack};
use crate::{
    Failure,
    loader::{Builder, Role, Rows, WeightSlice},
};

pub struct DraftHead<B: Tensors> {
    embedding: Input<B>,
    hidden: Input<B>,
    /// In place, like the model's, so that either's result can feed the next guess.
    final_norm: Norm<B::Vector>,
    /// `[rows, hidden]`. Of it and the stack's residual, one has the hidden states while the other is the layer's stream.
    spare: B::Buffer,
}

/// One of the two things that are joined, with its half of the projection.
struct Input<B: Tensors> {
    norm: Norm<B::Vector>,
    projection: B::Matrix,
}

impl<B: Tensors> DraftHead<B> {
    pub fn build(builder: &mut impl Builder<B>, config: &ModelConfig, spec: &DraftHeadSpec) -> Result<Self, Failure> {
        let (width, layer) = (config.hidden_size, config.draft_head_scope());
        let mut input = |norm, first: usize| -> Result<_, Failure> {
            let half = WeightSlice::inputs(spec.projection, [width, 2 * width], first..first + width, false);
            let projection = builder.matrix(layer.map_or(Role::Other, Role::Gate), &[half], None)?;
            Ok(Input { norm: builder.norm(layer, norm, width)?, projection })
        };
        Ok(Self {
            embedding: input(&spec.embedding_norm, 0)?,
            hidden: input(&spec.hidden_norm, width)?,
            final_norm: Norm { in_place: true, ..builder.norm(layer, &spec.final_norm, width)? },
            spare: builder.buffer(Rows::Tokens, width, BufferKind::Sums)?,
        })
    }
}

impl<B: LayerOperations + Sampling + Stepping> DraftHead<B> {
    /// Stores its keys and values for the rows of the model's step, once that has sampled. Their hidden states stay.
    pub fn follow(
        &mut self,
        backend: &mut B,
        (table, stack): Model<'_, B>,
        kv: &mut [B::KvPool],
    ) -> backend::Result<()> {
        let Stack { draft_layer, buffers, .. } = stack;
        let layer = draft_layer.as_ref().expect("a head has a layer");
        backend.run(Graph::HeadKeys, |backend| {
            let Buffers { residual, normed, delta, .. } = buffers;
            join(backend, (table, [&self.embedding, &self.hidden]), [&mut self.spare, residual], [normed, delta])?;
            backend.add_norm(&mut self.spare, Some(delta), &layer.mixer_residual.norm, normed)?;
            layer.mixer.store(backend, buffers, kv)
        })
    }

    /// Runs on a batch with a row for each of its `picks`, which name the hidden states that were last made.
    pub fn forward(
        &mut self,
        backend: &mut B,
        (table, stack): Model<'_, B>,
        kv: &mut [B::KvPool],
        picks: usize,
    ) -> backend::Result<()> {
        let Stack { draft_layer, buffers, .. } = stack;
        let layer = draft_layer.as_mut().expect("a head has a layer");
        backend.gather(&buffers.residual, 0..picks, &mut self.spare)?;
        backend.run(Graph::Head, |backend| {
            let Buffers { residual, normed, delta, .. } = buffers;
            join(backend, (table, [&self.embedding, &self.hidden]), [residual, &mut self.spare], [normed, delta])?;
            buffers.add_norm(backend, &layer.mixer_residual.norm)?;
            layer.mixer.forward(backend, buffers, kv, false)?;
            buffers.add_norm(backend, &layer.mlp_residual.norm)?;
            layer.mlp.forward(backend, buffers)?;
            buffers.add_norm(backend, &self.final_norm)
        })
    }
}

/// The model's embeddings and layers.
type Model<'a, B> = (&'a <B as Tensors>::Matrix, &'a mut Stack<B>);

/// Leaves the layer's input as the sum of `stream` and `delta`.
fn join<B: LayerOperations + Sampling>(
    backend: &mut B,
    (table, [of_embedding, of_hidden]): (&B::Matrix, [&Input<B>; 2]),
    [stream, hidden]: [&mut B::Buffer; 2],
    [normed, delta]: [&mut B::Buffer; 2],
) -> backend::Result<()> {
    backend.embed_next(table, stream)?;
    backend.all_reduce(stream)?;
    backend.add_norm(stream, None, &of_embedding.norm, normed)?;
    backend.linear(normed, &of_embedding.projection, stream)?;
    backend.add_norm(hidden, None, &of_hidden.norm, normed)?;
    backend.linear(normed, &of_hidden.projection, delta)
}
