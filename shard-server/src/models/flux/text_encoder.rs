//! CLIP and T5. Both are pre-norm encoders whose attention has a bias by distance: T5's is learnt, and CLIP's hides
//! the tokens ahead.

use std::ops::Range;

use shardfleet_backend::{self as backend, Activation, BufferKind, FullAttention, Gate, Norm, Tensors};
use shardfleet_checkpoint::{ClipSpec, Component, TextEncoderShape};

use super::{Layout, PipelineOperations};
use crate::{
    Failure,
    loader::{HostTable, PipelineBuilder, Product, Then, WeightSlice},
    models::relative_bias::bucket,
};

/// T5's gated product outgrows float16, so it is held this much smaller. A power of two loses nothing.
const T5_HEADROOM: f32 = 256.0;

pub struct TextEncoders<B: Tensors> {
    /// On rank 0.
    clip: Option<(ClipSpec, Encoder<B>)>,
    t5: Encoder<B>,
    pad_token: u32,
}

pub struct EncodedText {
    /// CLIP's state at the end of the text. Only rank 0 has it.
    pub pooled: Option<Vec<f32>>,
    /// T5's state at each token, the padding included.
    pub states: Vec<f32>,
}

struct Layer<B: Tensors> {
    attention_norm: Norm<B::Vector>,
    qkv: B::Matrix,
    attention_output: B::Matrix,
    mlp_norm: Norm<B::Vector>,
    mlp_input: B::Matrix,
    mlp_output: B::Matrix,
}

struct Encoder<B: Tensors> {
    shape: TextEncoderShape,
    embedding: HostTable,
    /// `[position, hidden]`, or empty.
    positions: Vec<f32>,
    score_scale: f32,
    bias: B::Vector,
    /// Whether the other ranks have the rest of it.
    is_divided: bool,
    /// Restores the MLP's output.
    mlp_scale: Option<f32>,
    layers: Vec<Layer<B>>,
    final_norm: Norm<B::Vector>,
    buffers: Buffers<B>,
}

struct Buffers<B: Tensors> {
    tokens: usize,
    stream: B::Buffer,
    delta: B::Buffer,
    normed: B::Buffer,
    qkv: B::Buffer,
    attended: B::Buffer,
    activated: B::Buffer,
}

impl<B: Tensors> Buffers<B> {
    /// For a rank that has so many columns of the heads and of the MLP.
    fn build(
        builder: &mut impl PipelineBuilder<B>,
        shape: &TextEncoderShape,
        tokens: usize,
        [heads, mlp]: [usize; 2],
    ) -> Result<Self, Failure> {
        builder.prepare_attention(tokens, shape.head_dim)?;
        let mut buffer = |width, kind| builder.buffer(tokens, width, kind);
        Ok(Self {
            tokens,
            stream: buffer(shape.hidden_size, BufferKind::Sums)?,
            delta: buffer(shape.hidden_size, BufferKind::Sums)?,
            normed: buffer(shape.hidden_size, BufferKind::Operands)?,
            qkv: buffer(3 * heads, BufferKind::Operands)?,
            attended: buffer(heads, BufferKind::Operands)?,
            activated: buffer(mlp, BufferKind::Operands)?,
        })
    }
}

/// A key's position less its query's, in the order of a head's bias.
fn distances(tokens: usize) -> Range<isize> {
    1 - tokens as isize..tokens as isize
}

