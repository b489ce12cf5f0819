"""Processes that a benchmark kills, freezes and restarts, and a client that times each piece of a stream."""

import contextlib
import http.client
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, Self

PATIENCE = 120.0


def wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"waited {PATIENCE} s for {what}")
        time.sleep(0.02)


def json_events(log: Path) -> list[Any]:
    lines = log.read_text(errors="replace").splitlines(keepends=True)
    return [json.loads(line) for line in lines if line.startswith("{") and line.endswith("}\n")]


def resident_bytes(pid: int) -> int:
    """Without mapped files, which come and go with the page cache. It is 0 for a process that has ended."""
    with contextlib.suppress(OSError):
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
        return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("RssAnon:"))
    return 0


class Service:
    """A command that can be started again. Each life has its own log."""

    def __init__(self, name: str, port: int, folder: Path, *line: object) -> None:
        self.name, self.port, self.folder, self.line = name, port, folder, [str(word) for word in line]
        self.logs: list[Path] = []
        self.start()

    def start(self) -> None:
        self.logs.append(self.folder / f"{self.name}.{len(self.logs)}.log")
        with self.logs[-1].open("w") as log:
            self.process = self.spawn(log)

    def spawn(self, log: IO[Any]) -> subprocess.Popen[bytes]:
        return subprocess.Popen(self.line, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def end(self, number: signal.Signals = signal.SIGKILL) -> int:
        self.process.send_signal(number)
        return self.process.wait(PATIENCE)

    def resident_bytes(self) -> int:
        return resident_bytes(self.process.pid)

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end()


class PipedService(Service):
    """Its log passes through a pipe to another process, as in a container."""

    def spawn(self, log: IO[Any]) -> subprocess.Popen[bytes]:
        self.log_reader = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=log)
        assert self.log_reader.stdin
        with self.log_reader.stdin as pipe:
            return super().spawn(pipe)

    def end(self, number: signal.Signals = signal.SIGKILL) -> int:
        status = super().end(number)
        self.log_reader.send_signal(signal.SIGCONT)
        self.log_reader.wait(PATIENCE)
        return status


def program(name: str) -> str:
    found = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    return found or sys.exit(f"{name} is not installed; tests/run installs it")


def redis_server(port: int, folder: Path) -> Service:
    options = ("--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", folder)
    return Service("redis", port, folder, program("redis-server"), *options)


def call(port: int, path: str, body: object = None, timeout: float = PATIENCE) -> Any:
    """The JSON of a reply with status 200, `{}` if it is empty, or else `None`."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=timeout)) as connection:
        try:
            method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
            connection.request(method, path, content, {"Content-Type": "application/json"})
            response = connection.getresponse()
            return json.loads(response.read() or "{}") if response.status == 200 else None
        except (OSError, http.client.HTTPException):
            return None


def replicas(port: int, timeout: float = PATIENCE) -> list[Any]:
    fleet = call(port, "/v1/fleet", timeout=timeout) or {"models": []}
    return [replica for model in fleet["models"] for replica in model["replicas"]]


def ready_replicas(port: int) -> int:
    return sum(replica["state"] == "ready" and not replica["draining"] for replica in replicas(port))


@dataclass
class Stream:
    """What a streamed completion gave. `output` leaves out whatever may rightly differ between two runs."""

    began: float = field(default_factory=time.monotonic)
    times: list[float] = field(default_factory=list)
    texts: dict[int, str] = field(default_factory=dict)
    ids: dict[int, list[int]] = field(default_factory=dict)
    endings: list[tuple[int, str]] = field(default_factory=list)
    usage: list[tuple[int, int]] = field(default_factory=list)
    dones: int = 0
    error: str | None = None
    # The server behind a proxy that sets X-Upstream.
    upstream: str = ""
    last_id: str = ""

    @property
    def output(self) -> object:
        return self.texts, self.ids, sorted(self.endings), self.usage, self.dones, self.error

    def read(self, port: int, request: dict[str, Any], resumable: bool = False) -> Self:
        """If it is `resumable`, reading again adds the rest."""
        self.began, self.error = time.monotonic(), None
        headers = {"x-shardfleet-resumable": "true", "Last-Event-ID": self.last_id} if resumable else {}
        body = {**request, "stream": True, "stream_options": {"include_usage": True}, "return_token_ids": True}
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as connection:
            try:
                connection.request("POST", "/v1/completions", json.dumps(body), headers)
                response = connection.getresponse()
                self.upstream = response.headers.get("X-Upstream", "").split(", ")[-1]
                if response.status != 200:
                    self.error = f"status {response.status}: {response.read().decode()}"
                event: dict[bytes, bytes] = {}
                for line in response:
                    if line != b"\n":
                        name, _, value = line.strip().partition(b": ")
                        event[name] = value
                    elif b"data" in event:
                        self._add(event.pop(b"data"))
                        self.last_id = event.pop(b"id", b"").decode() or self.last_id
            except (OSError, http.client.HTTPException) as error:
                # A connection may break after the last event.
                self.error = self.error if self.dones else repr(error)
        return self

    def _add(self, data: bytes) -> None:
        if data == b"[DONE]":
            self.dones += 1
            return
        event = json.loads(data)
        if "error" in event:
            self.error = str(event["error"])
        if usage := event.get("usage"):
            self.usage.append((usage["prompt_tokens"], usage["completion_tokens"]))
        for choice in event.get("choices", []):
            index = choice["index"]
            self.times.append(time.monotonic())
            self.texts[index] = self.texts.get(index, "") + choice["text"]
            self.ids.setdefault(index, []).extend(choice.get("token_ids") or [])
            if choice["finish_reason"]:
                self.endings.append((index, choice["finish_reason"]))
