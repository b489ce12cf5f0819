"""`shardfleet chat` and `shardfleet bench` against a real server."""

import dataclasses
import json
import shutil
import socket

import pytest

from reference.random_llama import TINY
from support.process import run

PROTOCOLS = pytest.mark.parametrize("protocol", [[], ["--grpc"]], ids=["http", "grpc"])


def bench(client, flags, protocol=()):
    return run("bench", "--url", client.url, *protocol, *flags.split())


def reports(result):
    assert result.returncode == 0, result.stdout + result.stderr
    return json.loads(result.stdout)["workloads"]


def test_chat_remembers_the_conversation(server):
    questions, system = ["What is the capital of France?", "Which river flows through that city?"], "Be brief."
    flags = ("--url", server.url, "--system", system, "--temperature", 0, "--max-tokens", 30)
    result = run("chat", *flags, stdin="".join(f"{question}\n" for question in questions))
    assert result.returncode == 0, result.stderr
    messages = [{"role": "system", "content": system}]
    for question in questions:
        messages.append({"role": "user", "content": question})
        reply = server.post("/v1/chat/completions", {"messages": messages, "temperature": 0, "max_tokens": 30}).json()
        messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
        assert messages[-1]["content"].strip()
        assert messages[-1]["content"].strip() in result.stdout


@pytest.mark.parametrize("command", [["chat"], ["bench"], ["bench", "--grpc"]], ids=" ".join)
def test_an_absent_server_is_named(command):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        result = run(*command, "--url", f"http://{address}", stdin="Hi\n")
    assert result.returncode == 1
    assert address in result.stderr


@PROTOCOLS
@pytest.mark.parametrize("pace", ["--concurrency 3", "--rate 50"])
def test_bench_counts_a_custom_load(server, protocol, pace):
    (report,) = reports(bench(server, f"{pace} --requests 6 --input-tokens 20 --output-tokens 8 --json", protocol))
    expected = {"requests": 6, "failed": 0, "input_tokens": 120, "output_tokens": 48, "cached_tokens": 0}
    assert expected.items() <= report.items()
    assert report["figure"]["value"] == pytest.approx(48 / report["seconds"])
    for spread in (report["time_to_first_token_ms"], report["between_tokens_ms"]):
        assert 0 < spread["p50"] <= spread["p90"] <= spread["p99"] <= spread["max"] < 1000 * report["seconds"]


def test_bench_runs_the_five_workloads(services, tmp_path, smol):
    # A small model with the real tokenizer, since only the counts matter.
    folder = dataclasses.replace(TINY, vocab=49152).write(tmp_path)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(smol / name, folder / name)
    results = {report["name"]: report for report in reports(bench(services.serve(folder).ready(), "--json"))}
    assert {name: (r["requests"], r["input_tokens"], r["output_tokens"]) for name, r in results.items()} == {
        "single": (1, 32, 128),
        "prefill": (1, 1024, 1),
        "batch": (32, 32 * 128, 32 * 64),
        "shared": (16, 16 * 800, 16 * 32),
        "stall": (5, 4 * 32 + 2000, 4 * 160 + 1),
    }
    assert all(report["figure"]["value"] > 0 for report in results.values())
    assert results.pop("shared")["cached_tokens"] == 15 * 768, "a prefix should be computed once"
    assert not any(report["cached_tokens"] for report in results.values())


@PROTOCOLS
def test_bench_shows_failures_and_fails(server, protocol):
    result = bench(server, "--requests 3 --input-tokens 9000", protocol)
    assert result.returncode == 1
    assert result.stdout.startswith("workload")
    assert "custom: 3 failed" in result.stdout
    assert "9000" in result.stdout


def test_bench_notices_when_its_words_are_not_single_tokens(services, tiny):
    result = bench(services.serve(tiny).ready(), "--workload single")
    assert result.returncode == 1
    assert "prompt tokens" in result.stderr
