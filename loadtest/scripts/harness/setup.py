"""Builds and installs what a benchmark runs. Nothing but cargo's output is written inside the checkout."""

import argparse
import json
import os
import subprocess
import sys
import urllib.parse
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
SCRIPTS = ROOT / "loadtest" / "scripts"
PEERS = SCRIPTS / "peers"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shardfleet"


def note(message: str) -> None:
    """Progress goes to stderr, which leaves stdout to the results."""
    print(message, file=sys.stderr, flush=True)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    """A parser with the options that every script has."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub id or a folder")
    parser.add_argument("--rounds", type=positive, default=3, help="each figure is the median of this many")
    parser.add_argument("--json", action="store_true", help="print JSON, with every round's figure")
    return parser


def run(command: list[str], failure: str) -> str:
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if result.returncode != 0:
        sys.exit(f"{result.stdout}{failure}")
    return result.stdout


def build(name: str, *selection: str) -> str:
    command = ["cargo", "build", "--release", "--locked", "--manifest-path", str(ROOT / "Cargo.toml"), *selection]
    messages = run([*command, "--message-format=json-render-diagnostics"], "the release build failed")
    executables = [json.loads(line).get("executable") for line in messages.splitlines()]
    return str(next(path for path in executables if path and Path(path).name == name))


def release_binary() -> str:
    """Builds shardfleet, unless SHARDFLEET_BIN names the binary to use."""
    return os.environ.get("SHARDFLEET_BIN") or build("shardfleet")


def example(name: str) -> str:
    """Builds a program of loadtest/examples, unless cargo has put one beside SHARDFLEET_BIN."""
    if (given := os.environ.get("SHARDFLEET_BIN")) and (beside := Path(given).parent / "examples" / name).exists():
        return str(beside)
    return build(name, "--package", "shardfleet", "--package", "shardfleet-loadtest", "--example", name)


def peer_python(name: str = "peers", requirements: Path = PEERS / "requirements.txt") -> str:
    """The interpreter of an environment that has these requirements: by default, both peers that generate."""
    folder = CACHE / name
    python, installed = str(folder / "bin" / "python"), folder / "requirements.txt"
    if not installed.exists() or installed.read_text() != requirements.read_text():
        note(f"installing the peers in {folder}")
        venv.create(folder, with_pip=True, symlinks=True)
        run([python, "-m", "pip", "install", "--quiet", "-r", str(requirements)], "the peers could not be installed")
        installed.write_text(requirements.read_text())
    return python


def converted_model(python: str, model: str, kind: str) -> Path:
    """A folder with the model as a model.gguf of this kind, and its tokenizer.json."""
    local = Path(model).is_dir()
    folder = CACHE / "gguf" / ("local" if local else urllib.parse.quote(model, safe="")) / kind
    if local or not (folder / "model.gguf").exists():  # A folder's files may have changed.
        note(f"converting {model} into {folder}")
        folder.mkdir(parents=True, exist_ok=True)
        run([python, str(PEERS / "to_gguf.py"), model, kind, str(folder)], f"{model} could not be converted")
    return folder
