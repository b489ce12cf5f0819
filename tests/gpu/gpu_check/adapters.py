"""The stage for LoRA adapters: a mixed batch against the CPU and against each request alone, and then timed."""

from __future__ import annotations

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

from . import lora
from .comparing import Reply, agree, checked_server, joined, make_prompts
from .models import CHECKED, SMALL
from .server import Server
from .session import Failed, Session
from .speed import timed_shape, tuned_server


def replies(server: Server, prompts: list[list[int]], names: list[str], count: int, clients: int) -> list[Reply]:
    """The prompts take the models of these names in turn."""

    def reply(prompt: list[int], name: str) -> Reply:
        return list(server.stream(prompt, count, model=name))

    with ThreadPoolExecutor(clients) as pool:
        return list(pool.map(reply, prompts, itertools.cycle(names)))


def check(session: Session) -> None:
    shape = SMALL if session.small else CHECKED[2]
    model, prompts = shape.write(session.scratch), make_prompts(session, shape)
    modules = lora.named(model, session.scratch / "checked-adapters", 2, rank=4 if session.small else 16)
    flags, names, count = ("--lora-modules", *modules.values()), [*modules, ""], 4 if session.small else 24
    with checked_server(session, model, *flags) as gpu:
        mixed, alone = (replies(gpu, prompts, names, count, clients) for clients in (len(prompts), 1))
    with checked_server(session, model, *flags, "--threads=4", device="cpu") as cpu:
        scores = [cpu.score(ids, model=name) for ids, name in zip(joined(prompts, mixed), itertools.cycle(names))]
    session.say(f"- In a mixed batch each reply is {'the same as' if mixed == alone else 'NOT the same as'} alone")
    if not agree(session, "two adapters and their base against the CPU", mixed, scores) or mixed != alone:
        raise Failed("the results differ too much")


def adapters(session: Session) -> None:
    check(session)
    shape, (count, clients, tokens) = timed_shape(session), (2, 2, 4) if session.small else (8, 16, 128)
    model = shape.write(session.scratch)
    modules = lora.named(model, session.scratch / "timed-adapters", count, 4 if session.small else 16, strength=0.1)
    rows = []
    session.wait_for_quiet()
    with tuned_server(session, shape, "--lora-modules", *modules.values()) as server:
        for first, (label, names) in enumerate([("the base model", [""]), (f"{count} adapters", list(modules))]):
            replies(server, [[1]] * count, names, 2, count)
            prompts = [[2 + first * clients + client] * tokens for client in range(clients)]
            started = time.monotonic()
            replies(server, prompts, names, tokens, clients)
            rows.append([label, f"{clients * tokens / (time.monotonic() - started):.0f}"])
    session.table([f"{shape.name}, {clients} clients, {tokens} in and {tokens} out", "tokens a second"], rows)
