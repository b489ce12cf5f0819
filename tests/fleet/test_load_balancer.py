"""Routers behind a balancer that keeps no client on one of them."""

import contextlib
import dataclasses
import itertools
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import openai
import pytest

from reference.random_llama import TINY
from support import PATIENCE, prompts_of, wait_until
from support.client import completion, read_reply
from support.fleet import Fleet, state
from support.process import environment, run
from support.redis import Redis

RESUMABLE = {"x-shardfleet-resumable": "true"}


@pytest.fixture
def fleet(services, tiny):
    return Fleet(services, tiny, services.enter_context(Redis()))


def together(routers, replicas=1):
    """Their clients, once each sees the others and every replica."""

    def is_whole(client):
        seen = client.get("/v1/fleet", {"x-api-key": "a"}).json()
        parts = (seen["routers"], [replica for model in seen["models"] for replica in model["replicas"]])
        return [sum(each["state"] == "ready" for each in part) for part in parts] == [len(routers), replicas]

    clients = [router.ready() for router in routers]
    wait_until(lambda: all(map(is_whole, clients)), "every router to see the whole fleet")
    return clients


def test_conversations_find_their_cache_through_any_router(fleet):
    for _ in range(3):
        fleet.shard()
    routers = [fleet.router() for _ in range(2)]
    clients = together(routers, 3)
    system, *conversations = prompts_of([48] * 13, "agreeing")
    conversations = [system + each for each in conversations]

    def turn(clients):
        """How many found their last turn in the cache. Each meets another router than it did the last time."""
        conversations.append(conversations.pop(0))
        found = 0
        for prompt, client in zip(conversations, itertools.cycle(clients)):
            known = len(prompt)
            prompt += prompts_of([32], str(prompt))[0]
            found += client.complete(prompt, 1).cached_tokens == known
        return found

    with fleet.redis.monitor() as calls:
        assert (turn(clients), turn(clients)) == (0, 12)
    keys = {word.split(":")[2] for call in calls for word in call if word.startswith("shardfleet:")}
    assert keys <= {"shard", "shards", "router", "routers", "lease", "leases", "since"}

    def each_has_a_share():
        return all(each["traffic"]["first_tokens"] >= 4 for each in clients[0].replicas())

    wait_until(each_has_a_share, "a share of the conversations on each replica")
    homes, newcomer = clients[0].replicas(), fleet.router("--log-level", "debug")
    fleet.shard()
    clients = together([*routers, newcomer], 4)
    for home in homes:
        newcomer.event("learnt a replica's prefixes", replica=home["id"])
    fleet.redis.kill()
    assert turn(clients) == 12


def test_a_stored_response_is_found_from_any_router_and_outlives_its_own(fleet):
    fleet.shard()
    keys = ("--api-key", "a", "--api-key", "b")
    routers = [fleet.router(*keys) for _ in range(3)]

    def sdk(router, key="a"):
        return openai.OpenAI(base_url=f"{router.ready().url}/v1", api_key=key, max_retries=0).responses

    def ask(router, given, **fields):
        return sdk(router).create(model="m", input=given, max_output_tokens=4, temperature=0, **fields)

    together(routers)
    with fleet.redis.monitor() as calls:
        first, deleted = ask(routers[0], "My secret"), ask(routers[0], "Another")
        seconds = [ask(router, "Go on", previous_response_id=first.id) for router in routers]
    assert not re.search("secret|resp_", str(calls))
    assert len({(each.output_text, each.usage.input_tokens) for each in seconds}) == 1
    assert seconds[0].usage.input_tokens > first.usage.total_tokens
    sdk(routers[1]).delete(deleted.id)
    for router in routers:
        assert sdk(router).retrieve(first.id) == first
        assert ask(router, [{"role": "user", "content": "Hi"}, {"id": first.output[0].id}], store=False).output
        for key, absent in [("b", first), ("a", deleted)]:
            with pytest.raises(openai.NotFoundError):
                sdk(router, key).retrieve(absent.id)

    routers[0].kill()
    assert [sdk(router).retrieve(first.id) for router in routers[1:]] == [first] * 2
    newcomer = fleet.router(*keys)
    together([*routers[1:], newcomer])
    for router in routers[1:]:
        os.kill(router.pid, signal.SIGTERM)
        assert router.exit_status() == 0
    fleet.redis.kill()
    assert [sdk(newcomer).retrieve(each.id) for each in (first, *seconds)] == [first, *seconds]


