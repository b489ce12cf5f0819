"""FLUX.1 pipelines with random weights, in the layout that diffusers saves. The reference tests use them too."""

from __future__ import annotations

import json
import math
import string
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .weights import Tensors, write_weights

HEAD, TEXT_HEAD, LATENT = 128, 64, 16
WEIGHTS = {
    "text_encoder": "model.safetensors",
    "text_encoder_2": "model.safetensors",
    "transformer": "diffusion_pytorch_model.safetensors",
    "vae": "diffusion_pytorch_model.safetensors",
}
CLASSES = {
    "scheduler": ["diffusers", "FlowMatchEulerDiscreteScheduler"],
    "text_encoder": ["transformers", "CLIPTextModel"],
    "text_encoder_2": ["transformers", "T5EncoderModel"],
    "tokenizer": ["transformers", "CLIPTokenizer"],
    "tokenizer_2": ["transformers", "T5TokenizerFast"],
    "transformer": ["diffusers", "FluxTransformer2DModel"],
    "vae": ["diffusers", "AutoencoderKL"],
}


def biased(layers: Tensors) -> Tensors:
    return {
        f"{name}.{part}": it for name, size in layers.items() for part, it in [("weight", size), ("bias", size[:1])]
    }


def under(prefix: str, tensors: Tensors) -> Tensors:
    return {prefix + name: size for name, size in tensors.items()}


def repeated(prefix: str, count: int, tensors: Tensors) -> Tensors:
    return {f"{prefix}.{index}.{name}": size for index in range(count) for name, size in tensors.items()}


def resnet(inputs: int, outputs: int) -> Tensors:
    layers: Tensors = {"norm1": (inputs,), "conv1": (outputs, inputs, 3, 3)}
    layers |= {"norm2": (outputs,), "conv2": (outputs, outputs, 3, 3)}
    return layers | ({} if inputs == outputs else {"conv_shortcut": (outputs, inputs, 1, 1)})


@dataclass(frozen=True)
class TextEncoder:
    hidden: int
    intermediate: int
    heads: int
    layers: int
    vocab: int


