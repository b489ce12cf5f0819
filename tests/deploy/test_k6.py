"""k6 chats with the server, and fails when the server refuses it."""

import json
import os
import subprocess

from containers import DEPLOY
from support import PATIENCE


def test_the_k6_script(services, tiny, tmp_path):
    server = services.serve(tiny, "--api-key", "key").ready()

    def k6(key):
        settings = {"URL": server.url, "API_KEY": key, "USERS": "3", "CONVERSATIONS": "6", "MAX_TOKENS": "8"}
        line = ["k6", "run", "--quiet", "--no-usage-report", "--address=127.0.0.1:0", "--summary-export=summary.json"]
        line.append(DEPLOY.parent / "loadtest" / "k6" / "chat.js")
        environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), **settings}
        result = subprocess.run(line, env=environment, cwd=tmp_path, timeout=PATIENCE)
        return result.returncode, json.loads((tmp_path / "summary.json").read_text())["metrics"]

    status, metrics = k6("key")
    assert (status, metrics["checks"]["passes"], metrics["checks"]["fails"]) == (0, 12, 0)
    assert 12 <= metrics["output_tokens"]["count"] <= 12 * 8
    status, metrics = k6("wrong")
    assert (status != 0, metrics["checks"]["fails"]) == (True, 6)
