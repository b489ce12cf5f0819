"""Small Llama checkpoints with seeded random weights, in the shapes and forms that SmolLM2 lacks.

The generator and the tests each build them, so no weights are committed.
"""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

from . import small_tokenizers


@dataclass(frozen=True)
class RandomLlama:
    seed: int
    dtype: str
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    tied: bool
    layers: int = 2
    files: int = 1
    extra_config: dict[str, Any] = field(default_factory=dict)

    def config(self) -> dict[str, Any]:
        stated_head_dim = {} if self.head_dim * self.heads == self.hidden else {"head_dim": self.head_dim}
        return {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "hidden_act": "silu",
            "hidden_size": self.hidden,
            "intermediate_size": self.intermediate,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "vocab_size": self.vocab,
            "max_position_embeddings": 512,
            "rms_norm_eps": 1e-6,
            "rope_theta": 10000.0,
            "tie_word_embeddings": self.tied,
            "torch_dtype": self.dtype,
            "bos_token_id": 1,
            "eos_token_id": 2,
            **stated_head_dim,
            **self.extra_config,
        }

    def shapes(self) -> dict[str, tuple[int, ...]]:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        layer = {
            "input_layernorm": (self.hidden,),
            "self_attn.q_proj": (queries, self.hidden),
            "self_attn.k_proj": (keys, self.hidden),
            "self_attn.v_proj": (keys, self.hidden),
            "self_attn.o_proj": (self.hidden, queries),
            "post_attention_layernorm": (self.hidden,),
            "mlp.gate_proj": (self.intermediate, self.hidden),
            "mlp.up_proj": (self.intermediate, self.hidden),
            "mlp.down_proj": (self.hidden, self.intermediate),
        }
        return {
            "model.embed_tokens.weight": (self.vocab, self.hidden),
            **{f"model.layers.{i}.{name}.weight": shape for i in range(self.layers) for name, shape in layer.items()},
            "model.norm.weight": (self.hidden,),
            **({} if self.tied else {"lm_head.weight": (self.vocab, self.hidden)}),
        }

    def tensors(self) -> dict[str, NDArray[Any]]:
        # numpy promises that RandomState's stream never changes, and makes no such promise for Generator.
        random = np.random.RandomState(self.seed)

        def draw(shape: tuple[int, ...]) -> NDArray[Any]:
            # At this scale attention is peaked, so a wrong position or head moves the logits far.
            values = (
                random.uniform(0.5, 1.5, shape)
                if len(shape) == 1
                else random.uniform(-2.5, 2.5, shape) / np.sqrt(shape[1])
            )
            return np.asarray(values, dtype=self.dtype)

        return {name: draw(shape) for name, shape in self.shapes().items()}

    def digest(self) -> str:
        """Tells a test that it has built the very model that a reference was recorded from."""
        weights = b"".join(values.tobytes() for values in self.tensors().values())
        return hashlib.sha256(json.dumps(self.config()).encode() + weights).hexdigest()

    def prompt(self, length: int) -> list[int]:
        return [int(token) for token in np.random.RandomState(self.seed).randint(0, self.vocab, length)]

    def write(self, folder: Path) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config()))
        small_tokenizers.write(folder, small_tokenizers.byte_level())
        tensors = self.tensors()
        if self.files == 1:
            save_file(tensors, folder / "model.safetensors", {"format": "pt"})
            return folder
        places = {
            name: f"model-{i % self.files + 1:05}-of-{self.files:05}.safetensors" for i, name in enumerate(tensors)
        }
        for file in set(places.values()):
            save_file(
                {name: tensors[name] for name in tensors if places[name] == file}, folder / file, {"format": "pt"}
            )
        index = {"metadata": {"total_size": sum(values.nbytes for values in tensors.values())}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        return folder


LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}

CHECKPOINTS = {
    "f16": RandomLlama(
        seed=1, dtype="float16", hidden=105, intermediate=203, heads=5, kv_heads=1, head_dim=48, vocab=331, tied=False
    ),
    "f32-llama3-rope": RandomLlama(
        seed=2, dtype="float32", hidden=240, intermediate=77, heads=3, kv_heads=3, head_dim=80, vocab=277, tied=True,
        extra_config={"rope_scaling": LLAMA3_ROPE},
    ),
    "indexed-linear-rope": RandomLlama(
        seed=3, dtype="float16", hidden=78, intermediate=130, heads=6, kv_heads=2, head_dim=48, vocab=401, tied=False,
        layers=3, files=3, extra_config={"rope_scaling": {"type": "linear", "factor": 4.0}},
    ),
}  # fmt: skip

# For tests that need many servers or many tokens, and no sense in them.
TINY = RandomLlama(
    seed=4, dtype="float16", hidden=96, intermediate=192, heads=3, kv_heads=1, head_dim=32, vocab=384, tied=True,
    extra_config={"max_position_embeddings": 8192},
)  # fmt: skip
