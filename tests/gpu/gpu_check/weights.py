"""Safetensors files of seeded random bfloat16 values, written at the speed of the disk."""

from __future__ import annotations

import functools
import json
import math
import random
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

# Tensors are cut from a pool of this many values. It is prime, so that no two rows are alike.
POOL_VALUES = 262_139

Tensors = dict[str, tuple[int, ...]]


def write_weights(
    path: Path,
    tensors: Tensors,
    bounds: Callable[[str, tuple[int, ...]], tuple[float, float]],
    seed: str,
    check_deadline: Callable[[], object] = lambda: None,
) -> None:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, size in tensors.items():
        start, end = end, end + 2 * math.prod(size)
        header[name] = {"dtype": "BF16", "shape": size, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    draw = random.Random(seed)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name, size in tensors.items():
            check_deadline()
            values = pool(*bounds(name, size))
            left, first = 2 * math.prod(size), 2 * draw.randrange(POOL_VALUES)
            while left:
                left -= file.write(values[first : first + left])
                first = 0


@functools.cache
def pool(low: float, high: float) -> bytes:
    draw = random.Random(high)
    floats = struct.pack(f"<{POOL_VALUES}f", *(draw.uniform(low, high) for _ in range(POOL_VALUES)))
    upper_halves = memoryview(floats).cast("H")[1::2]
    return upper_halves.tobytes()
