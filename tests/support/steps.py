"""Drives the ranks of one group by the step protocol, as a router does, to see what no client can."""

import contextlib
import functools
import queue
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Self

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory

from . import PATIENCE, wait_until
from .reflection import as_dict

PROTO = Path(__file__).parents[2] / "proto"
PACKAGE = "shardfleet.shard.v1"


@functools.cache
def message_types() -> list[Any]:
    """What a router sends, and what a shard does."""
    with tempfile.NamedTemporaryFile() as output:
        line = [sys.executable, "-m", "grpc_tools.protoc", "-I.", f"--descriptor_set_out={output.name}"]
        subprocess.run([*line, "shardfleet/shard/v1/shard.proto"], cwd=PROTO, check=True)
        pool = descriptor_pool.DescriptorPool()
        pool.Add(descriptor_pb2.FileDescriptorSet.FromString(output.read()).file[0])
    names = (f"{PACKAGE}.{name}" for name in ("RouterMessage", "ShardMessage"))
    return [message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in names]


class Steps:
    """Messages are dictionaries."""

    def __init__(self, addresses: list[str]) -> None:
        self._channels = [grpc.insecure_channel(it, options=[("grpc.enable_http_proxy", 0)]) for it in addresses]
        self._outboxes: list[queue.Queue[Any]] = []
        self._next = int(wait_until(self._attach, "every rank to finish starting")["attached"]["next_step"])

    def _attach(self) -> Any:
        (sent, received), path = message_types(), f"/{PACKAGE}.Shard/Steps"
        for outbox in self._outboxes:
            outbox.put(None)
        self._outboxes = [queue.Queue() for _ in self._channels]
        calls = (it.stream_stream(path, sent.SerializeToString, received.FromString) for it in self._channels)
        self._inboxes = [
            call(iter(outbox.get, None), timeout=4 * PATIENCE, wait_for_ready=True)
            for call, outbox in zip(calls, self._outboxes, strict=True)
        ]
        with contextlib.suppress(grpc.RpcError):
            attach = {"protocol_version": 1, "epoch": time.time_ns(), "group_size": len(self._channels)}
            return self._exchange(attach=attach)

    def _exchange(self, **message: Any) -> Any:
        for outbox in self._outboxes:
            outbox.put(json_format.ParseDict(message, message_types()[0]()))
        first, *_ = (as_dict(next(inbox)) for inbox in self._inboxes)
        return first

    def run(self, *work: dict[str, Any]) -> Any:
        """Rank 0's results."""
        step = {"id": self._next, "work": list(work), "deadline_ms": int(1000 * PATIENCE)}
        self._next += 1
        return self._exchange(step=step)["result"]["sequences"]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for outbox, channel in zip(self._outboxes, self._channels, strict=True):
            outbox.put(None)
            channel.close()
