"""What Compose renders runs as loopback processes, behind the shipped nginx configuration."""

import json
import os
import signal
import subprocess
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from containers import DEPLOY, Network, listens
from support import PATIENCE, wait_until
from support.client import ENDLESS, Client
from support.hub import MODEL_ID, Hub
from support.reflection import ReflectionClient

COMPOSE = DEPLOY / "compose"
SECRETS = {"CLUSTER_TOKEN": "token", "REDIS_PASSWORD": "password", "GRAFANA_PASSWORD": "password"}


def render(folder, variables, *files):
    (folder / "env").write_text("".join(f"{name}={value}\n" for name, value in variables.items()))
    flags = [f"--file={COMPOSE / file}" for file in ("compose.yaml", *files)]
    line = ["docker-compose", f"--env-file={folder / 'env'}", *flags, "config", "--format=json"]
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder)}
    return subprocess.run(line, env=environment, capture_output=True, text=True, timeout=PATIENCE)


def rendered_services(folder, variables, *files):
    result = render(folder, SECRETS | variables, *files)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)["services"]


def mount(network, name, service):
    """Copies the bound files into a folder that stands for the container's root."""
    mounts, root = {}, network.volume(f"{name}-root")
    for volume in service.get("volumes", []):
        if volume["type"] == "volume":
            mounts[volume["target"]] = network.volume(volume["source"])
        else:
            copy = mounts[volume["target"]] = root / volume["target"].lstrip("/")
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(network.localize(name, Path(volume["source"]).read_text()))
    return mounts


def start(network, name, service):
    mounts = mount(network, name, service)
    if name == "balancer":
        # What the image's own nginx.conf does, in a folder that anyone can write.
        root, kinds = network.volume(f"{name}-root"), ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        folders = "".join(f"{kind}_temp_path {kind};" for kind in kinds)
        http = f"http {{ access_log off; {folders} include etc/nginx/conf.d/*.conf; }}"
        (root / "nginx.conf").write_text(f"daemon off; master_process off; pid nginx.pid; events {{}} {http}")
        return network.run_program(name, ["nginx", "-p", str(root), "-c", "nginx.conf", "-e", "stderr"])
    if name == "prometheus":
        return network.run_program(name, ["prometheus", *service["command"]], mounts)
    if name == "redis":
        return network.run_program(name, service["command"])
    environment = {key: value for key, value in service["environment"].items() if value is not None}
    return network.run_image(name, service["image"], service["command"], environment, mounts)


