//! What follows an encoder's layers where it gives logits: for labels, or for the tokens that may stand behind a mask.
//! A rank that has such a head has all of it.

use shardfleet_backend::{self as backend, BufferKind, ImageOperations, Norm, Operations, Tensors};
use shardfleet_checkpoint::{EncoderSpec, HeadNames, ModelConfig, Transform};

use crate::{
    Failure,
    loader::{Builder, Role, Rows, WeightSlice},
};

/// Masks whose logits exist at once.
const MASKS_AT_ONCE: usize = 16;

pub struct Classifier<B: Tensors> {
    dense: Option<B::Matrix>,
    /// With room for its input.
    norm: Option<(Norm<B::Vector>, B::Buffer)>,
    output: B::Matrix,
    transformed: B::Buffer,
}

impl<B: Tensors> Classifier<B> {
    fn build(
        builder: &mut impl Builder<B>,
        transform: Option<Transform>,
        output: &[WeightSlice],
        rows: Rows,
    ) -> Result<Self, Failure> {
        let hidden = output[0].inputs.len();
        let dense = transform.map(|Transform { dense, bias, activation, .. }| {
            builder.matrix(Role::Other, &[WeightSlice::whole(dense, [hidden, hidden], bias)], Some(activation))
        });
        let norm = match transform.and_then(|it| it.norm) {
            Some(spec) => Some((builder.norm(None, &spec, hidden)?, builder.buffer(rows, hidden, BufferKind::Sums)?)),
            None => None,
        };
        let rows = if dense.is_some() { rows } else { Rows::Fixed(1) };
        Ok(Self {
            dense: dense.transpose()?,
            norm,
            output: builder.matrix(Role::Other, output, None)?,
            transformed: builder.buffer(rows, hidden, BufferKind::Operands)?,
        })
    }

    /// For so many labels of each of `rows`.
    pub fn of_labels(
        builder: &mut impl Builder<B>,
        (config, spec): (&ModelConfig, &EncoderSpec),
        HeadNames { transform, output, bias }: HeadNames,
        rows: Rows,
    ) -> Result<Self, Failure> {
        let Some(answers) = spec.answers else {
            let output = WeightSlice::whole(output, [config.row_width(), config.hidden_size], bias);
            return Self::build(builder, transform, &[output], rows);
        };
        let all = vocabulary(builder, config, output);
        let row = |token: u32| WeightSlice { outputs: token as usize..token as usize + 1, ..all.clone() };
        Self::build(builder, transform, &answers.map(row), rows)
    }
}

/// The output layer, or the embeddings where they serve as that.
fn vocabulary<B: Tensors>(builder: &impl Builder<B>, config: &ModelConfig, output: &'static str) -> WeightSlice {
    let module = if builder.has(output, "weight") { output } else { config.names.embedding };
    WeightSlice::whole(module, [config.vocab_size, config.hidden_size], false)
}

impl<B: Operations> Classifier<B> {
    pub fn forward(&mut self, backend: &mut B, input: &B::Buffer, logits: &mut B::Buffer) -> backend::Result<()> {
        match (&self.dense, &mut self.norm) {
            (None, _) => return backend.linear(input, &self.output, logits),
            (Some(dense), None) => backend.linear(input, dense, &mut self.transformed)?,
            (Some(dense), Some((norm, sums))) => {
                backend.linear(input, dense, sums)?;
                backend.add_norm(sums, None, norm, &mut self.transformed)?;
            }
        }
        backend.linear(&self.transformed, &self.output, logits)
    }
}

pub struct MaskFiller<B: Tensors> {
    classifier: Classifier<B>,
    /// It may be empty.
    bias: Vec<f32>,
    masked: B::Buffer,
    logits: B::Buffer,
}

impl<B: Tensors> MaskFiller<B> {
    /// `None` unless the checkpoint has one.
    pub fn build(
        builder: &mut impl Builder<B>,
        config: &ModelConfig,
        spec: &EncoderSpec,
    ) -> Result<Option<Self>, Failure> {
        let names = spec.names.masks.filter(|names| spec.fills_masks && builder.has(names.transform.dense, "weight"));
        let Some(names) = names else { return Ok(None) };
        let (output, rows) = (vocabulary(builder, config, names.output), Rows::Fixed(MASKS_AT_ONCE));
        let bias = names.biases.iter().find(|module| builder.has(module, "bias")).or(names.biases.first());
        let bias = bias.map(|module| builder.floats(None, &format!("{module}.bias"), &[config.vocab_size]));
        Ok(Some(Self {
            classifier: Classifier::build(builder, Some(names.transform), &[output], rows)?,
            bias: bias.transpose()?.unwrap_or_default(),
            masked: builder.buffer(rows, config.hidden_size, BufferKind::Operands)?,
            logits: builder.buffer(rows, config.vocab_size, BufferKind::Sums)?,
        }))
    }
}

impl<B: Operations + ImageOperations> MaskFiller<B> {
    /// Waits for the device, and gives `take` the logits of each of these `rows` of `states`.
    pub fn logits(
        &mut self,
        backend: &mut B,
        states: &B::Buffer,
        rows: &[usize],
        mut take: impl FnMut(&[f32]),
    ) -> backend::Result<()> {
        let mut values = Vec::new();
        for rows in rows.chunks(MASKS_AT_ONCE) {
            for (place, &row) in rows.iter().enumerate() {
                backend.copy_rows(states, row..row + 1, &mut self.masked, place)?;
            }
            self.classifier.forward(backend, &self.masked, &mut self.logits)?;
            values.clear();
            backend.read_rows(&self.logits, &mut values)?;
            let width = values.len() / rows.len();
            for logits in values.chunks_mut(width) {
                logits.iter_mut().zip(&self.bias).for_each(|(logit, bias)| *logit += bias);
                take(logits);
            }
        }
        Ok(())
    }
}
