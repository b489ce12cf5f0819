"""LoRA adapters through a shard's death, over several replicas, and behind several routers."""

import os
import signal

from gpu_check import lora
from support import wait_until
from support.adapters import ADMIN_KEY, load, unload
from support.fleet import Fleet
from support.redis import Redis

PROMPT = list(range(10, 30))


def names(client):
    return [each["id"] for each in client.get("/v1/models").json()["data"]]


def test_a_stream_with_an_adapter_outlives_its_shard(services, unhurried, tmp_path):
    process = services.serve(
        unhurried, "--lora-modules", f"a={lora.write_adapter(unhurried, tmp_path)}", "--num-shard", 2
    )
    client, fields = process.ready(), {"model": "a", "logprobs": 1, "temperature": 1, "seed": 3}
    expected = client.complete(PROMPT, 400, **fields)
    with client.stream(PROMPT, 400, **fields) as stream:
        stream.wait_for_tokens(3)
        os.kill(process.shard_pids()[1], signal.SIGKILL)
        assert stream.result() == expected
    client.wait_for_replica(restarts=1)


def test_a_request_goes_to_the_replica_that_holds_its_adapter(services, tiny, tmp_path):
    modules = lora.named(tiny, tmp_path, 2)
    process = services.serve(
        tiny, "--lora-modules", *modules.values(), "--max-loras=1", "--replicas=2", "--log-level=debug"
    )
    client = process.ready()
    client.wait_for_replicas(2)
    for index in (0, 1, 1, 0, 0, 1, 1, 0):
        client.complete([5 + index], 2, model=f"adapter-{index}")
    process.event("finished a request", index=7)
    assert len(process.find("swapping an adapter in")) == 2


def test_what_one_router_loads_every_router_serves(services, tiny, tmp_path):
    first, second = (lora.write_adapter(tiny, tmp_path / name) for name in ("first", "second"))
    fleet = Fleet(services, tiny, services.enter_context(Redis()))
    fleet.shard("--lora-modules", f"first={first}", "--max-loras", 2)
    owner = fleet.router("--admin-key", ADMIN_KEY).ready()
    other = fleet.router("--admin-key", ADMIN_KEY).ready()
    assert names(owner) == names(other) == ["m", "first"]
    load(other, "second", second)
    wait_until(lambda: "second" in names(owner), "the other router's adapter")
    direct, forwarded = (
        [client.complete(PROMPT, 4, model=name, logprobs=1) for name in ("m", "first", "second")]
        for client in (owner, other)
    )
    assert direct == forwarded
    assert len({str(each.logprobs) for each in direct}) == 3
    unload(owner, "first")
    late = fleet.router().ready()
    wait_until(lambda: names(other) == names(late) == ["m", "second"], "the unload to spread")
