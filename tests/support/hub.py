"""A model hub on loopback that serves one folder, speaks the real protocol, and records each request."""

import contextlib
import hashlib
import json
import threading
import urllib.parse
from collections import Counter
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, Self

from . import PATIENCE
from .process import Environment

MODEL_ID = "example/tiny"
COMMIT = "0123456789abcdef0123456789abcdef01234567"


@dataclass
class Request:
    method: str
    path: str
    file: str | None
    first_byte: int


class Hub(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, folder: Path) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        self.requests: list[Request] = []
        self.token: str | None = None
        # Answers every request with this status.
        self.outage: int | None = None
        # While this is clear, each weights file stops half-way.
        self.flowing = threading.Event()
        self.flowing.set()

    def environment(self, cache: Path) -> Environment:
        return {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": None,
        }

    def downloads(self) -> Counter[str]:
        return Counter(request.file for request in self.requests if request.method == "GET" and request.file)

    def etag(self, name: str) -> str:
        """The SHA-256 of a file in large-file storage, or git's id for any other."""
        content = self.files[name]
        if name.endswith(".safetensors"):
            return hashlib.sha256(content).hexdigest()
        return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()

    def listing(self, with_blobs: bool) -> bytes:
        def sibling(name: str) -> dict[str, Any]:
            size, etag = len(self.files[name]), self.etag(name)
            stored = (
                {"blobId": etag[:40], "lfs": {"sha256": etag, "size": size}} if len(etag) == 64 else {"blobId": etag}
            )
            return {"rfilename": name, **({"size": size, **stored} if with_blobs else {})}

        return json.dumps({"id": MODEL_ID, "sha": COMMIT, "siblings": list(map(sibling, self.files))}).encode()

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.flowing.set()
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    server: Hub

    def do_GET(self) -> None:
        with contextlib.suppress(ConnectionError):  # Tests kill clients in the middle of a download.
            self.answer()

    do_HEAD = do_GET

    def answer(self) -> None:
        hub, url = self.server, urllib.parse.urlsplit(self.path)
        revision, _, name = url.path.removeprefix(f"/{MODEL_ID}/resolve/").partition("/")
        file = name if revision in ("main", COMMIT) and name in hub.files else None
        first_byte = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")[0])
        hub.requests.append(Request(self.command, url.path, file, first_byte))

        if hub.outage:
            self.reply(hub.outage, {})
        elif hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self.reply(401, {"X-Error-Code": "GatedRepo"})
        elif url.path in [f"/api/models/{MODEL_ID}{rest}" for rest in ("", "/revision/main", f"/revision/{COMMIT}")]:
            self.reply(200, {"Content-Type": "application/json"}, hub.listing("blobs=true" in url.query.lower()))
        elif file:
            self.send_file(file, first_byte)
        elif revision in ("main", COMMIT):
            self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        else:
            self.reply(404, {"X-Error-Code": "RevisionNotFound" if MODEL_ID in url.path else "RepoNotFound"})

    def send_file(self, name: str, first_byte: int) -> None:
        content = self.server.files[name]
        headers = {"ETag": f'"{self.server.etag(name)}"', "X-Repo-Commit": COMMIT, "Accept-Ranges": "bytes"}
        if "Range" not in self.headers:
            self.reply(200, headers, content, pausable=name.endswith(".safetensors"))
        elif first_byte >= len(content):
            self.reply(416, {"Content-Range": f"bytes */{len(content)}"})
        else:
            last_byte = min(int(self.headers["Range"].partition("-")[2] or len(content)), len(content) - 1)
            headers["Content-Range"] = f"bytes {first_byte}-{last_byte}/{len(content)}"
            self.reply(206, headers, content[first_byte : last_byte + 1], pausable=name.endswith(".safetensors"))

    def reply(self, status: int, headers: dict[str, str], body: bytes = b"", pausable: bool = False) -> None:
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2])
            if pausable:
                self.server.flowing.wait(PATIENCE)
            self.wfile.write(body[len(body) // 2 :])

    def log_message(self, format: str, *args: Any) -> None:
        """Requests are recorded instead."""
