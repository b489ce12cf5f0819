"""The Helm chart installs into a real API server, and what it puts there serves."""

import base64
import json
import signal
import socket
import ssl

import pytest
import yaml

from containers import DEPLOY, Network
from kubernetes import Pod, running_cluster
from support import wait_until
from support.authority import Authority
from support.client import completion
from support.hub import MODEL_ID, Hub
from support.redis import Redis

CHART = DEPLOY / "helm" / "shardfleet"
ROUTERS, REDIS = ("Deployment", "shardfleet-router"), ("Deployment", "shardfleet-redis")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with running_cluster(tmp_path_factory.mktemp("cluster")) as running:
        yield running


@pytest.fixture
def namespace(cluster):
    return cluster.new_namespace()


@pytest.fixture
def network(tmp_path):
    with Network(tmp_path) as started:
        yield started


@pytest.fixture
def hub(unhurried):
    with Hub(unhurried) as running:
        yield running


def from_hub(hub):
    return {"models": [{"id": MODEL_ID}], "env": {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}}


def install(cluster, namespace, *files, values=None, release="shardfleet"):
    """Also has the API server admit a pod of each workload, as its controller would."""
    flags = [f"--values={CHART / file}" for file in files]
    cluster.run(
        "helm", "upgrade", "--install", release, CHART, "-n", namespace, *flags, "--values=-", stdin=values or {}
    )
    objects, pods = cluster.objects(namespace), []
    for (kind, name), workload in objects.items():
        if kind in ("Deployment", "StatefulSet"):
            template = json.loads(json.dumps(workload["spec"]["template"]))
            for claim in workload["spec"].get("volumeClaimTemplates", []):
                volume = {"name": claim["metadata"]["name"], "persistentVolumeClaim": {"claimName": "made"}}
                template["spec"]["volumes"].append(volume)
            template["metadata"] |= {"name": f"{name}-0", "namespace": namespace}
            template["metadata"]["labels"]["controller-revision-hash"] = f"{name}-0123456789"
            pods.append({"apiVersion": "v1", "kind": "Pod", **template})
    cluster.create(*pods, flags=("--dry-run=server",))
    return objects


def of_kind(objects, wanted):
    return [item for (kind, _), item in objects.items() if kind == wanted]


def pod_spec(workload):
    return workload["spec"]["template"]["spec"]


def selected(objects, labels):
    workloads = of_kind(objects, "Deployment") + of_kind(objects, "StatefulSet")
    matching = (each for each in workloads if labels.items() <= each["spec"]["template"]["metadata"]["labels"].items())
    return [each["metadata"]["name"] for each in matching]


def test_the_default_values_install_and_an_upgrade_changes_nothing(cluster, namespace):
    objects = install(cluster, namespace)
    (group,) = of_kind(objects, "StatefulSet")
    assert selected(objects, objects["Service", "shardfleet"]["spec"]["selector"]) == ["shardfleet-router"]
    assert selected(objects, objects["Service", "shardfleet-redis"]["spec"]["selector"]) == ["shardfleet-redis"]
    for budget in (budgets := of_kind(objects, "PodDisruptionBudget")):
        assert selected(objects, budget["spec"]["selector"]["matchLabels"]) == [budget["metadata"]["name"]]
    assert len(budgets) == 2
    assert len(selected(objects, objects["NetworkPolicy", "shardfleet"]["spec"]["podSelector"]["matchLabels"])) == 3
    for spec in map(pod_spec, (group, objects[ROUTERS])):
        assert "--graceful-termination-timeout=90" in spec["containers"][0]["args"]
        assert spec["terminationGracePeriodSeconds"] > 95
        assert spec["enableServiceLinks"] is False
    probe = pod_spec(group)["containers"][0]["startupProbe"]
    assert probe["periodSeconds"] * probe["failureThreshold"] == 3600

    upgraded = install(cluster, namespace)
    assert upgraded["Secret", "shardfleet"]["data"] == objects["Secret", "shardfleet"]["data"]
    assert all(upgraded[key]["spec"] == item["spec"] for key, item in objects.items() if "spec" in item)


