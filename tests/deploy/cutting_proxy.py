"""A proxy on loopback that breaks streams, as a load balancer does when a router dies."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

from support.client import Client

CUT = "cut"


class CuttingProxy(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, server: Client) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.upstream, self.url = server, f"http://127.0.0.1:{self.server_port}"
        # What happens to each POST in turn: `CUT`, or a status to answer with. Later ones pass.
        self.faults: list[str | int] = []
        self.last_event_ids: list[str | None] = []

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    server: CuttingProxy

    def do_GET(self) -> None:
        self.forward(None, is_cut=False)

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.last_event_ids.append(self.headers["Last-Event-ID"])
        fault = self.server.faults.pop(0) if self.server.faults else None
        if isinstance(fault, int):
            self.send_error(fault)
        else:
            self.forward(body, is_cut=fault == CUT)

    def forward(self, body: bytes | None, is_cut: bool) -> None:
        with contextlib.closing(self.server.upstream.connect()) as connection, contextlib.suppress(ConnectionError):
            connection.request(self.command, self.path, body, dict(self.headers))
            response = connection.getresponse()
            content = response.read()
            self.send_response_only(response.status)
            for name, value in response.getheaders():
                if name.lower() != "transfer-encoding":
                    self.send_header(name, value)
            self.end_headers()
            # The fifth event lacks only the blank line that ends it, so neither its text nor its id may count.
            self.wfile.write(b"\n\n".join(content.split(b"\n\n")[:5]) + b"\n" if is_cut else content)

    def log_message(self, format: str, *args: Any) -> None:
        """The test reads what it needs."""
