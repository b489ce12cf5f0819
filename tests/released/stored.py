"""Makes the binary write what it stores, and reads what it makes of a stored file.

Models are named by their id on the mock hub, so no file holds a path.
"""

import json
from typing import Any

from support import ROOT
from support.client import Client, completion
from support.hub import MODEL_ID
from support.process import Environment, Services
from support.redis import Redis

API_KEY = ("--api-key", "made-up-key")
AUTHORIZED = {"Authorization": "Bearer made-up-key"}
LIMITS = ("--key-requests-per-minute", 2, "--key-tokens-per-minute", 100)
BENCH = ("--conversations", ROOT / "loadtest" / "conversations.json", "--requests", 4, "--output-tokens", 4, "--json")


def served_models(client: Client, count: int) -> dict[str, Any]:
    """What clients see of each model's settings, once `count` replicas are ready."""
    client.wait_for_replicas(count)
    listed = {model["id"]: model for model in client.get("/v1/models").json()["data"]}
    return {
        model["name"]: {
            **{key: listed[model["name"]][key] for key in ("model_name", "revision", "task", "max_model_len")},
            "replicas": [
                {"shards": len(replica["shards"]), "kv_blocks": replica["kv_blocks_total"]}
                for replica in model["replicas"]
            ],
        }
        for model in client.get("/v1/fleet").json()["models"]
    }


def redis_records(services: Services, hub: Environment) -> dict[str, Any]:
    """Every key of a fleet of one shard and one router that has served a request. Lists are sets, and maps hashes."""
    redis = services.enter_context(Redis())
    fleet = ("--redis-url", redis.url, "--lease-timeout", 3)
    own = ("--served-model-name", "stored", "--device", "cpu", "--listen", "127.0.0.1:0")
    services.start("shard", MODEL_ID, *own, *fleet, env=hub)
    client = services.start("router", "--port", 0, *fleet, *API_KEY, *LIMITS, env=hub).ready()
    client.post("/v1/completions", completion("1" * 40, 1), AUTHORIZED).json()

    def read(key: str) -> Any:
        (kind,) = redis.command("TYPE", key)
        if kind == "hash":
            words = redis.command("HGETALL", key)
            return dict(zip(words[::2], words[1::2], strict=True))
        return redis.command("SMEMBERS", key) if kind == "set" else " ".join(redis.command("GET", key))

    return {key: read(key) for key in sorted(redis.command("KEYS", "*"))}


def load_records(redis: Redis, records: dict[str, Any]) -> None:
    for key, value in records.items():
        if isinstance(value, dict):
            redis.command("HSET", key, *(word for pair in value.items() for word in pair))
        else:
            redis.command(*(("SADD", key, *value) if isinstance(value, list) else ("SET", key, value)))


def layout(records: dict[str, Any]) -> set[str]:
    """Each kind of key, with the type of each field in it."""

    def facts(path: str, value: Any) -> set[str]:
        inner = value.items() if isinstance(value, dict) else ()
        return {f"{path} is {type(value).__name__}"}.union(*(facts(f"{path}.{key}", each) for key, each in inner))

    parsed = {key: json.loads(value) if isinstance(value, str) else value for key, value in records.items()}
    return set().union(*(facts(":".join(key.split(":")[:3]), value) for key, value in parsed.items()))