impl<B: Tensors> Encoder<B> {
    fn clip(builder: &mut impl PipelineBuilder<B>, spec: &ClipSpec) -> Result<Self, Failure> {
        builder.open(Component::Clip)?;
        let shape @ TextEncoderShape { hidden_size: hidden, intermediate_size: mlp, epsilon, .. } = spec.shape;
        let product = Product::new(spec.positions, None);
        let layer = |index| {
            let path = &format!("text_model.encoder.layers.{index}.");
            let outputs = |name, width| WeightSlice::outputs(name, [width, hidden], 0..width, true);
            let qkv = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"].map(|name| outputs(name, hidden));
            let output = WeightSlice::whole("self_attn.out_proj", [hidden, hidden], true);
            Ok(Layer {
                attention_norm: builder.norm(&format!("{path}layer_norm1"), hidden, true, epsilon)?,
                qkv: builder.matrix(path, &qkv, product)?,
                attention_output: builder.matrix(path, &[output], product)?,
                mlp_norm: builder.norm(&format!("{path}layer_norm2"), hidden, true, epsilon)?,
                mlp_input: builder.matrix(path, &[outputs("mlp.fc1", mlp)], product.then(Activation::QuickGelu))?,
                mlp_output: builder.matrix(path, &[WeightSlice::whole("mlp.fc2", [hidden, mlp], true)], product)?,
            })
        };
        let mask: Vec<f32> = distances(spec.positions).map(|distance| if distance > 0 { -1e30 } else { 0.0 }).collect();
        let tokens = ["text_model.embeddings.token_embedding"];
        Ok(Self {
            layers: (0..shape.layers).map(layer).collect::<Result<_, Failure>>()?,
            embedding: builder.table(&tokens, [shape.vocab_size, hidden], 0..shape.vocab_size)?,
            positions: builder.floats("text_model.embeddings.position_embedding.weight", &[spec.positions, hidden])?,
            score_scale: (shape.head_dim as f32).sqrt().recip(),
            bias: builder.vector(&mask.repeat(shape.heads))?,
            is_divided: false,
            mlp_scale: None,
            final_norm: Norm { in_place: true, ..builder.norm("text_model.final_layer_norm", hidden, true, epsilon)? },
            buffers: Buffers::build(builder, &shape, spec.positions, [hidden, mlp])?,
            shape,
        })
    }

    fn t5(builder: &mut impl PipelineBuilder<B>, layout: Layout<'_>) -> Result<Self, Failure> {
        builder.open(Component::T5)?;
        let (spec, slice, tokens) = (&layout.spec.t5, layout.slice, layout.text_tokens);
        let shape @ TextEncoderShape { hidden_size: hidden, intermediate_size: mlp, head_dim, epsilon, .. } =
            spec.shape;
        let (heads, columns, inner) = (slice.share_of(shape.heads), slice.mlp_columns(mlp), shape.heads * head_dim);
        let attended = heads.start * head_dim..heads.end * head_dim;
        let product = Product::new(tokens, layout.config.t5_quantize());
        let gated = Product { then: Then::Gate(Gate::ScaledGeluTanh { factor: T5_HEADROOM.recip() }), ..product };
        let layer = |index| {
            let path = &format!("encoder.block.{index}.layer.");
            let qkv = ["0.SelfAttention.q", "0.SelfAttention.k", "0.SelfAttention.v"]
                .map(|name| WeightSlice::outputs(name, [inner, hidden], attended.clone(), false));
            let output = WeightSlice::inputs("0.SelfAttention.o", [hidden, inner], attended.clone(), false);
            let gate_and_up = ["1.DenseReluDense.wi_0", "1.DenseReluDense.wi_1"]
                .map(|name| WeightSlice::outputs(name, [mlp, hidden], columns.clone(), false));
            let down = WeightSlice::inputs("1.DenseReluDense.wo", [hidden, mlp], columns.clone(), false);
            Ok(Layer {
                attention_norm: builder.norm(&format!("{path}0.layer_norm"), hidden, false, epsilon)?,
                qkv: builder.matrix(path, &qkv, product)?,
                attention_output: builder.matrix(path, &[output], product)?,
                mlp_norm: builder.norm(&format!("{path}1.layer_norm"), hidden, false, epsilon)?,
                mlp_input: builder.matrix(path, &gate_and_up, gated)?,
                mlp_output: builder.matrix(path, &[down], product)?,
            })
        };
        let layers = (0..shape.layers).map(layer).collect::<Result<_, Failure>>()?;
        let name = "encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight";
        let by_bucket = builder.floats(name, &[spec.buckets, shape.heads])?;
        let places = heads.flat_map(|head| {
            distances(tokens).map(move |it| bucket(spec.buckets, spec.max_distance, it) * shape.heads + head)
        });
        Ok(Self {
            layers,
            embedding: builder.table(
                &["shared", "encoder.embed_tokens"],
                [shape.vocab_size, hidden],
                slice.vocab.clone(),
            )?,
            positions: Vec::new(),
            score_scale: 1.0,
            bias: builder.vector(&places.map(|place| by_bucket[place]).collect::<Vec<_>>())?,
            is_divided: true,
            mlp_scale: Some(T5_HEADROOM),
            final_norm: Norm { in_place: true, ..builder.norm("encoder.final_layer_norm", hidden, false, epsilon)? },
            buffers: Buffers::build(builder, &shape, tokens, [attended.len(), columns.len()])?,
            shape,
        })
    }
}

