"""FLUX.1 on the CPU against diffusers: each part and the whole image, on random weights and on a real T5."""

import dataclasses
import functools
import json
import shutil

import pytest

from gpu_check.flux import SMALL, Flux
from reference import load
from reference.images import CASES, names_digest
from reference.models import edit_json
from support.hub import MODEL_ID, Hub
from support.images import QUICK, ROUTE, check_recorded, draw, errors, tracing
from support.process import run

# Even in float32, keys and values have 16 bits.
EXACT = 3e-4


@pytest.fixture(scope="module")
def pipelines(tmp_path_factory):
    return functools.cache(lambda name: CASES[name].write(tmp_path_factory.mktemp("flux")))


@pytest.fixture
def serve(services, pipelines, tmp_path):
    return lambda name, *flags: services.serve(pipelines(name), *flags, env=tracing(tmp_path)).ready()


@pytest.mark.parametrize(
    ("name", "shards"),
    [
        *((name, shards) for name in ("schnell", "dev") for shards in (1, 2, 3)),
        ("wide-vae", 1),
        ("flan-t5", 1),
        ("flan-t5", 3),
    ],
)
def test_each_part_agrees_with_diffusers(serve, tmp_path, name, shards):
    """The real T5 has more layers, and larger scores."""
    check_recorded(
        serve(name, "--dtype", "float32", "--num-shard", shards), name, tmp_path, 1e-3 if name == "flan-t5" else EXACT
    )


@pytest.mark.parametrize(
    ("flags", "tolerance"),
    [
        ((), 0.001),
        (("--dtype", "float16", "--num-shard", 2), 0.001),
        (("--quantize", "int8", "--num-shard", 3), 0.03),
        (("--quantize", "fp8"), 0.08),
        (("--quantize", "int4", "--num-shard", 2), 0.2),
    ],
    ids=str,
)
def test_fewer_bits_stay_close(serve, tmp_path, flags, tolerance):
    check_recorded(serve("dev", *flags), "dev", tmp_path, tolerance)


def test_t5_is_rounded_apart_from_the_transformer(serve, tmp_path):
    found = errors(
        serve("dev", "--dtype", "float32", "--quantize", "int4", "--quantize-text-encoder", "none"), "dev", tmp_path
    )
    assert found["t5"] < EXACT < 0.01 < found["latent-3"]
    found = errors(serve("dev", "--dtype", "float32", "--quantize-text-encoder", "int8"), "dev", tmp_path)
    assert found["clip"] < EXACT < found["t5"] < 0.05


def test_float16_survives_streams_beyond_its_range(serve, tmp_path):
    assert min(load("images")["cases"]["overflowing"]["peaks"].values()) > 65504
    check_recorded(serve("overflowing", "--dtype", "float16"), "overflowing", tmp_path, 0.001)


def test_values_that_are_not_finite_keep_the_server_from_being_ready(services, tmp_path):
    broken = dataclasses.replace(SMALL, gains=(("x_embedder.weight", 1e38), ("net.2.weight", 1e38)))
    assert "not finite" in services.serve(broken.write(tmp_path)).refusal()


@pytest.mark.parametrize("name", ["schnell", "dev"])
def test_the_tensors_are_those_of_the_libraries_at_the_published_sizes(name):
    tensors = Flux(name, is_dev=name == "dev", clip_prefix="").tensors()
    assert {part: names_digest(each) for part, each in tensors.items()} == load("images")["published"][name]


def test_a_hub_id_downloads_the_parts_and_not_the_single_file_copies(services, pipelines, tmp_path):
    folder = shutil.copytree(pipelines("schnell"), tmp_path / "repository")
    weights, part = (
        folder / "transformer" / "diffusion_pytorch_model.safetensors",
        "diffusion_pytorch_model-00001-of-00001.safetensors",
    )
    index = {"metadata": {}, "weight_map": dict.fromkeys(SMALL.transformer_tensors(), part)}
    weights.rename(weights.with_name(part))
    weights.with_suffix(".safetensors.index.json").write_text(json.dumps(index))
    copies = {"flux1-schnell.safetensors", "ae.safetensors", "vae/diffusion_pytorch_model.fp16.safetensors"}
    for name in copies:
        (folder / name).write_bytes(b"a copy")
    with Hub(folder) as hub:
        client = services.serve(MODEL_ID, env=hub.environment(tmp_path / "cache")).ready()
        assert set(hub.downloads()) == set(hub.files) - copies
    expected = draw(services.serve(pipelines("schnell")).ready())
    assert draw(client) == expected
    offline = services.serve(MODEL_ID, env={"HF_HUB_CACHE": str(tmp_path / "cache")}).ready()
    assert offline.post(ROUTE, QUICK | {"model": MODEL_ID}).json()["data"][0]["b64_json"] == expected[0]


@pytest.mark.parametrize(
    ("file", "changes", "words"),
    [
        ("model_index.json", {"_class_name": "StableDiffusionXLPipeline"}, "only FluxPipeline"),
        ("transformer/config.json", {"in_channels": 384}, "in_channels 384"),
        ("transformer/config.json", {"quantization_config": {"quant_method": "bitsandbytes"}}, "with --quantize"),
        ("transformer/config.json", {"guidance_embeds": True}, "guidance_embedder"),
        ("scheduler/scheduler_config.json", {"use_karras_sigmas": True}, "use_karras_sigmas"),
        ("tokenizer/vocab.json", None, "tokenizer"),
        ("vae/diffusion_pytorch_model.safetensors", None, "vae"),
    ],
    ids=str,
)
def test_a_pipeline_that_cannot_run_is_refused_by_name(services, pipelines, tmp_path, file, changes, words):
    folder = shutil.copytree(pipelines("schnell"), tmp_path / "copy")
    edit_json(folder / file, **changes) if changes else (folder / file).unlink()
    assert words in services.serve(folder).refusal()


def test_doctor_passes_a_pipeline_and_a_part_or_a_file_of_it_is_explained(services, pipelines):
    folder = pipelines("schnell")
    assert run("doctor", folder, "--device", "cpu", "--port", 0).returncode == 0
    for part in ("transformer", "text_encoder_2", "vae/diffusion_pytorch_model.safetensors"):
        assert "model_index.json" in services.serve(folder / part).refusal()
    assert "--tokenizer are not supported" in services.serve(folder, "--tokenizer", folder / "tokenizer_2").refusal()
