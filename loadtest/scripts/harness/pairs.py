"""Races shardfleet against one peer at a time.

A shared machine's speed drifts by more than servers differ, so the two take turns at each workload, seconds
apart. The peer is suspended while it waits, since some spin when idle. Only two models are in memory at once.
"""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator

from .rounds import OBSERVATIONS, Figures, take_turn
from .servers import Command, Server, running
from .setup import note

OURS = "shardfleet"
# A peer that is this many times slower in a workload's first round is not the best, so it is spared the other rounds.
HOPELESS = 3.0


@contextlib.contextmanager
def suspended(server: Server | None) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if server:
            stack.callback(os.killpg, server.pid, signal.SIGCONT)
            os.killpg(server.pid, signal.SIGSTOP)
        yield


def race(
    binary: str, commands: dict[str, Command], workloads: list[str], rounds: int, results: dict[str, Figures]
) -> None:
    """`commands` has ours, and perhaps one peer. Their figures are added to `results`."""
    peer = next((name for name in commands if name != OURS), None)
    with contextlib.ExitStack() as stack:
        servers: dict[str, Server] = {}

        def turn(name: str, own: list[str], is_warm: bool = True) -> list[str]:
            # Our own builds sleep when idle, and would take a long pause for a frozen shard.
            with suspended(servers.get(peer) if name == OURS and peer and peer != "baseline" else None):
                figures = list(take_turn(binary, servers[name], own, is_warm))
            for workload, value, empty in figures:
                if value is None:
                    sys.exit(f"{name} sent its whole {workload} reply at once, so it cannot be timed")
                record = results.setdefault(workload, empty)
                record.rounds.setdefault(name, []).append(value)
                if name == OURS and peer:
                    record.beside.setdefault(peer, []).append(value)
                note(f"{name}, {workload}: {value:.2f} {empty.unit}")
            return [workload for workload, _, _ in figures]

        for name, command in commands.items():
            servers[name] = stack.enter_context(running(command))
            if "start" in workloads:
                turn(name, ["start"])
            if workloads != ["start"]:
                turn(name, [], is_warm=False)
        for workload in (name for name in workloads if name not in OBSERVATIONS):
            for index in range(rounds):
                *_, names = (turn(name, [workload]) for name in sorted(servers, reverse=index % 2 == 1))
                leads = (
                    it.lead(it.beside[peer][0], it.rounds[peer][0]) for it in map(results.__getitem__, names) if peer
                )
                if min(leads, default=0) > HOPELESS:
                    break
        for name in servers if "memory" in workloads else ():
            turn(name, ["memory"])
