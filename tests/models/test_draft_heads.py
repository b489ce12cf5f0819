"""A model's own head guesses what transformers' does, and changes neither a token nor a logprob."""

import functools
import json
import os
import signal

import pytest

from reference import draft_heads, families, hybrids, load
from support import in_parallel
from support.draft_heads import check_guesses
from support.plans import plan, refusal

# Among so few tokens even a random head is often right.
FEW = {"logit_bias": {"5": 30, "9": 30}}
REQUESTS = [
    {},
    FEW,
    FEW | {"temperature": 3, "seed": 4, "frequency_penalty": 0.05},
    {"guided_regex": "[ab]{50}", "temperature": 2, "seed": 2, "ignore_eos": False},
]


@pytest.mark.parametrize(("name", "shards"), [*((name, 1) for name in draft_heads.HEADS), ("glm4-moe", 3)])
def test_its_guesses_are_those_of_transformers(services, tmp_path, name, shards):
    assert families.digest(draft_heads.tensors(name)) == load("draft-heads")["checkpoints"][name]["digest"]
    model = draft_heads.write(name, tmp_path)
    start = functools.partial(services.start, "shard", model, "--device", "cpu", "--threads", 1)
    check_guesses(start, name, shards, least_lead=0.03)


@pytest.mark.parametrize(("name", "shards"), [("qwen3.5", 1), ("qwen3-next", 2), ("glm4-moe", 2)])
def test_no_bit_changes_in_any_batch_from_the_cache_or_at_the_end_of_the_context(services, tmp_path, name, shards):
    def generate(client, fields):
        return client.complete(families.prompt(70), 58, logprobs=2, **fields)

    model = draft_heads.write(name, tmp_path)
    flags = ("--num-shard", shards, "--threads", 1, "--max-total-tokens", 128, "--max-batch-prefill-tokens", 48)
    plain = services.serve(model, *flags).ready()
    expected = [generate(plain, fields) for fields in REQUESTS]
    config = json.dumps({"method": "mtp", "num_speculative_tokens": 4})
    client = services.serve(model, *flags, "--speculative-config", config, "--max-batch-total-tokens", 384).ready()
    assert [generate(client, fields) for fields in REQUESTS] == expected
    assert in_parallel(functools.partial(generate, client), REQUESTS * 2) == expected * 2
    assert client.score(families.prompt(127)) == plain.score(families.prompt(127))
    client.wait_for_idle()
    assert client.replica()["tokens_drafted"] > client.replica()["drafts_accepted"] > 20


def test_it_goes_on_after_a_restart_and_beyond_the_sequences_that_it_guesses_for(services, tmp_path):
    model, flags = draft_heads.write("glm4-moe", tmp_path), ("--num-shard", 2, "--threads", 1)
    expected = services.serve(model, *flags).ready().complete([5, 6], 500, logprobs=1, **REQUESTS[2])
    server = services.serve(model, *flags, "--draft-head")
    client = server.ready()
    stream = client.stream([5, 6], 500, logprobs=1, **REQUESTS[2]).wait_for_tokens(5)
    os.kill(server.shard_pids()[1], signal.SIGKILL)
    assert stream.result() == expected
    client.wait_for_replica(restarts=1)
    reply = client.post("/v1/completions", {"prompt": [[5, 6]] * 40, "max_tokens": 6, "temperature": 0, **FEW}).json()
    assert len({choice["text"] for choice in reply["choices"]}) == 1


def test_the_plan_counts_its_weights_and_its_layer_of_the_pool(tmp_path):
    model, budgets = draft_heads.write("glm4-moe", tmp_path), ("--gpu-count", 1, "--gpu-memory", "24GiB")
    without, counted = (plan(model, *budgets, *flags)["shards"][0] for flags in [(), ("--draft-head",)])
    head = [each for tensor, each in draft_heads.tensors("glm4-moe").items() if tensor.startswith("model.layers.3.")]
    stored = sum(each.size * (4 if each.ndim == 1 else 2) for each in head)
    assert counted["weights_bytes"] - without["weights_bytes"] == stored
    assert 3 * counted["kv_bytes_per_token"] == 4 * without["kv_bytes_per_token"]


def test_a_head_that_is_not_there_is_refused_by_name(services, tiny, tmp_path):
    assert "needs a model with a head" in refusal(tiny, "--draft-head")
    counted_as_none = draft_heads.write("glm4-moe", tmp_path / "none", num_nextn_predict_layers=0)
    assert "needs a model with a head" in refusal(counted_as_none, "--speculative-config", '{"method": "mtp"}')
    values = {name: each for name, each in families.tensors("qwen3.5").items() if not name.startswith("mtp.")}
    stripped = families.write("qwen3.5", tmp_path / "stripped", hybrids.FAMILIES["qwen3.5"].config(), values)
    assert "saved without its draft head" in refusal(stripped, "--draft-head")
    assert "saved without its draft head" in services.serve(stripped, "--draft-head").refusal()
    assert "not both" in refusal(stripped, "--draft-head", "--draft-model-id", tiny)
    assert "--speculate 0" in refusal(stripped, "--draft-head", "--speculate", 0)
