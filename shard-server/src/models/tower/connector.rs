//! From the patches of a tower to a row of the decoder's width for each token.

use shardfleet_backend::{self as backend, Activation, BufferKind, Norm, Tensors};
use shardfleet_checkpoint::{self as checkpoint, TowerSpec};

use super::TowerOperations;
use crate::{
    Failure,
    loader::{PipelineBuilder, Product, WeightSlice},
};

pub struct Connector<B: Tensors> {
    /// Its matrices in turn, with the norm of a mean or of joined patches before them.
    last: Merger<B>,
    deepstack: Vec<Merger<B>>,
    /// How many patches a token is the mean of. With none, they are joined.
    mean_of: Option<usize>,
    /// For each token: the input of a norm, of the first matrix, and of a second.
    sums: B::Buffer,
    merged: B::Buffer,
    activated: B::Buffer,
    pub result: B::Buffer,
}

struct Merger<B: Tensors> {
    norm: Option<Norm<B::Vector>>,
    first: Option<B::Matrix>,
    output: B::Matrix,
}

impl<B: Tensors> Connector<B> {
    pub fn build(
        builder: &mut impl PipelineBuilder<B>,
        spec: &TowerSpec,
        [tokens, width]: [usize; 2],
    ) -> Result<Self, Failure> {
        let (root, product) = (builder.root(spec.names.connector_roots), Product::unbatched(tokens));
        let mean_of = matches!(spec.connector, checkpoint::Connector::Mean { .. }).then_some(spec.patches());
        let merged = spec.hidden_size * if mean_of.is_some() { 1 } else { spec.patches() };
        let slice = |module, outputs, bias| [WeightSlice::outputs(module, [outputs, merged], 0..outputs, bias)];
        let (last, deepstack) = match spec.connector {
            checkpoint::Connector::Linear(module) => {
                let output = builder.matrix(root, &slice(module, width, false), product)?;
                (Merger { norm: None, first: None, output }, Vec::new())
            }
            checkpoint::Connector::Mean { norm, matrix } => {
                let stored = builder.floats(&format!("{root}{norm}.weight"), &[merged])?;
                let weight = builder.vector(&stored.iter().map(|weight| 1.0 + weight).collect::<Vec<_>>())?;
                let norm = Some(Norm { weight, bias: None, centred: false, in_place: false, epsilon: spec.epsilon });
                let output = builder.tensor(&format!("{root}{matrix}"), &[merged, width], true, product)?;
                (Merger { norm, first: None, output }, Vec::new())
            }
            checkpoint::Connector::Mlp { path, modules: [first, second], ref deepstack, deepstack_path } => {
                let mut merger = |path: &str, has_norm: bool| -> Result<_, Failure> {
                    let norm = has_norm.then(|| builder.norm(&format!("{path}norm"), merged, true, spec.epsilon));
                    Ok(Merger {
                        norm: norm.transpose()?,
                        first: Some(builder.matrix(
                            path,
                            &slice(first, merged, true),
                            product.then(Activation::Gelu),
                        )?),
                        output: builder.matrix(path, &slice(second, width, true), product)?,
                    })
                };
                let inner = (0..deepstack.len()).map(|index| merger(&format!("{root}{deepstack_path}.{index}."), true));
                let inner = inner.collect::<Result<_, _>>()?;
                (merger(&format!("{root}{path}."), false)?, inner)
            }
        };
        let rows = |is_used: bool| if is_used { tokens } else { 1 };
        Ok(Self {
            sums: builder.buffer(rows(last.norm.is_some() || !deepstack.is_empty()), merged, BufferKind::Sums)?,
            merged: builder.buffer(tokens, merged, BufferKind::Operands)?,
            activated: builder.buffer(rows(last.first.is_some()), merged, BufferKind::Operands)?,
            result: builder.buffer(tokens, width, BufferKind::Operands)?,
            last,
            deepstack,
            mean_of,
        })
    }
}

impl<B: TowerOperations> Connector<B> {
    /// Writes and selects the rows of `result`: those of this `deepstack`, or the tower's own. Only for its own is
    /// `stream` the same as `normed`.
    pub fn forward(
        &mut self,
        backend: &mut B,
        [stream, normed]: [&B::Buffer; 2],
        deepstack: Option<usize>,
    ) -> backend::Result<()> {
        let Merger { norm, first, output } = deepstack.map_or(&self.last, |index| &self.deepstack[index]);
        if let Some(norm) = norm {
            match self.mean_of {
                Some(run) => backend.average_rows(stream, run, &mut self.sums)?,
                None => backend.join_rows(stream, &mut self.sums)?,
            }
            backend.add_norm(&mut self.sums, None, norm, &mut self.merged)?;
        } else {
            backend.join_rows(normed, &mut self.merged)?;
        }
        first.iter().try_for_each(|first| backend.linear(&self.merged, first, &mut self.activated))?;
        backend.linear(if first.is_some() { &self.activated } else { &self.merged }, output, &mut self.result)
    }
}
