"""The stages. Each raises `Failed` or `Skipped`, or passes. No speed fails a stage."""

from __future__ import annotations

import dataclasses
import itertools
import json
import os
import random
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import Any

from .models import CHECKED, LLAMA_8B, SMALL, Shape
from .server import Server
from .session import Failed, Session, Skipped

# The mean and the worst difference in logprobs, against 32-bit arithmetic or another number of shards.
BFLOAT16, FLOAT16 = (0.04, 0.4), (0.005, 0.04)

# Batch size, tokens in and tokens out, as `shardfleet bench` defines them.
STANDARD_LOADS = {"single": [1, 32, 128], "prefill": [1, 1024, 1], "batch": [16, 128, 64]}

# Leaves a random model one token to repeat.
REPEATING = {"logit_bias": {"5": 100}}

Reply = list[tuple[int, float]]


def selftest(session: Session) -> None:
    result = session.command("selftest", "--device", "cuda", *(["--small"] if session.small else []))
    session.quote(result.stdout + result.stderr)
    if result.returncode != 0:
        raise Failed("see the table above")


def sanitizer(session: Session) -> None:
    program = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
    if not program:
        raise Skipped("compute-sanitizer is not installed")
    failed = []
    for tool, checks in [("memcheck", "primitives,kernels,graphs"), ("racecheck", "primitives,kernels")]:
        checked = (session.binary, "selftest", "--small", "--stages", checks)
        options = ("--target-processes", "all", "--error-exitcode", 9, "--print-limit", 10)
        # racecheck reports hazards inside cuBLAS's own kernels for Hopper.
        ours = ("--kernel-name-exclude", "kns=nvjet") if tool == "racecheck" else ()
        result = session.run(program, "--tool", tool, *options, *ours, *checked)
        session.say(f"{tool} exited with status {result.returncode}.")
        if result.returncode != 0:
            session.quote(result.stdout + result.stderr)
            failed.append(tool)
    if failed:
        raise Failed(" and ".join(failed))


def transformers(session: Session, task: str, model: Path, request: object) -> Any:
    """What transformers answers, or `None` where it is not installed."""
    absent = "import importlib.util as u; exit(not (u.find_spec('torch') and u.find_spec('transformers')))"
    if session.run(session.python, "-c", absent).returncode != 0:
        session.say("transformers is not installed, so it is left out. `--python` names an interpreter that has it.")
        return None
    file = model / "request.json"
    file.write_text(json.dumps(request))
    result = session.run(session.python, Path(__file__).with_name("with_transformers.py"), task, model, file)
    if result.returncode != 0:
        raise Failed(f"transformers failed: {result.stderr[-2000:]}")
    return json.loads(result.stdout.splitlines()[-1])


def make_prompts(session: Session, shape: Shape) -> list[list[int]]:
    """On each side of a block's and a tile's edge, and one long enough to be chunked and split."""
    draw = random.Random(0)
    lengths = (1, 17, 70) if session.small else (1, 15, 16, 17, 64, 65, 1500)
    return [[draw.randrange(shape.vocab) for _ in range(length)] for length in lengths]


def generate(server: Server, prompts: list[list[int]]) -> list[Reply]:
    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(lambda prompt: list(server.stream(prompt, 24)), prompts))


def joined(prompts: list[list[int]], replies: list[Reply]) -> list[list[int]]:
    return [prompt + [token for token, _ in reply] for prompt, reply in zip(prompts, replies)]


def close(session: Session, label: str, pairs: list[tuple[float, float]], limits: tuple[float, float]) -> bool:
    differences = [abs(ours - theirs) for ours, theirs in pairs]
    mean, worst = fmean(differences), max(differences)
    within = mean < limits[0] and worst < limits[1]
    verdict = "" if within else ": FAILED"
    session.say(f"- {label}: logprobs differ by {mean:.4f} on average, {worst:.3f} at most{verdict}")
    return within


def agree(session: Session, label: str, replies: list[Reply], scores: list[list[float]]) -> bool:
    """`scores` are another's logprobs of each prompt and its reply."""
    pairs = [
        (ours, theirs)
        for reply, scored in zip(replies, scores)
        for (_, ours), theirs in zip(reply, scored[-len(reply) :])
    ]
    return close(session, label, pairs, BFLOAT16)


