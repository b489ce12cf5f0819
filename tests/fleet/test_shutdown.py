"""However the launcher ends, it leaves nothing behind."""

import os
import signal

import pytest

from support import free_ports, procfs, wait_until
from support.client import ENDLESS, completion

# No child may outlive a killed launcher by longer.
ORPHAN_SECONDS = 5

SENDERS = pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["launcher", "process-group"])


@SENDERS
def test_sigterm_drains(services, unhurried, send):
    process = services.serve(unhurried, "--num-shard", 2)
    client = process.ready()
    stream = client.stream("Once upon a time", 200).wait_for_tokens(1)
    with process.frozen():
        send(process.pid, signal.SIGTERM)
        wait_until(lambda: client.health() == 503, "readiness to fail")
        assert "message" in client.post("/v1/completions", completion("Hi", 1)).json(503)["error"]
        assert (client.get("/livez").status, stream.open) == (200, True)
    assert (len(stream.result().ids), stream.received.finish_reason) == (200, "length")
    assert process.exit_status() == 0
    assert (process.living_shards(), process.failure_reports()) == ([], [])


def test_the_drain_has_a_limit(services, unhurried):
    process = services.serve(unhurried, "--graceful-termination-timeout", 1)
    stream = process.ready().stream("Once upon a time", ENDLESS).wait_for_tokens(1)
    os.kill(process.pid, signal.SIGTERM)
    assert stream.failure().startswith("error event")
    assert process.exit_status() == 0
    assert process.living_shards() == []


@pytest.mark.parametrize("moment", ["starting", "serving"])
def test_ctrl_c_leaves_no_process(services, smol, tiny, moment):
    process = services.serve(smol if moment == "starting" else tiny, "--num-shard", 2)
    process.event("started a shard", shard=1)
    if moment == "serving":
        process.ready()
    os.killpg(process.pid, signal.SIGINT)  # As a terminal does.
    assert process.exit_status() == 0
    assert (process.living_shards(), process.failure_reports()) == ([], [])


@pytest.mark.parametrize("moment", ["loading", "idle", "streaming", "frozen"])
def test_no_child_outlives_a_killed_launcher(services, smol, unhurried, tiny, moment):
    (port,) = free_ports(1)
    process = services.serve(smol if moment == "loading" else unhurried, "--num-shard", 3, "--port", port)
    process.event("started a shard", shard=2)
    process.event("phase", phase="loading")
    client = process.listening() if moment == "loading" else process.ready()
    if moment == "streaming":
        client.stream("Hello", ENDLESS).wait_for_tokens(2)
    if moment == "frozen":
        os.kill(process.shard_pids()[1], signal.SIGSTOP)
    shared_memory = set().union(*map(procfs.shared_memory_files, process.shard_pids()))
    assert shared_memory or moment == "loading"
    assert len(process.living_shards()) == 3

    os.kill(process.pid, signal.SIGKILL)
    wait_until(lambda: not process.living_shards(), "the shards to exit", ORPHAN_SECONDS)
    assert not [path for path in shared_memory if path.exists()]

    again = services.serve(tiny, "--num-shard", 3, "--port", port, env={"TMPDIR": process.scratch.name})
    assert len(again.ready().complete("Hello", 2).ids) == 2
