"""A draft model saves steps on any text, and changes neither a token nor a logprob."""

import dataclasses
import json
import os
import signal

import pytest

from reference import families, hybrids, small_tokenizers
from reference.models import SMOL_360M, linked_copy, replace
from reference.random_llama import TINY
from support import in_parallel, prompts_of
from support.plans import plan, refusal

SEEDED = {"temperature": 1.5, "seed": 5, "top_p": 0.95, "frequency_penalty": 0.3, "repetition_penalty": 1.1}
REQUESTS = {
    "greedy": {},
    "seeded": SEEDED,
    "biased": {"logit_bias": {"5": 3, "383": 4}, "temperature": 1, "seed": 1, "top_k": 20},
    "grammar": {"guided_regex": "[a-z ]{70}", "temperature": 1, "seed": 2, "ignore_eos": False},
}
# With more rows, the server times them at start, and on a busy machine may find that no draft pays.
ALONE = ("--max-batch-size", 1, "--threads", 1)
[PROMPT] = prompts_of([150], "drafts")


def generate(client, kind, count=60):
    return client.complete(PROMPT, count, logprobs=2, **REQUESTS[kind])


def counts(client):
    client.wait_for_idle()
    return [client.replica()[key] for key in ("tokens_drafted", "drafts_accepted")]


@pytest.fixture(scope="module")
def plain(module_services, tiny):
    return module_services.serve(tiny, "--threads", 1).ready()


@pytest.mark.parametrize("kind", ["greedy", "seeded", "biased"])
def test_a_model_that_drafts_for_itself_is_never_wrong(services, tiny, plain, kind):
    """So it has the same noise and rules, and keys of the right tokens, though it reads the prompt in pieces."""
    client = services.serve(tiny, "--draft-model-id", tiny, "--max-batch-prefill-tokens", 64, *ALONE).ready()
    for _ in range(2):
        assert generate(client, kind) == generate(plain, kind)
    drafted, accepted = counts(client)
    assert drafted == accepted > 50


def test_wrong_guesses_change_nothing_in_any_batch(services, tiny, plain):
    """Its pool holds too few tokens for them all, and so does the model's."""
    flags = ("--draft-model-id", tiny, "--draft-quantize", "int4", "--max-total-tokens", 256, "--threads", 1)
    expected = [generate(plain, kind) for kind in REQUESTS]
    alone = services.serve(tiny, *flags, "--max-batch-size", 1).ready()
    assert [generate(alone, kind) for kind in REQUESTS] == expected
    drafted, accepted = counts(alone)
    assert drafted > accepted > 50
    crowded = services.serve(tiny, *flags, "--max-batch-size", 3, "--max-batch-total-tokens", 576).ready()
    assert in_parallel(lambda kind: generate(crowded, kind), [*REQUESTS] * 2) == expected * 2


@pytest.mark.parametrize("name", ["gemma3", "mixtral"])
def test_a_draft_of_another_family_and_width_of_vocabulary(services, tiny, plain, tmp_path, name):
    client = services.serve(tiny, "--draft-model-id", families.write(name, tmp_path), *ALONE).ready()
    assert generate(client, "biased") == generate(plain, "biased")
    assert counts(client)[0] > 0


def test_it_stops_where_the_drafts_context_ends(services, tiny, plain, tmp_path):
    short = dataclasses.replace(TINY, extra_config={"max_position_embeddings": 180}).write(tmp_path)
    client = services.serve(tiny, "--draft-model-id", short, *ALONE).ready()
    assert generate(client, "greedy") == generate(plain, "greedy")
    assert 0 < counts(client)[1] < 30


def test_drafts_go_on_across_shards_and_a_restart(services, unhurried):
    expected = services.serve(unhurried, "--num-shard", 2).ready().complete([5, 6, 5], 300, logprobs=1, **SEEDED)
    config = json.dumps({"method": "draft_model", "model": str(unhurried), "num_speculative_tokens": 3})
    server = services.serve(unhurried, "--num-shard", 2, "--speculative-config", config, *ALONE)
    client = server.ready()
    stream = client.stream([5, 6, 5], 300, logprobs=1, **SEEDED).wait_for_tokens(10)
    os.kill(server.shard_pids()[0], signal.SIGKILL)
    assert stream.result() == expected
    client.wait_for_replica(restarts=1)
    assert counts(client)[1] > 100


def test_a_small_published_model_drafts_for_a_larger_one(services, smol):
    asked = {"max_tokens": 40, "temperature": 0.7, "seed": 1, "logprobs": True, "ignore_eos": True}
    replies = []
    for flags in [(), ("--draft-model-id", smol)]:
        client = services.serve(SMOL_360M.folder(), "--max-batch-size", 1, "--max-total-tokens", 256, *flags).ready()
        replies.append(client.chat("Why is the sky blue?", **asked).json()["choices"])
    assert replies[0] == replies[1]
    assert counts(client)[1] >= 5


def test_the_plan_counts_it_on_the_first_rank(smol):
    budgets = ("--gpu-count", 2, "--gpu-memory", "24GiB", "--num-shard", 2, "--max-batch-total-tokens", 32768)
    without, counted = (
        plan(SMOL_360M.folder(), *budgets, *flags)["shards"] for flags in [(), ("--speculative-model", smol)]
    )
    assert counted[1] == without[1]
    assert counted[0]["weights_bytes"] - without[0]["weights_bytes"] == pytest.approx(2 * 134_515_008, rel=0.01)
    # Two requests of 8,192 tokens, in 30 layers with 3 KV heads of 64.
    assert counted[0]["workspace_bytes"] - without[0]["workspace_bytes"] > 2 * 8192 * 30 * 2 * 3 * 64 * 2


def test_what_cannot_draft_is_refused_by_name(services, tiny, tmp_path):
    other = linked_copy(tiny, tmp_path / "other")
    replace(other / "tokenizer.json", json.dumps(small_tokenizers.metaspace()))
    assert "another vocabulary: its token 3 is " in services.serve(tiny, "--draft-model-id", other).refusal()
    recurrent = hybrids.write_published("qwen3.5-text", tmp_path / "recurrent")
    assert "recurrent layers" in refusal(tiny, "--draft-model-id", recurrent)
    assert "--speculate 0" in refusal(tiny, "--draft-model-id", tiny, "--speculate", 0)
    assert "need --draft-model-id" in refusal(tiny, "--draft-quantize", "int8")
    assert "needs a `model`" in refusal(tiny, "--speculative-config", '{"method": "draft_model"}')
    assert "ngram uses neither" in refusal(tiny, "--spec-method", "ngram", "--spec-model", tiny, "--spec-tokens", 2)
    assert "drop the draft `model`" in refusal(tiny, "-sc", json.dumps({"method": "mtp", "model": str(tiny)}))
    assert '"eagle3" is not supported' in services.serve(tiny, "--speculative-config", '{"method": "eagle3"}').refusal()


def test_vllms_ngrams_need_no_draft_model(services, tiny):
    config = '{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 4}'
    server = services.serve(tiny, "--speculative-config", config)
    server.ready()
    assert "drafting up to 3 tokens" in server.log
