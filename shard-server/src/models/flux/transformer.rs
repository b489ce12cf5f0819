//! FLUX.1's diffusion transformer.
//!
//! Double blocks have separate weights for the image and the text, and single blocks treat the two alike. Where they
//! meet, the image's rows come first, so that they never have to move. The streams, and all that is added to them, are
//! sums, because they outgrow float16.

use shardfleet_backend::{self as backend, Activation, BufferKind, Factors, FullAttention, Norm, Tensors};
use shardfleet_checkpoint::{Component, TransformerSpec};

use super::{EncodedText, Grid, Layout, PipelineOperations};
use crate::{
    Failure,
    loader::{PipelineBuilder, Product, WeightSlice},
};

const EPSILON: f32 = 1e-6;
/// The base of RoPE's frequencies, and of those of the sinusoids.
const BASE: f64 = 10_000.0;
/// How many sinusoids a number becomes.
const SINUSOIDS: usize = 256;

/// What a prompt gives each step.
pub struct Conditioning {
    pooled: Vec<f32>,
    /// `[text token, hidden]`.
    text: Vec<f32>,
}

/// One stream's half of a double block, or a single block.
struct Block<B: Tensors> {
    modulation: B::Matrix,
    qkv: B::Matrix,
    qk_norms: [Norm<B::Vector>; 2],
    attention_output: B::Matrix,
    mlp_input: B::Matrix,
    mlp_output: B::Matrix,
}

