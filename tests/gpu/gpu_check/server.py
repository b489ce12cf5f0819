"""A `shardfleet serve` process on loopback."""

from __future__ import annotations

import http.client
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .session import Failed, Session

SMALL_BUDGETS = ("--max-batch-prefill-tokens=64", "--max-batch-size=8", "--max-batch-total-tokens=2048")


class Server:
    def __init__(
        self,
        session: Session,
        model: Path,
        *flags: object,
        device: str = "cuda",
        own_budgets: bool = False,
        variables: dict[str, str] | None = None,
    ) -> None:
        self.session = session
        self.log = Path(tempfile.mkdtemp(dir=session.scratch)) / "log"
        line = [session.binary, "serve", model, "--device", device, "--hostname=127.0.0.1", "--port=0", "--json-output"]
        words = [str(word) for word in (*line, *flags, *(SMALL_BUDGETS if session.small and not own_budgets else ()))]
        self.started = time.monotonic()
        with self.log.open("w") as log:
            self.process = subprocess.Popen(words, stdout=log, stderr=log, env={**os.environ, **(variables or {})})

    def __enter__(self) -> Server:
        try:
            while not (ready := self.events("ready")):
                if self.process.poll() is not None:
                    raise Failed("the server did not start")
                time.sleep(min(0.02, self.session.seconds_left()))
        except BaseException as error:
            self.__exit__(type(error))
            raise
        self.seconds_to_ready = time.monotonic() - self.started
        self.url: str = ready[0]["url"]
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        # An orderly stop returns only when the shards have given their memory back.
        self.process.terminate()
        try:
            self.process.wait(10)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        if error:
            self.session.quote("\n".join(self.log.read_text().splitlines()[-25:]))

    def all_events(self) -> list[Any]:
        lines = self.log.read_text().splitlines()
        return [json.loads(line) for line in lines if line.startswith("{") and line.endswith("}")]

    def events(self, message: str) -> list[Any]:
        return [event for event in self.all_events() if event["message"] == message]

    def lines_with(self, words: str) -> list[str]:
        return [event["message"] for event in self.all_events() if words in event["message"]]

    def multiplies_in_fp8(self) -> bool:
        return bool(self.lines_with("run on the FP8 tensor cores"))

    def connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=self.session.seconds_left())

    def replica(self) -> Any:
        connection = self.connect()
        connection.request("GET", "/v1/fleet")
        return json.load(connection.getresponse())["models"][0]["replicas"][0]

    def post(self, prompt: list[int], count: int, **fields: object) -> http.client.HTTPResponse:
        body = {"prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True, "logprobs": 1}
        connection = self.connect()
        content = json.dumps({**body, "return_token_ids": True, **fields})
        connection.request("POST", "/v1/completions", content, {"Content-Type": "application/json"})
        response = connection.getresponse()
        if response.status != 200:
            raise Failed(f"status {response.status}: {response.read().decode()}")
        return response

    def stream(self, prompt: list[int], count: int, **fields: object) -> Iterator[tuple[int, float]]:
        """Each token of a greedy reply, with its logprob."""
        with self.post(prompt, count, stream=True, **fields) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    chunk = json.loads(line.removeprefix(b"data: "))
                    if "error" in chunk:
                        raise Failed(f"the stream ended with {chunk['error']}")
                    for choice in chunk["choices"]:
                        if choice.get("token_ids"):
                            yield from zip(choice["token_ids"], choice["logprobs"]["token_logprobs"])

    def score(self, ids: list[int], **fields: object) -> list[float]:
        """The logprob of each token after the first."""
        with self.post(ids, 0, echo=True, **fields) as response:
            return list(json.load(response)["choices"][0]["logprobs"]["token_logprobs"][1:])
