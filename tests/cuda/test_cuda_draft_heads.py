"""On the stand-in, a model's own head guesses what transformers' does, from graphs too."""

import functools

import pytest

from reference import draft_heads, families
from support.draft_heads import check_guesses


@pytest.mark.parametrize(("name", "shards"), [("qwen3.5", 1), ("glm4-moe", 2)])
def test_its_guesses_are_those_of_transformers(host, tmp_path, name, shards):
    start = functools.partial(host.start, "shard", draft_heads.write(name, tmp_path), "--device", "cuda")
    check_guesses(start, name, shards, least_lead=0.05)


@pytest.mark.parametrize(("name", "shards"), [("qwen3.5-moe", 2), ("glm4-moe", 1)])
def test_drafts_are_accepted_and_change_no_bit(host, tmp_path, name, shards):
    model, flags = draft_heads.write(name, tmp_path), ("--num-shard", shards, "--max-batch-size", 4)
    plain, drafting = (host.serve(model, *flags, *more).ready() for more in [(), ("--draft-head",)])
    fields = {"logit_bias": {"5": 30, "9": 30}, "temperature": 5, "seed": 3, "logprobs": 1}
    assert drafting.complete(families.prompt(20), 24, **fields) == plain.complete(families.prompt(20), 24, **fields)
    drafting.wait_for_idle()
    assert drafting.replica()["drafts_accepted"] > 5
