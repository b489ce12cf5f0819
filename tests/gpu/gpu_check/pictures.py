"""The stage for vision towers, and for the encoders that are recorded call by call, against transformers."""

from __future__ import annotations

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from .comparing import FLOAT16, close
from .encoders import post
from .recorded import paired_logprobs, paired_numbers
from .server import Server
from .session import Failed, Session, Skipped

FEW_CHECKPOINTS = ("smolvlm2", "mpnet")


def pictures(session: Session) -> None:
    if session.run(session.python, "-c", "import numpy, safetensors").returncode != 0:
        raise Skipped("it needs numpy and safetensors: `--python` names an interpreter that has them")
    written = session.run(session.python, Path(__file__).with_name("with_pictures.py"), session.scratch)
    if written.returncode != 0:
        raise Failed(f"the checkpoints could not be written: {written.stderr[-2000:]}")

    def check(name: str, record: Any) -> bool:
        chats = "messages" in record["calls"][0]["body"]
        budgets = (
            ("--max-batch-total-tokens=512", "--max-batch-prefill-tokens=48")
            if chats
            else ("--max-batch-prefill-tokens=402",)
        )
        flags = ("--dtype=float16", "--max-batch-size=4", *budgets, *record["flags"])
        pairs, pair = [], paired_logprobs if chats else paired_numbers
        with Server(session, record["folder"], *flags, own_budgets=True) as server:
            for call in record["calls"]:
                pairs += pair(json.loads(post(server, call["path"], call["body"])), call["reply"])
        return close(session, f"{name} against transformers", pairs, FLOAT16)

    records = json.loads(written.stdout)
    names = FEW_CHECKPOINTS if session.small else list(records)
    with ThreadPoolExecutor(8) as pool:
        verdicts = list(pool.map(lambda name: check(name, records[name]), names))
    if not all(verdicts):
        raise Failed("the results differ too much")
