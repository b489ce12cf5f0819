"""Checkpoints as people really have them."""

import json
import os
import shlex
import shutil

import numpy as np
import pytest

import reference
from reference import families
from reference.models import edit_json, linked_copy, replace
from support import free_ports
from support.accuracy import check_recorded
from support.hub import COMMIT, MODEL_ID, Hub
from support.process import run

NAME = "llama-3"
EMBEDDING, OUTPUT_LAYER = "model.embed_tokens.weight", "lm_head.weight"


@pytest.fixture
def model(tmp_path):
    return families.write(NAME, tmp_path / "model")


def check(process, name=NAME):
    check_recorded(process.ready(), name, families.recorded(name), 0.003, 0.02)
    return process.ready()


def test_files_from_windows_in_a_linked_folder_with_spaces_and_a_trailing_slash(services, tmp_path):
    folder = families.write(NAME, tmp_path / "my models" / "llama (new) é")
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, 7]}')
    for path in folder.glob("*.json"):
        replace(path, "\ufeff" + json.dumps(json.loads(path.read_text()), indent=2).replace("\n", "\r\n"))
    (tmp_path / "a link").symlink_to(folder)
    client = check(services.serve(f"{tmp_path}/a link/", "--num-shard", 2))
    assert client.chat("Hi", max_tokens=9, logit_bias={"7": 100}).json()["choices"][0]["finish_reason"] == "stop"


@pytest.mark.parametrize("keys", [("dtype",), ("torch_dtype",), ("dtype", "torch_dtype"), ()], ids=str)
def test_the_precision_may_have_either_key_both_or_neither(services, model, keys):
    edit_json(model / "config.json", drop=("dtype",), **dict.fromkeys(keys, "float16"))
    process = services.serve(model)
    check(process)
    assert "float16 weights" in process.log.replace("bfloat16", "")


def test_the_config_decides_which_tensors_are_read(services, tmp_path):
    stray = {OUTPUT_LAYER: np.ones((3, 3), np.float16), "model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(4)}
    folder = families.write(NAME, tmp_path, values=families.tensors(NAME) | stray)
    (folder / "consolidated.safetensors").write_bytes(b"never opened")
    process = services.serve(folder, "--num-shard", 2)
    check(process)
    (skipped,) = [event for event in process.events if "skipped tensors" in event["message"]]
    assert skipped["count"] == 2
    assert all(name in skipped["message"] for name in stray)


@pytest.mark.parametrize(
    ("name", "old", "new"), [(NAME, EMBEDDING, OUTPUT_LAYER), (NAME, "model.", ""), ("gpt2", "transformer.", "")]
)
def test_other_names_that_transformers_accepts(services, tmp_path, name, old, new):
    values = {key.replace(old, new): each for key, each in families.tensors(name).items()}
    check(services.serve(families.write(name, tmp_path, values=values)), name)


@pytest.mark.parametrize("tensor", [OUTPUT_LAYER, "model.layers.1.self_attn.k_proj.bias", "model.norm.weight"])
def test_a_missing_tensor_is_named(services, tmp_path, tensor):
    values = {name: each for name, each in families.tensors("qwen2").items() if name != tensor}
    assert f"{tensor} is missing" in services.serve(families.write("qwen2", tmp_path, values=values)).refusal()


def test_hostile_headers_and_indexes_are_refused(services, model, tmp_path):
    outside = shutil.move(model / "model.safetensors", tmp_path)
    for path in ("../model.safetensors", outside):
        (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {EMBEDDING: str(path)}}))
        assert "leaves the model's folder" in services.serve(model).refusal()
    (model / "model.safetensors").write_bytes((1 << 60).to_bytes(8, "little") + b"{}")
    assert "header claims" in services.serve(model).refusal()


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "generation_config.json", "model.safetensors"])
def test_a_pipe_in_a_file_s_place_is_refused(services, model, file):
    (model / file).unlink(missing_ok=True)
    os.mkfifo(model / file)
    log = services.serve(model).refusal()
    assert file in log
    assert "not a regular file" in log


