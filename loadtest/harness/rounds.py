"""Measures servers in turn and compares their medians.

A shared machine's speed drifts by more than servers differ, so each round visits every server, and only ratios within
one run mean much. A server runs only during its turn, which leaves it all the cores.
"""

import argparse
import json
import statistics
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field

from .servers import Command, running
from .setup import note, run

WORKLOADS = ("single", "prefill", "batch", "shared", "stall")
# Servers compile kernels and touch their memory at the first large batch.
WARM_UP = ("--requests", "16", "--concurrency", "16", "--input-tokens", "32", "--output-tokens", "8")


@dataclass
class Figures:
    """One workload's figure in each round, by server."""

    unit: str
    higher_is_better: bool
    rounds: dict[str, list[float]] = field(default_factory=dict)

    def medians(self) -> dict[str, float]:
        return {server: statistics.median(values) for server, values in self.rounds.items()}

    def ratio(self, subject: str) -> float | None:
        """How many times better `subject` is than the best other server."""
        others = self.medians()
        ours = others.pop(subject, None)
        if ours is None or not others:
            return None
        return ours / max(others.values()) if self.higher_is_better else min(others.values()) / ours


def names_from(known: Sequence[str]) -> Callable[[str], list[str]]:
    """An argument type: some of `known`, comma-separated."""

    def parse(text: str) -> list[str]:
        names = list(dict.fromkeys(text.split(",")))
        if unknown := [name for name in names if name not in known]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(known)}")
        return names

    return parse


def measure(binary: str, servers: dict[str, Command], workloads: list[str], rounds: int) -> dict[str, Figures]:
    results: dict[str, Figures] = {}
    names = list(servers)
    for index in range(rounds):
        first = index % len(names)  # No server always has the same place in the order.
        for name in names[first:] + names[:first]:
            with running(servers[name]) as server:
                bench, failure = [binary, "bench", "--url", server.url, "--json"], f"{name} failed a workload"
                run([*bench, *WARM_UP], failure)
                reports = json.loads(run([*bench, "--workload", ",".join(workloads)], failure))["workloads"]
            for report in reports:
                figure = report["figure"]
                if figure["value"] is None:
                    sys.exit(f"{name} sent its whole {report['name']} reply at once, so it cannot be timed")
                figures = results.setdefault(report["name"], Figures(figure["unit"], figure["higher_is_better"]))
                figures.rounds.setdefault(name, []).append(figure["value"])
                note(f"round {index + 1}, {name}, {report['name']}: {figure['value']:.1f} {figure['unit']}")
    return results


def print_table(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def print_results(results: dict[str, Figures], subject: str, ratio_title: str, as_json: bool) -> None:
    if as_json:
        summary = {
            workload: {**asdict(figures), "medians": figures.medians(), "ratio": figures.ratio(subject)}
            for workload, figures in results.items()
        }
        print(json.dumps(summary, indent=2))
        return
    servers = list(next(iter(results.values())).rounds)
    rows = [["workload", "figure", *servers, ratio_title]]
    for workload, figures in results.items():
        medians, ratio = figures.medians(), figures.ratio(subject)
        cells = [f"{medians[server]:.1f}" for server in servers]
        rows.append([workload, figures.unit, *cells, "-" if ratio is None else f"{ratio:.2f}x"])
    print_table(rows)
