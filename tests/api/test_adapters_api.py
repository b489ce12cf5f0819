"""LoRA adapters as served names, by vLLM's and TGI's flags and routes."""

import json
import shutil

import openai
import pytest
from huggingface_hub import InferenceClient

from gpu_check import lora
from support.adapters import ADMIN, ADMIN_KEY, load, unload
from support.client import completion
from support.hub import COMMIT, MODEL_ID, Hub

PROMPT = list(range(10, 50))
LOAD = "/v1/load_lora_adapter"


@pytest.fixture(scope="module")
def folders(smol, tmp_path_factory):
    parent = tmp_path_factory.mktemp("adapters")
    return [lora.write_adapter(smol, parent / name, rank=4, strength=3) for name in ("one", "two")]


@pytest.fixture(scope="module")
def client(module_services, smol, folders):
    second = json.dumps({"name": "org/two", "path": str(folders[1]), "base_model_name": "base"})
    line = ["--enable-lora", "--lora-modules", f"one={folders[0]}", second, "--max-cpu-loras", 4]
    return module_services.serve(smol, *line, "--served-model-name", "base", "--admin-key", ADMIN_KEY).ready()


def test_an_adapter_is_a_model_to_every_api(client):
    sdk = openai.OpenAI(base_url=f"{client.url}/v1", api_key="none")
    assert [(it.id, it.parent) for it in sdk.models.list()] == [("base", None), ("one", "base"), ("org/two", "base")]
    assert sdk.models.retrieve("org/two").parent == "base"
    messages, texts, fingerprints = [{"role": "user", "content": "Name a colour."}], set(), set()
    for name in ("base", "one", "org/two"):
        chat = sdk.chat.completions.create(model=name, messages=messages, temperature=0, max_tokens=16)
        response = sdk.responses.create(model=name, input=messages, temperature=0, max_output_tokens=16)
        message = client.post(
            "/v1/messages", {"model": name, "messages": messages, "temperature": 0, "max_tokens": 16}
        ).json()
        assert chat.model == response.model == message["model"] == name
        assert chat.choices[0].message.content == response.output_text == message["content"][0]["text"]
        texts.add(response.output_text)
        fingerprints.add(chat.system_fingerprint)
    assert len(texts) == len(fingerprints) == 3
    of_tgi = InferenceClient(client.url).text_generation(
        "Once", adapter_id="one", return_full_text=False, max_new_tokens=8
    )
    assert of_tgi == client.complete("Once", 8, model="one").text != client.complete("Once", 8).text


def test_an_unknown_adapter_or_another_task_is_an_error(client):
    assert "org/two" in client.post("/v1/completions", completion("a", 1, model="three")).json(404)["error"]["message"]
    assert (
        "adapter_id"
        in client.post("/generate", {"inputs": "a", "parameters": {"adapter_id": "three"}}).json(422)["error"]
    )
    assert "cannot embed" in client.post("/v1/embeddings", {"model": "one", "input": "a"}).json(400)["error"]["message"]


def test_a_bad_load_names_its_cause_and_changes_nothing(client, folders, smol, tiny, tmp_path):
    good = {"lora_name": "new", "lora_path": str(folders[0])}
    assert client.post(LOAD, good).status == client.post("/v1/unload_lora_adapter", {"lora_name": "one"}).status == 401
    for change, named in [
        ({"lora_name": None}, "lora_name"),
        ({"lora_name": " "}, "printable"),
        ({"lora_name": "base"}, "name of a model"),
        ({"lora_name": "one"}, "load_inplace"),
        ({"lora_path": str(tmp_path / "absent")}, "no such folder"),
        ({"lora_path": str(smol)}, "adapter_config.json"),
        ({"lora_path": str(folders[0] / "adapter_model.safetensors")}, "folder that holds adapter_config.json"),
        ({"lora_path": str(lora.write_adapter(tiny, tmp_path / "other"))}, "another base model"),
        ({"lora_path": str(lora.write_adapter(smol, tmp_path / "high", rank=17))}, "--max-lora-rank 17"),
        ({"base_model_name": "other"}, "base_model_name"),
    ]:
        assert named in client.post(LOAD, good | change, ADMIN).json(400)["error"]["message"]
    assert client.post("/v1/unload_lora_adapter", {"lora_name": "new"}, ADMIN).status == 404
    assert "is a model" in client.post("/v1/unload_lora_adapter", {"lora_name": "base"}, ADMIN).text
    assert len(client.get("/v1/models").json()["data"]) == 3


def test_a_request_keeps_the_adapter_that_it_began_with(services, unhurried, tmp_path):
    one, two = (lora.write_adapter(unhurried, tmp_path / name) for name in ("one", "two"))
    client = services.serve(unhurried, "--enable-lora", "--admin-key", ADMIN_KEY).ready()
    load(client, "a", one)
    first = client.complete(PROMPT, 400, model="a", logprobs=1)
    with client.stream(PROMPT, 400, model="a", logprobs=1) as stream:
        stream.wait_for_tokens(2)
        shutil.copytree(two, one, dirs_exist_ok=True)
        load(client, "a", one, load_inplace=True)
        second = client.complete(PROMPT, 4, model="a", logprobs=1)
        unload(client, "a")
        assert stream.result() == first
    assert second.cached_tokens == 0
    assert second.logprobs != first.logprobs[:4]
    assert client.post("/v1/completions", completion(PROMPT, 1, model="a")).status == 404
    load(client, "b", two)
    assert client.complete(PROMPT, 4, model="b", logprobs=1) == second


def test_files_that_change_under_an_adapter_fail_its_requests_alone(services, tiny, tmp_path):
    modules = lora.named(tiny, tmp_path, 2)
    process = services.serve(tiny, "--lora-modules", *modules.values(), "--max-loras", 1, "--num-shard", 2)
    client = process.ready()
    expected = client.complete(PROMPT, 4, model="adapter-0")
    shutil.copytree(tmp_path / "adapter-0", tmp_path / "adapter-1", dirs_exist_ok=True)
    failed = client.post("/v1/completions", completion(PROMPT, 4, model="adapter-1"))
    assert "may have moved or changed" in failed.json(500)["error"]["message"]
    assert "has other files" in process.event("the shards cannot read an adapter")["cause"]
    assert client.complete(PROMPT, 4, model="adapter-0") == expected
    assert client.replica()["restarts"] == 0


def test_without_room_a_load_names_the_flag(services, tiny, tmp_path):
    client = services.serve(tiny, "--admin-key", ADMIN_KEY).ready()
    refused = client.post(LOAD, {"lora_name": "a", "lora_path": str(lora.write_adapter(tiny, tmp_path))}, ADMIN)
    assert "--enable-lora" in refused.json(400)["error"]["message"]


def test_tgi_s_variable_takes_hub_ids_and_folders(services, tiny, tmp_path):
    folder = lora.write_adapter(tiny, tmp_path / "adapter")
    with Hub(folder) as hub:
        env = {**hub.environment(tmp_path / "cache"), "LORA_ADAPTERS": f"{MODEL_ID}@main,local={folder}"}
        client = services.serve(tiny, env=env).ready()
        assert client.get(f"/v1/models/{MODEL_ID}").json()["revision"] == COMMIT
        hub.outage = 503
        of_hub, local, base = (client.complete(PROMPT, 4, model=name, logprobs=1) for name in (MODEL_ID, "local", ""))
        assert of_hub == local != base
        assert hub.downloads() == {"adapter_config.json": 1, "adapter_model.safetensors": 1}
