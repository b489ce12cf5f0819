"""Several models in one server, from a file or launched and stopped while it runs."""

import json
import os
import signal
from pathlib import Path

import grpc
import pytest
from xinference_client import RESTfulClient

from reference.models import edit_json, linked_copy, replace
from support import wait_until
from support.client import ENDLESS, completion, read_reply
from support.process import run
from support.reflection import ReflectionClient

ADMIN = {"Authorization": "Bearer admin-secret"}
ADMIN_FLAG = ("--admin-key", "admin-secret")


def launch(client, path, uid, query="", **fields):
    return client.post(
        f"/v1/models{query}", {"model_name": "tiny", "model_path": str(path), "model_uid": uid, **fields}, ADMIN
    )


def delete(client, uid, headers=ADMIN):
    connection = client.connect()
    connection.request("DELETE", f"/v1/models/{uid}", headers=headers)
    return connection


def states(client):
    return {model["name"]: model["state"] for model in client.get("/v1/fleet").json()["models"]}


@pytest.fixture(scope="module")
def host(module_services, tiny):
    """Tests leave it with its own model alone."""
    process = module_services.serve(tiny, "--served-model-name", "own", *ADMIN_FLAG, env={"MAX_TOTAL_TOKENS": "8000"})
    process.ready()
    return process


def test_the_xinference_client_launches_lists_chats_and_terminates(services, tiny, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    process = services.start("serve", "--port", 0, *ADMIN_FLAG, "--api-key", "user", "--device", "cpu")
    client = RESTfulClient(process.listening().url, api_key="admin-secret")
    settings = {"model_engine": "vllm", "model_format": "pytorch", "replica": 2, "max_model_len": 256}
    assert client.launch_model("tiny", model_path=str(tiny), **settings) == "tiny"
    assert "`model_engine` is not needed" in process.log
    second = client.launch_model("tiny", model_path=str(tiny), n_gpu=None)
    listed = client.list_models()
    assert [(each["model_name"], each["replica"]) for each in listed.values()] == [("tiny", 2), ("tiny", 1)]
    assert (list(listed), listed["tiny"]["context_length"]) == (["tiny", second], 256)
    assert client.get_launch_model_progress(second)["progress"] == 1

    model, messages = client.get_model("tiny"), [{"role": "user", "content": "Hi"}]
    config = {"max_tokens": 5, "temperature": 0}
    text = model.chat(messages, generate_config=config)["choices"][0]["message"]["content"]
    chunks = model.chat(messages, generate_config={**config, "stream": True})
    assert "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks) == text
    for uid in listed:
        client.terminate_model(uid)
    assert (client.list_models(), process.living_shards()) == ({}, [])
    with pytest.raises(RuntimeError, match="no model named"):
        client.terminate_model("tiny")
    with pytest.raises(RuntimeError, match="needs the admin key"):
        RESTfulClient(process.listening().url, api_key="user").launch_model("tiny", model_path=str(tiny))


def test_only_the_admin_key_launches_and_inference_stays_open(host, server, tiny):
    client = host.ready()
    body = {"model_name": "tiny", "model_path": str(tiny)}
    assert "admin key" in client.post("/v1/models", body).json(401)["detail"]
    assert read_reply(delete(client, "own", {"Authorization": "Bearer wrong"})).status == 401
    assert "--admin-key" in server.post("/v1/models", body, ADMIN).json(403)["detail"]
    assert [client.post("/v1/completions", completion("Hi", 1), key).status for key in ({}, ADMIN)] == [200, 200]
    with ReflectionClient(client.address, "shardfleet.v1.Models") as rpc, pytest.raises(grpc.RpcError) as caught:
        rpc.call("StopModel", model_uid="own")
    assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_total_token": 9}, "the nearest is `max_total_tokens`"),
        ({"model_name": None}, "`model_name` is required"),
        ({"model_path": "/no/such/folder"}, "`model_path`"),
        ({"model_path": None, "model_name": "/"}, "not a hub id"),
        ({"model_uid": "own"}, "already a model"),
        ({"replica": 0}, "--replicas"),
        ({"dtype": "int1"}, "--dtype"),
    ],
)
def test_a_bad_launch_is_refused_by_name(host, tiny, fields, words):
    client = host.ready()
    assert words in launch(client, tiny, "bad", **fields).json(400)["detail"]
    assert states(client) == {"own": "ready"}


def test_a_failed_launch_reports_frees_everything_and_disturbs_nobody(host, tiny, tmp_path):
    client, broken = host.ready(), linked_copy(tiny, tmp_path)
    edit_json(broken / "config.json", num_hidden_layers=3)
    shards, sockets = host.living_shards(), set(Path(host.scratch.name).iterdir())
    with client.stream("Hi", ENDLESS).wait_for_tokens(1) as stream:
        report = launch(client, broken, "broken", replica=2).json(503)["detail"]
        assert stream.error is None
    assert report.startswith("rank 0 on cpu failed while loading")
    assert "likely cause:" in report
    assert "org/absent" in client.post("/v1/models", {"model_name": "org/absent"}, ADMIN).json(503)["detail"]
    assert (states(client), host.living_shards()) == ({"own": "ready"}, shards)
    assert set(Path(host.scratch.name).iterdir()) == sockets

    assert launch(client, broken, "broken", "?wait_ready=false").json() == {"model_uid": "broken"}
    wait_until(lambda: client.get("/v1/models/broken/progress").json()["stage"] == "failed", "the failure")
    assert "model.layers.2" in client.get("/v1/models/broken").text
    assert "failed while loading" in client.get("/v1/models/broken").json(503)["detail"]
    assert read_reply(delete(client, "broken")).json() is None


