//! A configuration in canonical form: a line of `key=value` for each setting, in the order written here.
//!
//! Whole numbers are decimal, others are the eight hex digits of their 32-bit float, truth is `true` or `false`, lists are
//! joined by commas, and a text is a JSON string. A setting that is absent has no line. So a new setting keeps every
//! existing digest if it writes nothing for the models that lack it.
//!
//! Each spec is taken apart field by field, so that a new field does not compile until it is placed here. Tensor names
//! follow from the family.

use std::fmt::Display;

use serde_json::Value;

use crate::{
    Activation, AttentionSpec, ClipSpec, DType, DecoderSpec, DeltaNetSpec, DenseMlpSpec, Embedding, EncoderNames,
    EncoderSpec, ExpertsSpec, Fp8Format, Head, ImageSpec, LayerInputSpec, LayerInputsSpec, LayerSpec, Method,
    MixerSpec, MlpSpec, ModelConfig, NormKind, NormSpec, Packing, ParallelMlpSpec, Pooling, Quantization, ResidualSpec,
    Rope, RoutingSpec, SharedExpertSpec, Shift, T5Spec, Task, TextEncoderShape, TransformerSpec, VaeSpec, ZeroPoints,
};

/// What the shards compute.
pub(super) fn arithmetic(config: &ModelConfig, dtype: DType, longest: usize) -> String {
    let ModelConfig {
        family,
        task,
        // No text depends on it, and releases that took no pictures have served the same checkpoints.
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
        // Like the shard count, it changes only the rounding.
        sum_parts: _,
        adapter_slots: _,
        draft: _,
        draft_head: _,
        unservable: _,
    } = config;
    let mut lines = Lines::default();
    lines.put("family", family);
    lines.put("dtype", dtype);
    lines.put("vocab_size", vocab_size);
    lines.put("hidden_size", hidden_size);
    lines.put("context", max_position_embeddings);
    lines.put("tied", tie_word_embeddings);
    quantization.iter().for_each(|quantization| lines.quantization(quantization));
    if *fp8_kv_cache {
        lines.put("kv_cache", "fp8");
    }
    lines.task(task);
    config.t5_quantize().iter().for_each(|mode| lines.put("t5_quantize", mode.name()));
    for (index, layer) in layers.iter().enumerate() {
        lines.put("layer", index);
        lines.layer(layer, longest);
    }
    lines.0
}

/// What a router makes of the shards' results.
pub(super) fn outputs(config: &ModelConfig) -> String {
    let mut lines = Lines::default();
    lines.list("end_tokens", &config.end_tokens);
    let text = |text: &String| Value::from(text.as_str());
    let Task::Encode(encoder) = &config.task else { return lines.0 };
    match &encoder.head {
        Head::TokenLabels(names) => lines.list("token_labels", names.iter().map(text)),
        Head::Labels { names, independent } => {
            lines.list("labels", names.iter().map(text));
            lines.put("independent", independent);
        }
        Head::Embedding(embedding) => {
            let Embedding { pooling: _, normalize, is_stated: _, prompts, default_prompt } = embedding;
            lines.put("normalize", normalize);
            prompts.iter().for_each(|(name, prompt)| lines.list("prompt", [name, prompt].map(text)));
            default_prompt.iter().for_each(|name| lines.put("default_prompt", text(name)));
        }
    }
    lines.0
}

fn float(value: f32) -> String {
    format!("{:08x}", value.to_bits())
}

#[derive(Default)]
struct Lines(String);

impl Lines {
    fn put(&mut self, key: &str, value: impl Display) {
        self.0 += &format!("{key}={value}\n");
    }

    fn list(&mut self, key: &str, values: impl IntoIterator<Item: Display>) {
        self.put(key, values.into_iter().map(|value| value.to_string()).collect::<Vec<_>>().join(","));
    }

    fn quantization(&mut self, quantization: &Quantization) {
        let Packing { method, bits, group_size, act_order, zero_points } = match *quantization {
            Quantization::OnLoad(mode) => return self.put("quantize", mode.name()),
            Quantization::Packed(packing) => packing,
            Quantization::Fp4(format) => return self.put("fp4", format.name()),
            Quantization::Fp8(Fp8Format { block, round_inputs }) => {
                block.iter().for_each(|sizes| self.list("fp8_block", sizes));
                return self.put("fp8_round_inputs", round_inputs);
            }
        };
        let method = match method {
            Method::Gptq => "gptq",
            Method::Awq => "awq",
            Method::CompressedTensors => "compressed-tensors",
        };
        let zero_points = match zero_points {
            ZeroPoints::Stored => "stored",
            ZeroPoints::StoredLessOne => "stored-less-one",
            ZeroPoints::Middle => "middle",
        };
        self.put("packing", method);
        self.put("bits", bits);
        group_size.iter().for_each(|size| self.put("group_size", size));
        self.put("act_order", act_order);
        self.put("zero_points", zero_points);
    }

