"""Metric names with their types and labels, as facts of one line each."""

import re
from pathlib import Path

from support import wait_until
from support.process import Services
from support.redis import Redis
from support.telemetry import Collector, Scrape


def scraped(text: str) -> set[str]:
    facts = set()
    for name, kind, samples in re.findall(r"^# TYPE (\S+) (\w+)\n((?:[^#].*\n)*)", text, re.M):
        facts.add(f"{name} is a {kind}")
        facts.update(f"{name} has the label {label}" for label in re.findall(r'[{,](\w+)="', samples))
    return facts


def served_metrics(model: Path) -> set[str]:
    """Of a server with every source of metrics on, after a request. A metric shows its labels only in a sample."""
    with Redis() as redis, Collector() as collector, Services() as services:
        flags = ("--redis-url", redis.url, "--otlp-endpoint", collector.url, "--speculate", 2)
        client = services.serve(model, *flags, env={"OTEL_METRIC_EXPORT_INTERVAL": "100"}).ready()
        client.complete("Hello", 8)
        wait_until(lambda: Scrape(client).values("shardfleet_device_memory_used_bytes"), "the shard's memory")
        for _ in range(2):  # The first may have been on its way before the request ended.
            collector.metrics = {}
            pushed = wait_until(lambda: collector.metrics, "a push")
        facts = scraped(Scrape(client).text)
    # The others are pushed as they are scraped.
    for name in (name for name in pushed if name.startswith("gen_ai.")):
        facts.add(f"{name} is pushed")
        facts.update(f"{name} has the label {label}" for point in pushed[name] for label in point.attributes)
    return facts
