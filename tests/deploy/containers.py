"""Stands in for a container engine: each container is a process with a loopback address and folders of its own.

Commands, variables and files are used as they are shipped, but for three replacements: 0.0.0.0 and localhost become
the container's address, another container's name becomes that one's, and mounted paths become folders of this machine.
"""

import contextlib
import ipaddress
import json
import os
import re
import secrets
import socket
import subprocess
from collections.abc import Iterator
from pathlib import Path

from support import PATIENCE
from support.process import Environment, Process, Services

DEPLOY = Path(__file__).parents[2] / "deploy"


def image_settings(target: str) -> tuple[list[str], dict[str, str]]:
    """The entry point and the variables of one of the Dockerfile's targets."""
    (stage,) = (stage for stage in (DEPLOY / "Dockerfile").read_text().split("\nFROM ") if f" AS {target}\n" in stage)
    assert "\nUSER 10001:10001\n" in stage
    pairs = (pair.split("=", 1) for line in re.findall(r"^ENV (.*)", stage, re.M) for pair in line.split())
    return json.loads(re.findall(r"^ENTRYPOINT (.*)", stage, re.M)[0]), dict(pairs)


def listens(host: str, port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


@contextlib.contextmanager
def program(line: list[str], log: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Runs another maker's server, with none of this environment's settings."""
    with log.open("w") as output:
        environment = {"PATH": os.environ["PATH"]}
        process = subprocess.Popen(line, env=environment, cwd=log.parent, stdout=output, stderr=output)
        try:
            yield process
        finally:
            process.kill()
            process.wait(PATIENCE)
            print(f"--- {line!r}", *log.read_text(errors="replace").splitlines()[-20:], sep="\n")


class Network(Services):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._programs = contextlib.ExitStack()
        self.callback(self._programs.close)
        self.folder = folder
        self.addresses: dict[str, str] = {}
        # Ports are fixed, so tests that run together keep apart by address.
        self._base = ipaddress.IPv4Address("127.1.0.0") + 256 * secrets.randbelow(60_000)

    def add(self, name: str) -> str:
        return self.addresses.setdefault(name, str(self._base + len(self.addresses) + 1))

    def localize(self, name: str, text: str, mounts: dict[str, Path] | None = None) -> str:
        text = re.sub(r"\b(0\.0\.0\.0|localhost)\b", self.addresses[name], text)
        text = re.sub(r"[\w-]+(?=:\d)", lambda host: self.addresses.get(host[0], host[0]), text)
        for inside, outside in (mounts or {}).items():
            text = re.sub(rf"(?:^|(?<==)){re.escape(inside)}(?=/|$)", str(outside), text)
        return text

    def volume(self, name: str) -> Path:
        (folder := self.folder / "volumes" / name).mkdir(parents=True, exist_ok=True)
        return folder

    def run_image(
        self, name: str, image: str, args: list[str], env: dict[str, str], mounts: dict[str, Path]
    ) -> Process:
        entry_point, variables = image_settings("cuda" if image.endswith("-cuda") else "cpu")
        assert entry_point == ["shardfleet"]
        environment: Environment = {"HF_HUB_OFFLINE": None}
        environment |= {key: self.localize(name, value, mounts) for key, value in (variables | env).items()}
        command, *flags = args
        flags = [self.addresses.get(flag) or self.localize(name, flag, mounts) for flag in flags]
        return self.start(command, *flags, env=environment, json_output=False)

    def run_program(self, name: str, line: list[str], mounts: dict[str, Path] | None = None) -> None:
        line = [self.localize(name, word, mounts) for word in line]
        self._programs.enter_context(program(line, self.volume(f"{name}-root") / "log"))
