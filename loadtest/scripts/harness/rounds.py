"""Measures servers in turn and compares their medians.

A shared machine's speed drifts by more than servers differ, so each round visits every server, and only ratios within
one run mean much. A server runs only during its turn, which leaves it all the cores.
"""

import argparse
import json
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from .servers import Command, Server, running
from .setup import note, run

WORKLOADS = ("single", "prefill", "batch", "shared", "stall")
FEW = ("--requests", "8", "--concurrency", "8", "--input-tokens", "128", "--output-tokens", "64")
OBSERVATIONS = ("start", "memory")
LONG_CONTEXT = 8192
LONG = ("--requests", "1", "--input-tokens", "8000", "--output-tokens", "64")
# Servers compile kernels and touch their memory at the first large batch.
WARM_UP = ("--requests", "16", "--concurrency", "16", "--input-tokens", "32", "--output-tokens", "8")


@dataclass
class Figures:
    """One workload's figure in each round, by server."""

    unit: str
    higher_is_better: bool
    rounds: dict[str, list[float]] = field(default_factory=dict)
    limit: float | None = None
    # In a race in pairs, shardfleet's rounds beside each peer.
    beside: dict[str, list[float]] = field(default_factory=dict)

    def medians(self) -> dict[str, float]:
        return {server: statistics.median(values) for server, values in self.rounds.items()}

    def share_of_limit(self, server: str) -> float | None:
        return self.medians()[server] / self.limit if self.limit and server in self.rounds else None

    def ratio(self, subject: str) -> float | None:
        """How many times better `subject` is than the best other server."""
        others = self.medians()
        ours = others.pop(subject, None)
        if ours is None or not others:
            return None
        return min(self.lead(statistics.median(self.beside.get(name, [ours])), it) for name, it in others.items())

    def lead(self, ours: float, theirs: float) -> float:
        return ours / theirs if self.higher_is_better else theirs / ours


def names_from(known: Sequence[str]) -> Callable[[str], list[str]]:
    """An argument type: some of `known`, comma-separated."""

    def parse(text: str) -> list[str]:
        names = list(dict.fromkeys(text.split(",")))
        if unknown := [name for name in names if name not in known]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(known)}")
        return names

    return parse


def take_turn(
    binary: str, server: Server, workloads: list[str], is_warm: bool = False
) -> Iterator[tuple[str, float | None, Figures]]:
    """Yields each figure's name, its value, and an empty record of its kind."""

    def bench(*flags: str) -> list[dict[str, Any]]:
        output = run([binary, "bench", "--url", server.url, "--json", *flags], "a workload failed")
        return list(json.loads(output)["workloads"])

    if "start" in workloads:
        yield "start", server.seconds_to_first_token(), Figures("s to the first token", higher_is_better=False)
    if workloads != ["start"] and not is_warm:
        bench(*WARM_UP)
    if standard := [name for name in workloads if name in WORKLOADS]:
        for report in bench("--workload", ",".join(standard)):
            figure = report["figure"]
            yield report["name"], figure["value"], Figures(figure["unit"], figure["higher_is_better"])
    if "few" in workloads:
        (report,) = bench(*FEW)
        yield "few", report["output_tokens"] / report["seconds"], Figures("output tokens/s", higher_is_better=True)
    if "long" in workloads:
        (report,) = bench(*LONG)
        waited = report["time_to_first_token_ms"]["max"] / 1000
        after = (report["output_tokens"] - 1) / (report["seconds"] - waited) if report["worst_gap_ms"] else None
        yield "long prefill", report["input_tokens"] / waited, Figures("prompt tokens/s", higher_is_better=True)
        yield "long decoding", after, Figures("tokens/s after the first", higher_is_better=True)
    if "memory" in workloads:
        yield "memory", server.peak_mebibytes(), Figures("MiB at the peak", higher_is_better=False)


def measure(binary: str, servers: dict[str, Command], workloads: list[str], rounds: int) -> dict[str, Figures]:
    results: dict[str, Figures] = {}
    names = list(servers)
    for index in range(rounds):
        first = index % len(names)  # No server always has the same place in the order.
        for name in names[first:] + names[:first]:
            with running(servers[name]) as server:
                for workload, value, empty in take_turn(binary, server, workloads):
                    if value is None:
                        sys.exit(f"{name} sent its whole {workload} reply at once, so it cannot be timed")
                    results.setdefault(workload, empty).rounds.setdefault(name, []).append(value)
                    note(f"round {index + 1}, {name}, {workload}: {value:.2f} {empty.unit}")
    return results


def print_table(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def summary(results: dict[str, Figures], subject: str) -> dict[str, dict[str, Any]]:
    return {
        workload: {
            **asdict(figures),
            "medians": figures.medians(),
            "ratio": figures.ratio(subject),
            "share_of_limit": figures.share_of_limit(subject),
        }
        for workload, figures in results.items()
    }


def print_results(results: dict[str, Figures], subject: str, ratio_title: str, as_json: bool) -> None:
    if as_json:
        print(json.dumps(summary(results, subject), indent=2))
        return
    servers = list(dict.fromkeys(server for figures in results.values() for server in figures.rounds))
    rows = [["workload", "figure", *servers, ratio_title, "of the limit"]]
    for workload, figures in results.items():
        medians, ratio = figures.medians(), figures.ratio(subject)
        cells = ["-" if it is None else f"{it:.{1 if it >= 10 else 2}f}" for it in map(medians.get, servers)]
        rows.append([workload, figures.unit, *cells, "-" if ratio is None else f"{ratio:.2f}x"])
        rows[-1].append("-" if (share := figures.share_of_limit(subject)) is None else f"{share:.0%}")
    print_table(rows if any(figures.limit for figures in results.values()) else [row[:-1] for row in rows])
