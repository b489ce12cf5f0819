"""A wrong draft head changes no output, so its guesses are read from the shards and compared with transformers'."""

from collections.abc import Callable
from typing import Any

from reference import load
from reference.draft_heads import PROMPT_TOKENS

from . import free_ports
from .process import Process
from .steps import Steps

GREEDY = {"repetition_penalty": 1, "top_p": 1, "typical_p": 1}
# For each step, how many right tokens its draft has, and then how many wrong ones.
DRAFTS = [(0, 0), (2, 0), (1, 2), (0, 1), (3, 0)]


def check_guesses(start: Callable[..., Process], name: str, shards: int, least_lead: float) -> None:
    """`start` starts a shard with more flags. Guesses that lead by less than `least_lead` may differ."""
    addresses = [f"127.0.0.1:{port}" for port in free_ports(shards)]
    group = ("--draft-head", "--num-shard", shards, "--master-addr", addresses[0], "--max-batch-size", 2)
    own = [("--rank", rank, "--listen", address) for rank, address in enumerate(addresses)]
    ranks = [start(*group, "--max-batch-prefill-tokens", 64, *flags) for flags in own]
    ranks[0].event("warmed up")
    record = load("draft-heads")["checkpoints"][name]
    ids, depths = record["ids"], []

    def work(start: int, end: int, sequence: int, **fields: Any) -> dict[str, Any]:
        state = {"slot": sequence} | ({"source": sequence} if start else {})
        return {"sequence": sequence, "start": start, "count": end - start, "state": state, **fields}

    def opening(sequence: int) -> dict[str, Any]:
        prompt = {"tokens": ids[:PROMPT_TOKENS], "prompt_length": PROMPT_TOKENS, "rules": GREEDY}
        return {"open": prompt, "new_blocks": list(range(4 * sequence, 4 * sequence + 4))}

    def check(result: Any, length: int) -> int:
        """Gives the sequence's new length."""
        sampled = [token["id"] for token in result["tokens"]]
        assert sampled == ids[length : length + len(sampled)]
        expected = record["guesses"][length + len(sampled) - PROMPT_TOKENS - 1]
        for depth, (guess, (token, lead)) in enumerate(zip(result["offer"], expected, strict=False)):
            if lead < least_lead:
                break
            assert guess == token, (length, depth)
            depths.append(depth)
        return length + len(sampled)

    with Steps(addresses) as steps:
        # The first reads its prompt in two pieces, beside the other's whole prompt.
        [result] = steps.run(work(0, 20, 0, **opening(0)), work(0, PROMPT_TOKENS, 1, sample=True, **opening(1)))
        check(result, PROMPT_TOKENS)
        first, second = steps.run(work(20, PROMPT_TOKENS, 0, sample=True), work(PROMPT_TOKENS, 38, 1, sample=True))
        done, length, other = PROMPT_TOKENS, check(first, PROMPT_TOKENS), check(second, 38)
        for right, wrong in DRAFTS:
            draft = ids[length : length + right] + [ids[length + right] ^ 1] * wrong
            # A recurrent model computes the accepted tokens again, and any other may.
            results = steps.run(work(other - 1, other, 1, sample=True), work(done, length, 0, sample=True, draft=draft))
            assert len(results[1]["tokens"]) == right + 1
            done, length, other = length, check(results[1], length), check(results[0], other)
    assert depths.count(0) >= 5, depths
    assert depths.count(1) >= 2, depths
