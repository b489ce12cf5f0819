"""A start either works or says what to change."""

import json
import os
import re
import signal
import socket
import tempfile

import pytest

from reference.models import edit_json, linked_copy, replace
from support import free_ports, wait_until
from support.client import Client
from support.process import run


def phases(process, rank):
    return [event["phase"] for event in process.find("phase", rank=rank)]


def test_it_says_what_it_chose_and_how_to_try_it(services, tiny):
    process = services.start("serve", tiny, "--port", 0, json_output=False)
    process.wait_for_log(lambda: "curl " in process.log, "a curl line")
    address = re.search(r"curl .*http://(127\.0\.0\.1:\d+)/v1/", process.log)[1]
    assert Client(address).get("/v1/models").json()["data"][0]["id"] == str(tiny)
    for choice in ("cpu", "max-input-tokens", "max-total-tokens", "max-batch-prefill-tokens", "max-batch-total-tokens"):
        assert choice in process.log.replace("_", "-")


def test_json_logs_carry_role_rank_and_phases(services, tiny):
    process = services.serve(tiny, "--num-shard", 2, "--log-level", "debug")
    process.ready().complete("a private prompt", 2)
    for rank in range(2):
        process.event("phase", rank=rank, phase="serving")
        expected = ["starting", "loading", "meeting peers", "warming up", "serving"]
        assert [phase for phase in phases(process, rank) if phase != "downloading"] == expected
    for event in map(json.loads, process.lines):
        assert {"timestamp", "level", "role", "message"} <= event.keys()
        assert ("rank" in event) == (event["role"] == "shard")
    assert "private prompt" not in process.log


def test_text_logs_carry_role_and_rank(services, tiny):
    process = services.start("serve", tiny, "--port", 0, "--num-shard", 2, json_output=False)
    for source in ("launcher", r"shard\[0\]", r"shard\[1\]"):
        line = re.compile(rf"^\d{{4}}-\S+Z +INFO {source} ", re.MULTILINE)
        process.wait_for_log(lambda line=line: line.search(process.log), line.pattern)


def test_the_log_level_reaches_every_child(services, tiny):
    (port,) = free_ports(1)
    process = services.serve(tiny, "--num-shard", 2, "--log-level", "warn", "--port", port)
    wait_until(lambda: Client(f"127.0.0.1:{port}").health() == 200, "health")
    process.popen.terminate()
    assert process.exit_status() == 0
    assert {event["level"] for event in process.events} <= {"WARN"}


def test_a_rank_killed_while_it_loads_is_reported(services, smol):
    process = services.serve(smol, "--num-shard", 3)
    pid = process.event("started a shard", shard=1)["pid"]
    process.event("phase", rank=1, phase="loading")
    os.kill(pid, signal.SIGKILL)
    process.refusal()
    (report,) = process.failure_reports()
    assert report.startswith(f"rank 1 on cpu failed while {phases(process, 1)[-1]}: killed by SIGKILL")
    assert "likely cause:" in report
    assert "loading" in report.partition("last log lines:")[2]
    assert process.living_shards() == []


@pytest.mark.parametrize("rank", [0, 2])
def test_a_rank_that_never_meets_its_peers_is_named(services, smol, rank):
    process = services.serve(smol, "--num-shard", 3, "--rendezvous-timeout", 2)
    os.kill(process.event("started a shard", shard=rank)["pid"], signal.SIGSTOP)
    process.refusal()
    (report,) = process.failure_reports()
    assert report.startswith(f"rank {rank} on cpu failed")
    assert "--rendezvous-timeout" in report
    assert process.living_shards() == []


