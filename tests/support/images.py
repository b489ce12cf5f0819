"""Asks for images, and compares them with what diffusers made."""

import base64
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from reference import load
from reference.images import CASES, sample, unpack

from .client import Client

ROUTE = "/v1/images/generations"
# Takes a few milliseconds a step.
QUICK = {"prompt": "a boat", "size": "32x32", "max_sequence_length": 16, "seed": 1}


def pixels(file: str | bytes) -> NDArray[np.int_]:
    """Of a file, its base64 or its `data:` URL."""
    content = base64.b64decode(file.rpartition(",")[2], validate=True) if isinstance(file, str) else file
    return np.asarray(Image.open(io.BytesIO(content))).astype(int)


def draw(client: Client, **fields: object) -> list[str]:
    return [image["b64_json"] for image in client.post(ROUTE, QUICK | fields).json()["data"]]


def events(client: Client, **fields: object) -> Iterator[Any]:
    """Closing it closes the connection."""
    connection = client.send(ROUTE, QUICK | {"stream": True} | fields)
    try:
        with connection.getresponse() as response:
            assert response.status == 200, response.read()
            yield from (json.loads(line[5:]) for line in response if line.startswith(b"data:"))
    finally:
        connection.close()


def tracing(folder: Path) -> dict[str, str | None]:
    return {"SHARDFLEET_IMAGE_TRACE": str(folder)}


def errors(client: Client, name: str, traces: Path) -> dict[str, float]:
    """Of each part, as a share of its size, and of the pixels, in levels of 255. The server must be `tracing`."""
    request, recorded = CASES[name].request, load("images")["cases"][name]
    images = client.post(ROUTE, request).json()["data"]
    found = {}
    for part, text in recorded["parts"].items():
        index = 0 if part in ("clip", "t5") else len(images) - 1
        ours, theirs = sample(np.fromfile(traces / f"{request['seed']}-{index}-{part}.f32", "<f4")), unpack(text, "<f4")
        found[part] = float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))
    expected = unpack(recorded["pixels"], "u1").reshape(request["height"], request["width"], 3)
    assert expected.std() > 30, "the image would hide mistakes"
    differences = np.abs(pixels(images[-1]["b64_json"]) - expected)
    found |= {"mean pixel": float(differences.mean()), "worst pixel": float(differences.max())}
    print(name, {part: float(f"{error:.2g}") for part, error in found.items()})
    return found


def check_recorded(client: Client, name: str, traces: Path, tolerance: float) -> None:
    """A part may be off by `tolerance`, and pixels by as much as follows from that."""
    found = errors(client, name, traces)
    assert found.pop("mean pixel") < 0.01 + 60 * tolerance
    assert found.pop("worst pixel") <= 1 + 600 * tolerance
    assert all(error < tolerance for error in found.values()), found
