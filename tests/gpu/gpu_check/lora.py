"""LoRA adapters with random weights, for any checkpoint that has Llama's names."""

from __future__ import annotations

import json
from pathlib import Path

from .weights import Tensors, write_weights


def write_adapter(model: Path, folder: Path, rank: int = 16, strength: float = 1.0) -> Path:
    """For every matrix of the model's layers. The values follow from the folder's name, and scale with `strength`."""
    tensors: Tensors = {}
    for path in sorted(model.glob("*.safetensors")):
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        for name in [name for name in header if name.endswith("_proj.weight")]:
            module, (outputs, inputs) = f"base_model.model.{name.removesuffix('.weight')}", header[name]["shape"]
            tensors |= {f"{module}.lora_A.weight": (rank, inputs), f"{module}.lora_B.weight": (outputs, rank)}

    def bounds(_: str, size: tuple[int, ...]) -> tuple[float, float]:
        return -(size[1] ** -0.5), size[1] ** -0.5

    folder.mkdir(parents=True, exist_ok=True)
    write_weights(folder / "adapter_model.safetensors", tensors, bounds, folder.name)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": strength * rank}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def named(model: Path, parent: Path, count: int, rank: int = 16, strength: float = 1.0) -> dict[str, str]:
    """So many adapters, each with its word for --lora-modules."""
    names = [f"adapter-{index}" for index in range(count)]
    return {name: f"{name}={write_adapter(model, parent / name, rank, strength)}" for name in names}
