"""Streams pass through a proxy that nobody has tuned for them."""

import os
import signal
import subprocess

from support import free_ports, wait_until
from support.client import ENDLESS, Client


def test_a_stream_through_a_default_nginx_arrives_token_by_token(services, unhurried, tmp_path):
    process = services.serve(unhurried)
    server, (shard,), (port,) = process.ready(), process.shard_pids(), free_ports(1)
    steps_before = server.replica()["steps"]
    folders = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (tmp_path / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid nginx.pid; events {{}}
        http {{
            access_log off; {folders}
            server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass {server.url}; }} }}
        }}""")
    nginx = subprocess.Popen(["nginx", "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"])
    try:
        proxy = Client(f"127.0.0.1:{port}")
        wait_until(lambda: proxy.health() == 200, "nginx")
        # With the shard frozen nothing more can come, so whatever nginx held back would never arrive.
        with proxy.stream("hello", ENDLESS) as stream:
            for _ in range(5):
                stream.wait_for_tokens(stream.count + 1)
                os.kill(shard, signal.SIGSTOP)
                wait_until(lambda: stream.count == server.replica()["steps"] - steps_before, "every token made so far")
                os.kill(shard, signal.SIGCONT)
            assert server.replica()["restarts"] == 0
    finally:
        nginx.send_signal(signal.SIGKILL)
        nginx.wait()