    fn task(&mut self, task: &Task) {
        match task {
            Task::Generate(DecoderSpec {
                final_norm,
                output_layer: _,
                embedding_scale,
                logit_scale,
                logit_cap,
                layer_inputs,
            }) => {
                self.norm("final_norm", final_norm);
                self.put("embedding_scale", float(*embedding_scale));
                self.put("logit_scale", float(*logit_scale));
                logit_cap.iter().for_each(|cap| self.put("logit_cap", float(*cap)));
                if let Some(LayerInputsSpec { width, table: _, projection: _, norm }) = layer_inputs {
                    self.put("layer_inputs", width);
                    self.norm("layer_inputs_norm", norm);
                }
            }
            Task::Encode(spec) => self.encoder(spec),
            Task::Image(spec) => self.image(spec),
        }
    }

    fn encoder(&mut self, spec: &EncoderSpec) {
        // What has no line follows from the family and from the weights.
        let EncoderSpec {
            head,
            fills_masks: _,
            causal: _,
            answers,
            pair_prompt: _,
            segments,
            first_position,
            usual_tokens,
            names,
        } = spec;
        let EncoderNames {
            segments: _,
            embedding_norm,
            final_norm,
            relative_bias: _,
            classifier,
            classifier_pooling,
            token_classifier,
            masks: _,
        } = names;
        embedding_norm.iter().for_each(|norm| self.norm("embedding_norm", norm));
        final_norm.iter().for_each(|norm| self.norm("final_norm", norm));
        self.put("segments", segments);
        self.put("first_position", first_position);
        self.put("usual_tokens", usual_tokens);
        answers.iter().for_each(|tokens| self.list("answers", tokens));
        let (key, names, head) = match head {
            Head::Embedding(embedding) => return self.pooling(embedding.pooling),
            Head::Labels { names, .. } => ("labels", names, classifier),
            Head::TokenLabels(names) => ("token_labels", names, token_classifier),
        };
        self.put(key, names.len());
        head.transform.iter().for_each(|transform| self.activation("classifier", transform.activation));
        if *classifier_pooling != Pooling::First {
            self.pooling(*classifier_pooling);
        }
    }

    fn image(&mut self, ImageSpec { clip, t5, transformer, schedule, vae, t5_quantize: _ }: &ImageSpec) {
        let ClipSpec { shape, positions, end_token } = clip;
        self.text_encoder("clip", shape);
        self.put("clip_positions", positions);
        end_token.iter().for_each(|token| self.put("clip_end_token", token));
        let T5Spec { shape, buckets, max_distance, pad_token } = t5;
        self.text_encoder("t5", shape);
        self.list("t5_positions", [buckets, max_distance]);
        self.put("t5_pad_token", pad_token);
        let TransformerSpec { double_blocks, single_blocks, heads, head_dim, rope_axes, guidance } = transformer;
        self.list("transformer", [double_blocks, single_blocks, heads, head_dim]);
        self.list("rope_axes", rope_axes);
        self.put("guidance", guidance);
        match schedule {
            Shift::Fixed(shift) => self.put("shift", float(*shift)),
            Shift::Dynamic(points) => {
                self.list(
                    "dynamic_shift",
                    points.iter().flat_map(|(tokens, shift)| [tokens.to_string(), float(*shift)]),
                );
            }
        }
        let VaeSpec { latent_channels, widths, residual_blocks, norm_groups, scale, shift } = vae;
        self.list("vae", [latent_channels, residual_blocks, norm_groups].into_iter().chain(widths));
        self.list("vae_scale_and_shift", [*scale, *shift].map(float));
    }

    fn text_encoder(&mut self, key: &str, shape: &TextEncoderShape) {
        let TextEncoderShape { vocab_size, hidden_size, intermediate_size, layers, heads, head_dim, epsilon } = shape;
        let sizes = [vocab_size, hidden_size, intermediate_size, layers, heads, head_dim].map(usize::to_string);
        self.list(key, sizes.into_iter().chain([float(*epsilon)]));
    }

    fn layer(&mut self, layer: &LayerSpec, longest: usize) {
        let LayerSpec { mixer, mixer_residual, mlp, mlp_residual, input, scalar } = layer;
        match mixer {
            MixerSpec::Attention(attention) => self.attention(attention, longest),
            MixerSpec::DeltaNet(delta_net) => self.delta_net(delta_net),
        }
        self.residual(mixer_residual);
        match mlp {
            MlpSpec::Dense(mlp) => self.dense_mlp(mlp),
            MlpSpec::Experts(experts) => self.experts(experts),
            MlpSpec::Parallel(ParallelMlpSpec {
                dense,
                dense_output_norm,
                router_norm,
                experts_norm,
                router_scale,
                experts,
                experts_output_norm,
            }) => {
                self.dense_mlp(dense);
                self.put("router_scale", float(*router_scale));
                self.experts(experts);
                for norm in [dense_output_norm, router_norm, experts_norm, experts_output_norm] {
                    self.norm("parallel_norm", norm);
                }
            }
        }
        self.residual(mlp_residual);
        if let Some(LayerInputSpec { gate: _, activation, output: _, norm }) = input {
            self.activation("layer_input", *activation);
            self.norm("layer_input_norm", norm);
        }
        self.switches(&[("layer_scalar", scalar.is_some())]);
    }

