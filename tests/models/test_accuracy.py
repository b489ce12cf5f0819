"""Output agrees with transformers in fp32, on any number of shards."""

from pathlib import Path

import pytest

import reference
from reference.models import GPT2, SMOL_135M, SMOL_360M, edit_json
from reference.random_llama import CHECKPOINTS
from support import in_parallel, words
from support.accuracy import NEAR_TIE, check_greedy, check_scores

BETWEEN_SHARD_COUNTS = 0.005


@pytest.mark.parametrize(
    "model",
    [SMOL_135M, SMOL_360M, GPT2],
    ids=lambda m: m.name,
)
def test_published_models_agree_with_transformers(services, model):
    expected = reference.load(model.name)
    assert expected["commit"] == model.commit
    client = services.serve(model.folder()).ready()
    check_scores(model.name, client.score(expected["scored"]["ids"]), expected["scored"]["logprobs"])
    in_parallel(lambda continuation: check_greedy(client, continuation), expected["greedy"])
    for each in expected["greedy"][:3]:
        assert client.post("/tokenize", {"prompt": each["input"]["prompt"]}).json()["tokens"] == each["prompt_ids"]


def test_text_and_messages_give_the_text_that_transformers_does(server):
    def check(expected):
        route = "/v1/chat/completions" if "messages" in expected["input"] else "/v1/completions"
        body = {**expected["input"], "max_tokens": len(expected["ids"]), "temperature": 0, "ignore_eos": True}
        reply = server.post(route, body).json()
        choice = reply["choices"][0]
        assert reply["usage"]["prompt_tokens"] == len(expected["prompt_ids"])
        assert (choice["message"]["content"] if "message" in choice else choice["text"]) == expected["text"]

    clear = [each for each in reference.load(SMOL_135M.name)["greedy"] if min(each["margins"]) >= NEAR_TIE]
    assert {"prompt", "messages"} == {key for each in clear for key in each["input"]}
    in_parallel(check, clear)


@pytest.mark.parametrize("flags", ["", "--num-shard 2", "--num-shard 3", "--dtype float32"])
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_odd_shapes_and_forms_agree_with_transformers(services, tmp_path, name, flags):
    expected = reference.load("random-llama")["checkpoints"][name]
    assert CHECKPOINTS[name].digest() == expected["digest"], "the checkpoint has changed: run `tests/run references`"
    client = services.serve(CHECKPOINTS[name].write(tmp_path), *flags.split()).ready()
    check_scores(name, client.score(expected["scored"]["ids"]), expected["scored"]["logprobs"])
    check_greedy(client, expected["greedy"][0])


def test_rope_settings_may_be_nested(services, server, smol_copy):
    nested = {"rope_type": "default", "rope_theta": 100000}
    edit_json(smol_copy / "config.json", drop=("rope_theta", "rope_scaling"), rope_parameters=nested)
    ids = reference.load(SMOL_135M.name)["scored"]["ids"][:100]
    assert services.serve(smol_copy).ready().score(ids) == server.score(ids)


@pytest.fixture(scope="module")
def one_shard(server):
    ids = reference.load(SMOL_135M.name)["scored"]["ids"][:500]
    return ids, server.score(ids)


@pytest.mark.parametrize("count", [2, 3, 5, 9])
def test_shards_agree_with_one_shard_and_exactly_with_themselves(services, smol, one_shard, count):
    def sample(client, index):
        return client.complete(words(10 + 9 * index, index), 16, logprobs=2, temperature=index % 2, seed=index)

    first = services.serve(smol, "--num-shard", count)
    client = first.ready()
    assert len(first.living_shards()) == len(client.replica()["shards"]) == count
    ids, expected = one_shard
    check_scores(f"{count} shards against 1", client.score(ids), expected, BETWEEN_SHARD_COUNTS)
    alone = [sample(client, index) for index in range(4)]
    first.kill()

    # A second group has nothing cached, and cuts the prompts elsewhere.
    client = services.serve(smol, "--num-shard", count, "--max-batch-prefill-tokens", 37).ready()
    assert in_parallel(lambda index: sample(client, index), range(6))[:4] == alone


@pytest.mark.parametrize("kernels", ["portable", *(["avx2"] if " avx2 " in Path("/proc/cpuinfo").read_text() else [])])
def test_slower_instruction_sets_agree_with_the_fastest(services, smol, one_shard, kernels):
    process = services.serve(smol, env={"SHARDFLEET_CPU_KERNELS": kernels})
    ids, expected = one_shard
    check_scores(kernels, process.ready().score(ids[:150]), expected[:149], BETWEEN_SHARD_COUNTS)
    assert any(event.get("kernels") == kernels for event in process.events)