@pytest.mark.parametrize("damage", ["pointer", "truncated"])
def test_damaged_weights_are_named(services, tiny, tmp_path, damage):
    weights = linked_copy(tiny, tmp_path / "copy") / "model.safetensors"
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1000\n"
    replace(weights, pointer if damage == "pointer" else weights.read_bytes()[:100_000])
    log = services.serve(weights.parent).refusal()
    assert "model.safetensors" in log
    assert damage in log


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, "amba"),
        ({"rope_scaling": {"rope_type": "spiral", "factor": 2}}, "spiral"),
        ({"intermediate_size": 100}, "mlp"),
    ],
)
def test_a_model_that_cannot_be_served_is_refused(services, tiny, tmp_path, changes, named):
    edit_json(linked_copy(tiny, tmp_path / "copy") / "config.json", **changes)
    assert named in services.serve(tmp_path / "copy").refusal()


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--max-input-tokens 600 --max-total-tokens 500", ["--max-input-tokens", "600", "--max-total-tokens", "500"]),
        ("--max-total-tokens 4096 --max-batch-total-tokens 1024", ["--max-total-tokens", "--max-batch-total-tokens"]),
        ("--max-total-tokens 9000", ["9000", "8192"]),
        ("--max-batch-total-tokens 1000000000", ["weights", "KV", "--max-batch-total-tokens"]),
        ("--num-shard 10", ["10", "9"]),
        ("--no-such-flag", ["--no-such-flag"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_impossible_settings_are_named_before_any_shard_starts(services, smol, flags, named):
    process = services.serve(smol, *flags.split())
    process.refusal()
    message = process.events[-1]["message"] if process.events else process.log
    assert all(word in message for word in named), message
    assert not process.find("started a shard")


def test_cuda_never_falls_back_to_the_cpu(services, tiny):
    assert run("--help").returncode == 0
    process = services.start("serve", tiny, "--port", 0, "--device", "cuda", env={"CUDA_VISIBLE_DEVICES": ""})
    assert "--device cpu" in process.refusal()


def test_a_taken_port_is_named_before_any_shard_starts(services, server, smol):
    process = services.serve(smol, "--port", server.address.rpartition(":")[2])
    assert server.address in process.refusal()
    assert not process.find("started a shard")


def test_sharded_servers_start_side_by_side(services, tiny):
    shared = {"TMPDIR": services.enter_context(tempfile.TemporaryDirectory(prefix="sf"))}
    for _ in range(10):
        pair = [services.serve(tiny, "--num-shard", 2, env=shared) for _ in range(2)]
        first, second = (process.ready().complete("Hello", 4) for process in pair)
        assert first == second
        for process in pair:
            process.kill()


def test_flags_come_from_tgi_variables(services, tiny):
    env = {"MODEL_ID": str(tiny), "PORT": "0", "NUM_SHARD": "2", "MAX_TOTAL_TOKENS": "300", "HOSTNAME": "pod-7f9c"}
    process = services.start("serve", env=env)
    client = process.ready()
    assert client.address.startswith("127.0.0.1:")
    assert (client.get("/info").json()["max_total_tokens"], len(process.shard_pids())) == (300, 2)


def test_a_port_variable_injected_by_kubernetes_is_ignored_with_a_note(services, tiny):
    # On an unusual loopback address the default port is free, even beside a developer's own server.
    host = f"127.77.{os.getpid() // 250 % 250}.{os.getpid() % 250 + 1}"
    injected = "tcp://127.0.0.1:80"
    process = services.start("serve", tiny, env={"HOSTNAME": host, "PORT": injected, "SHARDFLEET_PORT": injected})
    assert process.ready().address == f"{host}:3000"
    assert any("PORT" in line and "ignor" in line for line in process.lines)


def test_ipv6(services, tiny):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    client = services.serve(tiny, "--hostname", "::1").ready()
    assert client.address.startswith("[::1]:")
    assert len(client.complete("Hello", 2).ids) == 2


def test_a_malformed_host_is_an_error(services, tiny):
    process = services.serve(tiny, "--hostname", "not a host!")
    assert "not a host!" in process.refusal()
    assert not process.find("listening")