def test_stopping_drains_first(host, tiny):
    client = host.ready()
    launch(client, tiny, "org/second", request_limits=1).json()
    assert client.get("/v1/models/org/second").json()["max_model_len"] == 8192, "the first model's settings are its own"
    stream = client.stream("Hi", 500, model="org/second").wait_for_tokens(1)
    shard = host.event("started a shard", model="org/second")["pid"]
    os.kill(shard, signal.SIGSTOP)
    assert client.post("/v1/completions", completion("Hi", 1, model="org/second")).status == 429
    stopping = delete(client, "org/second")
    wait_until(lambda: states(client)["org/second"] == "stopping", "the drain")
    assert client.post("/v1/completions", completion("Hi", 1, model="org/second")).status == 503
    os.kill(shard, signal.SIGCONT)
    assert (len(stream.result().ids), read_reply(stopping).json()) == (500, None)
    assert client.post("/v1/completions", completion("Hi", 1, model="org/second")).status == 404
    assert shard not in host.living_shards()


def test_a_launch_can_be_cancelled(host, unhurried):
    client = host.ready()
    waiting = client.send("/v1/models", {"model_name": "slow", "model_path": str(unhurried)}, ADMIN)
    shard = host.event("started a shard", model="slow")["pid"]
    os.kill(shard, signal.SIGSTOP)
    assert "starting" in client.get("/v1/models/slow").json(503)["detail"]
    assert [read_reply(call).status for call in (delete(client, "slow"), waiting)] == [200, 499]
    assert states(client) == {"own": "ready"}
    wait_until(lambda: shard not in host.living_shards(), "the shard to go")


def test_the_command_line_launches_lists_and_stops(host, tiny):
    def models(*words):
        return run("models", *words, "--url", host.ready().url, env={"SHARDFLEET_ADMIN_KEY": "admin-secret"})

    assert models("launch", tiny, "--model-uid", "cli", "--set", "max-total-tokens=64").stdout == "cli\n"
    assert host.ready().get("/v1/models/cli").json()["max_model_len"] == 64
    assert [line.split()[:3] for line in models("list").stdout.splitlines()[1:]] == [
        ["own", "ready", "1/1"],
        ["cli", "ready", "1/1"],
    ]
    assert "the nearest is `threads`" in models("launch", tiny, "--set", "thread=1").stderr
    assert [models("stop", "cli").returncode for _ in range(2)] == [0, 1]


def test_a_model_that_fails_for_good_answers_503_with_its_cause(host, tiny, tmp_path):
    client, doomed = host.ready(), linked_copy(tiny, tmp_path)
    launch(client, doomed, "doomed").json()
    replace(doomed / "model.safetensors", "")
    os.kill(host.event("started a shard", model="doomed")["pid"], signal.SIGKILL)
    wait_until(lambda: states(client)["doomed"] == "failed", "the crash loop")
    refusal = client.post("/v1/completions", completion("Hi", 1, model="doomed")).json(503)
    assert "failed while" in refusal["error"]["message"]
    assert (client.health(), len(client.complete("Hi", 2).ids)) == (200, 2)
    assert read_reply(delete(client, "doomed")).status == 200


def test_a_file_lists_several_models(services, tiny, tmp_path):
    config, table = tmp_path / "models.toml", f'[[models]]\nmodel_id = "{tiny}"\n'
    config.write_text(f'{table}served_model_name = "b"\nmax_total_tokens = 64\n{table}served_model_name = "a"')
    client = services.start("serve", config, "--port", 0, "--max-total-tokens", 128).listening()
    wait_until(lambda: states(client) == {"b": "ready", "a": "ready"}, "both models")
    listed = client.get("/v1/models").json()["data"]
    assert [(model["id"], model["max_model_len"]) for model in listed] == [("b", 64), ("a", 128)]
    assert client.post("/v1/completions", completion("Hi", 1)).json()["model"] == "b"
    for text, words in [(table * 2, "two models are named"), (table + "replica = 2", "`replicas`")]:
        config.write_text(text)
        assert words in services.start("serve", "--config", config, "--port", 0).refusal()


def test_launched_models_come_back_after_a_restart(services, tiny, tmp_path):
    def start():
        return services.start("serve", "--port", 0, *ADMIN_FLAG, "--state-dir", tmp_path / "state")

    first, moved = start(), linked_copy(tiny, tmp_path / "moved")
    client = first.listening()
    for path, uid in [(moved, "moved"), (tiny, "kept"), (tiny, "stopped")]:
        launch(client, path, uid, max_total_tokens=64).json()
    read_reply(delete(client, "stopped")).json()
    assert "another server is using it" in start().refusal()
    first.kill()
    moved.rename(tmp_path / "elsewhere")

    second = start()
    client = second.ready()
    assert states(client) == {"kept": "ready", "moved": "failed"}
    assert client.get("/v1/models/kept").json()["max_model_len"] == 64
    second.kill()
    file = tmp_path / "state" / "models.json"
    assert [model["name"] for model in json.loads(file.read_text())["models"]] == ["moved", "kept"]
    file.write_text('{"version": 2}')
    assert "this release reads 1" in start().refusal()