struct BlockNames {
    modulation: &'static str,
    qkv: [&'static str; 3],
    qk_norms: [&'static str; 2],
    attention_output: &'static str,
    mlp: [&'static str; 2],
}

const IMAGE: BlockNames = BlockNames {
    modulation: "norm1.linear",
    qkv: ["attn.to_q", "attn.to_k", "attn.to_v"],
    qk_norms: ["attn.norm_q", "attn.norm_k"],
    attention_output: "attn.to_out.0",
    mlp: ["ff.net.0.proj", "ff.net.2"],
};
const TEXT: BlockNames = BlockNames {
    modulation: "norm1_context.linear",
    qkv: ["attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"],
    qk_norms: ["attn.norm_added_q", "attn.norm_added_k"],
    attention_output: "attn.to_add_out",
    mlp: ["ff_context.net.0.proj", "ff_context.net.2"],
};
const SINGLE: BlockNames =
    BlockNames { modulation: "norm.linear", attention_output: "proj_out", mlp: ["proj_mlp", "proj_out"], ..IMAGE };

/// An MLP from the time, CLIP's state or the guidance to the vector that modulates every block.
struct Embedder<B: Tensors> {
    input: B::Buffer,
    first: B::Matrix,
    /// It gives only the columns that this rank's modulation reads.
    second: B::Matrix,
}

/// The buffers of one of a double block's streams.
struct Stream<B: Tensors> {
    sums: B::Buffer,
    modulation: B::Buffer,
    qkv: B::Buffer,
    attended: B::Buffer,
}

/// The buffers that the streams take turns with.
struct Shared<B: Tensors> {
    /// After its SiLU, the rank's columns of the vector that modulates every block.
    condition: B::Buffer,
    normed: B::Buffer,
    activated: B::Buffer,
    delta: B::Buffer,
}

pub struct Transformer<B: Tensors> {
    spec: TransformerSpec,
    text_width: usize,
    pooled_width: usize,
    embedders: Vec<Embedder<B>>,
    image_embedder: B::Matrix,
    text_embedder: B::Matrix,
    /// The image's half, and then the text's.
    double_blocks: Vec<[Block<B>; 2]>,
    single_blocks: Vec<Block<B>>,
    final_modulation: B::Matrix,
    output: B::Matrix,

    /// The image's buffers have room for the text after it.
    image: Stream<B>,
    text: Stream<B>,
    shared: Shared<B>,
    second_delta: B::Buffer,
    turns: B::Buffer,
    /// Of a single block, and of the last norm.
    modulations: [B::Buffer; 2],
    /// An embedder's activations, its result, and the sum of those so far.
    embedding: [B::Buffer; 3],
    pooled: B::Buffer,
    text_states: B::Buffer,
    latent: B::Buffer,
    velocity: B::Buffer,
}

impl<B: Tensors> Block<B> {
    fn build(
        builder: &mut impl PipelineBuilder<B>,
        Layout { config, spec, slice, .. }: Layout<'_>,
        (path, names): (&str, &BlockNames),
        rows: usize,
    ) -> Result<Self, Failure> {
        let (spec, product) = (&spec.transformer, Product::new(rows, config.quantize()));
        let (hidden, mlp, heads) = (spec.hidden_size(), spec.intermediate_size(), slice.share_of(spec.heads));
        let (attended, columns) = (heads.start * spec.head_dim..heads.end * spec.head_dim, slice.mlp_columns(mlp));
        // A single block has one matrix for both outputs, whose inputs are attention's and then the MLP's.
        let is_single = names.attention_output == names.mlp[1];
        let (factors, first, inputs) = if is_single { (3, hidden, [hidden + mlp; 2]) } else { (6, 0, [hidden, mlp]) };
        let modulation =
            WeightSlice::inputs(names.modulation, [factors * hidden, hidden], slice.mlp_columns(hidden), true);
        let qkv = names.qkv.map(|name| WeightSlice::outputs(name, [hidden, hidden], attended.clone(), true));
        let output = WeightSlice::inputs(names.attention_output, [hidden, inputs[0]], attended, true);
        let up = WeightSlice::outputs(names.mlp[0], [mlp, hidden], columns.clone(), true);
        let down =
            WeightSlice::inputs(names.mlp[1], [hidden, inputs[1]], first + columns.start..first + columns.end, true);
        let [query_norm, key_norm] =
            names.qk_norms.map(|it| builder.norm(&format!("{path}{it}"), spec.head_dim, false, EPSILON));
        Ok(Self {
            modulation: builder.matrix(path, &[modulation], Product { rows: 1, ..product })?,
            qkv: builder.matrix(path, &qkv, product)?,
            qk_norms: [query_norm?, key_norm?],
            attention_output: builder.matrix(path, &[output], product)?,
            mlp_input: builder.matrix(path, &[up], product.then(Activation::GeluTanh))?,
            mlp_output: builder.matrix(path, &[down], product)?,
        })
    }
}

impl<B: Tensors> Transformer<B> {
    pub fn build(builder: &mut impl PipelineBuilder<B>, layout: Layout<'_>) -> Result<Self, Failure> {
        use BufferKind::{Operands, Sums};
        builder.open(Component::Transformer)?;
        let Layout { spec: pipeline, slice, text_tokens, image_tokens, .. } = layout;
        let (spec, all, values) = (pipeline.transformer, image_tokens + text_tokens, pipeline.token_values());
        let (hidden, text_width, pooled_width) =
            (spec.hidden_size(), pipeline.t5.shape.hidden_size, pipeline.clip.shape.hidden_size);
        let (own, attended) = (slice.mlp_columns(hidden), slice.share_of(spec.heads).len() * spec.head_dim);

        let mut embedders = Vec::new();
        let inputs = [("timestep", SINUSOIDS), ("text", pooled_width), ("guidance", SINUSOIDS)];
        for (name, width) in inputs.into_iter().take(2 + usize::from(spec.guidance)) {
            let (path, product) = (&format!("time_text_embed.{name}_embedder."), Product::new(1, None));
            let first = WeightSlice::outputs("linear_1", [hidden, width], 0..hidden, true);
            let second =
                WeightSlice { summed: true, ..WeightSlice::outputs("linear_2", [hidden; 2], own.clone(), true) };
            embedders.push(Embedder {
                input: builder.buffer(1, width, Operands)?,
                first: builder.matrix(path, &[first], product.then(Activation::Silu))?,
                second: builder.matrix(path, &[second], product)?,
            });
        }
        let mut whole =
            |name, shape, rows| builder.matrix("", &[WeightSlice::whole(name, shape, true)], Product::new(rows, None));
        let image_embedder = whole("x_embedder", [hidden, values], image_tokens)?;
        let text_embedder = whole("context_embedder", [hidden, text_width], text_tokens)?;
        let output = whole("proj_out", [values, hidden], image_tokens)?;
        let last = WeightSlice::inputs("norm_out.linear", [2 * hidden, hidden], own.clone(), true);
        let final_modulation = builder.matrix("", &[last], Product::new(1, None))?;
        let double = |index| {
            let path = &format!("transformer_blocks.{index}.");
            Ok([
                Block::build(builder, layout, (path, &IMAGE), all)?,
                Block::build(builder, layout, (path, &TEXT), all)?,
            ])
        };
        let double_blocks = (0..spec.double_blocks).map(double).collect::<Result<_, Failure>>()?;
        let single =
            |index| Block::build(builder, layout, (&format!("single_transformer_blocks.{index}."), &SINGLE), all);
        let single_blocks = (0..spec.single_blocks).map(single).collect::<Result<_, _>>()?;
        if slice.rank() == 0 {
            builder.check_unread("")?;
        }

        builder.prepare_attention(all, spec.head_dim)?;
        let mut stream = |rows| {
            Ok::<_, Failure>(Stream {
                sums: builder.buffer(rows, hidden, Sums)?,
                modulation: builder.buffer(1, 6 * hidden, Sums)?,
                qkv: builder.buffer(rows, 3 * attended, Operands)?,
                attended: builder.buffer(rows, attended, Operands)?,
            })
        };
        let (image, text) = (stream(all)?, stream(text_tokens)?);
        let mut buffer = |rows, width, kind| builder.buffer(rows, width, kind);
        Ok(Self {
            shared: Shared {
                condition: buffer(1, own.len(), Operands)?,
                normed: buffer(all, hidden, Operands)?,
                activated: buffer(all, slice.mlp_columns(spec.intermediate_size()).len(), Operands)?,
                delta: buffer(all, hidden, Sums)?,
            },
            second_delta: buffer(all, hidden, Sums)?,
            turns: buffer(all, spec.head_dim, Sums)?,
            modulations: [buffer(1, 3 * hidden, Sums)?, buffer(1, 2 * hidden, Sums)?],
            embedding: [buffer(1, hidden, Operands)?, buffer(1, own.len(), Sums)?, buffer(1, own.len(), Sums)?],
            pooled: buffer(1, pooled_width, Sums)?,
            text_states: buffer(text_tokens, text_width, Operands)?,
            latent: buffer(image_tokens, values, Operands)?,
            velocity: buffer(image_tokens, values, Sums)?,
            spec,
            text_width,
            pooled_width,
            embedders,
            image_embedder,
            text_embedder,
            double_blocks,
            single_blocks,
            final_modulation,
            output,
            image,
            text,
        })
    }
}

impl<B: PipelineOperations> Shared<B> {
    /// Writes the factors that `matrix` makes of the condition.
    fn modulation(&mut self, backend: &mut B, matrix: &B::Matrix, out: &mut B::Buffer) -> backend::Result<()> {
        backend.select_rows(&mut self.condition, 1);
        backend.linear(&self.condition, matrix, out)?;
        backend.all_reduce(out)
    }

    /// Norms `sums` by the shift and the scale that start at part `first` of `factors`.
    fn norm(&mut self, backend: &mut B, sums: &B::Buffer, factors: &B::Buffer, first: usize) -> backend::Result<()> {
        backend.modulated_norm(sums, [first, first + 1].map(|part| Factors(factors, part)), EPSILON, &mut self.normed)
    }

    /// Writes this rank's part of the MLP of what was normed to `delta`.
    fn mlp(&mut self, backend: &mut B, block: &Block<B>) -> backend::Result<()> {
        backend.linear(&self.normed, &block.mlp_input, &mut self.activated)?;
        backend.linear(&self.activated, &block.mlp_output, &mut self.delta)
    }

    fn add_delta(
        &mut self,
        backend: &mut B,
        sums: &mut B::Buffer,
        gate: Factors<'_, B::Buffer>,
    ) -> backend::Result<()> {
        backend.all_reduce(&mut self.delta)?;
        backend.add_gated(sums, &self.delta, gate)
    }
}

impl<B: PipelineOperations> Transformer<B> {
    /// Gives every rank what rank 0 has of `encoded`, which is a text of so many tokens.
    pub fn condition(
        &mut self,
        backend: &mut B,
        encoded: Option<EncodedText>,
        tokens: usize,
    ) -> backend::Result<Conditioning> {
        if let Some(EncodedText { pooled: Some(pooled), states }) = encoded {
            assert_eq!(states.len(), tokens * self.text_width);
            backend.write_rows(&pooled, &mut self.pooled)?;
            backend.write_rows(&states, &mut self.text_states)?;
            backend.linear(&self.text_states, &self.text_embedder, &mut self.text.sums)?;
        } else {
            backend.write_rows(&vec![0.0; self.pooled_width], &mut self.pooled)?;
            backend.write_rows(&vec![0.0; tokens * self.spec.hidden_size()], &mut self.text.sums)?;
        }
        let (mut pooled, mut text) = (Vec::new(), Vec::new());
        for (sums, rows, out) in [(&mut self.pooled, 1, &mut pooled), (&mut self.text.sums, tokens, &mut text)] {
            backend.select_rows(sums, rows);
            backend.all_reduce(sums)?;
            backend.read_rows(sums, out)?;
        }
        Ok(Conditioning { pooled, text })
    }

    /// Which way `latent` moves as its noise grows from `sigma`.
    pub fn velocity(
        &mut self,
        backend: &mut B,
        (latent, grid): (&[f32], Grid),
        conditioning: &Conditioning,
        [sigma, guidance]: [f32; 2],
    ) -> backend::Result<Vec<f32>> {
        let rows = [grid.tokens(), conditioning.text.len() / self.spec.hidden_size()];
        self.embed_condition(backend, [&sinusoids(sigma), &conditioning.pooled, &sinusoids(guidance)])?;
        backend.write_rows(&turns(&self.spec, grid, rows[1]), &mut self.turns)?;
        backend.write_rows(&conditioning.text, &mut self.text.sums)?;
        backend.write_rows(latent, &mut self.latent)?;
        backend.linear(&self.latent, &self.image_embedder, &mut self.image.sums)?;

        (0..self.double_blocks.len()).try_for_each(|index| self.double_block(backend, index, rows))?;
        backend.copy_rows(&self.text.sums, 0..rows[1], &mut self.image.sums, rows[0])?;
        (0..self.single_blocks.len()).try_for_each(|index| self.single_block(backend, index, rows[0] + rows[1]))?;

        let ([_, factors], shared) = (&mut self.modulations, &mut self.shared);
        shared.modulation(backend, &self.final_modulation, factors)?;
        backend.select_rows(&mut self.image.sums, rows[0]);
        // Here alone the scale comes before the shift.
        let shift_and_scale = [1, 0].map(|part| Factors(&*factors, part));
        backend.modulated_norm(&self.image.sums, shift_and_scale, EPSILON, &mut shared.normed)?;
        backend.linear(&shared.normed, &self.output, &mut self.velocity)?;
        let mut velocity = Vec::with_capacity(latent.len());
        backend.read_rows(&self.velocity, &mut velocity)?;
        Ok(velocity)
    }

    fn embed_condition(&mut self, backend: &mut B, inputs: [&[f32]; 3]) -> backend::Result<()> {
        let [activated, result, total] = &mut self.embedding;
        for (index, (embedder, values)) in self.embedders.iter_mut().zip(inputs).enumerate() {
            backend.write_rows(values, &mut embedder.input)?;
            backend.linear(&embedder.input, &embedder.first, activated)?;
            backend.linear(activated, &embedder.second, if index == 0 { total } else { result })?;
            if index > 0 {
                backend.add(total, result)?;
            }
        }
        backend.to_operands(total, &mut self.shared.condition)?;
        backend.modulate(&mut self.shared.condition, total, true)
    }

    fn attention<'a>(&self) -> FullAttention<'a, B::Vector> {
        FullAttention { head_dim: self.spec.head_dim, scale: (self.spec.head_dim as f32).sqrt().recip(), bias: None }
    }

    /// `rows` are the image's and the text's.
    fn double_block(&mut self, backend: &mut B, index: usize, rows: [usize; 2]) -> backend::Result<()> {
        let (attention, blocks, shared) = (self.attention(), &self.double_blocks[index], &mut self.shared);
        let mut streams = [&mut self.image, &mut self.text];
        for (side, (stream, block)) in streams.iter_mut().zip(blocks).enumerate() {
            shared.modulation(backend, &block.modulation, &mut stream.modulation)?;
            backend.select_rows(&mut stream.sums, rows[side]);
            shared.norm(backend, &stream.sums, &stream.modulation, 0)?;
            backend.linear(&shared.normed, &block.qkv, &mut stream.qkv)?;
            let turns = (side == 0).then_some(&self.turns);
            backend.norm_and_rotate(&mut stream.qkv, attention.head_dim, &block.qk_norms, turns)?;
        }

        let [image, text] = &mut streams;
        backend.copy_rows(&text.qkv, 0..rows[1], &mut image.qkv, rows[0])?;
        backend.attend_all(&image.qkv, &attention, &mut image.attended)?;
        backend.copy_rows(&image.attended, rows[0]..rows[0] + rows[1], &mut text.attended, 0)?;

        for ((stream, block), rows) in streams.into_iter().zip(blocks).zip(rows) {
            backend.select_rows(&mut stream.attended, rows);
            backend.linear(&stream.attended, &block.attention_output, &mut shared.delta)?;
            shared.add_delta(backend, &mut stream.sums, Factors(&stream.modulation, 2))?;
            shared.norm(backend, &stream.sums, &stream.modulation, 3)?;
            shared.mlp(backend, block)?;
            shared.add_delta(backend, &mut stream.sums, Factors(&stream.modulation, 5))?;
        }
        Ok(())
    }

    fn single_block(&mut self, backend: &mut B, index: usize, rows: usize) -> backend::Result<()> {
        let (attention, block, shared) = (self.attention(), &self.single_blocks[index], &mut self.shared);
        let (Stream { sums, qkv, attended, .. }, [factors, _]) = (&mut self.image, &mut self.modulations);
        shared.modulation(backend, &block.modulation, factors)?;
        backend.select_rows(sums, rows);
        shared.norm(backend, sums, factors, 0)?;
        backend.linear(&shared.normed, &block.qkv, qkv)?;
        backend.norm_and_rotate(qkv, attention.head_dim, &block.qk_norms, Some(&self.turns))?;
        backend.attend_all(qkv, &attention, attended)?;
        backend.linear(attended, &block.attention_output, &mut self.second_delta)?;
        shared.mlp(backend, block)?;
        backend.add(&mut shared.delta, &self.second_delta)?;
        shared.add_delta(backend, sums, Factors(factors, 2))
    }
}

/// The cosines, and then the sines, of a thousand times `value` at falling frequencies.
fn sinusoids(value: f32) -> Vec<f32> {
    let half = SINUSOIDS / 2;
    let angles = (0..half).map(|index| 1000.0 * value * (-(BASE.ln() as f32) * index as f32 / half as f32).exp());
    angles.clone().map(f32::cos).chain(angles.map(f32::sin)).collect()
}

/// RoPE's cosine and sine for each pair of each token: the image's by row and column, and then the text's, all at 0.
fn turns(spec: &TransformerSpec, grid: Grid, text_tokens: usize) -> Vec<f32> {
    let along = |axis: usize, position: usize| -> Vec<f32> {
        let angle = |column: usize| position as f64 * BASE.powf(-(column as f64) / spec.rope_axes[axis] as f64);
        (0..spec.rope_axes[axis]).step_by(2).map(angle).flat_map(|it| [it.cos() as f32, it.sin() as f32]).collect()
    };
    let (still, by_column): (_, Vec<_>) = (along(0, 0), (0..grid.columns).map(|column| along(2, column)).collect());
    let mut turns = Vec::with_capacity((grid.tokens() + text_tokens) * spec.head_dim);
    for by_row in (0..grid.rows).map(|row| along(1, row)) {
        for by_column in &by_column {
            [&still, &by_row, by_column].into_iter().for_each(|part| turns.extend_from_slice(part));
        }
    }
    turns.extend([1.0, 0.0].repeat(text_tokens * spec.head_dim / 2));
    turns
}