@dataclass(frozen=True)
class Flux:
    """The defaults are the published sizes."""

    name: str
    is_dev: bool = False
    heads: int = 24
    double_blocks: int = 19
    single_blocks: int = 38
    clip: TextEncoder = TextEncoder(768, 3072, heads=12, layers=12, vocab=49408)
    t5: TextEncoder = TextEncoder(4096, 10240, heads=64, layers=24, vocab=32128)
    vae_widths: tuple[int, ...] = (128, 256, 512, 512)
    vae_layers: int = 2
    # transformers 5 saves CLIP without it.
    clip_prefix: str = "text_model."
    # The weights whose names end so are that many times as large.
    gains: tuple[tuple[str, float], ...] = ()

    def clip_tensors(self) -> Tensors:
        hidden, wide = self.clip.hidden, self.clip.intermediate
        layer: Tensors = {f"self_attn.{it}_proj": (hidden, hidden) for it in ("q", "k", "v", "out")}
        layer |= {
            "layer_norm1": (hidden,),
            "layer_norm2": (hidden,),
            "mlp.fc1": (wide, hidden),
            "mlp.fc2": (hidden, wide),
        }
        tensors = biased(repeated("encoder.layers", self.clip.layers, layer) | {"final_layer_norm": (hidden,)})
        tensors["embeddings.token_embedding.weight"] = (self.clip.vocab, hidden)
        tensors["embeddings.position_embedding.weight"] = (77, hidden)
        return under(self.clip_prefix, tensors)

    def t5_tensors(self) -> Tensors:
        hidden, wide, inner = self.t5.hidden, self.t5.intermediate, self.t5.heads * TEXT_HEAD
        layer: Tensors = {f"0.SelfAttention.{it}": (inner, hidden) for it in "qkv"}
        layer |= {"0.SelfAttention.o": (hidden, inner), "0.layer_norm": (hidden,), "1.layer_norm": (hidden,)}
        layer |= under("1.DenseReluDense.", {"wi_0": (wide, hidden), "wi_1": (wide, hidden), "wo": (hidden, wide)})
        layers = repeated("encoder.block", self.t5.layers, under("layer.", layer))
        layers["encoder.block.0.layer.0.SelfAttention.relative_attention_bias"] = (32, self.t5.heads)
        layers |= {"shared": (self.t5.vocab, hidden), "encoder.final_layer_norm": (hidden,)}
        return {f"{name}.weight": size for name, size in layers.items()}

    def transformer_tensors(self) -> Tensors:
        width = self.heads * HEAD
        square, up, down = (width, width), (4 * width, width), (width, 4 * width)
        single: Tensors = {f"attn.to_{it}": square for it in "qkv"}
        double = single | {
            f"attn.{it}": square for it in ("add_q_proj", "add_k_proj", "add_v_proj", "to_out.0", "to_add_out")
        }
        for side in ("", "_context"):
            double |= {f"norm1{side}.linear": (6 * width, width), f"ff{side}.net.0.proj": up, f"ff{side}.net.2": down}
        single |= {"norm.linear": (3 * width, width), "proj_mlp": up, "proj_out": (width, 5 * width)}
        outer: Tensors = {"x_embedder": (width, 4 * LATENT), "context_embedder": (width, self.t5.hidden)}
        outer |= {"norm_out.linear": (2 * width, width), "proj_out": (4 * LATENT, width)}
        for name, inputs in {
            "timestep": 256,
            "text": self.clip.hidden,
            **({"guidance": 256} if self.is_dev else {}),
        }.items():
            outer |= under(f"time_text_embed.{name}_embedder.", {"linear_1": (width, inputs), "linear_2": square})
        norms: Tensors = {f"attn.norm_{it}.weight": (HEAD,) for it in "qk"}
        text_norms: Tensors = {f"attn.norm_added_{it}.weight": (HEAD,) for it in "qk"}
        doubles = repeated("transformer_blocks", self.double_blocks, biased(double) | norms | text_norms)
        return (
            biased(outer) | doubles | repeated("single_transformer_blocks", self.single_blocks, biased(single) | norms)
        )

    def vae_tensors(self) -> Tensors:
        """Of the decoder."""
        inputs = self.vae_widths[-1]
        layers = {"conv_in": (inputs, LATENT, 3, 3), **repeated("mid_block.resnets", 2, resnet(inputs, inputs))}
        layers |= {f"mid_block.attentions.0.to_{it}": (inputs, inputs) for it in ("q", "k", "v", "out.0")}
        layers["mid_block.attentions.0.group_norm"] = (inputs,)
        for block, width in enumerate(reversed(self.vae_widths)):
            for index in range(self.vae_layers + 1):
                layers |= under(f"up_blocks.{block}.resnets.{index}.", resnet(inputs, width))
                inputs = width
            if block < len(self.vae_widths) - 1:
                layers[f"up_blocks.{block}.upsamplers.0.conv"] = (width, width, 3, 3)
        return under("decoder.", biased(layers | {"conv_norm_out": (inputs,), "conv_out": (3, inputs, 3, 3)}))

    def tensors(self) -> dict[str, Tensors]:
        return dict(
            zip(WEIGHTS, [self.clip_tensors(), self.t5_tensors(), self.transformer_tensors(), self.vae_tensors()])
        )

    def weight_bytes(self) -> int:
        return sum(2 * math.prod(size) for part in self.tensors().values() for size in part.values())

    def bounds(self, name: str, size: tuple[int, ...]) -> tuple[float, float]:
        """Attention is peaked, so that a wrong position or head moves the image far, and few pixels saturate."""
        if name.endswith(".bias"):
            return -0.2, 0.2
        if len(size) == 1:
            return (1.0, 3.0) if name.endswith("_q.weight") else (0.5, 1.5)
        if "relative_attention_bias" in name or name.endswith(("embedding.weight", "shared.weight")):
            return -2.0, 2.0
        # T5 does not scale its scores.
        gains = (("SelfAttention.q.weight", 0.25), ("linear.weight", 0.5), *self.gains)
        most = 1.7 * math.prod(gain for end, gain in gains if name.endswith(end)) / math.prod(size[1:]) ** 0.5
        # Powers of the root of 2 share a few pools.
        most = 2 ** (round(2 * math.log2(most)) / 2)
        return -most, most

    def configs(self) -> dict[str, dict[str, Any]]:
        """With the keys that the published files have."""
        clip, t5, blocks = self.clip, self.t5, len(self.vae_widths)
        return {
            "model_index.json": {"_class_name": "FluxPipeline", "_diffusers_version": "0.30.0", **CLASSES},
            "scheduler/scheduler_config.json": {
                "_class_name": CLASSES["scheduler"][1], "num_train_timesteps": 1000,
                "shift": 3.0 if self.is_dev else 1.0, "use_dynamic_shifting": self.is_dev,
                "base_image_seq_len": 256, "base_shift": 0.5, "max_image_seq_len": 4096, "max_shift": 1.15,
            },
            "text_encoder/config.json": {
                "model_type": "clip_text_model", "hidden_act": "quick_gelu", "hidden_size": clip.hidden,
                "intermediate_size": clip.intermediate, "num_attention_heads": clip.heads,
                "num_hidden_layers": clip.layers, "vocab_size": clip.vocab, "max_position_embeddings": 77,
                "layer_norm_eps": 1e-5, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2,
                "torch_dtype": "bfloat16",
            },
            "text_encoder_2/config.json": {
                "model_type": "t5", "d_model": t5.hidden, "d_ff": t5.intermediate, "d_kv": TEXT_HEAD,
                "num_heads": t5.heads, "num_layers": t5.layers, "vocab_size": t5.vocab,
                "feed_forward_proj": "gated-gelu", "dense_act_fn": "gelu_new", "layer_norm_epsilon": 1e-6,
                "relative_attention_num_buckets": 32, "relative_attention_max_distance": 128,
                "pad_token_id": 0, "eos_token_id": 1, "tie_word_embeddings": False, "torch_dtype": "bfloat16",
            },
            "transformer/config.json": {
                "_class_name": CLASSES["transformer"][1], "attention_head_dim": HEAD, "guidance_embeds": self.is_dev,
                "in_channels": 4 * LATENT, "joint_attention_dim": t5.hidden, "num_attention_heads": self.heads,
                "num_layers": self.double_blocks, "num_single_layers": self.single_blocks, "patch_size": 1,
                "pooled_projection_dim": clip.hidden,
            },
            "vae/config.json": {
                "_class_name": CLASSES["vae"][1], "act_fn": "silu", "block_out_channels": self.vae_widths,
                "down_block_types": ["DownEncoderBlock2D"] * blocks, "up_block_types": ["UpDecoderBlock2D"] * blocks,
                "latent_channels": LATENT, "layers_per_block": self.vae_layers, "norm_num_groups": 32,
                "scaling_factor": 0.3611, "shift_factor": 0.1159, "use_quant_conv": False, "use_post_quant_conv": False,
            },
        }  # fmt: skip

    def write_configs(self, folder: Path) -> Path:
        for name, content in (self.configs() | tokenizers()).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
        return folder

    def write(self, parent: Path, check_deadline: Callable[[], object] = lambda: None) -> Path:
        folder = self.write_configs(parent / self.name)
        for part, tensors in self.tensors().items():
            write_weights(folder / part / WEIGHTS[part], tensors, self.bounds, part, check_deadline)
        return folder