def test_a_snapshot_without_its_blobs_says_so(services, model, tmp_path):
    snapshot = linked_copy(model, tmp_path / "snapshot")
    shutil.rmtree(model)
    assert "link to a file that is not there" in services.serve(snapshot).refusal()


def test_pickled_weights_get_the_command_that_converted_them(services, tmp_path):
    """The generator has run the script on pickles of this model. What it wrote is rebuilt here, and served."""
    ran, folder = reference.load("pickles"), families.write(NAME, tmp_path / "it's [pickled]")
    (folder / "model.safetensors").rename(folder / "pytorch_model-00001-of-00002.bin")
    command = run("plan", folder).stderr + services.serve(folder).refusal()
    command = next(json.loads(line)["message"] for line in command.splitlines() if "python -c" in line)
    assert shlex.split(command[command.index("python -c") :].splitlines()[0]) == [
        "python",
        "-c",
        ran["script"],
        str(folder),
    ]

    values = families.tensors(NAME)
    values[OUTPUT_LAYER] = values[EMBEDDING]
    assert families.digest(values) == ran["digest"]
    check(services.serve(families.write(NAME, folder, values=values)))


@pytest.mark.parametrize(
    "typed",
    [
        f"https://huggingface.co/{MODEL_ID}",
        f"huggingface.co/{MODEL_ID}/tree/{COMMIT}",
        f"https://hf.co/{MODEL_ID}/blob/main/config.json?download=true",
        f"{MODEL_ID}/",
    ],
)
def test_the_address_of_a_model_s_page_stands_for_its_id(services, model, tmp_path, typed):
    for unneeded in ("pytorch_model.bin", "consolidated.safetensors", "tokenizer.model", "modeling_llama.py"):
        (model / unneeded).write_bytes(b"never needed")
    with Hub(model) as hub:
        info = check(services.serve(typed, env=hub.environment(tmp_path / "cache"))).get("/info").json()
    assert info["model_sha"] == COMMIT
    assert set(hub.downloads()) == {"config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"}


def test_a_model_without_a_usable_tokenizer_costs_no_download_of_weights(services, model, tmp_path):
    (model / "tokenizer.json").rename(model / "tokenizer.model")
    with Hub(model) as hub:
        for _ in range(2):
            assert "no tokenizer.json" in services.serve(MODEL_ID, env=hub.environment(tmp_path / "cache")).refusal()
    assert "model.safetensors" not in hub.downloads()
    assert "AutoTokenizer" in services.serve(model).refusal()


def test_a_cache_may_be_linked_and_unwritable(services, model, tmp_path):
    cache = tmp_path / "cache"
    with Hub(model) as hub:
        check(services.serve(MODEL_ID, env=hub.environment(cache)))
        # Permissions do not stop root, so plain files take the place of the folders that a start would write to.
        for folder in (cache / ".locks", *cache.glob("models--*/.no_exist")):
            shutil.rmtree(folder)
            folder.touch(0o444)
        (tmp_path / "linked").symlink_to(cache)
        check(services.serve(MODEL_ID, env=hub.environment(tmp_path / "linked")))


@pytest.mark.parametrize("difference", ["weights", "quantize"])
def test_ranks_with_other_weights_or_another_format_cannot_form_a_group(services, model, tmp_path, difference):
    values = families.tensors(NAME)
    values["model.layers.1.mlp.up_proj.weight"] *= np.float16(1.01)
    other = (
        [families.write(NAME, tmp_path / "tuned", values=values)] if difference == "weights" else [model, "-q", "int8"]
    )
    first, second = (f"127.0.0.1:{port}" for port in free_ports(2))
    group = ("--device", "cpu", "--num-shard", 2, "--master-addr", first)
    services.start("shard", model, "--listen", first, *group)
    assert "fingerprint" in services.start("shard", *other, "--listen", second, "--rank", 1, *group).refusal()
