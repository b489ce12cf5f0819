"""Streams survive the death or freezing of any rank, token for token."""

import os
import signal
import time

import pytest

from support import digits, wait_until
from support.client import ENDLESS

SHARDS = 3
FLAGS = ("--num-shard", SHARDS, "--max-batch-prefill-tokens", 16, "--step-timeout", 2)
SEEDED = {"temperature": 1, "seed": 7, "logprobs": 2, "frequency_penalty": 0.5}
SIGNALS = [signal.SIGKILL, signal.SIGSTOP]
CAUSES = {signal.SIGKILL: "killed by SIGKILL", signal.SIGSTOP: "stopped responding"}
REQUESTS = {"prefill": (1024, 8), "decode": (8, 200)}


@pytest.fixture(scope="module")
def undisturbed(module_services, unhurried):
    return module_services.serve(unhurried, *FLAGS).ready()


@pytest.fixture(scope="module")
def victim(module_services, unhurried):
    return module_services.serve(unhurried, *FLAGS)


def healthy(process):
    client = process.ready()
    wait_until(lambda: client.health() == 200, "health")
    client.wait_for_idle()
    return client


def wait_for_outage(client):
    def unhealthy():
        assert client.get("/livez").status == 200
        return client.health() == 503

    wait_until(unhealthy, "/health to fail")


def wait_for_steps(client, count):
    start = client.replica()["steps"]
    wait_until(lambda: client.replica()["steps"] >= start + count, f"{count} steps")


@pytest.mark.parametrize("number", SIGNALS, ids=lambda number: number.name)
@pytest.mark.parametrize("rank", range(SHARDS))
@pytest.mark.parametrize("stage", REQUESTS)
def test_a_seeded_stream_is_unchanged(undisturbed, victim, stage, rank, number):
    prompt_tokens, output_tokens = REQUESTS[stage]
    prompt = digits(prompt_tokens, (stage, rank, number))
    expected = undisturbed.complete(prompt, output_tokens, **SEEDED)
    client = healthy(victim)
    pids, restarts, reports = victim.shard_pids(), client.replica()["restarts"], len(victim.failure_reports())

    with client.stream(prompt, output_tokens, **SEEDED) as stream:
        if stage == "prefill":
            wait_for_steps(client, 2)
        else:
            stream.wait_for_tokens(5)
        os.kill(pids[rank], number)
        wait_for_outage(client)
        assert stream.count == 0 if stage == "prefill" else stream.count < output_tokens
        assert stream.result() == expected
        assert stream.received.usage["prompt_tokens"] == prompt_tokens

    assert healthy(victim).replica()["restarts"] == restarts + 1
    assert not set(pids) & set(victim.living_shards())
    (report,) = victim.failure_reports()[reports:]
    assert report.startswith(f"rank {rank} on cpu failed while serving: {CAUSES[number]}")
    assert "likely cause:" in report
    assert "last log lines:" in report


def test_several_streams_survive_several_crashes(undisturbed, victim):
    requests = [(digits(20 + index, index), 300) for index in range(3)]
    expected = [stream.result() for stream in [undisturbed.stream(*request, **SEEDED) for request in requests]]
    client = healthy(victim)
    streams = [client.stream(*request, **SEEDED) for request in requests]
    for rank in range(SHARDS):
        before = sum(stream.count for stream in streams)
        wait_until(lambda before=before: sum(stream.count for stream in streams) >= before + 15, "more tokens")
        os.kill(victim.shard_pids()[rank], signal.SIGKILL)
        wait_for_outage(client)
    assert [stream.result() for stream in streams] == expected


@pytest.mark.parametrize("number", SIGNALS, ids=lambda number: number.name)
def test_a_lone_shard_is_restarted_too(services, unhurried, number):
    process = services.serve(unhurried, "--step-timeout", 2)
    client = process.ready()
    expected = client.complete("Once upon a time", 200, **SEEDED)
    stream = client.stream("Once upon a time", 200, **SEEDED).wait_for_tokens(5)
    os.kill(process.shard_pids()[0], number)
    wait_for_outage(client)
    assert stream.count < 200
    assert stream.result() == expected


def test_an_idle_group_is_restarted(victim):
    client = healthy(victim)
    os.kill(victim.shard_pids()[1], signal.SIGKILL)
    wait_for_outage(client)
    assert len(healthy(victim).complete("Hello", 2).ids) == 2


def test_a_slow_step_is_not_a_hang(services, smol):
    flags = ("--threads", 1, "--step-timeout", 1, "--max-batch-prefill-tokens", 2048)
    process = services.serve(smol, *flags)
    client = process.ready()
    assert len(client.score([token % 1000 for token in range(2048)])) == 2047
    assert (client.replica()["restarts"], process.failure_reports()) == (0, [])


def test_a_request_that_keeps_crashing_the_group_fails_alone(services, smol):
    process = services.serve(smol, "--max-batch-prefill-tokens", 4096)
    client = process.ready()
    # The prompt is one long step, so it never advances before the kill.
    with client.stream(digits(4096, 0), 1) as poison:
        for crash in range(4):
            pid = process.event("started a shard", crash)["pid"]
            wait_until(lambda: client.health() == 200 and client.replica()["running"] == 1, "the request to run")
            assert poison.open
            os.kill(pid, signal.SIGKILL)
            wait_for_outage(client)
        assert "crash" in poison.failure()
    assert len(healthy(process).complete("Hello", 2).ids) == 2


def test_a_crash_loop_ends_with_its_report(services, smol):
    process = services.serve(smol)
    stream = process.ready().stream("Hello", ENDLESS).wait_for_tokens(1)
    # A token that landed after the first death would reset the count.
    os.kill(process.shard_pids()[0], signal.SIGSTOP)
    time.sleep(0.5)
    for crash in range(8):
        os.kill(process.event("started a shard", crash)["pid"], signal.SIGKILL)
    assert process.exit_status() == 1
    assert len(process.find("started a shard")) == 8
    assert "killed by SIGKILL" in process.failure_reports()[-1]
    assert "killed by SIGKILL" in stream.failure()


def test_serving_a_token_resets_the_crash_count(services, tiny):
    process = services.serve(tiny)
    client = process.ready()
    for crash in range(10):
        os.kill(process.event("started a shard", crash)["pid"], signal.SIGKILL)
        process.event("started a shard", crash + 1)
        wait_until(
            lambda: client.post("/generate", {"inputs": "Hi", "parameters": {"max_new_tokens": 2}}).status == 200,
            "a reply",
        )
    assert client.replica()["restarts"] == 10
