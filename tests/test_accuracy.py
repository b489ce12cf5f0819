"""Output agrees with transformers in fp32, on any number of shards."""

from pathlib import Path
from statistics import fmean

import pytest

import reference
from reference.models import SMOL_135M, SMOL_360M, edit_json
from reference.random_llama import CHECKPOINTS
from support import in_parallel, words

MEAN_DIFFERENCE = 0.01
BETWEEN_SHARD_COUNTS = 0.005
# No single token may be far out either, since a mean would hide one wrong position.
WORST_DIFFERENCE = 0.1
# Two choices this close may swap places.
NEAR_TIE = 0.02


def check_scores(label, ours, theirs, limit=MEAN_DIFFERENCE):
    differences = [abs(a - b) for a, b in zip(ours, theirs, strict=True)]
    print(f"{label}: logprobs differ by {fmean(differences):.6f} on average, {max(differences):.5f} at most")
    assert fmean(differences) < limit
    assert max(differences) < WORST_DIFFERENCE


def check_greedy(client, expected):
    """After a near-tie goes the other way, this goes on from the reference's token, so every position is checked."""
    done, ids = 0, expected["ids"]
    while done < len(ids):
        reply = client.complete(expected["prompt_ids"] + ids[:done], len(ids) - done, logprobs=1)
        assert len(reply.ids) == len(ids) - done
        for position, (token, logprob) in enumerate(zip(reply.ids, reply.logprobs, strict=True), done):
            done = position + 1
            assert logprob == pytest.approx(expected["logprobs"][position], abs=WORST_DIFFERENCE)
            if token != ids[position]:
                assert token == expected["runners_up"][position]
                assert expected["margins"][position] < NEAR_TIE
                print(f"a near-tie went the other way at position {position}")
                break


@pytest.mark.parametrize("model", [SMOL_135M, pytest.param(SMOL_360M, marks=pytest.mark.slow)], ids=lambda m: m.name)
def test_published_models_agree_with_transformers(services, model):
    expected = reference.load(model.name)
    assert expected["commit"] == model.commit
    client = services.serve(model.folder()).ready()
    check_scores(model.name, client.score(expected["scored"]["ids"]), expected["scored"]["logprobs"])
    in_parallel(lambda continuation: check_greedy(client, continuation), expected["greedy"])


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


@pytest.mark.parametrize("count", [2, *(pytest.param(count, marks=pytest.mark.slow) for count in (3, 5, 9))])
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
@pytest.mark.slow
def test_slower_instruction_sets_agree_with_the_fastest(services, smol, one_shard, kernels):
    process = services.serve(smol, env={"SHARDFLEET_CPU_KERNELS": kernels})
    ids, expected = one_shard
    check_scores(kernels, process.ready().score(ids[:150]), expected[:149], BETWEEN_SHARD_COUNTS)
    assert any(event.get("kernels") == kernels for event in process.events)
