"""The same work in transformers. It runs as a program, so that its memory on the GPU goes when it does.

Usage: with_transformers.py score|speed FOLDER JSON_FILE
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def load(folder: str, dtype: Any) -> Any:
    # Both spellings of the argument for this have been deprecated or absent in some release.
    try:
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    except TypeError:
        model = AutoModelForCausalLM.from_pretrained(folder, torch_dtype=dtype)
    return model.to(DEVICE).eval()


def score(folder: str, sequences: list[list[int]]) -> list[list[float]]:
    model = load(folder, torch.float32)
    scores = []
    for sequence in sequences:
        ids = torch.tensor([sequence], device=DEVICE)
        logprobs = model(ids).logits[0, :-1].log_softmax(-1)
        scores.append(logprobs.gather(1, ids[0, 1:, None])[:, 0].tolist())
    return scores


def speed(folder: str, loads: dict[str, list[int]]) -> dict[str, float]:
    """Each load is a batch size, and the tokens in and out. The figures are defined as `shardfleet bench`'s are."""
    old_gpu = DEVICE == "cuda" and torch.cuda.get_device_capability()[0] < 8
    model = load(folder, torch.float16 if old_gpu else torch.bfloat16)

    def seconds(batch: int, inputs: int, outputs: int) -> float:
        ids = torch.randint(1, 26, (batch, inputs), device=DEVICE)
        started = time.perf_counter()
        limits = {"min_new_tokens": outputs, "max_new_tokens": outputs}
        model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, pad_token_id=0, **limits).tolist()
        return time.perf_counter() - started

    figures = {}
    for name, (batch, inputs, outputs) in loads.items():
        seconds(batch, inputs, 2)
        whole = seconds(batch, inputs, outputs)
        if name == "single":
            figures[name] = (outputs - 1) / (whole - seconds(batch, inputs, 1))
        else:
            figures[name] = batch * (inputs if name == "prefill" else outputs) / whole
    return figures


if __name__ == "__main__":
    task, folder, request = sys.argv[1], sys.argv[2], json.loads(Path(sys.argv[3]).read_text())
    with torch.inference_mode():
        print(json.dumps(score(folder, request) if task == "score" else speed(folder, request)))
