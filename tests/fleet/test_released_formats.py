"""What a release stored opens whole: its state folder, a models.toml, a bench report and its records in Redis."""

import json
import shutil
import socket

import pytest

from released import releases, stored
from support import PATIENCE, wait_until
from support.client import completion
from support.hub import MODEL_ID, Hub
from support.process import run
from support.redis import Redis

pytestmark = pytest.mark.parametrize("release", releases(), ids=lambda folder: folder.name)


@pytest.fixture(scope="module")
def hub(tiny, tmp_path_factory):
    with Hub(tiny) as running:
        yield running.environment(tmp_path_factory.mktemp("cache"))


def read(path):
    return json.loads(path.read_text())


def check_models(client, expected):
    assert stored.served_models(client, sum(len(model["replicas"]) for model in expected.values())) == expected
    for name in expected:
        assert len(client.complete("Hi", 2, model=name).ids) == 2


def test_a_models_toml(services, hub, release):
    client = services.start("serve", release / "models.toml", "--port", 0, env=hub).ready()
    check_models(client, read(release / "models.toml.served.json"))


def test_a_state_folder_comes_back_and_is_saved_again_with_nothing_lost(services, hub, release, tmp_path):
    state = shutil.copytree(release / "state", tmp_path / "state")
    client = services.start("serve", "--port", 0, "--admin-key", "key", "--state-dir", state, env=hub).ready()
    check_models(client, read(release / "state.served.json"))
    launch = {"model_name": MODEL_ID, "model_uid": "added", "n_gpu": None}
    client.post("/v1/models", launch, {"Authorization": "Bearer key"}).json()
    *kept, added = read(state / "models.json")["models"]
    assert (kept, added["name"]) == (read(release / "state" / "models.json")["models"], "added")


def leaves(value, path=""):
    if not isinstance(value, dict | list):
        return {path: value}
    children = value.items() if isinstance(value, dict) else enumerate(value)
    return {name: leaf for key, child in children for name, leaf in leaves(child, f"{path}/{key}").items()}


def test_a_bench_report(services, tiny, release):
    result = run("bench", "--url", services.serve(tiny).ready().url, *stored.BENCH, "--compare", release / "bench.json")
    assert result.returncode == 0, result.stderr
    written, opened = leaves(read(release / "bench.json")), leaves(json.loads(result.stdout)["servers"][1])
    for path, value in written.items():
        assert opened[path] == (pytest.approx(value, rel=1e-12) if isinstance(value, float) else value), path


def test_redis_records(services, hub, release):
    """The recorded processes are gone, so their addresses give way to those of a shard and of a silent socket."""
    text, prefix = (release / "redis.json").read_text(), "shardfleet:v1:"
    (old_shard,), (old_router,) = (json.loads(text)[prefix + kind] for kind in ("shards", "routers"))
    old_address = json.loads(json.loads(text)[f"{prefix}router:{old_router}"])["address"]
    shard = services.start("shard", MODEL_ID, "--device", "cpu", "--listen", "127.0.0.1:0", env=hub)
    address = shard.event("listening")["address"]
    silent = services.enter_context(socket.create_server(("127.0.0.1", 0)))
    records = json.loads(text.replace(old_shard, address).replace(old_address, "{}:{}".format(*silent.getsockname())))
    redis = services.enter_context(Redis())
    stored.load_records(redis, records)

    flags = ("--redis-url", redis.url, "--lease-timeout", 1.5, *stored.API_KEY, *stored.LIMITS)
    router = services.start("router", "--port", 0, *flags, env=hub)
    client = router.listening()

    def fleet():
        return client.get("/v1/fleet", stored.AUTHORIZED).json()

    wait_until(lambda: any(model["replicas"] for model in fleet()["models"]), "the recorded replica")
    state, record = fleet(), json.loads(records[f"{prefix}shard:{address}"])
    (model,) = state["models"]
    (replica,) = model["replicas"]
    assert (state["refused"], state["routers"][1]["id"]) == ([], old_router)
    assert (model["name"], model["revision"]) == (record["model"]["name"], record["model"]["revision"])
    # It calls the recorded router, and leaves that one's lease alone.
    silent.settimeout(PATIENCE)
    silent.accept()[0].close()
    assert (replica["id"], router.find("took a replica")) == (address, [])

    redis.command("DEL", f"{prefix}lease:{address}")
    router.ready()
    # A bucket fills with time, so the recorded one must look new. It has had one of its two requests.
    (quota,) = (key for key in records if key.startswith(f"{prefix}quota:"))
    redis.command("HSET", quota, "time", redis.command("TIME")[0])
    replies = [client.post("/v1/completions", completion("1", 1), stored.AUTHORIZED) for _ in range(2)]
    assert [reply.status for reply in replies] == [200, 429]


def test_todays_redis_records_hold_all_that_the_release_reads(services, hub, release):
    assert stored.layout(read(release / "redis.json")) - stored.layout(stored.redis_records(services, hub)) == set()
