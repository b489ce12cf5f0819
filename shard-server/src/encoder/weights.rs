//! One rank's weights of the encoder, and where in a checkpoint each comes from.

use std::ops::Range;

use shardfleet_backend::{Activation, Backend, Norm};
use shardfleet_checkpoint::{EncoderConfig, Head, ModelConfig, Slice};

use super::names::Names;
use crate::{
    Assignment, Failure,
    loader::{Loader, Module, Part, activation, matrix},
};

pub struct Weights<B: Backend> {
    pub embedding: B::Matrix,
    pub positions: B::Matrix,
    /// Two rows, for the texts of a pair.
    pub segments: Option<B::Matrix>,
    pub norm: Norm<B::Vector>,
    /// Attention, then the MLP.
    pub layers: Vec<[Branch<B>; 2]>,
    /// Whole on every rank.
    pub classifier: Option<[B::Matrix; 2]>,
}

/// What stands around attention, or around the MLP's activation. The norm comes last.
pub struct Branch<B: Backend> {
    pub input: B::Matrix,
    pub output: B::Matrix,
    pub norm: Norm<B::Vector>,
}

struct Reader<'a> {
    loader: Loader,
    names: Names,
    config: &'a ModelConfig,
    slice: &'a Slice,
}

impl<B: Backend> Weights<B> {
    pub fn load(
        backend: &mut B,
        assignment: &Assignment,
        encoder: &EncoderConfig,
        slice: &Slice,
    ) -> Result<Self, Failure> {
        let (config, names) = (&assignment.config, Names::of(assignment.config.family));
        let reader = Reader { loader: Loader::open(assignment, names.prefix)?, names, config, slice };

        let words = reader.table("word", config.vocab_size, slice.vocab.clone())?;
        let end = encoder.first_position + config.max_position_embeddings;
        let positions = reader.table("position", end, encoder.first_position..end)?;
        let segment = |row: usize| {
            // With one type, as RoBERTa has, both texts of a pair take it.
            let row = row.min(encoder.segments - 1);
            reader.table("token_type", encoder.segments, row..row + 1)
        };
        let segments = if encoder.segments > 0 { Some(vec![segment(0)?, segment(1)?]) } else { None };
        let mut table = |parts| matrix(backend, parts, None, Activation::Identity);
        let weights = Self {
            embedding: table(vec![words])?,
            positions: table(vec![positions])?,
            segments: segments.map(table).transpose()?,
            norm: reader.norm(backend, &format!("{}embeddings.LayerNorm", reader.names.prefix))?,
            layers: (0..config.num_layers).map(|index| reader.layer(backend, index)).collect::<Result<_, _>>()?,
            classifier: match &encoder.head {
                Head::Embedding(_) => None,
                Head::Labels { names, .. } => Some(reader.classifier(backend, names.len())?),
            },
        };
        if assignment.rank == 0 {
            reader.loader.log_skipped();
        }
        Ok(weights)
    }
}

fn linear(name: String, outputs: usize, inputs: usize) -> Module {
    Module { name, outputs, inputs, bias: true, transposed: false }
}

impl Reader<'_> {
    fn table(&self, kind: &str, rows: usize, kept: Range<usize>) -> Result<Part, Failure> {
        let name = format!("{}embeddings.{kind}_embeddings", self.names.prefix);
        let part = self.loader.outputs(&Module { bias: false, ..linear(name, rows, self.config.hidden_size) }, kept)?;
        if part.is_packed() {
            return Err(Failure::other(format_args!(
                "an encoder's {kind} embeddings cannot be quantised in its files"
            )));
        }
        Ok(part)
    }

    fn norm<B: Backend>(&self, backend: &mut B, name: &str) -> Result<Norm<B::Vector>, Failure> {
        let norm = self.loader.norm(backend, name, self.config.hidden_size, true, self.config.norm_epsilon)?;
        Ok(Norm { in_place: true, ..norm })
    }

    fn layer<B: Backend>(&self, backend: &mut B, index: usize) -> Result<[Branch<B>; 2], Failure> {
        let Self { loader, names, config, slice } = self;
        let path = |name: &str| format!("{}{}.{index}.{name}", names.prefix, names.layers);
        let (hidden, quantize) = (config.hidden_size, config.quantize());
        let mut branch = |inputs: &[&str], then, [output, norm]: [&str; 2], width, own: Range<usize>| {
            let parts = inputs.iter().map(|name| loader.outputs(&linear(path(name), width, hidden), own.clone()));
            let input = matrix(backend, parts.collect::<Result<_, _>>()?, quantize, then)?;
            let output = loader.inputs(&linear(path(output), hidden, width), own)?;
            let output = matrix(backend, vec![output], quantize, Activation::Identity)?;
            Ok::<_, Failure>(Branch { input, output, norm: self.norm(backend, &path(norm))? })
        };
        let heads = slice.heads.start * config.head_dim..slice.heads.end * config.head_dim;
        let (attention, mlp) = ([names.attention_output, names.attention_norm], [names.mlp_output, names.mlp_norm]);
        let then = activation(config.block.mlp).expect("an encoder's MLP has no gate");
        Ok([
            branch(&names.qkv, Activation::Identity, attention, config.num_heads * config.head_dim, heads)?,
            branch(&[names.mlp_input], then, mlp, config.intermediate_size, slice.mlp.clone())?,
        ])
    }

    fn classifier<B: Backend>(&self, backend: &mut B, labels: usize) -> Result<[B::Matrix; 2], Failure> {
        let (([first, last], between), hidden) = (self.names.classifier, self.config.hidden_size);
        let mut whole = |name: &str, outputs, then| {
            let part = self.loader.outputs(&linear(name.to_owned(), outputs, hidden), 0..outputs)?;
            matrix(backend, vec![part], None, then)
        };
        Ok([whole(first, hidden, between)?, whole(last, labels, Activation::Identity)?])
    }
}
