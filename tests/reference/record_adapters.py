"""Records what PEFT makes of each adapter, read back from the files that tests give the server."""

import copy
import json
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import peft
from safetensors.numpy import load_file

from . import adapters, families, packers, record_layouts
from .inference import greedy, scored

SaveRandom = Callable[[families.Family, Path], Path]


def base_model(name: str, folder: Path, save_random: SaveRandom) -> Any:
    if form := families.FORMATS.get(name):
        model = packers.pack(save_random(form.family, folder / "dense"), form, folder / "packed")
    else:
        model = record_layouts.load(families.recorded(name)["config"], families.tensors(name), folder / "dense")
    theirs = families.recorded(name)["scored"]
    assert (
        max(abs(a - b) for a, b in zip(scored(model, theirs["ids"])["logprobs"], theirs["logprobs"], strict=True))
        < 1e-3
    )
    return model


def record(case: adapters.Case, folder: Path, save_random: SaveRandom) -> dict[str, Any]:
    base = base_model(case.base, folder, save_random)
    peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(task_type="CAUSAL_LM", **case.settings)).save_pretrained(
        folder
    )
    config = json.loads((folder / "adapter_config.json").read_text()) | {"base_model_name_or_path": case.base}
    if isinstance(config["target_modules"], list):
        config["target_modules"].sort()
    shapes = {name: list(it.shape) for name, it in sorted(load_file(folder / "adapter_model.safetensors").items())}
    model = peft.PeftModel.from_pretrained(base, adapters.save(folder, config, adapters.tensors(shapes))).eval()
    ids = families.recorded(case.base)["scored"]["ids"]
    return {
        "config": config,
        "shapes": shapes,
        "scored": scored(model, ids),
        "greedy": greedy(model, families.prompt(37), 8),
    }


def each_adapter(scratch: Path, save_random: SaveRandom) -> dict[str, Any]:
    records = {name: record(case, scratch / name, save_random) for name, case in adapters.CASES.items()}
    return {"peft": version("peft"), "adapters": records}
