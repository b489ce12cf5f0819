"""Several replicas under one launcher: placement, affinity, and failover that changes no token."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support import PATIENCE, ROOT, digits, wait_until
from support.client import ENDLESS, read_reply
from support.process import BINARY, run

LOADTEST = ROOT / "loadtest"
SEEDED = {"temperature": 1, "logprobs": 1, "frequency_penalty": 0.5, "repetition_penalty": 1.1}
LONG = 200


@pytest.fixture(scope="module")
def pair(module_services, unhurried):
    return module_services.serve(unhurried, "--data-parallel-size", 2, "--max-batch-size", 100)


def whole(process):
    client = process.ready()
    client.wait_for_replicas(2)
    return client


def busy_replica(client):
    """The index of a replica that is running something."""
    (index, *_) = wait_until(lambda: [at for at, each in enumerate(client.replicas()) if each["running"]], "a request")
    return index


def test_replicas_get_their_own_cores_and_raise_the_limit_on_requests(pair):
    client = whole(pair)
    cores = [os.sched_getaffinity(pair.shard_pids(replica)[0]) for replica in range(2)]
    assert not cores[0] & cores[1] or "threads share" in pair.log
    assert client.get("/info").json()["max_concurrent_requests"] == 200
    assert [each["devices"] for each in client.replicas()] == [["cpu"], ["cpu"]]


def test_the_server_is_ready_when_its_first_replica_is(services, unhurried):
    process = services.serve(unhurried, "--replicas", 2, "--step-timeout", 1000)
    os.kill(process.event("started a shard", replica=0)["pid"], signal.SIGSTOP)
    client = process.ready()
    assert len(client.complete("Hi", 2).ids) == 2
    assert [each["steps"] > 0 for each in client.replicas()] == [False, True]


def test_too_few_cores_is_a_warning(services, tiny):
    process = services.serve(tiny, "--replicas", 2, "--threads", os.cpu_count())
    process.ready()
    assert "lower --replicas" in process.log


def test_a_plan_is_for_one_replica_s_share(unhurried):
    def plan(*flags):
        return run("plan", unhurried, "--json", *flags)

    assert json.loads(plan("--memory", "4GiB", "--replicas", 4).stdout)["hardware"]["memory_bytes"] == 1 << 30
    gpus = ("--gpu-memory", "24GiB", "--gpu-count", 2, "--replicas", 3)
    assert "too few GPUs" in plan(*gpus).stderr
    assert plan(*gpus, "--cuda-memory-fraction", 0.5).returncode == 0


def test_a_conversation_returns_to_its_cache(pair):
    client = whole(pair)
    openings = [digits(160, index) for index in range(3)]
    assert [client.complete(opening, 1).cached_tokens for opening in openings] == [0] * 3
    assert all(each["steps"] for each in client.replicas())
    assert [client.complete(opening + "123", 1).cached_tokens for opening in openings] == [160] * 3


def test_eight_streams_are_unchanged_when_a_replica_is_killed(pair):
    def start():
        return [client.stream(f"Story {seed}", LONG, seed=seed, **SEEDED) for seed in range(8)]

    client = whole(pair)
    losses = len(pair.find("lost the shards"))
    expected, streams = [stream.result() for stream in start()], start()
    victim = pair.shard_pids(busy_replica(client))[0]
    for stream in streams:
        stream.wait_for_tokens(1)
    os.kill(victim, signal.SIGKILL)
    assert client.health() == 200
    assert [stream.result() for stream in streams] == expected
    assert [stream.received.usage for stream in streams] == [each.usage for each in expected]
    assert pair.event("lost the shards", index=losses)["requests"] > 0
    assert any(
        "killed by SIGKILL" in each["last_failure"]["cause"] for each in client.replicas() if each["last_failure"]
    )


SCHEMA = {"type": "object", "properties": {"text": {"type": "string", "pattern": "^[a-z]{300}$"}}, "required": ["text"]}
TOOL = {"type": "function", "function": {"name": "write", "parameters": {**SCHEMA, "additionalProperties": False}}}
FIELDS = {
    "grammar": {"guided_regex": "([a-z]{5} ){50}"},
    "stop": {"guided_regex": "[a-z]{300}STOP[a-z]{99}", "stop": "STOP"},
    "tool": {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False},
    "choices": {"n": 2, "ignore_eos": True, "max_tokens": 300, "presence_penalty": 1},
}


@pytest.mark.parametrize("name", FIELDS)
def test_a_reply_keeps_its_rules_across_a_failover(pair, name):
    def essence(reply):
        for choice in reply["choices"]:
            for call in choice["message"].get("tool_calls") or []:
                del call["id"]
        return reply["choices"], reply["usage"]

    client, losses = whole(pair), len(pair.find("lost the shards"))
    body = {"messages": [{"role": "user", "content": "Hi"}], "seed": 3, "max_tokens": 2000, **FIELDS[name]}
    expected = client.post("/v1/chat/completions", {**body, "cache_salt": f"{name} 1"}).json()
    assert bool(expected["choices"][0]["message"].get("tool_calls")) == (name == "tool")
    wait_until(lambda: not any(each["running"] for each in client.replicas()), "idle replicas")
    before = [each["steps"] for each in client.replicas()]
    sent = client.send("/v1/chat/completions", {**body, "cache_salt": f"{name} 2"})
    index = busy_replica(client)
    wait_until(lambda: client.replicas()[index]["steps"] > before[index] + 5, "some tokens")
    os.kill(pair.shard_pids(index)[0], signal.SIGKILL)
    assert essence(read_reply(sent).json()) == essence(expected)
    assert pair.event("lost the shards", index=losses)["requests"] > 0


def test_a_replica_that_cannot_come_back_leaves_the_other_serving(services, tiny):
    process = services.serve(tiny, "--replicas", 2)
    client = whole(process)
    with client.stream("Hi", ENDLESS) as stream:
        index = busy_replica(client)
        survivor = process.shard_pids(1 - index)
        # A token that reaches the router just after the first death starts the count of eight again.
        for restart in range(9):
            os.kill(process.event("started a shard", index=restart, replica=index)["pid"], signal.SIGKILL)
            process.wait_for_log(
                lambda starts=restart + 1: (
                    len(process.find("started a shard", replica=index)) > starts
                    or process.find("going on without a replica")
                ),
                "a restart, or the end of them",
            )
            if process.find("going on without a replica"):
                break
        assert process.find("going on without a replica")
        assert restart >= 7
        assert stream.error is None
    assert client.replicas()[index]["state"] == "failed"
    assert (len(client.complete("Hi", 2).ids), process.living_shards()) == (2, survivor)


def loadtest(name, *flags):
    line = [sys.executable, LOADTEST / name, *map(str, flags)]
    env = {"PATH": os.environ["PATH"], "HOME": str(Path.home()), "SHARDFLEET_BIN": BINARY, "HF_HUB_OFFLINE": "1"}
    result = subprocess.run(line, env=env, capture_output=True, text=True, timeout=900)
    print(result.stdout, result.stderr)
    assert result.returncode == 0
    return result.stdout


def test_three_replicas_hit_the_cache_nearly_as_often_as_one_large(tiny):
    figures = json.loads(loadtest("affinity", "--model", tiny, "--rounds", 2, "--json"))
    one = figures["three replicas, one router"]["ratio"]
    assert one >= 0.9 > figures["three replicas, round-robin"]["ratio"]
    for three in (figures["three replicas, three routers"], figures["the same without Redis"]):
        assert three["ratio"] >= 0.9 * one
        assert min(three["shares"]) > 0.2


def test_a_minute_of_chaos(tiny):
    untimed = ("--crowd", 1, "--probe-seconds", PATIENCE)
    assert "unchanged" in loadtest("chaos", "--model", tiny, "--seconds", 60, "--max-tokens", 200, *untimed)