@pytest.fixture(scope="module")
def fleet(unhurried, tmp_path_factory):
    folder = tmp_path_factory.mktemp("compose")
    with Hub(unhurried) as hub, Network(folder) as network:
        settings = {"MODEL_ID": MODEL_ID, "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "THREADS": 1}
        services = rendered_services(folder, settings)
        hosts = {name: network.add(name) for name in services}
        processes = {name: start(network, name, service) for name, service in services.items() if name != "grafana"}
        ports = {port["published"]: port["target"] for port in services["balancer"]["ports"]}
        http, routers = Client(f"{hosts['balancer']}:{ports['3000']}"), ("router-1", "router-2")
        for name in routers:
            router = Client(f"{hosts[name]}:3000")
            wait_until(lambda router=router: router.health() == 200, name)
            router.wait_for_replicas(2)
        wait_until(lambda: http.health() == 200, "nginx")
        grpc = f"{hosts['balancer']}:{ports['3001']}"
        yield SimpleNamespace(http=http, grpc=grpc, network=network, services=services, processes=processes)


def test_it_chats_through_the_balancer(fleet):
    reply = fleet.http.chat("Hi", model=MODEL_ID, max_tokens=8, ignore_eos=True).json()
    assert reply["usage"]["completion_tokens"] == 8
    assert "--payload-limit" in fleet.http.post("/v1/completions", {"prompt": "a" * 32_000_000}).text
    _, *check = fleet.services["router-1"]["healthcheck"]["test"]
    line = [fleet.network.localize("router-1", word) for word in check]
    subprocess.run(line, env={"PATH": os.environ["PATH"]}, check=True, timeout=PATIENCE)


def test_events_pass_the_balancer_as_they_are_made(fleet):
    def steps():
        """A router's figures for another's replica lag, so the higher of the two counts."""
        routers = (Client(f"{fleet.network.addresses[name]}:3000") for name in ("router-1", "router-2"))
        views = (sorted(router.replicas(), key=lambda replica: replica["id"]) for router in routers)
        return sum(max(first["steps"], second["steps"]) for first, second in zip(*views, strict=True))

    def signal_shards(number):
        for name in ("shard-1", "shard-2"):
            fleet.processes[name].popen.send_signal(number)

    steps_before = steps()
    with fleet.http.stream("Hi", ENDLESS) as stream:
        stream.wait_for_tokens(3)
        # With the shards frozen nothing more can come, so whatever nginx held back would never arrive.
        signal_shards(signal.SIGSTOP)
        try:
            wait_until(lambda: stream.count == steps() - steps_before, "every token made so far")
        finally:
            signal_shards(signal.SIGCONT)
        stream.wait_for_tokens(stream.count + 1)
    wait_until(lambda: not any(replica["running"] for replica in fleet.http.replicas()), "the cancellation")


def test_grpc_streams_pass_the_balancer(fleet):
    request = {"text": "Hi", "sampling": {"temperature": 0}, "stopping": {"max_tokens": 12, "ignore_eos": True}}
    with ReflectionClient(fleet.grpc) as rpc:
        ids = [token["id"] for piece in rpc.stream("GenerateStream", request) for token in piece["tokens"]]
        assert ids == fleet.http.complete("Hi", 12).ids
        endless = rpc.open("GenerateStream", request | {"stopping": {"max_tokens": ENDLESS, "ignore_eos": True}})
        next(endless)
        wait_until(lambda: any(replica["running"] for replica in fleet.http.replicas()), "it to be seen running")
        endless.cancel()
    wait_until(lambda: not any(replica["running"] for replica in fleet.http.replicas()), "the cancellation")


def test_prometheus_scrapes_both_routers_and_has_the_alerts(fleet):
    host = fleet.network.addresses["prometheus"]
    prometheus = Client(f"{host}:9090")
    wait_until(lambda: listens(host, 9090) and prometheus.get("/-/ready").status == 200, "Prometheus")

    def health():
        return [target["health"] for target in prometheus.get("/api/v1/targets").json()["data"]["activeTargets"]]

    wait_until(lambda: health() == ["up", "up"], "both targets")
    assert prometheus.get("/api/v1/rules").json()["data"]["groups"]


def test_grafana_is_given_the_dashboard_and_its_source(fleet):
    mounts = mount(fleet.network, "grafana", fleet.services["grafana"])
    files = {inside: path.read_text() for inside, path in mounts.items() if path.is_file()}
    (source,) = yaml.safe_load(files["/etc/grafana/provisioning/datasources/shardfleet.yml"])["datasources"]
    assert source["url"] == f"http://{fleet.network.addresses['prometheus']}:9090"
    (provider,) = yaml.safe_load(files["/etc/grafana/provisioning/dashboards/shardfleet.yml"])["providers"]
    home = fleet.services["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    assert Path(home).parent == Path(provider["options"]["path"])
    assert json.loads(files[home])["panels"]


def test_either_router_can_be_replaced_unnoticed(fleet):
    expected = fleet.http.complete("Hi", 8)
    for name in ("router-1", "router-2"):
        fleet.processes[name].popen.send_signal(signal.SIGTERM)
        while fleet.processes[name].popen.poll() is None:
            assert fleet.http.complete("Hi", 8) == expected
        assert fleet.http.complete("Hi", 8) == expected
        fleet.processes[name] = start(fleet.network, name, fleet.services[name])
        router = Client(f"{fleet.network.addresses[name]}:3000")
        wait_until(lambda router=router: router.health() == 200, name)


def test_the_gpu_file_gives_each_shard_its_own(tmp_path):
    services = rendered_services(tmp_path, {}, "compose.gpu.yaml")
    shards = [services["shard-1"], services["shard-2"]]
    assert [each["deploy"]["resources"]["reservations"]["devices"][0]["device_ids"] for each in shards] == [
        ["0"],
        ["1"],
    ]
    for shard in shards:
        assert (shard["build"]["target"], shard["environment"]["SHARDFLEET_DEVICE"]) == ("cuda", "cuda")
        assert Path(shard["build"]["context"], shard["build"]["dockerfile"]) == DEPLOY / "Dockerfile"
    assert {port["host_ip"] for each in services.values() for port in each.get("ports", [])} == {"127.0.0.1"}


def test_a_missing_secret_is_named(tmp_path):
    assert "set CLUSTER_TOKEN" in render(tmp_path, SECRETS | {"CLUSTER_TOKEN": ""}).stderr


def test_versions_follow_the_workspace(tmp_path):
    package = tomllib.loads((DEPLOY.parent / "Cargo.toml").read_text())["workspace"]["package"]
    assert (
        yaml.safe_load((DEPLOY / "helm" / "shardfleet" / "Chart.yaml").read_text())["appVersion"] == package["version"]
    )
    services = rendered_services(tmp_path, {}, "compose.gpu.yaml").values()
    images = {each["image"] for each in services if "build" in each}
    assert images == {f"shardfleet:{package['version']}{suffix}" for suffix in ("", "-cuda")}
    assert f"FROM docker.io/library/rust:{package['rust-version']}-" in (DEPLOY / "Dockerfile").read_text()
