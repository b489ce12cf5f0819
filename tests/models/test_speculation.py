"""Drafts save steps, and change neither a token nor a logprob."""

import os
import signal

import pytest

from support import in_parallel, words

LINE = "The quick brown fox jumps over the lazy dog, and then it runs back home.\n"
REQUESTS = {
    "greedy": {},
    "seeded": {"temperature": 0.8, "seed": 5, "top_p": 0.95, "frequency_penalty": 0.1, "repetition_penalty": 1.05},
    "grammar": {"guided_regex": r"(The quick brown (fox|cat) sleeps over the lazy dog\.\n){9}", "ignore_eos": False},
    "stop": {"stop": ["runs back"]},
}


def generate(client, kind):
    return client.complete(LINE * 3, 45, logprobs=2, **REQUESTS[kind])


@pytest.fixture(scope="module")
def plain(server):
    return {kind: generate(server, kind) for kind in REQUESTS}


@pytest.fixture(scope="module")
def drafting(module_services, smol):
    return module_services.serve(smol, "--speculate", 6).ready()


@pytest.mark.parametrize("kind", REQUESTS)
def test_the_output_is_the_same_to_the_last_bit(plain, drafting, kind):
    before = drafting.replica()["drafts_accepted"]
    assert generate(drafting, kind) == plain[kind]
    drafting.wait_for_idle()
    assert drafting.replica()["drafts_accepted"] > before


def test_side_by_side_some_drafts_miss_and_nothing_changes(plain, drafting):
    assert in_parallel(lambda kind: generate(drafting, kind), REQUESTS) == list(plain.values())
    drafting.wait_for_idle()
    replica = drafting.replica()
    assert replica["tokens_drafted"] > replica["drafts_accepted"]
    assert replica["busy_seconds"] > 0


def test_a_repeating_text_takes_under_half_the_steps(drafting):
    drafting.wait_for_idle()
    before = drafting.replica()["steps"]
    assert generate(drafting, "greedy").text.startswith(LINE)
    drafting.wait_for_idle()
    assert drafting.replica()["steps"] - before < 45 / 2


def test_drafts_go_on_across_shards_and_a_restart(services, unhurried):
    # Among so few tokens, a random model soon repeats itself.
    fields = {"logit_bias": {"5": 100, "6": 100}, "logprobs": 1}
    expected = services.serve(unhurried, "--num-shard", 2).ready().complete([5, 6, 5], 600, **fields)
    server = services.serve(unhurried, "--num-shard", 2, "--speculate", 4)
    client = server.ready()
    stream = client.stream([5, 6, 5], 600, **fields).wait_for_tokens(20)
    os.kill(server.shard_pids()[1], signal.SIGKILL)
    assert stream.result() == expected
    client.wait_for_replica(restarts=1)
    assert client.replica()["drafts_accepted"] > 0


def test_nothing_is_drafted_without_the_flag(server):
    server.complete(words(5, "plain") * 4, 8)
    assert server.replica()["tokens_drafted"] == 0
