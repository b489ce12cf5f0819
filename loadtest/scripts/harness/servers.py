"""Starts a server on loopback, and leaves nothing of it running afterwards."""

import contextlib
import http.client
import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from .setup import PEERS

# Long enough to download a model.
START_SECONDS = 900

# Gives a server's command line for a port.
Command = Callable[[int], list[str]]


@dataclass
class Server:
    port: int
    log: Path
    pid: int = 0
    started: float = field(default_factory=time.monotonic)

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def healthy(self) -> bool:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=5)) as connection:
            try:
                connection.request("GET", "/health")
                return connection.getresponse().status == 200
            except (OSError, http.client.HTTPException):
                return False

    def seconds_to_first_token(self) -> float:
        """Counted from the start of the process, so this must be its first request."""
        body = json.dumps({"prompt": "Hello", "max_tokens": 1, "temperature": 0, "stream": True})
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=600)) as connection:
            connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            if response.status != 200 or not any(line.startswith(b"data:") for line in response):
                sys.exit(f"{self.last_lines()}\nthe first request got status {response.status} and no token")
        return time.monotonic() - self.started

    def peak_mebibytes(self) -> float:
        """The sum of each process's peak resident memory. Pages that processes share count once for each."""
        statuses = {}
        for path in Path("/proc").glob("[0-9]*/status"):
            with contextlib.suppress(OSError):
                statuses[int(path.parent.name)] = dict(re.findall(r"(\w+):\s+(\d+)", path.read_text()))

        def kibibytes(pid: int) -> int:
            children = [child for child, status in statuses.items() if int(status["PPid"]) == pid]
            return int(statuses[pid].get("VmHWM", 0)) + sum(map(kibibytes, children))

        return kibibytes(self.pid) / 1024

    def last_lines(self) -> str:
        return "\n".join(self.log.read_text(errors="replace").splitlines()[-20:])


def shardfleet(binary: str, model: str, *flags: str) -> Command:
    return lambda port: [binary, "serve", "--model-id", model, "--hostname", "127.0.0.1", "--port", str(port), *flags]


def llama_cpp(python: str, model: Path, context: int | None) -> Command:
    """With a `context`, it has one slot of that many tokens."""
    slots = ["1", str(context)] if context else ["16", "2304"]
    return lambda port: [python, str(PEERS / "llama_server.py"), str(model / "model.gguf"), str(port), *slots]


def openvino(python: str, model: Path, _context: int | None) -> Command:
    script = str(PEERS / "openvino_server.py")
    return lambda port: [python, script, str(model / "model.gguf"), str(port), str(model / "tokenizer.json")]


def free_ports(count: int) -> list[int]:
    """They lie below those that Linux hands out, so no other program is given one while its service restarts."""
    ports: list[int] = []
    with contextlib.ExitStack() as stack:
        while len(ports) < count:
            with contextlib.suppress(OSError):
                listener = socket.create_server(("127.0.0.1", random.SystemRandom().randrange(20_000, 30_000)))
                ports.append(stack.enter_context(listener).getsockname()[1])
    return ports


def free_port() -> int:
    return free_ports(1)[0]


@contextlib.contextmanager
def running(command: Command) -> Iterator[Server]:
    with tempfile.NamedTemporaryFile(prefix="shardfleet-bench-") as log:
        server = Server(free_port(), Path(log.name))
        line = command(server.port)
        process = subprocess.Popen(line, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)
        server.pid = process.pid
        try:
            deadline = time.monotonic() + START_SECONDS
            while not server.healthy():
                if process.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"{server.last_lines()}\n{' '.join(line)} did not start")
                time.sleep(0.01)
            yield server
        finally:
            process.terminate()
            try:
                process.wait(5)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
