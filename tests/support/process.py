"""Runs the binary under test, follows its log, and ends whatever it started."""

import contextlib
import json
import os
import re
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

from . import PATIENCE, procfs, wait_until
from .client import Client

BINARY = os.environ.get("SHARDFLEET_BIN") or str(Path(__file__).parents[2] / "target" / "release" / "shardfleet")

Event = dict[str, Any]
Environment = dict[str, str | None]


def environment(changes: Environment | None) -> dict[str, str]:
    """Flags are also read from variables as common as PORT, so none is inherited. `None` removes a variable."""
    base: Environment = {"PATH": os.environ["PATH"], "HOME": str(Path.home()), "HF_HUB_OFFLINE": "1"}
    return {name: value for name, value in (base | (changes or {})).items() if value is not None}


def run(*args: object, env: Environment | None = None, stdin: str = "") -> subprocess.CompletedProcess[str]:
    """Runs a command that starts no other process."""
    line = [BINARY, *map(str, args)]
    return subprocess.run(line, env=environment(env), input=stdin, capture_output=True, text=True, timeout=PATIENCE)


class Process:
    """A service in a process group of its own."""

    def __init__(self, *args: object, env: Environment | None = None, json_output: bool = True) -> None:
        self.lines: list[str] = []
        self.events: list[Event] = []
        self._births: dict[int, int | None] = {}
        self._changed = threading.Condition()
        self._log_ended = False
        self.scratch = tempfile.TemporaryDirectory(prefix="sf")  # Short, as socket paths must be.
        self.popen = subprocess.Popen(
            [BINARY, *map(str, args), *(["--json-output"] if json_output else [])],
            env=environment({"TMPDIR": self.scratch.name, **(env or {})}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            # Not a session too: Linux schedules sessions apart, so a thread that yields would keep its core.
            process_group=0,
        )
        self.pid = self.popen.pid
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self) -> None:
        assert self.popen.stdout
        with self.popen.stdout as output:
            for line in output:
                with self._changed:
                    self.lines.append(line.rstrip("\n"))
                    if line.startswith("{"):
                        with contextlib.suppress(json.JSONDecodeError):
                            self._record(json.loads(line))
                    self._changed.notify_all()
        with self._changed:
            self._log_ended = True
            self._changed.notify_all()

    def _record(self, event: Event) -> None:
        if event["message"] == "started a shard":
            self._births[event["pid"]] = procfs.birth(event["pid"])
        self.events.append(event)

    @property
    def log(self) -> str:
        return "\n".join(self.lines)

    def find(self, message: str, **fields: object) -> list[Event]:
        wanted = {"message": message, **fields}.items()
        return [event for event in self.events if all(event.get(key) == value for key, value in wanted)]

    def wait_for_log(self, condition: Callable[[], object], what: str) -> None:
        with self._changed:
            self._changed.wait_for(lambda: condition() or self._log_ended, PATIENCE)
            assert condition(), f"the log never showed {what}:\n{self.log}"

    def event(self, message: str, index: int = 0, **fields: object) -> Event:
        """Waits for the matching event with that index."""
        self.wait_for_log(lambda: len(self.find(message, **fields)) > index, f"{message!r} {fields} number {index + 1}")
        return self.find(message, **fields)[index]

    def failure_reports(self) -> list[str]:
        errors = [event["message"] for event in self.events if event["level"] == "ERROR"]
        return [message for message in errors if message.startswith("rank ") and " failed while " in message]

    def shard_pids(self, replica: int = 0) -> list[int]:
        """The newest process of each rank."""
        pids = {event["shard"]: event["pid"] for event in self.find("started a shard", replica=replica)}
        return [pids[rank] for rank in sorted(pids)]

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        """Holds the first shard still, so that a request lasts as long as a test needs on any machine."""
        pid = self.shard_pids()[0]
        os.kill(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(pid, signal.SIGCONT)

    def living_shards(self) -> list[int]:
        return [pid for pid, birth in list(self._births.items()) if birth is not None and procfs.birth(pid) == birth]

    def listening(self) -> Client:
        """A client for the HTTP port, which may not be ready."""
        self.wait_for_log(self._http_addresses, "the HTTP address")
        return Client(self._http_addresses()[0])

    def _http_addresses(self) -> list[str]:
        return [event["address"] for event in self.find("listening") if event["role"] in ("launcher", "router")]

    def ready(self) -> Client:
        self.event("ready")
        return self.listening()

    def exit_status(self) -> int:
        wait_until(lambda: self.popen.poll() is not None, "the process to exit")
        self._reader.join(PATIENCE)
        return self.popen.returncode

    def refusal(self) -> str:
        """The errors of a process that must fail without ever serving. Its other lines could hold any word."""
        self.wait_for_log(lambda: self._log_ended or self.find("ready"), "an exit")
        assert not self.find("ready"), self.log
        assert self.exit_status() > 0, self.log
        return "\n".join(line for line in self.lines if not re.search('"level": ?"(TRACE|DEBUG|INFO|WARN)"', line))

    def kill(self) -> None:
        """Ends the process and its shards, frozen ones too."""
        if self.popen.poll() is None:
            os.killpg(self.pid, signal.SIGKILL)
        self.popen.wait()
        for pid in self.living_shards():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self._reader.join(PATIENCE)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self.scratch.cleanup()
        print(f"--- {self.popen.args!r}", *self.lines[-60:], sep="\n")  # pytest shows this if the test failed.


class Services(contextlib.ExitStack[None]):
    """Starts services, and ends them all on exit."""

    def start(self, *args: object, env: Environment | None = None, json_output: bool = True) -> Process:
        return self.enter_context(Process(*args, env=env, json_output=json_output))

    def serve(self, model: object, *flags: object, env: Environment | None = None) -> Process:
        port = () if "--port" in flags else ("--port", 0)
        return self.start("serve", "--model-id", model, "--device", "cpu", *port, *flags, env=env)