    /// Those that are off have no line.
    fn switches(&mut self, switches: &[(&str, bool)]) {
        switches.iter().filter(|(_, is_on)| *is_on).for_each(|(key, _)| self.put(key, true));
    }

    fn delta_net(&mut self, delta_net: &DeltaNetSpec) {
        let DeltaNetSpec {
            key_heads,
            value_heads,
            key_dim,
            value_dim,
            taps,
            input: _,
            convolution: _,
            log_rates: _,
            step_biases: _,
            norm,
            output: _,
        } = delta_net;
        self.list("delta_net", [key_heads, value_heads, key_dim, value_dim, taps]);
        self.norm("delta_net_norm", norm);
    }

    fn experts(&mut self, experts: &ExpertsSpec) {
        let ExpertsSpec { count, chosen, intermediate_size, activation, bias, routing, shared, layouts: _ } = experts;
        let RoutingSpec { sigmoid, choice_bias, groups, kept_groups, renormalize, scale, expert_scales } = routing;
        self.list("experts", [count, chosen, intermediate_size, groups, kept_groups]);
        self.activation("expert_activation", *activation);
        self.put("routed_scale", float(*scale));
        self.switches(&[
            ("expert_bias", *bias),
            ("sigmoid_routing", *sigmoid),
            ("choice_bias", choice_bias.is_some()),
            ("renormalize", *renormalize),
            ("expert_scales", expert_scales.is_some()),
        ]);
        if let Some(SharedExpertSpec { mlp, gate }) = shared {
            self.dense_mlp(mlp);
            self.switches(&[("shared_gate", gate.is_some())]);
        }
    }

    fn dense_mlp(&mut self, mlp: &DenseMlpSpec) {
        let DenseMlpSpec { intermediate_size, activation, input: _, output: _, bias } = mlp;
        self.put("intermediate_size", intermediate_size);
        self.activation("activation", *activation);
        self.put("mlp_bias", bias);
    }

    fn attention(&mut self, attention: &AttentionSpec, longest: usize) {
        let AttentionSpec {
            heads,
            kv_heads,
            head_dim,
            window,
            scale,
            rope,
            qkv: _,
            qkv_bias,
            qk_norms,
            value_norm,
            kv_source,
            sinks,
            output_gate,
            output: _,
            output_bias,
        } = attention;
        self.list("heads", [heads, kv_heads, head_dim]);
        window.iter().for_each(|window| self.put("window", window));
        scale.iter().for_each(|scale| self.put("score_scale", float(*scale)));
        // The frequencies in use stand for the settings that give them, of which LongRoPE's depend on `longest`.
        let Rope { theta: _, columns: _, scaling: _, interleaved, scale } = rope;
        self.list("rope_frequencies", rope.inverse_frequencies(longest).into_iter().map(float));
        self.put("rope_interleaved", interleaved);
        self.put("rope_scale", float(*scale as f32));
        qk_norms.iter().flatten().for_each(|norm| self.norm("qk_norm", norm));
        self.list("attention_bias", [qkv_bias, output_bias]);
        kv_source.iter().for_each(|layer| self.put("kv_source", layer));
        self.switches(&[("value_norm", *value_norm), ("sinks", sinks.is_some()), ("output_gate", *output_gate)]);
    }

    fn residual(&mut self, ResidualSpec { norm, output_norm, scale }: &ResidualSpec) {
        self.norm("norm", norm);
        output_norm.iter().for_each(|norm| self.norm("output_norm", norm));
        self.put("residual_scale", float(*scale));
    }

    fn norm(&mut self, key: &str, NormSpec { name: _, kind, epsilon }: &NormSpec) {
        let kind = match kind {
            NormKind::Rms => "rms",
            NormKind::RmsPlusOne => "rms-plus-one",
            NormKind::Layer => "layer",
            NormKind::LayerWithoutBias => "layer-without-bias",
        };
        self.list(key, [kind, &float(*epsilon)]);
    }

    fn activation(&mut self, key: &str, activation: Activation) {
        let name = match activation {
            Activation::GatedSilu => "gated-silu",
            Activation::GatedGelu => "gated-gelu",
            Activation::GatedGeluTanh => "gated-gelu-tanh",
            Activation::GatedClamped { alpha, limit } => {
                return self.list(key, ["gated-clamped", &float(alpha), &float(limit)]);
            }
            Activation::Gelu => "gelu",
            Activation::GeluTanh => "gelu-tanh",
            Activation::Relu => "relu",
            Activation::Silu => "silu",
            Activation::Tanh => "tanh",
        };
        self.put(key, name);
    }

    fn pooling(&mut self, pooling: Pooling) {
        let name = match pooling {
            Pooling::First => "first",
            Pooling::Last => "last",
            Pooling::Mean => "mean",
            Pooling::Max => "max",
        };
        self.put("pooling", name);
    }
}
