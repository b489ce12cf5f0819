"""Compares replies with what was recorded from transformers. The tests use it too."""

from __future__ import annotations

from typing import Any

from .session import Failed


def paired_logprobs(reply: Any, record: Any) -> list[tuple[float, float]]:
    """Those of the likeliest tokens at each step of a chat, until a near-tie goes the other way."""
    if reply["prompt_token_ids"] != record["prompt_ids"]:
        raise Failed(f"the prompt is {reply['prompt_token_ids']}, and not {record['prompt_ids']}")
    choice, pairs = reply["choices"][0], []
    for step, theirs in enumerate(record["alternatives"]):
        ours = choice["logprobs"]["content"][step]["top_logprobs"]
        pairs += [(ours[rank]["logprob"], logprob) for rank, logprob in enumerate(theirs)]
        if choice["token_ids"][step] != record["ids"][step]:
            break
    return pairs


def paired_numbers(ours: Any, theirs: Any) -> list[tuple[float, float]]:
    """Every float of a reply. All else that was recorded must be the same."""
    if isinstance(theirs, float) and isinstance(ours, (int, float)):
        return [(ours, theirs)]
    if isinstance(theirs, dict) and isinstance(ours, dict) and theirs.keys() <= ours.keys():
        return [pair for key in theirs for pair in paired_numbers(ours[key], theirs[key])]
    if isinstance(theirs, list) and isinstance(ours, list) and len(ours) == len(theirs):
        return [pair for both in zip(ours, theirs) for pair in paired_numbers(*both)]
    if ours != theirs:
        raise Failed(f"a reply has {ours!r} in place of {theirs!r}")
    return []
