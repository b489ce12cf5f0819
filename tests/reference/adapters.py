"""LoRA adapters as PEFT saves them, on the small checkpoints of `families`.

data/ keeps the config and the names and shapes that PEFT wrote. The values follow from a seed.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from . import families, load

ATTENTION_AND_MLP = r".*\.(q|k|v|o|gate|up|down)_proj"


@dataclass(frozen=True)
class Case:
    """The name of a checkpoint, and the settings of a LoraConfig."""

    base: str
    settings: dict[str, Any]


def every_matrix(base: str, **settings: Any) -> Case:
    return Case(base, {"r": 8, "lora_alpha": 4, "target_modules": "all-linear", **settings})


CASES = {
    "every-matrix": every_matrix("llama-biases"),
    "queries-and-values": Case("llama-3", {"r": 6, "lora_alpha": 4, "target_modules": ["q_proj", "v_proj"]}),
    "one-layer": Case(
        "llama-3", {"r": 33, "lora_alpha": 20, "target_modules": ["up_proj"], "layers_to_transform": [1]}
    ),
    "rslora": every_matrix("qwen3", lora_alpha=2, use_rslora=True),
    # `proj` matches no name from a dot, and of the two that match layer 0's down_proj the first wins.
    "patterns": every_matrix(
        "qwen2.5",
        rank_pattern={"k_proj": 2, "layers.1.mlp.gate_proj": 13},
        alpha_pattern={"proj": 50, r"0\.mlp\.(up|down)_proj": 9, "down_proj": 1},
    ),
    "unaligned": every_matrix("qwen2-head-20"),
    "fused": every_matrix("phi-3"),
    "transposed": every_matrix("gpt2", fan_in_fan_out=True),
    "wrapped": Case("gemma3-wrapped", {"r": 8, "lora_alpha": 4, "target_modules": ATTENTION_AND_MLP}),
    "recurrent": Case("qwen3.5", {"r": 8, "lora_alpha": 4, "target_modules": r".*language_model.*_proj(_\w+)?"}),
    "gptq": every_matrix("gptq-4-act-order"),
    "awq": every_matrix("awq-fused"),
    "fp8": every_matrix("fp8-channel"),
}


def tensors(shapes: dict[str, list[int]]) -> families.Tensors:
    """B is random too. PEFT starts it at zero, which would change nothing."""
    return {name: families.draw(name.replace(".c_", "."), shape).astype(np.float32) for name, shape in shapes.items()}


def recorded(name: str) -> Any:
    return load("adapters")["adapters"][name]


def save(folder: Path, config: dict[str, Any], values: families.Tensors) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(values, folder / "adapter_model.safetensors", {"format": "pt"})
    return folder


def write(name: str, parent: Path) -> tuple[Path, Path]:
    """The folders of the base model and of the adapter."""
    record = recorded(name)
    adapter = save(parent / name, record["config"], tensors(record["shapes"]))
    return families.write(CASES[name].base, parent / "base"), adapter