impl<B: PipelineOperations> Encoder<B> {
    /// The final state of each token.
    fn forward(&mut self, backend: &mut B, tokens: &[u32]) -> backend::Result<Vec<f32>> {
        let Buffers { tokens: most, stream, delta, normed, qkv, attended, activated } = &mut self.buffers;
        let all_reduce =
            |backend: &mut B, sums: &mut B::Buffer| if self.is_divided { backend.all_reduce(sums) } else { Ok(()) };
        let mut states = vec![0.0; tokens.len() * self.shape.hidden_size];
        for (state, &token) in states.chunks_mut(self.shape.hidden_size).zip(tokens) {
            self.embedding.read(token as usize, state);
        }
        states.iter_mut().zip(&self.positions).for_each(|(state, position)| *state += position);
        backend.write_rows(&states, stream)?;
        all_reduce(backend, stream)?;

        let bias = Some((&self.bias, *most - 1));
        let attention = FullAttention { head_dim: self.shape.head_dim, scale: self.score_scale, bias };
        for (index, layer) in self.layers.iter().enumerate() {
            backend.add_norm(stream, (index > 0).then_some(delta), &layer.attention_norm, normed)?;
            backend.linear(normed, &layer.qkv, qkv)?;
            backend.attend_all(qkv, &attention, attended)?;
            backend.linear(attended, &layer.attention_output, delta)?;
            all_reduce(backend, delta)?;

            backend.add_norm(stream, Some(delta), &layer.mlp_norm, normed)?;
            backend.linear(normed, &layer.mlp_input, activated)?;
            backend.linear(activated, &layer.mlp_output, delta)?;
            all_reduce(backend, delta)?;
            self.mlp_scale.map_or(Ok(()), |scale| backend.scale(delta, scale))?;
        }
        backend.add_norm(stream, Some(delta), &self.final_norm, normed)?;
        states.clear();
        backend.read_rows(stream, &mut states)?;
        Ok(states)
    }
}

impl<B: Tensors> TextEncoders<B> {
    pub fn build(builder: &mut impl PipelineBuilder<B>, layout: Layout<'_>) -> Result<Self, Failure> {
        let (spec, is_first) = (layout.spec, layout.slice.rank() == 0);
        let clip = is_first.then(|| Encoder::clip(builder, &spec.clip)).transpose()?.map(|it| (spec.clip, it));
        Ok(Self { clip, t5: Encoder::t5(builder, layout)?, pad_token: spec.t5.pad_token })
    }
}

impl<B: PipelineOperations> TextEncoders<B> {
    /// T5 sees its padding, and so does the transformer. So `length` changes the image.
    pub fn encode(&mut self, backend: &mut B, [clip, t5]: [&[u32]; 2], length: usize) -> backend::Result<EncodedText> {
        let padded: Vec<u32> = t5.iter().copied().chain(std::iter::repeat(self.pad_token)).take(length).collect();
        let states = self.t5.forward(backend, &padded)?;
        let Some((spec, encoder)) = &mut self.clip else { return Ok(EncodedText { pooled: None, states }) };
        // It is causal, so nothing after the end token counts.
        let end_token = spec.end_token.or_else(|| clip.iter().copied().max());
        let end = clip.iter().position(|&token| Some(token) == end_token).unwrap_or(0);
        let pooled = encoder.forward(backend, &clip[..=end])?.split_off(end * spec.shape.hidden_size);
        Ok(EncodedText { pooled: Some(pooled), states })
    }
}
