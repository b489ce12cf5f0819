"""The stage that makes images: against the CPU at the real width, and then timed at the real size."""

from __future__ import annotations

import array
import json
import math
import shutil
import tempfile
import time
from pathlib import Path

from .flux import SCHNELL, SHALLOW, SMALL
from .server import Server
from .session import Failed, Session, Skipped

PARTS = ("clip", "t5", "latent-1", "latent-2", "decoded")
# Of a part's root mean square.
TOLERANCES = {"float16": 0.01, "bfloat16": 0.06}
SETTINGS = {"bf16": (), "FP8": ("--quantize=fp8",), "int4": ("--quantize=int4",)}
TIMED_RUNS = 3


def draw(server: Server, **fields: object) -> list[float]:
    """The seconds until the prompt is encoded, until each step is done, and until the file has come."""
    connection, started = server.connect(), time.monotonic()
    body = json.dumps({"prompt": "the harbour in the morning", "seed": 7, "stream": True, **fields})
    connection.request("POST", "/v1/images/generations", body, {"Content-Type": "application/json"})
    with connection.getresponse() as response:
        events = [(time.monotonic() - started, line) for line in response if line.startswith((b"data:", b"{"))]
    if not events or b"image_generation.completed" not in events[-1][1]:
        raise Failed(f"no image came: {[line[:500] for _, line in events[-1:]]}")
    return [seconds for seconds, _ in events]


def traced(session: Session, model: Path, device: str, dtype: str) -> list[array.array[float]]:
    size, text = ("48x32", 24) if session.small else ("400x304", 200)
    folder = Path(tempfile.mkdtemp(dir=session.scratch))
    flags = (f"--dtype={dtype}", f"--max-image-size={size}", f"--max-input-tokens={text}", "--num-shard=1")
    trace = {"SHARDFLEET_IMAGE_TRACE": str(folder)}
    with Server(session, model, *flags, device=device, own_budgets=True, variables=trace) as server:
        draw(server, size=size, num_inference_steps=2)
    return [array.array("f", (folder / f"7-0-{part}.f32").read_bytes()) for part in PARTS]


def agrees(session: Session) -> bool:
    model = (SMALL if session.small else SHALLOW).write(session.scratch, session.seconds_left)
    exact, rows, verdicts = traced(session, model, "cpu", "float32"), [], []
    for dtype in ["float16"] if session.small else TOLERANCES:
        errors = [
            math.dist(ours, it) / math.hypot(*it) for ours, it in zip(traced(session, model, "cuda", dtype), exact)
        ]
        rows.append([dtype, *(f"{error:.4f}" for error in errors)])
        verdicts += [error < TOLERANCES[dtype] for error in errors]
    session.say("The error of each part against the CPU in float32, as a share of its size:")
    session.table(["dtype", *PARTS], rows)
    return all(verdicts)


def time_schnell(session: Session) -> None:
    shape, size = (SMALL, "32x32") if session.small else (SCHNELL, "1024x1024")
    if shape.weight_bytes() > min(0.8 * session.gpus[0].memory_bytes, 0.9 * shutil.disk_usage(session.scratch).free):
        raise Skipped(
            f"the errors are within bounds, but timing needs {shape.weight_bytes() >> 30} GiB of GPU and of --scratch"
        )
    session.wait_for_quiet()
    session.say(
        f"A random {shape.name} at {size} in 4 steps. Seconds, of the fastest of {TIMED_RUNS} images with new prompts."
    )
    session.say("\n| weights | encode | a step | decode and PNG | all | to ready |\n|" + " --- |" * 6)
    try:
        model = shape.write(session.scratch, session.seconds_left)
        limits = ("--num-shard=1", f"--max-image-size={size}", *(["--max-input-tokens=16"] if session.small else []))
        for name, flags in SETTINGS.items():
            with Server(session, model, *limits, *flags, own_budgets=True) as server:
                runs = [draw(server, size=size, prompt=f"boat {run}") for run in range(TIMED_RUNS)]
            encoded, *_, denoised, done = min(runs, key=lambda times: times[-1])
            cells = [f"{it:.3f}" for it in (encoded, (denoised - encoded) / 4, done - denoised, done)]
            session.say(f"| {name} | {' | '.join(cells)} | {server.seconds_to_ready:.1f} |")
    finally:
        shutil.rmtree(session.scratch / shape.name, ignore_errors=True)


def images(session: Session) -> None:
    if not agrees(session):
        raise Failed(f"an error is above {TOLERANCES}")
    time_schnell(session)