def checked_server(session: Session, model: Path, *flags: object, device: str = "cuda") -> Server:
    budgets = () if session.small else ("--max-batch-prefill-tokens=512", "--max-batch-total-tokens=8192")
    return Server(session, model, *flags, *budgets, device=device)


def accuracy(session: Session) -> None:
    def check(shape: Shape) -> list[bool]:
        model, prompts = shape.write(session.scratch), make_prompts(session, shape)
        with checked_server(session, model) as server:
            replies = generate(server, prompts)
        sequences = joined(prompts, replies)
        with checked_server(session, model, "--threads=4", device="cpu") as cpu:
            verdicts = [agree(session, f"{shape.name} against the CPU", replies, list(map(cpu.score, sequences)))]
        if scores := transformers(session, "score", model, sequences):
            verdicts.append(agree(session, f"{shape.name} against transformers", replies, scores))
        return verdicts

    # Side by side, since transformers takes longer to import than all the rest.
    with ThreadPoolExecutor() as pool:
        verdicts = list(itertools.chain(*pool.map(check, [SMALL] if session.small else CHECKED)))
    if not all(verdicts):
        raise Failed("the logprobs differ too much")


def families(session: Session) -> None:
    """In float16, whose finer rounding would not hide a small mistake."""
    if session.run(session.python, "-c", "import numpy, safetensors").returncode != 0:
        raise Skipped("it needs numpy and safetensors: `--python` names an interpreter that has them")
    written = session.run(session.python, Path(__file__).with_name("with_families.py"), session.scratch)
    if written.returncode != 0:
        raise Failed(f"the checkpoints could not be written: {written.stderr[-2000:]}")

    def check(name: str, record: Any) -> bool:
        flags = ("--dtype=float16", "--max-batch-size=1", "--max-batch-total-tokens=1024", *record["flags"])
        scored, greedy = record["scored"], record["greedy"]
        with Server(session, record["folder"], *flags, own_budgets=True) as server:
            pairs = list(zip(server.score(scored["ids"]), scored["logprobs"]))
            reply = server.stream(greedy["prompt_ids"], len(greedy["ids"]))
            # After a near-tie goes the other way, the texts differ.
            for (token, ours), expected, theirs in zip(list(reply), greedy["ids"], greedy["logprobs"]):
                pairs.append((ours, theirs))
                if token != expected:
                    break
        return close(session, f"{name} against transformers", pairs, FLOAT16)

    records = json.loads(written.stdout)
    with ThreadPoolExecutor(8) as pool:
        verdicts = list(pool.map(check, records, records.values()))
    if not all(verdicts):
        raise Failed("the logprobs differ too much")


def formats(session: Session) -> None:
    """Quantised weights, each with speculation, against the CPU without it."""
    shape = SMALL if session.small else CHECKED[2]
    model, prompts, verdicts = shape.write(session.scratch), make_prompts(session, shape), []
    for bits in ("int8", "int4"):
        with checked_server(session, model, "--quantize", bits, "--speculate=4") as server:
            replies = [*generate(server, prompts), list(server.stream(prompts[1], 48, **REPEATING))]
            if server.replica()["drafts_accepted"] == 0:
                raise Failed("no draft of a repeating text was accepted")
        # In 32 bits, the CPU rounds the same weights as a GPU does.
        with checked_server(session, model, "--quantize", bits, "--dtype=float32", device="cpu") as cpu:
            scores = list(map(cpu.score, joined([*prompts, prompts[1]], replies)))
        verdicts.append(agree(session, f"{shape.name} in {bits} against the CPU", replies, scores))
    if not all(verdicts):
        raise Failed("the logprobs differ too much")


