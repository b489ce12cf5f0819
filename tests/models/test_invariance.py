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
REQUESTS = [(kind, length) for kind in SAMPLING for length in PROMPT_LENGTHS]
ONE_OF_EACH_KIND = [(kind, PROMPT_LENGTHS[0]) for kind in SAMPLING]


def generate(client, kind, length):
    reply = client.complete(words(length, (kind, length)), OUTPUT_TOKENS, logprobs=3, **SAMPLING[kind])
    assert len(reply.ids) == len(reply.logprobs) == len(reply.alternatives) == OUTPUT_TOKENS
    return reply


def together(client, requests=REQUESTS):
    return dict(zip(requests, in_parallel(lambda request: generate(client, *request), requests), strict=True))


@pytest.fixture(scope="module")
def alone(server):
    replies = {request: generate(server, *request) for request in REQUESTS}
    assert all(reply.cached_tokens == 0 for reply in replies.values())
    return replies


def test_on_a_cache_hit(server, alone):
    replies = together(server)
    assert [reply.cached_tokens for reply in replies.values()] == [length // 16 * 16 for _, length in REQUESTS]
    assert replies == alone


def test_among_fifteen_others(services, smol, alone):
    client = services.serve(smol).ready()
    with contextlib.ExitStack() as stack:

        def start_other(index):
            return stack.enter_context(client.stream(words(3 + 7 * index, index), ENDLESS, temperature=index % 2))

        # Some of the others are decoding, and some share steps with the requests' prompts.
        others = [stream.wait_for_tokens(1) for stream in [start_other(index) for index in range(10)]]
        others += [start_other(index) for index in range(10, 15)]
        replies = together(client, ONE_OF_EACH_KIND)
        assert all(other.open and other.count > 0 for other in others)
    for request, reply in replies.items():
        assert (reply.cached_tokens, reply) == (0, alone[request])


@pytest.mark.parametrize("flags", ["--threads 1", "--threads 3", "--max-batch-prefill-tokens 23"])
def test_under_other_settings(services, smol, alone, flags):
    assert together(services.serve(smol, *flags.split()).ready()) == alone


@pytest.mark.parametrize("kind", SAMPLING)
def test_when_preempted(services, smol, alone, kind):
    # The pool holds the three prompts, but not their replies as well.
    client = services.serve(smol, "--max-total-tokens", 256, "--max-batch-total-tokens", 256).ready()
    requests = [(kind, length) for length in PROMPT_LENGTHS]
    replies = together(client, requests)
    client.wait_for_idle()
    assert client.replica()["preemptions"] > 0
    assert replies == {request: alone[request] for request in requests}


def test_when_streamed(server, alone):
    streams = [
        server.stream(words(length, (kind, length)), OUTPUT_TOKENS, logprobs=3, **SAMPLING[kind])
        for kind, length in ONE_OF_EACH_KIND
    ]
    assert [stream.result() for stream in streams] == [alone[request] for request in ONE_OF_EACH_KIND]
