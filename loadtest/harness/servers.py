"""Starts a server on loopback, and leaves nothing of it running afterwards."""

import contextlib
import http.client
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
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

    def last_lines(self) -> str:
        return "\n".join(self.log.read_text(errors="replace").splitlines()[-20:])


def shardfleet(binary: str, model: str, *flags: str) -> Command:
    return lambda port: [binary, "serve", "--model-id", model, "--hostname", "127.0.0.1", "--port", str(port), *flags]


def llama_cpp(python: str, model: Path) -> Command:
    return lambda port: [python, str(PEERS / "llama_server.py"), str(model / "model.gguf"), str(port)]


def openvino(python: str, model: Path) -> Command:
    script = str(PEERS / "openvino_server.py")
    return lambda port: [python, script, str(model / "model.gguf"), str(port), str(model / "tokenizer.json")]


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def free_port() -> int:
    return free_ports(1)[0]


@contextlib.contextmanager
def running(command: Command) -> Iterator[Server]:
    with tempfile.NamedTemporaryFile(prefix="shardfleet-bench-") as log:
        server = Server(free_port(), Path(log.name))
        line = command(server.port)
        process = subprocess.Popen(line, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)
        try:
            deadline = time.monotonic() + START_SECONDS
            while not server.healthy():
                if process.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"{server.last_lines()}\n{' '.join(line)} did not start")
                time.sleep(0.05)
            yield server
        finally:
            process.terminate()
            try:
                process.wait(5)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
