"""Calls an encoder, and checks what it gives against what was recorded."""

from typing import Any

import numpy as np

from reference import load
from reference.encoders import PAIRS, PASSAGES, QUERY, RANDOM, TEXTS, unpack

from .client import Client

LEAST_COSINE, MOST_DIFFERENCE = 0.9999, 0.005


def recorded(name: str) -> Any:
    record = load("encoders")["random" if name in RANDOM else "published"][name]
    assert name not in RANDOM or RANDOM[name].digest() == record["digest"], "run `tests/run references encoders`"
    return record


def embed(client: Client, inputs: object, **fields: object) -> list[list[float]]:
    data = client.post("/v1/embeddings", {"input": inputs, **fields}).json()["data"]
    assert [item["index"] for item in data] == list(range(len(data)))
    return [item["embedding"] for item in data]


def check_vectors(vectors: list[list[float]], packed: list[str]) -> None:
    """Their lengths too, which show whether they were normalised."""
    ours, theirs = np.array(vectors), np.array([unpack(each) for each in packed])
    lengths = [np.linalg.norm(side, axis=1) for side in (ours, theirs)]
    cosines = (ours * theirs).sum(1) / lengths[0] / lengths[1]
    print(f"the least cosine is {cosines.min():.7f}")
    assert cosines.min() > LEAST_COSINE, cosines
    np.testing.assert_allclose(lengths[0], lengths[1], rtol=3e-3)


def check_embedder(client: Client, record: Any, **fields: object) -> None:
    check_vectors(embed(client, TEXTS, truncate=True, **fields), record["embeddings"])
    if "as_queries" in record:
        check_vectors(embed(client, TEXTS, truncate=True, prompt_name="query", **fields), record["as_queries"])
    for text, count in zip(TEXTS, record.get("tokens", []), strict=False):
        usage = client.post("/v1/embeddings", {"input": text, "truncate": True, **fields}).json()["usage"]
        assert usage == {"prompt_tokens": count, "total_tokens": count}, text


def check_classifier(client: Client, record: Any, independent: bool, logit_error: float, **fields: object) -> None:
    logits, labels = np.array(record["texts"] + record["pairs"]), record["labels"]
    chances = 1 / (1 + np.exp(-logits)) if independent else np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    body = {"inputs": [[text] for text in TEXTS] + PAIRS, "truncate": True, **fields}
    for raw, expected, error in [(False, chances, MOST_DIFFERENCE), (True, logits, logit_error)]:
        rows = client.post("/predict", {**body, "raw_scores": raw}).json()
        assert all(row == sorted(row, key=lambda each: -each["score"]) for row in rows)
        found = np.array([[{each["label"]: each["score"] for each in row}[label] for label in labels] for row in rows])
        print(f"{'logits' if raw else 'scores'} differ by {abs(found - expected).max():.6f} at most")
        np.testing.assert_allclose(found, expected, atol=error, rtol=0)
    if len(labels) == 1:
        ranks = client.post("/rerank", {"query": QUERY, "texts": PASSAGES, "truncate": True, **fields}).json()
        assert sorted(each["index"] for each in ranks) == list(range(len(PASSAGES)))
        assert ranks == sorted(ranks, key=lambda each: -each["score"])
        assert all(abs(each["score"] - chances[len(TEXTS) + each["index"], 0]) < MOST_DIFFERENCE for each in ranks)


def check_recorded(client: Client, name: str, logit_error: float = MOST_DIFFERENCE, **fields: object) -> None:
    record = recorded(name)
    if "embeddings" in record:
        check_embedder(client, record, **fields)
    else:
        independent = len(record["labels"]) == 1 or (name in RANDOM and "problem_type" in RANDOM[name].settings)
        check_classifier(client, record, independent, logit_error, **fields)
