"""Small checkpoints that have a whole head for multi-token prediction, under its published names."""

import re
from pathlib import Path
from typing import Any

from . import experts, families, hybrids

QWEN_PARTS = ("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm", "mtp.fc")
GLM_PARTS = tuple(f"model.layers.3.{name}" for name in ("enorm", "hnorm", "shared_head.norm", "eh_proj"))
# The head's layer, then its three norms and its projection.
HEADS = {
    "qwen3-next": ("mtp.layers.0", QWEN_PARTS),
    "qwen3.5": ("mtp.layers.0", QWEN_PARTS),
    "qwen3.5-moe": ("mtp.layers.0", QWEN_PARTS),
    "glm4-moe": ("model.layers.3", GLM_PARTS),
}
PROMPT_TOKENS, CONTINUATION, DEPTH = 37, 12, 3


def family(name: str) -> families.Family:
    return (hybrids.FAMILIES | experts.FAMILIES)[name]


def tensors(name: str) -> families.Tensors:
    """The head's layer has the shapes of the model's last one with attention. Its experts are stored apart."""
    (layer, (*norms, projection)), own = HEADS[name], family(name)
    values = {tensor: each for tensor, each in families.tensors(name).items() if tensor not in own.unused}
    like = max(found[1] for tensor in values if (found := re.match(r"(.*layers\.\d+)\.self_attn\.", tensor)))
    shapes = {layer + key.removeprefix(like): list(it.shape) for key, it in values.items() if key.startswith(like)}
    [hidden] = shapes[f"{layer}.input_layernorm.weight"]
    shapes |= {f"{norm}.weight": [hidden] for norm in norms} | {f"{projection}.weight": [hidden, 2 * hidden]}
    return values | {tensor: families.draw(tensor, shape, own.ranges) for tensor, shape in shapes.items()}


def write(name: str, folder: Path, **settings: Any) -> Path:
    return families.write(name, folder, family(name).config() | settings, tensors(name))