def test_responses_outlive_one_crash_after_another_and_a_deletion_reaches_a_router_that_was_away(fleet):
    fleet.shard()
    routers = [fleet.router("--log-level", "debug") for _ in range(4)]
    clients, copied = together(routers), "copied the stored responses to other routers"
    for router in routers:
        router.event(copied, routers=3)
    # Not on the first to crash, which could go before its last copy has left it.
    made = [clients[1].post("/v1/responses", {"input": "Hi", "max_output_tokens": 1}).json() for _ in range(12)]
    paths = [f"/v1/responses/{each['id']}" for each in made]
    for others in (2, 1):
        crashed, *routers = routers
        before = [len(router.find(copied, routers=others)) for router in routers]
        crashed.kill()
        for router, count in zip(routers, before, strict=True):
            router.event(copied, count, routers=others)
    # The last two have everything, so either can do without the other.
    away, stays = clients[2:]
    os.kill(routers[0].pid, signal.SIGSTOP)
    assert [stays.get(path).json() for path in paths] == made
    connection = stays.connect()
    connection.request("DELETE", paths[0])
    assert read_reply(connection).json()["deleted"]
    os.kill(routers[0].pid, signal.SIGCONT)
    wait_until(lambda: (away.get(paths[0]).status, stays.get(paths[0]).status) == (404, 404), "the deletion")


def test_a_stream_resumes_on_its_own_revision_during_an_update(fleet, tmp_path):
    fleet.shard()
    client, body = fleet.router().ready(), completion("Hi", 9, stream=True, temperature=1, model="m")
    whole = client.post("/v1/completions", body, RESUMABLE)
    fleet.shard(model=dataclasses.replace(TINY, seed=99).write(tmp_path))
    wait_until(lambda: [model["state"] for model in state(client)["models"]] == ["ready"] * 2, "both revisions")
    assert client.post("/v1/completions", body).events()[0]["system_fingerprint"] not in whole.text
    rest = client.post("/v1/completions", body, {"Last-Event-ID": re.findall("id: (.*)", whole.text)[2]})
    assert rest.events() == whole.events()[3:]


class CuttingProxy(contextlib.ExitStack):
    """Takes its routers in turn, and drops each connection once it has passed on `most` bytes of replies."""

    def __init__(self, clients, most):
        super().__init__()
        self.listener, self.most, self.cuts = self.enter_context(socket.create_server(("127.0.0.1", 0))), most, 0
        self.callback(self.listener.shutdown, socket.SHUT_RDWR)
        self.url = f"http://127.0.0.1:{self.listener.getsockname()[1]}"
        threading.Thread(target=self.accept, args=(itertools.cycle(clients),), daemon=True).start()

    def accept(self, clients):
        with contextlib.suppress(OSError):
            while True:
                near, far = self.listener.accept()[0], next(clients).connect().sock
                for ends in [(near, far, sys.maxsize), (far, near, self.most)]:
                    threading.Thread(target=self.relay, args=ends, daemon=True).start()

    def relay(self, source, sink, most):
        with source, contextlib.suppress(OSError):
            while most and (data := source.recv(min(most, 4096))):
                sink.sendall(data)
                most -= len(data)
            self.cuts += most == 0
            sink.shutdown(socket.SHUT_RDWR)


@pytest.fixture(scope="module")
def pair(module_services, tiny):
    return [process.ready() for process in [module_services.serve(tiny) for _ in range(2)]]


def test_chat_resumes_by_itself(pair):
    flags = ("--temperature", 0, "--max-tokens", 200)
    with CuttingProxy(pair, 9000) as proxy:
        cut, whole = (run("chat", "--url", url, *flags, stdin="Hi\n") for url in (proxy.url, pair[0].url))
    assert (cut.returncode, cut.stdout) == (0, whole.stdout), cut.stderr
    assert proxy.cuts > 0


@pytest.mark.parametrize(("flags", "tokens", "most"), [((), 20, 4000), (("--grpc",), 60, 1500)], ids=["http", "grpc"])
def test_bench_resumes_by_itself_and_says_so(server, flags, tokens, most):
    load = ("--input-tokens", 8, "--output-tokens", tokens, "--requests", 1, "--concurrency", 1, "--json", *flags)
    with CuttingProxy([server], most) as proxy:
        resumed, unresumed = (run("bench", "--url", proxy.url, *load, *more) for more in [(), ("--no-resume",)])
    assert resumed.returncode == 0, resumed.stderr
    [report] = json.loads(resumed.stdout)["workloads"]
    assert (report["failed"], report["resumed"]) == (0, 1)
    assert "1 of 1 requests failed" in unresumed.stderr


def test_the_manual_s_client_resumes(pair):
    manual = (Path(__file__).parents[2] / "docs/resuming.md").read_text()
    code = re.search(r"(?s)```python\n(.*?)```", manual)[1].replace('"max_tokens": 500', '"max_tokens": 99, "seed": 1')
    with CuttingProxy(pair, 9000) as proxy:
        cut, whole = (
            subprocess.check_output(
                [sys.executable, "-c", code.replace("http://127.0.0.1:3000", url)],
                env=environment({}),
                timeout=PATIENCE,
            )
            for url in (proxy.url, pair[0].url)
        )
    assert cut == whole != b""
    assert proxy.cuts > 0
