"""The stages that time a model of real size. No speed fails a stage."""

from __future__ import annotations

import dataclasses

from .models import LLAMA_8B, SMALL, Shape
from .server import Server
from .session import Session, Skipped
from .vllm import Vllm, find_vllm

# Batch size, tokens in and tokens out, as `shardfleet bench` defines them.
STANDARD_LOADS = {"single": [1, 32, 128], "prefill": [1, 1024, 1], "batch": [16, 128, 64]}

# Most valuable first, since the deadline may cut the list.
SETTINGS = {
    "bf16": (),
    "FP8 weights and cache": ("--quantize=fp8", "--kv-cache-dtype=fp8"),
    "bf16, --no-batch-invariance": ("--no-batch-invariance",),
    "int4": ("--quantize=int4",),
    "int8": ("--quantize=int8",),
}


def timed_shape(session: Session) -> Shape:
    shape = SMALL if session.small else LLAMA_8B
    while shape.layers > 1 and shape.weight_bytes() > 0.6 * session.gpus[0].memory_bytes:
        shape = dataclasses.replace(LLAMA_8B, name=f"8B-cut-to-{shape.layers - 1}-layers", layers=shape.layers - 1)
    return shape


def custom_load(clients: int, inputs: int, outputs: int) -> tuple[object, ...]:
    return ("--concurrency", clients, "--requests", 2 * clients, "--input-tokens", inputs, "--output-tokens", outputs)


def loads(session: Session) -> dict[str, tuple[object, ...]]:
    if session.small:
        return {"single": custom_load(1, 8, 4), "batch": custom_load(4, 8, 4)}
    standard: dict[str, tuple[object, ...]] = {name: ("--workload", name) for name in STANDARD_LOADS}
    return standard | {"128 in, 128 out": custom_load(512, 128, 128), "32 in, 256 out": custom_load(256, 32, 256)}


def tuned_server(session: Session, shape: Shape, *flags: object) -> Server:
    tuning = [f"--cuda-tuning={session.tuning}"] if session.tuning.exists() else []
    room = ["--max-concurrent-requests=1024", *([] if session.small else ["--max-batch-size=512"])]
    return Server(session, shape.write(session.scratch), *flags, *tuning, *room)


def measure(session: Session, name: str, server: Server | Vllm) -> dict[str, float]:
    """Says its row of the table at once."""
    with server:
        figures = {load: session.bench(server.url, *flags) for load, flags in loads(session).items()}
    say_row(session, name, figures, f"{server.seconds_to_ready:.1f}")
    return figures


def say_head(session: Session, shape: Shape) -> None:
    session.wait_for_quiet()
    tuning = f"with {session.tuning}" if session.tuning.exists() else "with no tuning table"
    session.say(f"A random {shape.name} model of {shape.weight_bytes() / 2**30:.2f} GiB, {tuning}, in tokens a second.")
    header = ["server", *loads(session), "seconds to ready"]
    session.say(f"\n| {' | '.join(header)} |\n|{' --- |' * len(header)}")


def say_row(session: Session, name: str, figures: dict[str, float], ready: str = "") -> None:
    cells = [f"{figures[load]:.0f}" if load in figures else "" for load in loads(session)]
    session.say(f"| {' | '.join([name, *cells, ready])} |")


def speed(session: Session) -> None:
    shape = timed_shape(session)
    say_head(session, shape)
    limit = session.gpus[0].bytes_per_second / shape.bytes_a_token()
    say_row(session, "limit of memory bandwidth, bf16", {"single": limit, "batch": STANDARD_LOADS["batch"][0] * limit})
    for name, flags in SETTINGS.items():
        figures = measure(session, name, tuned_server(session, shape, "--num-shard=1", *flags))
        session.one_gpu = session.one_gpu or figures
    if program := find_vllm(session):
        measure(session, "vLLM, bf16", Vllm(session, program, shape.write(session.scratch)))
    else:
        session.say("\nvLLM is not installed, so it is left out.")


def scaling(session: Session) -> None:
    if len(session.gpus) < 2:
        raise Skipped("it needs two GPUs")
    shape = timed_shape(session)
    say_head(session, shape)
    if session.one_gpu:
        say_row(session, "one GPU", session.one_gpu)
    else:
        measure(session, "one GPU", tuned_server(session, shape, "--num-shard=1"))
    measure(session, "two GPUs", tuned_server(session, shape, "--num-shard=2"))
