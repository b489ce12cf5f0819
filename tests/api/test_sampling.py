"""Each sampling rule has its effect. Logprobs are the model's own, so a test can work out what a rule allowed."""

import math
from collections import Counter

import pytest

from support import in_parallel

STORY = "Once upon a time, in a village by the sea,"
REPETITIVE = "The cat sat on the mat. The cat sat on the mat. The cat"
ROUNDING = 1e-3


def generate(rpc, text, count=48, **sampling):
    logprobs, stopping = {"output": True, "alternatives": 20}, {"max_tokens": count, "ignore_eos": True}
    return rpc.call("Generate", text=text, sampling=sampling, stopping=stopping, logprobs=logprobs)["tokens"]


def ids(tokens):
    return [token["id"] for token in tokens]


def likelier(token):
    """The probabilities of the alternatives that were likelier than the chosen token."""
    return [math.exp(other["logprob"]) for other in token["alternatives"] if other["logprob"] > token["logprob"]]


def test_greedy_takes_the_likeliest(rpc):
    for token in generate(rpc, STORY, 16, temperature=0):
        scores = [other["logprob"] for other in token["alternatives"]]
        assert len(scores) == 20
        assert scores == sorted(scores, reverse=True)
        assert (token["id"], token["logprob"]) == (token["alternatives"][0]["id"], scores[0])
        assert sum(map(math.exp, scores)) <= 1 + ROUNDING


def test_top_k(rpc):
    assert {len(likelier(token)) for token in generate(rpc, STORY, temperature=3, top_k=3, seed=1)} == {0, 1, 2}


def test_top_p(rpc):
    ahead = [sum(likelier(token)) for token in generate(rpc, STORY, top_p=0.5, seed=1)]
    assert 0.3 < max(ahead) < 0.5 + ROUNDING


def test_min_p(rpc):
    tokens = generate(rpc, STORY, min_p=0.2, seed=1)
    shares = [math.exp(token["logprob"] - token["alternatives"][0]["logprob"]) for token in tokens]
    assert 0.2 - ROUNDING < min(shares) < 0.5


@pytest.mark.parametrize("temperature", [0.5, 2.0])
def test_draws_follow_the_tempered_distribution(rpc, temperature):
    draws = 300
    tokens = in_parallel(
        lambda seed: generate(rpc, "My", 1, temperature=temperature, top_k=5, seed=seed)[0], range(draws)
    )
    weights = {other["id"]: math.exp(other["logprob"] / temperature) for other in tokens[0]["alternatives"][:5]}
    expected = {token: draws * weight / sum(weights.values()) for token, weight in weights.items()}
    seen = Counter(ids(tokens))
    assert seen.keys() <= expected.keys()
    chi_squared = sum((seen[token] - count) ** 2 / count for token, count in expected.items())
    assert chi_squared < 23.5  # With four degrees of freedom, one set of seeds in 10,000 is above this.


@pytest.mark.parametrize(("frequency", "presence"), [(1.5, 0), (0, 2), (-0.5, 0), (0.5, 1)])
def test_penalties_count_the_output_alone(rpc, frequency, presence):
    tokens = generate(rpc, STORY, temperature=0, frequency_penalty=frequency, presence_penalty=presence)
    counts = Counter()

    def penalised(token):
        return token["logprob"] - frequency * counts[token["id"]] - presence * (counts[token["id"]] > 0)

    for token in tokens:
        assert penalised(token) >= max(map(penalised, token["alternatives"])) - ROUNDING
        counts[token["id"]] += 1
    assert any(map(likelier, tokens)), "the penalty changed no choice"


def test_repetition_penalty_counts_the_prompt_too(rpc):
    prompt = set(rpc.call("Tokenize", text=REPETITIVE)["ids"])
    plain, penalised = (ids(generate(rpc, REPETITIVE, 12, temperature=0, repetition_penalty=p)) for p in (1, 50))
    assert set(plain[:5]) <= prompt
    assert not set(penalised) & prompt
    assert len(set(penalised)) == 12


def test_logit_bias_forces_and_bans(server):
    likeliest = server.complete(STORY, 1).ids[0]
    assert server.complete(STORY, 1, logit_bias={likeliest: -100}).ids != [likeliest]
    forced = server.complete(STORY, 4, logit_bias={49151: 100}, logprobs=1)
    assert forced.ids == [49151] * 4
    assert forced.logprobs[0] < -5, "logprobs are taken before the bias"


def test_seeds_differ_and_so_do_unseeded_requests(server):
    replies = in_parallel(lambda seed: server.complete(STORY, 32, temperature=1, seed=seed), [7, 7, 8, None, None])
    assert replies[0] == replies[1]
    assert len({tuple(reply.ids) for reply in replies}) == 4


@pytest.mark.parametrize(
    "rule",
    [
        {"temperature": 0.5},
        {"top_k": 2},
        {"top_p": 0.3},
        {"min_p": 0.5},
        {"repetition_penalty": 2},
        {"frequency_penalty": -2},
        {"presence_penalty": -2},
        {"logit_bias": {"260": 8}},
    ],
    ids=lambda rule: next(iter(rule)),
)
def test_http_applies_a_rule_as_grpc_does(server, rpc, rule):
    neutral = {"temperature": 1, "seed": 3}
    plain, ruled = in_parallel(lambda fields: server.complete(STORY, 24, **fields).ids, [neutral, neutral | rule])
    assert ruled == ids(generate(rpc, STORY, 24, **neutral | rule))
    assert ruled != plain
