//! One rank's weights of the decoder, and where in a checkpoint each comes from.

use std::ops::Range;

use shardfleet_backend::{Activation, Backend, Norm};
use shardfleet_checkpoint::{ModelConfig, Quantize, Slice};

use super::names::{Names, Stored};
use crate::{
    Assignment, Failure,
    loader::{Loader, Module, Part, activation, gated_matrix, matrix, table},
};

pub struct Weights<B: Backend> {
    pub embedding: B::Matrix,
    pub positions: Option<B::Matrix>,
    pub layers: Vec<Layer<B>>,
    pub final_norm: Norm<B::Vector>,
    /// Absent where the embedding serves as the output layer.
    pub output_layer: Option<B::Matrix>,
}

pub struct Layer<B: Backend> {
    pub attention: Branch<B>,
    pub qk_norms: Option<[Norm<B::Vector>; 2]>,
    pub mlp: Branch<B>,
}

/// What stands around attention, or around the MLP's activation.
pub struct Branch<B: Backend> {
    pub norm: Norm<B::Vector>,
    pub input: B::Matrix,
    pub output: B::Matrix,
    pub output_norm: Option<Norm<B::Vector>>,
}

struct Reader<'a> {
    loader: Loader,
    names: Names,
    config: &'a ModelConfig,
    slice: &'a Slice,
}

impl<B: Backend> Weights<B> {
    pub fn load(backend: &mut B, assignment: &Assignment, slice: &Slice) -> Result<Self, Failure> {
        let (config, names) = (&assignment.config, Names::of(assignment.config.family));
        let reader = Reader { loader: Loader::open(assignment, names.prefix)?, names, config, slice };
        let (loader, names, tied) = (&reader.loader, &reader.names, config.tie_word_embeddings);

        // Of two tied weights, safetensors keeps either one.
        let only_output = tied && !loader.has_weight(names.embedding) && loader.has_weight(names.output_layer);
        let embedding = reader.table(if only_output { names.output_layer } else { names.embedding })?;
        if embedding.is_reordered() {
            return Err(Failure::other(format_args!(
                "{} is quantised in act-order, which is not supported",
                names.embedding
            )));
        }
        let mut vocabulary = |part| table(backend, part, config.quantize().map(|_| Quantize::Int8));
        let weights = Self {
            embedding: vocabulary(embedding)?,
            output_layer: (!tied).then(|| vocabulary(reader.table(names.output_layer)?)).transpose()?,
            positions: config.has_position_table().then(|| reader.positions(backend)).transpose()?,
            layers: (0..config.num_layers).map(|index| reader.layer(backend, index)).collect::<Result<_, _>>()?,
            final_norm: reader.norm(backend, names.final_norm, config.hidden_size)?,
        };
        if assignment.rank == 0 {
            loader.log_skipped();
        }
        Ok(weights)
    }
}

impl Reader<'_> {
    fn rows(&self, name: &str, outputs: usize, kept: Range<usize>) -> Result<Part, Failure> {
        let module =
            Module { name: name.into(), outputs, inputs: self.config.hidden_size, bias: false, transposed: false };
        self.loader.outputs(&module, kept)
    }

    /// This rank's rows of a matrix that has one for each token.
    fn table(&self, name: &str) -> Result<Part, Failure> {
        self.rows(name, self.config.vocab_size, self.slice.vocab.clone())
    }

    fn positions<B: Backend>(&self, backend: &mut B) -> Result<B::Matrix, Failure> {
        let count = self.config.max_position_embeddings;
        matrix(backend, vec![self.rows(self.names.positions, count, 0..count)?], None, Activation::Identity)
    }

    fn norm<B: Backend>(&self, backend: &mut B, name: &str, width: usize) -> Result<Norm<B::Vector>, Failure> {
        self.loader.norm(backend, name, width, self.config.block.layer_norm, self.config.norm_epsilon)
    }

    fn layer<B: Backend>(&self, backend: &mut B, index: usize) -> Result<Layer<B>, Failure> {
        let Self { loader, names, config, slice } = self;
        let ModelConfig { hidden_size: hidden, intermediate_size: mlp, head_dim, block, .. } = **config;
        let path = |name: &str| format!("{}.{index}.{name}", names.layers);
        let module = |name: &str, outputs, inputs, bias| Module {
            name: path(name),
            outputs,
            inputs,
            bias,
            transposed: names.transposed,
        };
        let reading_hidden = |bias| move |name: &str, outputs| module(name, outputs, hidden, bias);
        let quantize = config.quantize();

        let (queries, keys) = (config.num_heads * head_dim, config.num_kv_heads * head_dim);
        let span = |heads: &Range<usize>| heads.start * head_dim..heads.end * head_dim;
        let shares = [(queries, span(&slice.heads)), (keys, span(&slice.kv_heads)), (keys, span(&slice.kv_heads))];
        let qkv = self.parts(names.qkv, &shares, reading_hidden(block.qkv_bias))?;
        let qkv = matrix(backend, qkv, quantize, Activation::Identity)?;

        let activation = activation(block.mlp);
        let shares = vec![(mlp, slice.mlp.clone()); if activation.is_some() { 1 } else { 2 }];
        let parts = self.parts(names.mlp_input, &shares, reading_hidden(block.mlp_bias))?;
        let mlp_input = match activation {
            Some(activation) => matrix(backend, parts, quantize, activation)?,
            None => gated_matrix(backend, &parts, quantize)?,
        };

        let mut branch = |norm, input, output: Module, inputs, output_norm| {
            let output_norm = block.output_norms.then(|| self.norm(backend, &path(output_norm), hidden)).transpose()?;
            Ok::<_, Failure>(Branch {
                norm: self.norm(backend, &path(norm), hidden)?,
                input,
                output: matrix(backend, vec![loader.inputs(&output, inputs)?], quantize, Activation::Identity)?,
                output_norm: output_norm.map(|norm| Norm { in_place: true, ..norm }),
            })
        };
        let output = module(names.attention_output, hidden, queries, block.output_bias);
        let attention = branch(names.attention_norm, qkv, output, span(&slice.heads), names.output_norms[0])?;
        let output = module(names.mlp_output, hidden, mlp, block.mlp_bias);
        let mlp = branch(names.mlp_norm, mlp_input, output, slice.mlp.clone(), names.output_norms[1])?;

        let mut head_norm = |which: usize| self.norm(backend, &path(names.qk_norms[which]), head_dim);
        let qk_norms = if block.qk_norm { Some([head_norm(0)?, head_norm(1)?]) } else { None };
        Ok(Layer { attention, qk_norms, mlp })
    }

    /// The parts of matrices that share an input. Each share is a matrix's outputs, and those that this rank keeps.
    fn parts<const N: usize>(
        &self,
        stored: Stored<N>,
        shares: &[(usize, Range<usize>)],
        module: impl Fn(&str, usize) -> Module,
    ) -> Result<Vec<Part>, Failure> {
        let outputs_of = |shares: &[(usize, Range<usize>)]| shares.iter().map(|(outputs, _)| outputs).sum::<usize>();
        let part = |(place, (outputs, kept)): (usize, &(usize, Range<usize>))| match stored {
            Stored::Apart(names) => self.loader.outputs(&module(names[place], *outputs), kept.clone()),
            Stored::Fused(name) => {
                let before = outputs_of(&shares[..place]);
                self.loader.outputs(&module(name, outputs_of(shares)), before + kept.start..before + kept.end)
            }
        };
        shares.iter().enumerate().map(part).collect()
    }
}
