"""The stage that times each source of drafts. No speed fails it.

Random weights agree on nothing, so a bias makes every guess right. Each figure is the most that its source can give.
"""

from __future__ import annotations

import dataclasses
import shutil
import time
from typing import Any

from .comparing import REPEATING, transformers
from .models import Shape
from .session import Failed, Session
from .speed import STANDARD_LOADS, timed_shape, tuned_server


class WithHead(Shape):
    """GLM-4.5 with dense layers only, and a head for multi-token prediction."""

    def tensors(self) -> dict[str, tuple[int, ...]]:
        tensors, head = super().tensors(), f"model.layers.{self.layers}."
        first = {name.removeprefix("model.layers.0."): size for name, size in tensors.items() if ".layers.0." in name}
        first |= {f"{name}.weight": (self.hidden,) for name in ("enorm", "hnorm", "shared_head.norm")}
        first["eh_proj.weight"] = (self.hidden, 2 * self.hidden)
        return tensors | {head + name: size for name, size in first.items()}

    def config(self) -> dict[str, Any]:
        family = {"architectures": ["Glm4MoeForCausalLM"], "model_type": "glm4_moe"}
        return super().config() | family | {"first_k_dense_replace": self.layers, "num_nextn_predict_layers": 1}


def speculation(session: Session) -> None:
    session.wait_for_quiet()
    count, plain = 16 if session.small else 512, timed_shape(session)
    shape = dataclasses.replace(WithHead(*dataclasses.astuple(plain)), name=f"{plain.name}-with-head")
    # Llama 3.2 1B, if the model is of real size.
    small = Shape("draft", 2048, 8192, heads=32, kv_heads=8, head_dim=64, vocab=plain.vocab, layers=16)
    draft = (dataclasses.replace(plain, name="draft", layers=1) if session.small else small).write(session.scratch)
    sources = {
        "none": (),
        "n-grams": ("--speculate=8",),
        "a draft model": (f"--draft-model-id={draft}",),
        "the model's head": ("--draft-head",),
    }
    session.say(
        "One stream whose every guess is right.\n\n| drafts | tokens a second | accepted |\n| --- | --- | --- |"
    )
    for name, flags in sources.items():
        with tuned_server(session, shape, "--num-shard=1", *flags) as server:
            started = time.monotonic()
            rate = len(list(server.stream([5] * 32, count, **REPEATING))) / (time.monotonic() - started)
            drafted, accepted = (server.replica()[key] for key in ("tokens_drafted", "drafts_accepted"))
        session.say(f"| {name} | {rate:.0f} | {accepted} of {drafted} |")
        if name in ("a draft model", "the model's head") and not accepted:
            raise Failed(f"no guess of {name} was accepted")
    shutil.rmtree(session.scratch / shape.name)
    if theirs := transformers(session, "speed", plain.write(session.scratch), STANDARD_LOADS):
        session.say("\ntransformers gave " + ", ".join(f"{rate:.0f} on {load}" for load, rate in theirs.items()) + ".")
