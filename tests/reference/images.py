"""The images that are compared with diffusers', and the random pipelines that make them."""

import base64
import hashlib
import json
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpu_check.flux import SMALL, Flux, TextEncoder
from gpu_check.weights import Tensors

from .models import FLAN_T5, linked_copy

# Of each part's values, about this many are recorded.
SAMPLED = 300
LONG = (
    "The harbour's boats,  in the   MORNING light: 12 sails & a naïve café 🐻\nand gulls wheeling over the water. " * 2
)
# Each sends a stream far beyond 65504, the largest float16: T5's, inside its MLP too, and both of the transformer's.
OVERFLOWING = (("wi_0.weight", 8), ("wi_1.weight", 4096), ("net.2.weight", 65536), ("blocks.0.proj_out.weight", 65536))


@dataclass(frozen=True)
class Case:
    pipeline: Flux
    # As diffusers and /v1/images/generations both name them.
    request: dict[str, Any]
    has_real_t5: bool = False

    def write(self, parent: Path) -> Path:
        folder = self.pipeline.write(parent)
        for part in ("text_encoder_2", "tokenizer_2") if self.has_real_t5 else ():
            shutil.rmtree(folder / part)
            linked_copy(FLAN_T5.folder(), folder / part)
        return folder


def request(prompt: str, width: int, height: int, **fields: object) -> dict[str, Any]:
    return {"prompt": prompt, "width": width, "height": height, "seed": 7, "num_inference_steps": 2, **fields}


CASES = {
    "schnell": Case(SMALL, request(LONG, 112, 80, num_inference_steps=4, num_images_per_prompt=2)),
    "dev": Case(
        replace(SMALL, name="dev", is_dev=True, clip_prefix=""),
        request("a boat in the harbour", 48, 64, num_inference_steps=3, guidance_scale=5.0, max_sequence_length=40),
    ),
    "wide-vae": Case(
        replace(SMALL, name="wide-vae", double_blocks=1, single_blocks=1, vae_widths=(32, 32, 32, 512)),
        request("a boat", 32, 16, seed=2**40 + 3, max_sequence_length=8),
    ),
    "overflowing": Case(
        replace(SMALL, name="overflowing", gains=OVERFLOWING), request("the sun", 48, 32, max_sequence_length=24)
    ),
    "flan-t5": Case(
        replace(SMALL, name="flan-t5", t5=TextEncoder(512, 8, heads=1, layers=1, vocab=8)),
        request(LONG, 32, 32, max_sequence_length=160),
        has_real_t5=True,
    ),
}


def names_digest(tensors: Tensors) -> str:
    return hashlib.sha256(json.dumps(sorted(tensors.items())).encode()).hexdigest()


def sample(values: NDArray[Any]) -> NDArray[Any]:
    flat = values.reshape(-1)
    return flat if len(flat) <= SAMPLED else flat[np.random.RandomState(0).randint(0, len(flat), SAMPLED)]


def pack(values: NDArray[Any]) -> str:
    return base64.b64encode(values.tobytes()).decode()


def unpack(text: str, dtype: str) -> NDArray[Any]:
    return np.frombuffer(base64.b64decode(text), dtype)
