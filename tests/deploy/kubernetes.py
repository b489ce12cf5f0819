"""A real API server over a real etcd, on loopback. It has no nodes, so `Pod` runs what it holds."""

import base64
import contextlib
import json
import os
import re
import secrets
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from containers import Network, listens, program
from support import PATIENCE, free_ports, wait_until
from support.client import Client

KINDS = "deployments,statefulsets,services,secrets,configmaps,poddisruptionbudgets,networkpolicies,hpa"


class Cluster:
    def __init__(self, folder: Path) -> None:
        self.environment = {"PATH": os.environ["PATH"], "HOME": str(folder), "KUBECONFIG": str(folder / "kubeconfig")}

    def attempt(self, *line: object, stdin: object = None) -> subprocess.CompletedProcess[str]:
        words, text = [str(word) for word in line], json.dumps(stdin)
        return subprocess.run(words, env=self.environment, input=text, capture_output=True, text=True, timeout=PATIENCE)

    def run(self, *line: object, stdin: object = None) -> str:
        result = self.attempt(*line, stdin=stdin)
        assert result.returncode == 0, result.stdout + result.stderr
        assert "Warning:" not in result.stderr, result.stderr
        return result.stdout

    def create(self, *objects: object, flags: tuple[str, ...] = ()) -> None:
        self.run("kubectl", "create", "-f", "-", *flags, stdin={"apiVersion": "v1", "kind": "List", "items": objects})

    def new_namespace(self) -> str:
        """It enforces the strictest Pod Security Standard."""
        name = f"test-{secrets.token_hex(4)}"
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.create(
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}},
            {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default", "namespace": name}},
        )
        return name

    def objects(self, namespace: str, kinds: str = KINDS) -> dict[tuple[str, str], Any]:
        """By kind and name."""
        items = json.loads(self.run("kubectl", "get", kinds, "-n", namespace, "-o", "json"))["items"]
        return {(item["kind"], item["metadata"]["name"]): item for item in items}


@contextlib.contextmanager
def running_cluster(folder: Path) -> Iterator[Cluster]:
    cluster, token, key = Cluster(folder), secrets.token_hex(), folder / "accounts.key"
    clients, peers, port = free_ports(3)
    store, peer = f"http://127.0.0.1:{clients}", f"http://127.0.0.1:{peers}"
    cluster.run("openssl", "ecparam", "-name", "prime256v1", "-genkey", "-noout", "-out", key)
    (folder / "tokens").write_text(f"{token},admin,1,system:masters\n")
    server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(folder / "apiserver.crt")}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").write_text(json.dumps(config))
    etcd = [
        "etcd",
        f"--listen-client-urls={store}",
        f"--advertise-client-urls={store}",
        f"--listen-peer-urls={peer}",
        f"--initial-advertise-peer-urls={peer}",
        f"--initial-cluster=default={peer}",
    ]
    apiserver = [
        "kube-apiserver",
        f"--etcd-servers={store}",
        f"--secure-port={port}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        "--service-cluster-ip-range=10.0.0.0/24",
        f"--cert-dir={folder}",
        f"--token-auth-file={folder / 'tokens'}",
        "--service-account-issuer=test",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
    ]
    with program(etcd, folder / "etcd.log"), program(apiserver, folder / "apiserver.log") as process:
        wait_until(lambda: process.poll() is not None or listens("127.0.0.1", port), "the API server")
        wait_until(lambda: cluster.attempt("kubectl", "get", "--raw", "/readyz").returncode == 0, "its readiness")
        yield cluster


def _project(source: Any, objects: dict[tuple[str, str], Any], folder: Path) -> None:
    """Writes the files that a projected volume takes from a Secret or a ConfigMap."""
    ((kind, reference),) = source.items()
    data = objects[{"secret": "Secret", "configMap": "ConfigMap"}[kind], reference["name"]]["data"]
    for item in reference["items"]:
        text = data[item["key"]]
        (folder / item["path"]).write_bytes(base64.b64decode(text) if kind == "secret" else text.encode())


class Pod:
    """Runs a workload's container as a kubelet would: with its secrets, its address, and $(NAME) expanded."""

    def __init__(self, network: Network, name: str, workload: Any, objects: dict[tuple[str, str], Any]) -> None:
        (self.container,) = workload["spec"]["template"]["spec"]["containers"]
        self.ip = network.add(name)
        self.env = {"HOSTNAME": name}
        for variable in self.container["env"]:
            source = variable.get("valueFrom", {})
            if reference := source.get("secretKeyRef"):
                data = objects["Secret", reference["name"]]["data"]
                if reference["key"] in data or not reference.get("optional"):
                    self.env[variable["name"]] = base64.b64decode(data[reference["key"]]).decode()
            elif source:
                assert source["fieldRef"]["fieldPath"] == "status.podIP"
                self.env[variable["name"]] = self.ip
            else:
                self.env[variable["name"]] = self._expand(variable.get("value", ""))
        if "command" in self.container:
            network.run_program(name, [self._expand(word) for word in self.container["command"]])
            return
        mounts = {
            each["mountPath"]: network.volume(f"{name}-{each['name']}") for each in self.container["volumeMounts"]
        }
        for volume in workload["spec"]["template"]["spec"]["volumes"]:
            for source in volume.get("projected", {}).get("sources", []):
                _project(source, objects, network.volume(f"{name}-{volume['name']}"))
        args = [self._expand(word) for word in self.container["args"]]
        self.process = network.run_image(name, self.container["image"], args, self.env, mounts)

    def _expand(self, text: str) -> str:
        return re.sub(r"\$\$|\$\((\w+)\)", lambda found: self.env.get(found[1], found[0]) if found[1] else "$", text)

    def client(self, port_name: str = "http") -> Client:
        (port,) = (port["containerPort"] for port in self.container["ports"] if port["name"] == port_name)
        return Client(f"{self.ip}:{port}")

    def passes(self, probe: str) -> bool:
        request = self.container[probe]["httpGet"]
        try:
            return self.client(request["port"]).get(request["path"]).status == 200
        except ConnectionError:
            return False
