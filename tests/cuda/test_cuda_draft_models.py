"""A draft model shares rank 0's GPU, with a stream and graphs of its own."""

import pytest

from support import prompts_of


@pytest.mark.parametrize("shards", [1, 2])
def test_drafts_are_accepted_and_change_no_bit(host, model, shards):
    flags, [prompt] = ("--dtype", "float16", "--num-shard", shards, "--max-batch-size", 1), prompts_of([40], "drafts")
    plain, drafting = (host.serve(model, *flags, *more).ready() for more in [(), ("--draft-model-id", model)])
    for fields in ({}, {"temperature": 1, "seed": 3, "frequency_penalty": 0.5}):
        assert drafting.complete(prompt, 24, logprobs=1, **fields) == plain.complete(prompt, 24, logprobs=1, **fields)
    drafting.wait_for_idle()
    assert drafting.replica()["drafts_accepted"] > max(10, 0.8 * drafting.replica()["tokens_drafted"])
