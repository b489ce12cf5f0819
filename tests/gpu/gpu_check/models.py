"""Llama checkpoints with random bfloat16 weights."""

from __future__ import annotations

import json
import math
import string
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .weights import write_weights


@dataclass(frozen=True)
class Shape:
    name: str
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    layers: int

    def tensors(self) -> dict[str, tuple[int, ...]]:
        hidden, queries, keys = self.hidden, self.heads * self.head_dim, self.kv_heads * self.head_dim
        layer = {
            "input_layernorm": (hidden,),
            "self_attn.q_proj": (queries, hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
            "self_attn.o_proj": (hidden, queries),
            "post_attention_layernorm": (hidden,),
            "mlp.gate_proj": (self.intermediate, hidden),
            "mlp.up_proj": (self.intermediate, hidden),
            "mlp.down_proj": (hidden, self.intermediate),
        }
        return {
            "model.embed_tokens.weight": (self.vocab, hidden),
            **{f"model.layers.{i}.{name}.weight": size for i in range(self.layers) for name, size in layer.items()},
            "model.norm.weight": (hidden,),
            "lm_head.weight": (self.vocab, hidden),
        }

    def bounds(self, name: str, size: tuple[int, ...]) -> tuple[float, float]:
        """Of a tensor's values. At this scale attention is peaked, so a wrong position or head moves the logits far."""
        return (0.5, 1.5) if len(size) == 1 else (-2.5 / size[1] ** 0.5, 2.5 / size[1] ** 0.5)

    def weight_bytes(self) -> int:
        return sum(2 * math.prod(size) for size in self.tensors().values())

    def bytes_a_token(self) -> int:
        """What decoding must read: every weight but the embedding table."""
        return self.weight_bytes() - 2 * self.vocab * self.hidden

    def config(self) -> dict[str, Any]:
        return {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "hidden_act": "silu",
            "hidden_size": self.hidden,
            "intermediate_size": self.intermediate,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "vocab_size": self.vocab,
            "max_position_embeddings": 8192,
            "rms_norm_eps": 1e-5,
            "rope_theta": 500000.0,
            "tie_word_embeddings": False,
            "torch_dtype": "bfloat16",
            "eos_token_id": 0,
        }

    def tokenizer(self) -> dict[str, Any]:
        """A word is one token, its first letter, since `shardfleet bench` counts on a token for each word."""
        pieces = [*string.ascii_lowercase, *(f"<{index}>" for index in range(26, self.vocab))]
        first_letters = {"type": "Replace", "pattern": {"Regex": "(?<=[a-z])[a-z]+| "}, "content": ""}
        return {
            "version": "1.0",
            "added_tokens": [],
            "normalizer": first_letters,
            "model": {"type": "BPE", "vocab": {piece: index for index, piece in enumerate(pieces)}, "merges": []},
            "decoder": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False},
        }

    def write(self, parent: Path, check_deadline: Callable[[], object] = lambda: None) -> Path:
        folder = parent / self.name
        if (folder / "config.json").exists():
            return folder
        folder.mkdir(exist_ok=True)
        write_weights(folder / "model.safetensors", self.tensors(), self.bounds, self.name, check_deadline)
        (folder / "tokenizer.json").write_text(json.dumps(self.tokenizer()))
        (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
        (folder / "config.json").write_text(json.dumps(self.config()))
        return folder


LLAMA_8B = Shape("8B", 4096, 14336, heads=32, kv_heads=8, head_dim=128, vocab=128256, layers=32)
CHECKED = [
    Shape("head-64", 576, 1536, heads=9, kv_heads=3, head_dim=64, vocab=49152, layers=2),
    Shape("head-96", 768, 2048, heads=8, kv_heads=8, head_dim=96, vocab=32064, layers=2),
    Shape("head-128", 1024, 3584, heads=8, kv_heads=2, head_dim=128, vocab=128256, layers=2),
    Shape("head-256", 1024, 2048, heads=4, kv_heads=2, head_dim=256, vocab=32064, layers=2),
    Shape("head-512", 1024, 2048, heads=4, kv_heads=1, head_dim=512, vocab=32064, layers=2),
]
SMALL = Shape("small", 128, 192, heads=2, kv_heads=1, head_dim=64, vocab=512, layers=2)