def tokenizers() -> dict[str, Any]:
    """CLIP's has 520 tokens and, as the published one, no tokenizer.json. T5's has 104."""
    alphabet = [chr(code) for code in (*range(33, 127), *range(161, 173), *range(174, 324))]
    merges = ["t h", "th e</w>", "i n", "in g</w>", "a n", "an d</w>"]
    start, end = "<|startoftext|>", "<|endoftext|>"
    clip = [*alphabet, *(f"{it}</w>" for it in alphabet), *(it.replace(" ", "") for it in merges), start, end]
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    t5 = [*special.values(), "▁", *string.ascii_letters, *string.digits, *string.punctuation]
    t5 += ["▁the", "▁a", "▁in", "ing", "▁and", "▁of"]
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    framed = [{"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": "</s>", "type_id": 0}}]
    return {
        "tokenizer/vocab.json": {piece: index for index, piece in enumerate(clip)},
        "tokenizer/merges.txt": "\n".join(["#version: 0.2", *merges, ""]),
        "tokenizer/tokenizer_config.json": {
            "tokenizer_class": "CLIPTokenizer", "model_max_length": 77,
            "bos_token": start, "eos_token": end, "pad_token": end, "unk_token": end,
        },
        "tokenizer_2/tokenizer_config.json": {
            "tokenizer_class": "T5Tokenizer", "model_max_length": 512, "extra_ids": 0, **special,
        },
        "tokenizer_2/tokenizer.json": {
            "version": "1.0",
            "added_tokens": [{"id": index, "content": it, **flags} for index, it in enumerate(special.values())],
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, metaspace]},
            "post_processor": {
                "type": "TemplateProcessing", "single": framed, "pair": framed,
                "special_tokens": {"</s>": {"id": "</s>", "ids": [1], "tokens": ["</s>"]}},
            },
            "decoder": metaspace,
            "model": {"type": "Unigram", "unk_id": 2, "vocab": [[piece, -1.0] for piece in t5]},
        },
    }  # fmt: skip


SCHNELL = Flux("schnell")
# As wide as the published model, and quick enough for a CPU.
SHALLOW = Flux(
    "shallow", double_blocks=1, single_blocks=2,
    clip=TextEncoder(768, 3072, heads=12, layers=1, vocab=520),
    t5=TextEncoder(4096, 10240, heads=64, layers=1, vocab=104),
)  # fmt: skip
SMALL = Flux(
    "small-flux", heads=3, double_blocks=2, single_blocks=2, vae_widths=(32, 32, 64, 128), vae_layers=1,
    clip=TextEncoder(128, 200, heads=2, layers=2, vocab=520),
    t5=TextEncoder(160, 224, heads=3, layers=2, vocab=104),
)  # fmt: skip
