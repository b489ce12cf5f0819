"""The best figure that a workload could reach on this machine with shardfleet's weights and arithmetic.

`shardfleet profile` measures the peak rates of reading and multiplying, and gives each product and each attention the
longer of its two times. Everything else counts as free.
"""

import functools
import json
from collections.abc import Callable

from .setup import run

# For a prompt's length and a batch size: the least seconds for one prompt, and for a decoding step of the batch.
Least = Callable[[int, int], tuple[float, float]]


@functools.cache
def least_seconds(binary: str, model: str, quantize: str, tokens: int, batch_size: int) -> tuple[float, float]:
    shape = ["--input-tokens", str(tokens), "--batch-size", str(batch_size), "--output-tokens", "2"]
    output = run([binary, "profile", model, "--quantize", quantize, *shape, "--json"], "the profile failed")
    prefill, decoding = json.loads(output)["phases"]
    return prefill["least_seconds"], decoding["least_seconds"]


def limit(workload: str, least: Least) -> float | None:
    """Decoding is counted at the mean length of its sequences. A stall, a start and memory have no such limit."""
    match workload:
        case "single":
            return 1 / least(32 + 64, 1)[1]
        case "prefill":
            return 1024 / least(1024, 1)[0]
        case "batch":
            return 32 * 64 / (32 * least(128, 1)[0] + 2 * 63 * least(128 + 32, 16)[1])
        case "few":
            return 8 * 64 / (8 * least(128, 1)[0] + 63 * least(128 + 32, 8)[1])
        case "shared":
            prefix, (longer, step) = least(768, 1)[0], least(768 + 32, 8)
            return 16 * 32 / (prefix + 16 * max(longer - prefix, prefix * 32 / 768) + 2 * 31 * step)
        case "long prefill":
            return 8000 / least(8000, 1)[0]
        case "long decoding":
            return 1 / least(8000, 1)[1]
    return None