def test_the_rendered_fleet_chats_and_survives_the_loss_of_a_group(cluster, namespace, network, hub):
    values = from_hub(hub) | {"secrets": {"apiKeys": ["one", "two"]}}
    values["group"] = {"args": ["--threads", 1, "--payload-limit", 3_000_000]}
    objects = install(cluster, namespace, values=values)
    (group,) = of_kind(objects, "StatefulSet")
    Pod(network, "shardfleet-redis", objects[REDIS], objects)
    routers = [
        Pod(network, f"router-{n}", objects[ROUTERS], objects) for n in range(objects[ROUTERS]["spec"]["replicas"])
    ]
    wait_until(lambda: all(router.passes("livenessProbe") for router in routers), "the routers")
    assert not any(router.passes("readinessProbe") for router in routers)
    first = Pod(network, "group-0", group, objects)
    wait_until(lambda: first.passes("startupProbe"), "the first group")
    wait_until(lambda: all(router.passes("readinessProbe") for router in routers), "ready routers")

    key, chat = {"Authorization": "Bearer two"}, {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8}
    chat |= {"model": MODEL_ID, "temperature": 0, "ignore_eos": True}
    replies = [router.client().post("/v1/chat/completions", chat, key).json() for router in routers]
    assert replies[0]["choices"] == replies[1]["choices"]
    assert replies[0]["usage"]["completion_tokens"] == 8
    assert [pod.client().post("/v1/chat/completions", chat).status for pod in (routers[0], first)] == [401, 401]
    assert "\nshardfleet_queue_depth{" in first.client().get("/metrics").text, "the autoscaler reads this of each pod"

    # A rolling update must wait for a new group, however healthy the rest of the fleet is.
    hub.flowing.clear()
    second = Pod(network, "group-1", group, objects)
    wait_until(lambda: second.client().health() == 200, "the second group to find the first")
    assert not any(map(second.passes, ("startupProbe", "readinessProbe")))
    hub.flowing.set()
    wait_until(lambda: second.passes("startupProbe") and second.passes("livenessProbe"), "the second group")

    def states():
        (model,) = routers[0].client().get("/v1/fleet", key).json()["models"]
        return [replica["state"] for replica in model["replicas"]]

    wait_until(lambda: states() == ["ready", "ready"], "two replicas")
    first.process.popen.send_signal(signal.SIGTERM)
    while first.process.popen.poll() is None:
        routers[0].client().post("/v1/completions", completion("Hi", 20), key).json()
    assert first.process.exit_status() == 0
    assert routers[0].client().post("/v1/chat/completions", chat, key).json()["choices"] == replies[0]["choices"]


