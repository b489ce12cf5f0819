"""The published checkpoints under test, and edited copies of them."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

FILES = (
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)


@dataclass(frozen=True)
class Model:
    name: str
    hub_id: str
    commit: str
    files: tuple[str, ...] = FILES

    def folder(self) -> Path:
        """The snapshot in the hub cache. Asking by commit makes no request once the files are there."""
        paths = [Path(hf_hub_download(self.hub_id, name, revision=self.commit)) for name in self.files]
        return paths[0].parent


SMOL_135M = Model("smollm2-135m", "HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac")
SMOL_360M = Model("smollm2-360m", "HuggingFaceTB/SmolLM2-360M-Instruct", "a10cc1512eabd3dde888204e902eca88bddb4951")
GPT2 = Model(
    "gpt2",
    "openai-community/gpt2",
    "607a30d783dfa663caf39e06633721c8d4cfcd7e",
    tuple(name for name in FILES if name != "special_tokens_map.json"),
)
GRANITE_MOE = Model(
    "granite-moe-1b", "ibm-granite/granite-3.1-1b-a400m-instruct", "0da7a48b0276d500ce5922fd2b33944091fc6c09"
)
FLAN_T5 = Model("flan-t5-small", "google/flan-t5-small", "0fc9ddf78a1e988dac52e2dac162b0ede4fd74ab")


def linked_copy(source: Path, folder: Path) -> Path:
    """A copy made of links. `replace` and `edit_json` change it and leave the source alone."""
    folder.mkdir(parents=True, exist_ok=True)
    for path in source.iterdir():
        if path.is_file():
            (folder / path.name).symlink_to(path.resolve())
    return folder


def replace(path: Path, content: str | bytes) -> None:
    path.unlink(missing_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def edit_json(path: Path, drop: tuple[str, ...] = (), **changes: Any) -> None:
    kept = {key: value for key, value in json.loads(path.read_bytes()).items() if key not in drop}
    replace(path, json.dumps(kept | changes))