def ranks(session: Session) -> None:
    shape = SMALL if session.small else CHECKED[0]
    model, prompts = shape.write(session.scratch), make_prompts(session, shape)
    sharing = ["--share-gpus"] if len(session.gpus) == 1 else []
    session.say(
        "Two ranks share one GPU, which says nothing of several GPUs.\n" if sharing else "Two ranks, two GPUs.\n"
    )
    # Long enough that the stream is still running when the rank is killed.
    count = 100 if session.small else 400 if sharing else 4000
    with checked_server(session, model, "--num-shard=2", *sharing) as two:
        replies = generate(two, prompts)
        [victim] = [event["pid"] for event in two.events("started a shard") if event["shard"] == 1]
        stream = two.stream(prompts[1], count)
        continued = list(itertools.islice(stream, 3))
        os.kill(victim, signal.SIGKILL)
        continued += stream
        starts = len(two.events("started a shard"))
    if (len(continued), starts) != (count, 4):
        raise Failed(f"after rank 1 was killed, {len(continued)} of {count} tokens came, from {starts} processes")
    with checked_server(session, model) as one:
        scores = [one.score(ids) for ids in joined([*prompts, prompts[1]], [*replies, continued])]
    verdicts = [
        agree(session, "two shards against one", replies, scores[:-1]),
        agree(session, "a stream whose rank 1 was killed", [continued], scores[-1:]),
    ]
    if not all(verdicts):
        raise Failed("the logprobs differ too much")


def timed_shape(session: Session) -> Shape:
    shape = SMALL if session.small else LLAMA_8B
    while shape.layers > 1 and shape.weight_bytes() > 0.6 * session.gpus[0].memory_bytes:
        shape = dataclasses.replace(LLAMA_8B, name=f"8B-cut-to-{shape.layers - 1}-layers", layers=shape.layers - 1)
    return shape


def custom_load(clients: int, inputs: int, outputs: int) -> tuple[object, ...]:
    return ("--concurrency", clients, "--requests", 2 * clients, "--input-tokens", inputs, "--output-tokens", outputs)


def measure(session: Session, *flags: object) -> dict[str, float]:
    loads: dict[str, tuple[object, ...]] = {name: ("--workload", name) for name in STANDARD_LOADS}
    loads["saturated"] = custom_load(8, 32, 4) if session.small else custom_load(256, 32, 256)
    if session.small:
        loads["batch"] = custom_load(4, 32, 4)
    model = timed_shape(session).write(session.scratch)
    with Server(session, model, *flags, "--max-concurrent-requests=1024") as server:
        session.say(f"With {' '.join(map(str, flags))}, it was ready in {server.seconds_to_ready:.1f} s.")
        return {name: server.bench(*load) for name, load in loads.items()}


def speculation(session: Session) -> str:
    count = 16 if session.small else 512
    with Server(session, timed_shape(session).write(session.scratch), "--speculate=8") as server:
        started = time.monotonic()
        rate = len(list(server.stream([5] * 32, count, **REPEATING))) / (time.monotonic() - started)
    return f"With --speculate=8, one stream whose every draft is right gave {rate:.0f}."


def speed(session: Session) -> None:
    shape = timed_shape(session)
    session.say(f"A random {shape.name} model of {shape.weight_bytes() / 2**30:.2f} GiB, in tokens a second.\n")
    session.one_gpu = measure(session, "--num-shard=1")
    quantized = [measure(session, f"--quantize={bits}") for bits in ("int8", "int4")]
    session.say(speculation(session))
    limit = session.gpus[0].bytes_per_second / shape.bytes_a_token()
    theirs: dict[str, float] = {}
    try:
        theirs = transformers(session, "speed", shape.write(session.scratch), STANDARD_LOADS) or {}
    finally:
        columns = [session.one_gpu, *quantized, theirs, {"single": limit, "batch": STANDARD_LOADS["batch"][0] * limit}]
        rows = [[name, *(f"{it[name]:.0f}" if name in it else "" for it in columns)] for name in session.one_gpu]
        session.table(["workload", "bf16", "int8", "int4", "transformers", "limit of memory bandwidth, bf16"], rows)


def scaling(session: Session) -> None:
    if len(session.gpus) < 2:
        raise Skipped("it needs two GPUs")
    one, two = session.one_gpu or measure(session, "--num-shard=1"), measure(session, "--num-shard=2")
    rows = [[name, f"{one[name]:.0f}", f"{two[name]:.0f}", f"{two[name] / one[name]:.2f}"] for name in one]
    session.table(["workload", "one GPU", "two GPUs", "ratio"], rows)
