"""Helpers for whole-process tests. No test asserts a speed: each waits for a condition, with a generous limit."""

import random
import socket
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
U = TypeVar("U")

ROOT = Path(__file__).parents[2]

# How long something that must happen may take.
PATIENCE = 90.0

# One token each in SmolLM2, after a space.
WORDS = ("time", "year", "people", "way", "day", "world", "school", "hand", "water", "room", "book", "city", "light")


def wait_until(condition: Callable[[], T | None], what: str, timeout: float = PATIENCE) -> T:
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(0.005)
    return value


def in_parallel(function: Callable[[T], U], items: Iterable[T], workers: int = 32) -> list[U]:
    with ThreadPoolExecutor(workers) as pool:
        return list(pool.map(function, items))


def words(count: int, seed: object) -> str:
    """A prompt of `count` SmolLM2 tokens. Prompts with different seeds share no cache block."""
    return "".join(f" {word}" for word in random.Random(str(seed)).choices(WORDS, k=count))


def digits(count: int, seed: object) -> str:
    """A prompt of `count` tokens in every model under test."""
    return "".join(random.Random(str(seed)).choices("0123456789", k=count))


def free_ports(count: int) -> list[int]:
    """For services that must be told one another's addresses before any has started."""
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [int(each.getsockname()[1]) for each in sockets]
    for each in sockets:
        each.close()
    return ports
