"""A real Redis on loopback, which a test can empty, stop and start again."""

import socket
import subprocess
import tempfile
from typing import Self

from . import PATIENCE, free_ports, wait_until


class Redis:
    """`options` are redis-server's. With `tls`, they must give its certificate."""

    def __init__(self, *options: object, tls: bool = False) -> None:
        (self.port,) = free_ports(1)
        self.url = f"redis://127.0.0.1:{self.port}"
        self._folder = tempfile.TemporaryDirectory(prefix="redis")
        ports = ("--port", 0, "--tls-port", self.port, "--tls-auth-clients", "no") if tls else ("--port", self.port)
        self._line = ["redis-server", "--bind", "127.0.0.1", *ports, "--save", "", "--dir", self._folder.name, *options]
        self.start()

    def start(self) -> None:
        """It starts empty."""
        self.process = subprocess.Popen([str(word) for word in self._line], stdout=subprocess.DEVNULL)
        wait_until(self._listens, "Redis")

    def _listens(self) -> bool:
        assert self.process.poll() is None, "redis-server has exited"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def command(self, *words: str) -> list[str]:
        line = ["redis-cli", "-h", "127.0.0.1", "-p", str(self.port), *words]
        return subprocess.run(line, capture_output=True, text=True, check=True, timeout=PATIENCE).stdout.split()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self._folder.cleanup()
