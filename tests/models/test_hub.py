"""Downloads and the shared cache, against a mock hub on loopback."""

import dataclasses
import os
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download

from reference.models import SMOL_135M
from reference.random_llama import CHECKPOINTS, TINY
from support import wait_until
from support.hub import COMMIT, MODEL_ID, Hub


@pytest.fixture
def hub(tmp_path):
    # Large enough that half of the weights is more than any write buffer.
    with Hub(dataclasses.replace(TINY, vocab=40_000).write(tmp_path / "published")) as running:
        yield running


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def sample(process):
    return process.ready().complete("Hello", 4, logprobs=1)


def test_eight_servers_share_one_download(services, tmp_path, cache):
    published = CHECKPOINTS["indexed-linear-rope"].write(tmp_path / "published")
    (published / "pytorch_model.bin").write_bytes(b"never needed")
    with Hub(published) as hub:
        hub.flowing.clear()
        servers = [services.serve(MODEL_ID, "--threads", 1, env=hub.environment(cache)) for _ in range(8)]
        wait_until(lambda: any(name.endswith(".safetensors") for name in hub.downloads()), "a download")
        for server in servers:
            server.listening()
        hub.flowing.set()
        replies = [sample(server) for server in servers]
    assert hub.downloads() == dict.fromkeys(hub.files.keys() - {"pytorch_model.bin"}, 1)
    assert replies == [sample(services.serve(published))] * 8


def test_a_survivor_resumes_the_download_of_a_killed_server(services, hub, cache, tmp_path):
    hub.flowing.clear()
    first = services.serve(MODEL_ID, env=hub.environment(cache))
    partial = f"**/blobs/{hub.etag('model.safetensors')}*"
    wait_until(lambda: any(path.stat().st_size for path in cache.glob(partial)), "part of the weights on disk")
    second = services.serve(MODEL_ID, env=hub.environment(cache))
    second.listening()
    assert not list(cache.glob("**/snapshots/*/model.safetensors"))
    first.kill()
    hub.flowing.set()
    assert sample(second) == sample(services.serve(tmp_path / "published"))
    starts = [each.first_byte for each in hub.requests if (each.method, each.file) == ("GET", "model.safetensors")]
    assert len(starts) == 2
    assert starts[0] == 0 < starts[1]


def test_the_cache_has_the_standard_layout_under_hf_home(services, hub, tmp_path):
    env = hub.environment(tmp_path) | {"HF_HUB_CACHE": None, "HF_HOME": str(tmp_path / "home")}
    info = services.serve(MODEL_ID, env=env).ready().get("/info").json()
    assert (info["model_id"], info["model_sha"]) == (MODEL_ID, COMMIT)
    for name, content in hub.files.items():
        path = Path(hf_hub_download(MODEL_ID, name, cache_dir=tmp_path / "home" / "hub", local_files_only=True))
        assert (path.parent.name, path.resolve().name, path.read_bytes()) == (COMMIT, hub.etag(name), content)


@pytest.mark.parametrize("status", [404, 503])
def test_a_cached_model_starts_when_the_hub_will_not_serve_it(services, hub, cache, status):
    expected = sample(services.serve(MODEL_ID, env=hub.environment(cache)))
    hub.outage = status
    process = services.serve(MODEL_ID, env=hub.environment(cache))
    assert sample(process) == expected
    assert any(event["level"] == "WARN" and "using the cache" in event["message"] for event in process.events)


def test_offline_mode_makes_no_request(services, hub, cache):
    offline = hub.environment(cache) | {"HF_HUB_OFFLINE": "1"}
    assert "HF_HUB_OFFLINE" in services.serve(MODEL_ID, env=offline).refusal()
    assert hub.requests == []
    expected = sample(services.serve(MODEL_ID, env=hub.environment(cache)))
    hub.requests.clear()
    assert sample(services.serve(MODEL_ID, env=offline)) == expected
    assert hub.requests == []


def test_a_gated_model_needs_its_token_which_stays_out_of_the_log(services, hub, cache):
    hub.token = "made-up-for-this-test"
    assert "HF_TOKEN" in services.serve(MODEL_ID, env=hub.environment(cache)).refusal()
    process = services.serve(MODEL_ID, "--log-level", "debug", env=hub.environment(cache) | {"HF_TOKEN": hub.token})
    process.ready()
    assert hub.token not in process.log


def test_unknown_models_and_revisions_are_named(services, hub, cache):
    assert "example/absent" in services.serve("example/absent", env=hub.environment(cache)).refusal()
    assert "v9" in services.serve(MODEL_ID, "--revision", "v9", env=hub.environment(cache)).refusal()


def test_the_real_model_starts_by_its_hub_id(services, smol):
    """The only test that may reach the real hub. It gets the caller's hub, proxy and certificate settings."""
    settings = {k: v for k, v in os.environ.items() if k.startswith(("HF_", "SSL_")) or k.upper().endswith("_PROXY")}
    env = {"HF_HUB_OFFLINE": None, **settings, "HF_HUB_CACHE": constants.HF_HUB_CACHE}
    reply = (
        services.serve(SMOL_135M.hub_id, env=env).ready().chat("What is the capital of France?", max_tokens=20).json()
    )
    assert reply["model"] == SMOL_135M.hub_id
    assert "Paris" in reply["choices"][0]["message"]["content"]
