"""`shardfleet doctor` passes on a sound machine, and otherwise says what to change."""

import ctypes.util
import re
import socket

import pytest

from support import free_ports
from support.hub import MODEL_ID, Hub
from support.process import run


@pytest.fixture
def hub(tiny):
    with Hub(tiny) as running:
        yield running


def doctor(hub, cache, *flags):
    port = () if "--port" in flags else ("--port", *free_ports(1))
    result = run("doctor", "--model-id", MODEL_ID, *port, *flags, env=hub.environment(cache))
    return result.returncode, result.stdout + result.stderr


def test_every_check_is_reported(hub, tmp_path):
    status, output = doctor(hub, tmp_path, "--num-shard", 2)
    assert status == 0, output
    for topic in ("processor", "memory", "shared memory", "cache", "hub", "port"):
        assert re.search(f"^(ok|warn) +{topic}  ", output, re.M), output
    assert hub.requests
    assert "model.safetensors" not in hub.downloads()


def test_a_taken_port(hub, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        status, output = doctor(hub, tmp_path, "--port", port)
    assert status == 1
    assert str(port) in output
    assert "--port" in output


def test_a_cache_that_cannot_be_written(hub, tmp_path):
    (tmp_path / "file").touch()  # Permissions would not stop root.
    status, output = doctor(hub, tmp_path / "file" / "cache")
    assert status == 1
    assert str(tmp_path / "file") in output
    assert "HF_HOME" in output or "HF_HUB_CACHE" in output


def test_a_hub_that_is_down(hub, tmp_path):
    hub.outage = 503
    status, output = doctor(hub, tmp_path)
    assert status == 1, "the model is not cached, so it cannot be served"
    assert "503" in output
    assert "HF_ENDPOINT" in output


def test_a_folder_is_read_as_a_start_would_read_it(smol_copy):
    def outcome(*flags):
        result = run("doctor", smol_copy, "--port", *free_ports(1), *flags)
        return result.returncode, result.stdout

    assert outcome()[0] == 0
    status, output = outcome("--num-shard", 20)
    assert (status, "query heads" in output) == (1, True), output
    (smol_copy / "model.safetensors").unlink()
    status, output = outcome()
    assert (status, "safetensors" in output) == (1, True), output


def test_docker_is_checked_for_nvidias_toolkit(tiny, tmp_path):
    def line(device):
        result = run("doctor", tiny, "--device", device, "--port", *free_ports(1), env={"PATH": str(tmp_path)})
        return "".join(line for line in result.stdout.splitlines() if line.split()[1] == "docker")

    assert line("cuda") == ""
    (tmp_path / "docker").touch()
    assert line("cpu") == ""
    assert line("cuda").startswith("warn")
    assert "nvidia-ctk runtime configure" in line("cuda")
    (tmp_path / "nvidia-container-runtime-hook").touch()
    assert ("is installed" if ctypes.util.find_library("nvidia-ml") else "libnvidia-ml.so.1") in line("cuda")