def test_the_gpu_values_install_and_their_command_asks_for_gpus(cluster, namespace, network):
    hidden = {"env": {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": 1}}
    objects = install(cluster, namespace, "values-gpu.yaml", values=hidden)
    (group,), (scaler,) = of_kind(objects, "StatefulSet"), of_kind(objects, "HorizontalPodAutoscaler")
    (container,) = pod_spec(group)["containers"]
    assert container["image"] == pod_spec(objects[ROUTERS])["containers"][0]["image"] + "-cuda"
    assert container["resources"]["limits"] == {"memory": "24Gi", "nvidia.com/gpu": "2"}
    assert "--num-shard=2" in container["args"]
    assert {"name": "shm", "mountPath": "/dev/shm"} in container["volumeMounts"]
    assert {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "1Gi"}} in pod_spec(group)["volumes"]
    assert scaler["spec"]["scaleTargetRef"]["name"] == group["metadata"]["name"]
    assert scaler["spec"]["metrics"][0]["pods"]["metric"]["name"] == "shardfleet_queue_depth"

    Pod(network, "shardfleet-redis", objects[REDIS], objects)
    log = Pod(network, "group-0", group, objects).process.refusal()
    assert "libcuda" in log or "GPU" in log


def test_a_fleet_on_an_external_redis_chats(cluster, namespace, network, hub):
    with Redis("--requirepass", "p@ss") as redis:
        data = {"cluster-token": "token\n", "redis-url": redis.url.replace("//", "//:p%40ss@")}
        metadata = {"name": "shardfleet-secrets", "namespace": namespace}
        cluster.create({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": data})
        objects = install(cluster, namespace, "values-external-redis.yaml", values=from_hub(hub))
        assert REDIS not in objects
        assert ("Secret", "shardfleet") not in objects
        Pod(network, "group-0", of_kind(objects, "StatefulSet")[0], objects)
        router = Pod(network, "router-0", objects[ROUTERS], objects)
        wait_until(lambda: router.passes("readinessProbe"), "the router")
        assert router.client().chat("Hi", max_tokens=4, ignore_eos=True).json()["usage"]["completion_tokens"] == 4


def assert_chats_over_tls(network, objects):
    Pod(network, "shardfleet-redis", objects[REDIS], objects)
    group = Pod(network, "group-0", of_kind(objects, "StatefulSet")[0], objects)
    router = Pod(network, "router-0", objects[ROUTERS], objects)
    for pod in (group, router):
        wait_until(lambda pod=pod: pod.passes("readinessProbe") and pod.passes("livenessProbe"), "the probes")
        with pytest.raises(ssl.SSLCertVerificationError), socket.create_connection((pod.ip, 3100)) as plain:
            ssl.create_default_context().wrap_socket(plain, server_hostname=pod.ip)
    assert router.client().chat("Hi", max_tokens=4, ignore_eos=True).json()["usage"]["completion_tokens"] == 4


def test_a_fleet_with_its_own_certificate_and_bundle_of_cas_chats(cluster, namespace, network, hub, tmp_path):
    files = Authority(tmp_path).issue()
    metadata, bundle = {"name": "mine", "namespace": namespace}, Authority(tmp_path).root + files.pop("ca.crt")
    cluster.create(
        {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "type": "kubernetes.io/tls", "stringData": files},
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"ca.crt": bundle}},
    )
    tls = {"enabled": True, "existingSecret": "mine", "caConfigMap": "mine"}
    assert_chats_over_tls(network, install(cluster, namespace, values=from_hub(hub) | {"clusterTls": tls}))


def render(cluster, values):
    rendered = cluster.run("helm", "template", "shardfleet", CHART, "--values=-", stdin=values)
    return {(item["kind"], item["metadata"]["name"]): item for item in yaml.safe_load_all(rendered) if item}


def test_a_fleet_chats_with_the_certificate_that_it_asks_of_cert_manager(cluster, network, hub, tmp_path):
    objects = render(cluster, from_hub(hub) | {"clusterTls": {"enabled": True}})

    def issuer_of(certificate):
        return objects[certificate["issuerRef"]["kind"], certificate["issuerRef"]["name"]]["spec"]

    root, own = (each["spec"] for each in of_kind(objects, "Certificate"))
    assert (root["isCA"], issuer_of(root)) == (True, {"selfSigned": {}})
    assert issuer_of(own) == {"ca": {"secretName": root["secretName"]}}
    usages = ",".join(usage.replace(" auth", "Auth") for usage in own["usages"] if usage.endswith(" auth"))
    (name,) = own["dnsNames"]
    data = {key: base64.b64encode(text.encode()) for key, text in Authority(tmp_path).issue(name, usages).items()}
    assert f"--cluster-peer-name={name}" in pod_spec(objects[ROUTERS])["containers"][0]["args"]
    assert_chats_over_tls(network, objects | {("Secret", own["secretName"]): {"data": data}})


def test_an_issuer_of_ones_own_replaces_the_charts_ca(cluster):
    issuer = {"kind": "ClusterIssuer", "name": "company"}
    tls = {"enabled": True, "peerName": "llm.test", "certManager": {"issuerRef": issuer, "duration": "24h"}}
    objects = render(cluster, {"clusterTls": tls})
    (spec,) = (each["spec"] for each in of_kind(objects, "Certificate") + of_kind(objects, "Issuer"))
    assert (spec["issuerRef"], spec["dnsNames"], spec["duration"]) == (issuer, ["llm.test"], "24h")
    # `helm upgrade --reuse-values` from a release that had no such values
    assert "cluster-tls" not in str(render(cluster, {"clusterTls": None}))


def test_models_override_the_group_and_any_names_fit(cluster, namespace):
    odd = 'Org/A "very" long_name: $(POD_IP) ' + "x" * 60
    models = [
        {"id": "a/b", "name": odd},
        {"id": "a/b", "name": "router", "gpus": 0, "replicas": 0, "cache": {"persistent": False}},
        {"id": "a/b", "name": "猫", "cache": {"existingClaim": "shared"}},
    ]
    values = {"models": models, "group": {"gpus": 1}, "redis": {"bundled": False, "url": "rediss://redis.test:1"}}
    objects = install(cluster, namespace, values=values, release="a.long-name-" + "y" * 40)
    groups = {
        pod_spec(each)["containers"][0]["args"][2].split("=")[1]: each for each in of_kind(objects, "StatefulSet")
    }
    assert groups.keys() == {odd.replace("$", "$$"), "router", "猫"}
    assert [name for name, each in groups.items() if "volumeClaimTemplates" in each["spec"]] == [odd.replace("$", "$$")]
    assert groups["router"]["spec"]["replicas"] == 0
    assert "--device=cpu" in pod_spec(groups["router"])["containers"][0]["args"]
    assert "--device=cuda" in pod_spec(groups["猫"])["containers"][0]["args"]
    (secret,) = (each for each in of_kind(objects, "Secret") if each["type"] == "Opaque")
    assert base64.b64decode(secret["data"]["redis-url"]) == b"rediss://redis.test:1"


def test_monitoring_objects_hold_the_shipped_files(cluster):
    values = {
        "monitoring": {"podMonitor": True, "alerts": True, "dashboard": True, "labels": {"release": "stack"}},
        "group": {"autoscaling": {"enabled": True, "kedaPrometheusUrl": "http://prometheus:9090"}},
    }
    rendered = cluster.run("helm", "template", "shardfleet", CHART, "--values=-", stdin=values)
    objects = {item["kind"]: item for item in yaml.safe_load_all(rendered) if item}
    assert objects["PrometheusRule"]["spec"] == yaml.safe_load((DEPLOY / "monitoring" / "alerts.yml").read_text())
    dashboard = (DEPLOY / "monitoring" / "grafana-dashboard.json").read_text()
    assert objects["ConfigMap"]["data"] == {"shardfleet.json": dashboard}
    assert objects["PodMonitor"]["metadata"]["labels"]["release"] == "stack"
    assert "HorizontalPodAutoscaler" not in objects
    assert objects["ScaledObject"]["spec"]["scaleTargetRef"]["name"] == objects["StatefulSet"]["metadata"]["name"]
    assert "replicas" not in objects["StatefulSet"]["spec"], "each upgrade would undo the autoscaler's choice"


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"group": {"gpu": 1}}, "gpu"),
        ({"group": {"gpus": None}}, "gpus"),
        (
            {"group": {"autoscaling": {"enabled": True, "minReplicas": 5, "maxReplicas": 2}}},
            "minReplicas (5) is above autoscaling.maxReplicas (2)",
        ),
        ({"models": [{"name": "a"}]}, "id"),
        ({"models": [{"id": "a/b"}, {"id": "a/b"}]}, "two models"),
        ({"models": [{"id": "/data/model"}]}, "existingClaim"),
        ({"redis": {"bundled": False}}, "redis.url"),
        ({"redis": {"url": "redis://redis.test:1"}}, "redis.bundled"),
        ({"secrets": {"existingSecret": "mine", "apiKeys": ["key"]}}, "existingSecret"),
        ({"secrets": {"redisPassword": "p@ss"}}, "redisPassword"),
        ({"clusterTls": {"existingSecret": "mine"}}, "clusterTls.enabled"),
        ({"clusterTls": {"enabled": True, "existingSecret": "a", "certManager": {"issuerRef": {"name": "b"}}}}, "both"),
        ({"clusterTls": {"enabled": True, "certManager": {"issuerRef": {"kind": "Issuer"}}}}, "issuer's name"),
        ({"clusterTls": {"enabled": True, "peerName": "$(POD_IP)"}}, "peerName"),
    ],
)
def test_values_that_cannot_be_honoured_are_refused(cluster, values, named):
    result = cluster.attempt("helm", "template", CHART, "--values=-", stdin=values)
    assert result.returncode == 1
    assert named in result.stderr.split("Error:")[1]
