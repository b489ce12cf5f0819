"""Makes an image with diffusers. Prints when it began, when each step ended, when it was done, and the peak MiB."""

import json
import resource
import sys
import time
from pathlib import Path
from typing import Any

import torch

from reference.record_images import load_pipeline


def main(model: str, precision: str, size: str, steps: str, threads: str) -> None:
    torch.set_num_threads(int(threads))
    pipeline, (width, height) = load_pipeline(Path(model), getattr(torch, precision)), map(int, size.split("x"))
    times = [time.perf_counter()]

    def note_time(*arguments: Any) -> Any:
        times.append(time.perf_counter())
        return arguments[-1]

    pipeline("a boat", width=width, height=height, num_inference_steps=int(steps), callback_on_step_end=note_time)
    print(json.dumps([[*times, time.perf_counter()], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024]))


if __name__ == "__main__":
    main(*sys.argv[1:])
