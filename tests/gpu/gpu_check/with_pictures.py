"""Writes the small checkpoints that take pictures or that retrieve, and prints the calls that were recorded on each.

It runs as a program, because it needs numpy and safetensors. Usage: with_pictures.py FOLDER
"""

import json
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[2]))

from reference import load, pictures, retrieval


def write_all(parent: Path) -> dict[str, Any]:
    written: dict[str, Any] = {}
    for name, record in load("pictures")["random"].items():
        bodies = {case: pictures.request(turns) for case, turns in pictures.CONVERSATIONS.items()}
        calls = [{"path": "/v1/chat/completions", "body": bodies[it], "reply": record["replies"][it]} for it in bodies]
        written[name] = {"folder": str(pictures.write(name, parent / f"pictures-{name}")), "flags": [], "calls": calls}
    for name, case in retrieval.RANDOM.items():
        folder = str(retrieval.write(name, parent / f"retrieval-{name}"))
        written[name] = {"folder": folder, "flags": case.flags, "calls": load("retrieval")[name]["calls"]}
    return written


if __name__ == "__main__":
    print(json.dumps(write_all(Path(sys.argv[1]))))
