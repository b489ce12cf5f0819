"""Checks of LoRA adapters that hold on any device."""

from pathlib import Path
from typing import Any

from reference import adapters, families

from . import accuracy, in_parallel, prompts_of
from .client import Client, Generation

ADMIN_KEY = "admin-secret"
ADMIN = {"Authorization": f"Bearer {ADMIN_KEY}"}


class Adapted(Client):
    """Sends each completion to one adapter."""

    def __init__(self, client: Client, name: str) -> None:
        super().__init__(client.address)
        self.name = name

    def complete(self, prompt: str | list[int], max_tokens: int, **fields: Any) -> Generation:
        return super().complete(prompt, max_tokens, model=self.name, **fields)


def load(client: Client, name: str, path: Path | str, **fields: Any) -> None:
    reply = client.post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(path), **fields}, ADMIN)
    assert reply.status == 200, reply.text


def unload(client: Client, name: str) -> None:
    reply = client.post("/v1/unload_lora_adapter", {"lora_name": name}, ADMIN)
    assert reply.status == 200, reply.text


def check_recorded(client: Client, name: str, limit: float, worst: float) -> None:
    """The adapter of that case is served under its name."""
    record, base = adapters.recorded(name), families.recorded(adapters.CASES[name].base)
    assert accuracy.distance(record["scored"]["logprobs"], base["scored"]["logprobs"]) > 2 * limit
    accuracy.check_recorded(Adapted(client, name), name, record, limit, worst)


def replies(client: Client, names: list[str], at_once: int, count: int = 8) -> list[Generation]:
    """For each name, one to a prompt that all share and one to its own. An empty name is the base model's."""
    shared, *own = prompts_of([37, *range(1, 1 + 5 * len(names), 5)], "adapters")
    requests = [*((name, shared) for name in names), *zip(names, own, strict=True)]
    return in_parallel(lambda it: client.complete(it[1], count, model=it[0], logprobs=2), requests, at_once)
