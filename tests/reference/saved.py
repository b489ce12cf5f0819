"""Small checkpoints whose config and tensor names transformers chose, and whose weights tests draw from a seed."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from safetensors.numpy import save_file

from . import families, small_tokenizers


def tokenizer_with(special: list[str]) -> dict[str, Any]:
    """A token for each byte, and then these."""
    document = small_tokenizers.byte_level()
    for piece in special:
        index = document["model"]["vocab"].setdefault(piece, len(document["model"]["vocab"]))
        document["added_tokens"].append({**document["added_tokens"][0], "id": index, "content": piece})
    return document


def write(folder: Path, record: Any, files: dict[str, Any], ranges: families.Ranges) -> Path:
    for name, content in {"config.json": record["config"], **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    tensors = {name: families.draw(name, shape, ranges) for name, shape in record["shapes"].items()}
    assert record.setdefault("digest", families.digest(tensors)) == families.digest(tensors), "record it again"
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
