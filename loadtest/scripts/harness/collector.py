"""An OTLP collector that reads everything and keeps nothing, so that a benchmark measures only the sender.

It speaks just enough HTTP/2 to answer each gRPC call with an empty message.
"""

import contextlib
import socketserver
import threading
from collections.abc import Iterator

DATA, HEADERS, SETTINGS, PING, WINDOW_UPDATE = 0, 1, 4, 6, 8
END_STREAM = ACK = 1
END_HEADERS = 4
PREFACE_BYTES = 24
# In HPACK: `:status: 200` with the content type, and the trailer of success.
REPLY, SUCCESS = b"\x88\x0f\x10\x10application/grpc", b"\x00\x0bgrpc-status\x010"


class Collector(socketserver.ThreadingTCPServer):
    daemon_threads = True
    exports = 0

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.server_address[1]}"


class Connection(socketserver.StreamRequestHandler):
    server: Collector

    def send(self, kind: int, flags: int, stream: int, payload: bytes = b"") -> None:
        self.wfile.write(len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload)

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):
            self.rfile.read(PREFACE_BYTES)
            self.send(SETTINGS, 0, 0)
            while len(head := self.rfile.read(9)) == 9:
                self.answer(head[3], head[4], int.from_bytes(head[5:]), self.rfile.read(int.from_bytes(head[:3])))

    def answer(self, kind: int, flags: int, stream: int, payload: bytes) -> None:
        if kind in (SETTINGS, PING) and not flags & ACK:
            self.send(kind, ACK, 0, payload if kind == PING else b"")
        if kind == DATA and payload:
            for window in (0, stream):
                self.send(WINDOW_UPDATE, 0, window, len(payload).to_bytes(4))
        if kind == DATA and flags & END_STREAM:
            self.server.exports += 1
            self.send(HEADERS, END_HEADERS, stream, REPLY)
            self.send(DATA, 0, stream, bytes(5))
            self.send(HEADERS, END_HEADERS | END_STREAM, stream, SUCCESS)


@contextlib.contextmanager
def running() -> Iterator[Collector]:
    with Collector(("127.0.0.1", 0), Connection) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        try:
            yield collector
        finally:
            collector.shutdown()
