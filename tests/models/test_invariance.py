"""A request's tokens and logprobs depend on that request alone, to the last bit."""

import contextlib

import pytest

from support import in_parallel, words
from support.client import ENDLESS

SAMPLING = {
    "greedy": {"temperature": 0},
    "seeded": {"temperature": 1, "seed": 7, "top_p": 0.95, "frequency_penalty": 0.3, "repetition_penalty": 1.1},
}
PROMPT_LENGTHS = (53, 70, 41)
OUTPUT_TOKENS = 64

pytestmark = pytest.mark.parametrize("kind", SAMPLING)


def generate(client, kind, length):
    reply = client.complete(words(length, (kind, length)), OUTPUT_TOKENS, logprobs=3, **SAMPLING[kind])
    assert len(reply.ids) == len(reply.logprobs) == len(reply.alternatives) == OUTPUT_TOKENS
    return reply


def together(client, kind):
    return in_parallel(lambda length: generate(client, kind, length), PROMPT_LENGTHS)


@pytest.fixture(scope="module")
def alone(server):
    replies = {kind: [generate(server, kind, length) for length in PROMPT_LENGTHS] for kind in SAMPLING}
    assert all(reply.cached_tokens == 0 for each in replies.values() for reply in each)
    return replies


def test_on_a_cache_hit(server, alone, kind):
    replies = together(server, kind)
    assert [reply.cached_tokens for reply in replies] == [length // 16 * 16 for length in PROMPT_LENGTHS]
    assert replies == alone[kind]


def test_among_fifteen_others(services, smol, alone, kind):
    client = services.serve(smol).ready()
    with contextlib.ExitStack() as stack:

        def start_other(index):
            return stack.enter_context(client.stream(words(3 + 7 * index, index), ENDLESS, temperature=index % 2))

        # Some of the others are decoding, and some share steps with the request's prompt.
        others = [stream.wait_for_tokens(1) for stream in [start_other(index) for index in range(10)]]
        others += [start_other(index) for index in range(10, 15)]
        reply = generate(client, kind, PROMPT_LENGTHS[0])
        assert all(other.open and other.count > 0 for other in others)
    assert reply.cached_tokens == 0
    assert reply == alone[kind][0]


@pytest.mark.parametrize("flags", ["--threads 1", "--threads 3", "--max-batch-prefill-tokens 23"])
def test_under_other_settings(services, smol, alone, kind, flags):
    assert together(services.serve(smol, *flags.split()).ready(), kind) == alone[kind]


def test_when_preempted(services, smol, alone, kind):
    # The pool holds the three prompts, but not their replies as well.
    client = services.serve(smol, "--max-total-tokens", 256, "--max-batch-total-tokens", 256).ready()
    replies = together(client, kind)
    client.wait_for_idle()
    assert client.replica()["preemptions"] > 0
    assert replies == alone[kind]


def test_when_streamed(server, alone, kind):
    length = PROMPT_LENGTHS[0]
    stream = server.stream(words(length, (kind, length)), OUTPUT_TOKENS, logprobs=3, **SAMPLING[kind])
    assert stream.result() == alone[kind][0]
