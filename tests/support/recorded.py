"""Makes the calls that were recorded on models that take pictures, and on the newer encoders."""

from statistics import fmean
from typing import Any

from gpu_check.recorded import paired_logprobs, paired_numbers
from reference import load, pictures

from .client import Client


def chat(client: Client, turns: list[list[Any]], **fields: Any) -> Any:
    return client.post("/v1/chat/completions", pictures.request(turns, **fields)).json()


def outcome(client: Client, turns: list[list[Any]], **fields: Any) -> Any:
    """What must be the same, to the last bit, for the same pixels."""
    return chat(client, turns, **fields)["choices"]


def check_pairs(label: str, pairs: list[tuple[float, float]], mean: float, worst: float) -> None:
    differences = [abs(ours - theirs) for ours, theirs in pairs]
    print(
        f"{label}: {len(pairs)} numbers differ by {fmean(differences):.5f} on average, {max(differences):.5f} at most"
    )
    assert fmean(differences) < mean, label
    assert max(differences) < worst, label


def check_pictures(client: Client, name: str, mean: float, worst: float) -> None:
    is_real = name == "smolvlm"
    records = load("pictures")[name] if is_real else load("pictures")["random"][name]["replies"]
    for case, turns in (pictures.REAL_CONVERSATIONS if is_real else pictures.CONVERSATIONS).items():
        check_pairs(case, paired_logprobs(chat(client, turns), records[case]), mean, worst)


def check_calls(client: Client, name: str, mean: float, worst: float) -> None:
    calls = load("retrieval")[name]["calls"]
    pairs = [pair for it in calls for pair in paired_numbers(client.post(it["path"], it["body"]).json(), it["reply"])]
    check_pairs(name, pairs, mean, worst)
