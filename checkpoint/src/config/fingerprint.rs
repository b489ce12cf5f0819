//! The configuration's part of the fingerprint that peers compare when one of them is too old to give an identity.
//!
//! The text that is hashed is theirs, so it never changes for a model that they could serve. It describes the first
//! layer, and whatever it cannot say is appended. `crate::identity` has the encoding that today's builds compare.

use super::{
    AttentionSpec, DecoderSpec, DenseMlpSpec, EncoderSpec, LayerSpec, MixerSpec, MlpSpec, ModelConfig, NormKind,
    NormSpec, ResidualSpec, Task,
};
use crate::DType;

impl ModelConfig {
    /// Identifies every setting that decides the arithmetic, however the files spell it and wherever they lie.
    pub fn fingerprint(&self, dtype: DType) -> String {
        crate::short_digest(ring::digest::digest(&ring::digest::SHA256, self.describe(dtype).as_bytes()))
    }

    fn describe(&self, dtype: DType) -> String {
        // Tensor names follow from the family.
        let Self {
            family,
            task,
            vision: _,
            vocab_size,
            hidden_size,
            max_position_embeddings,
            layers,
            names: _,
            unused_tensors: _,
            window_pool: _,
            tie_word_embeddings,
            dtype: _,
            end_tokens: _,
            quantization,
            fp8_kv_cache,
            sum_parts: _,
            adapter_slots: _,
            draft: _,
            draft_head: _,
            unservable,
        } = self;
        let Some(LayerSpec {
            mixer: MixerSpec::Attention(attention),
            mixer_residual,
            mlp: MlpSpec::Dense(mlp),
            mlp_residual,
            input: None,
            scalar: None,
        }) = layers.first()
        else {
            // No such peer could serve it.
            return format!("{family} {dtype:?} {vocab_size} {hidden_size} {quantization:?} {task:?} {layers:?}");
        };
        let AttentionSpec {
            heads,
            kv_heads,
            head_dim,
            window: _,
            scale: score_scale,
            rope,
            qkv: _,
            qkv_bias,
            qk_norms,
            value_norm: _,
            kv_source: _,
            sinks: _,
            output_gate: _,
            output: _,
            output_bias,
        } = attention;
        let DenseMlpSpec { intermediate_size, activation, input: _, output: _, bias: mlp_bias } = mlp;
        let ResidualSpec { norm: NormSpec { name: _, kind, epsilon }, output_norm, scale: mixer_scale } =
            mixer_residual;
        let (encoder, [embedding_scale, logit_scale]) = match task {
            Task::Generate(DecoderSpec { embedding_scale, logit_scale, .. }) => {
                ("None".to_owned(), [*embedding_scale, *logit_scale])
            }
            Task::Image(_) => unreachable!("a pipeline has no layers"),
            Task::Encode(encoder) => {
                let EncoderSpec { head, segments, first_position, usual_tokens, .. } = &**encoder;
                let fields = format!("segments: {segments}, first_position: {first_position}");
                (format!("Some(EncoderConfig {{ head: {head:?}, {fields}, usual_tokens: {usual_tokens} }})"), [1.0; 2])
            }
        };
        let (layer_norm, qk_norm, output_norms) = (*kind == NormKind::Layer, qk_norms.is_some(), output_norm.is_some());
        let (count, windows): (_, Vec<_>) = (layers.len(), self.attention_layers().map(|it| it.window).collect());
        let mut text = format!(
            "ModelConfig {{ family: {family}, vocab_size: {vocab_size}, hidden_size: {hidden_size}, \
             intermediate_size: {intermediate_size}, num_layers: {count}, num_heads: {heads}, \
             num_kv_heads: {kv_heads}, head_dim: {head_dim}, max_position_embeddings: {max_position_embeddings}, \
             block: Block {{ qkv_bias: {qkv_bias}, output_bias: {output_bias}, mlp_bias: {mlp_bias}, \
             mlp: {activation:?}, layer_norm: {layer_norm}, qk_norm: {qk_norm}, output_norms: {output_norms} }}, \
             windows: {windows:?}, norm_epsilon: {epsilon:?}, tie_word_embeddings: {tie_word_embeddings}, \
             dtype: Some({dtype:?}), end_tokens: [], rope: {rope:?}, quantization: {quantization:?}, \
             encoder: {encoder}, unservable: {unservable:?} }}"
        );

        let scales = [embedding_scale, *mixer_scale, mlp_residual.scale, logit_scale];
        if scales != [1.0; 4] || score_scale.is_some() {
            text += &format!(", scales: {scales:?}, score_scale: {score_scale:?}");
        }
        if *fp8_kv_cache {
            text += ", fp8_kv_cache";
        }
        let first = without_window(&layers[0]);
        for (index, layer) in layers.iter().enumerate().filter(|(_, layer)| without_window(layer) != first) {
            text += &format!(", layer {index}: {layer:?}");
        }
        text
    }
}

fn without_window(layer: &LayerSpec) -> LayerSpec {
    let mixer = match &layer.mixer {
        MixerSpec::Attention(attention) => MixerSpec::Attention(AttentionSpec { window: None, ..attention.clone() }),
        other @ MixerSpec::DeltaNet(_) => other.clone(),
    };
    LayerSpec { mixer, ..layer.clone() }
}
