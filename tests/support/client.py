"""A plain HTTP client that shows the bytes, and can leave in the middle of a request."""

import contextlib
import http.client
import json
import socket
import threading
from dataclasses import dataclass, field
from typing import Any, Self

from . import PATIENCE, wait_until

JSON = {"Content-Type": "application/json"}

# More tokens than a test waits for, so a stream with this limit runs until it is closed.
ENDLESS = 7000


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    text: str

    def json(self, status: int = 200) -> Any:
        assert self.status == status, f"status {self.status}, not {status}: {self.text[:2000]}"
        return json.loads(self.text)

    def data_lines(self) -> list[str]:
        assert self.status == 200, self.text
        return [line.removeprefix("data:").strip() for line in self.text.split("\n") if line.startswith("data:")]

    def events(self) -> list[Any]:
        return [json.loads(data) for data in self.data_lines() if data != "[DONE]"]


@dataclass
class Generation:
    """A completion, streamed or not. Two are equal if the model's output is, to the last bit."""

    ids: list[int] = field(default_factory=list)
    logprobs: list[float | None] = field(default_factory=list)
    alternatives: list[Any] = field(default_factory=list)
    text: str = ""
    finish_reason: str | None = None
    usage: dict[str, Any] = field(default_factory=dict, compare=False)

    def add(self, chunk: dict[str, Any]) -> Self:
        self.usage = chunk.get("usage") or self.usage
        for choice in chunk["choices"]:
            self.ids += choice.get("token_ids") or []
            self.text += choice["text"]
            self.finish_reason = choice["finish_reason"]
            if scores := choice.get("logprobs"):
                self.logprobs += scores["token_logprobs"]
                self.alternatives += scores.get("top_logprobs") or []
        return self

    @property
    def cached_tokens(self) -> int:
        return int(self.usage["prompt_tokens_details"]["cached_tokens"])


def completion(prompt: str | list[int], max_tokens: int, **fields: Any) -> dict[str, Any]:
    """A request that is greedy and runs to its limit, unless `fields` say otherwise."""
    defaults = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
    return {"prompt": prompt, "max_tokens": max_tokens, **defaults, **fields}


class Client:
    def __init__(self, address: str) -> None:
        self.address = address
        self.url = f"http://{address}"

    def connect(self) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection(self.address, timeout=PATIENCE)
        connection.connect()
        return connection

    def send(self, path: str, body: object, headers: dict[str, str] | None = None) -> http.client.HTTPConnection:
        """Sends a request, and leaves the reply unread."""
        connection = self.connect()
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):  # A refusal may come before the body's end.
            connection.request("POST", path, content, JSON | (headers or {}))
        return connection

    def post(self, path: str, body: object, headers: dict[str, str] | None = None) -> Reply:
        return read_reply(self.send(path, body, headers))

    def get(self, path: str, headers: dict[str, str] | None = None) -> Reply:
        connection = self.connect()
        connection.request("GET", path, headers=headers or {})
        return read_reply(connection)

    def health(self) -> int | None:
        """The status of /health, or `None` if nothing is listening."""
        try:
            return self.get("/health").status
        except ConnectionError:
            return None

    def replica(self) -> Any:
        return self.get("/v1/fleet").json()["models"][0]["replicas"][0]

    def replicas(self) -> list[Any]:
        """Of every model."""
        return [replica for model in self.get("/v1/fleet").json()["models"] for replica in model["replicas"]]

    def wait_for_replicas(self, count: int) -> None:
        wait_until(lambda: [each["state"] for each in self.replicas()] == ["ready"] * count, f"{count} ready replicas")

    def wait_for_replica(self, **wanted: int) -> None:
        wait_until(lambda: wanted.items() <= self.replica().items(), f"a replica with {wanted}")

    def wait_for_idle(self) -> None:
        self.wait_for_replica(queued=0, running=0, kv_blocks_used=0)

    def complete(self, prompt: str | list[int], max_tokens: int, **fields: Any) -> Generation:
        return Generation().add(self.post("/v1/completions", completion(prompt, max_tokens, **fields)).json())

    def stream(self, prompt: str | list[int], max_tokens: int, **fields: Any) -> "Stream":
        body = completion(prompt, max_tokens, stream=True, stream_options={"include_usage": True}, **fields)
        return Stream(self.send("/v1/completions", body))

    def chat(self, content: object, **fields: Any) -> Reply:
        body = {"messages": [{"role": "user", "content": content}], "temperature": 0, **fields}
        return self.post("/v1/chat/completions", body)

    def score(self, ids: list[int]) -> list[float]:
        """The log-probability of each token after the first."""
        first, *rest = self.complete(ids, 0, echo=True, logprobs=1).logprobs
        scores = [value for value in rest if value is not None]
        assert first is None
        assert len(scores) == len(rest) == len(ids) - 1
        return scores


def read_reply(connection: http.client.HTTPConnection) -> Reply:
    with contextlib.closing(connection):
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read().decode())


class Stream:
    """A streamed completion, read in the background."""

    def __init__(self, connection: http.client.HTTPConnection) -> None:
        self.received = Generation()
        self.pieces: list[str] = []
        self.error: str | None = None
        self._connection = connection
        self._socket = connection.sock
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self) -> None:
        with contextlib.closing(self._connection):
            try:
                self.error = self._read_events(self._connection.getresponse())
            except Exception as error:  # Reported on the test's thread.
                self.error = f"broken stream: {error!r}"

    def _read_events(self, response: http.client.HTTPResponse) -> str | None:
        if response.status != 200:
            return f"status {response.status}: {response.read().decode()}"
        for line in response:
            if line.strip() == b"data: [DONE]":
                return None
            if line.startswith(b"data:"):
                chunk = json.loads(line.removeprefix(b"data:"))
                if "error" in chunk:
                    return f"error event: {chunk['error']}"
                self.pieces += [choice["text"] for choice in chunk["choices"]]
                self.received.add(chunk)
        return "broken stream: no [DONE]"

    @property
    def open(self) -> bool:
        return self._reader.is_alive()

    @property
    def count(self) -> int:
        return len(self.received.ids)

    def wait_for_tokens(self, count: int) -> Self:
        wait_until(lambda: self.count >= count or not self.open, f"{count} tokens")
        assert self.count >= count, self.error
        return self

    def wait_for_end(self) -> None:
        wait_until(lambda: not self.open, "the end of the stream")

    def result(self) -> Generation:
        self.wait_for_end()
        assert self.error is None, self.error
        return self.received

    def failure(self) -> str:
        """What the server said when it gave up. Merely dropping the connection does not count."""
        self.wait_for_end()
        assert self.error is not None, "the stream succeeded"
        assert not self.error.startswith("broken stream"), self.error
        return self.error

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self.wait_for_end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
