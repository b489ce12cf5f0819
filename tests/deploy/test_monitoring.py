"""The shipped dashboard and alert rules, against a real Prometheus that scrapes a running fleet."""

import json
import math
import os
import re
import signal
import subprocess
import urllib.parse
from pathlib import Path

import pytest
import yaml

from support import PATIENCE, digits, free_ports, in_parallel, wait_until
from support.client import Client
from support.redis import Redis
from support.telemetry import Scrape

ROOT = Path(__file__).parents[2]
ALERTS = ROOT / "deploy" / "monitoring" / "alerts.yml"
RULES = [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]
DASHBOARD = json.loads((ALERTS.parent / "grafana-dashboard.json").read_text())


def promtool(*args, stdin=""):
    return subprocess.run(["promtool", *map(str, args)], input=stdin, capture_output=True, text=True, timeout=PATIENCE)


class Prometheus(Client):
    def api(self, route, **parameters):
        return self.get(f"/api/v1/{route}?{urllib.parse.urlencode(parameters)}").json()["data"]

    def numbers(self, query):
        values = [float(each["value"][1]) for each in self.api("query", query=query)["result"]]
        return [value for value in values if not math.isnan(value)]

    def is_up(self):
        try:
            return self.get("/-/ready").status == 200
        except ConnectionError:
            return False


@pytest.fixture(scope="module")
def fleet(module_services, tiny):
    """A `serve` with two small replicas, and a router that forwards to it."""
    flags = ("--redis-url", module_services.enter_context(Redis()).url)
    small = ("--max-batch-total-tokens", 512, "--max-total-tokens", 256, "--speculate", 4, "--threads", 1)
    owner = module_services.serve(tiny, *flags, "--served-model-name", "m", "--replicas", 2, *small)
    edge = module_services.start("router", *flags, "--port", 0).ready()
    edge.wait_for_replicas(2)
    return owner, edge


@pytest.fixture(scope="module")
def prometheus(module_services, fleet, tmp_path_factory):
    """It has seen requests, preemptions, a restart and a failover."""
    (owner, edge), folder, (port,) = fleet, tmp_path_factory.mktemp("prometheus"), free_ports(1)
    job = {"job_name": "shardfleet", "static_configs": [{"targets": [owner.ready().address, edge.address]}]}
    timing = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
    config = folder / "prometheus.yml"
    config.write_text(yaml.safe_dump({"global": timing, "scrape_configs": [job], "rule_files": [str(ALERTS)]}))
    flags = [f"--config.file={config}", f"--storage.tsdb.path={folder}/data", f"--web.listen-address=127.0.0.1:{port}"]
    process = module_services.enter_context(subprocess.Popen(["prometheus", "--log.level=warn", *flags]))
    module_services.callback(process.kill)
    server = Prometheus(f"127.0.0.1:{port}")
    wait_until(server.is_up, "Prometheus")
    wait_until(lambda: server.numbers("sum(up)") == [2], "the first scrapes")

    os.kill(owner.shard_pids(0)[0], signal.SIGSTOP)
    streams = [edge.stream(digits(40, seed), 8) for seed in range(4)]
    wait_until(lambda: owner.ready().replica()["running"], "a request on the frozen replica")
    os.kill(owner.shard_pids(0)[0], signal.SIGKILL)
    assert [len(stream.result().ids) for stream in streams] == [8] * 4
    edge.wait_for_replicas(2)
    # The bias makes a reply repeat itself, so that it can be drafted.
    in_parallel(lambda seed: edge.complete(digits(40, seed), 160, logit_bias={"40": 100}), range(16))
    edge.complete(digits(40, 15), 2)
    tokens = 4 * 8 + 16 * 160 + 2
    wait_until(lambda: server.numbers("sum(shardfleet_generated_tokens_total)") == [tokens], "the last tokens")
    wait_until(lambda: server.numbers("sum(shardfleet_requests_total)") == [21], "the last request")
    return server


def test_every_query_of_the_dashboard_returns_data(prometheus):
    queries = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]
    assert len(queries) > 30
    for query in queries:
        filled = query.replace("$model", "m").replace("$__rate_interval", "5m")
        # The load of the moment is none by now. Everything else has happened.
        may_be_zero = re.search("queue_depth|kv_blocks_used|running_sequences", query)
        wait_until(lambda q=filled, z=may_be_zero: any(z or value > 0 for value in prometheus.numbers(q)), query, 20)
    (variable,) = (each for each in DASHBOARD["templating"]["list"] if each["type"] == "query")
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
    assert prometheus.api(f"label/{label}/values", **{"match[]": metric}) == ["m"]


def test_every_alert_has_data_and_is_evaluated(prometheus):
    for rule in RULES:
        measured, comparisons = re.subn(r" (==|>) [\d.]+$", "", rule["expr"])
        assert comparisons == 1
        assert prometheus.numbers(measured), rule["alert"]
    (group,) = prometheus.api("rules")["groups"]
    assert [rule["health"] for rule in group["rules"]] == ["ok"] * len(RULES)
    assert [rule["name"] for rule in group["rules"] if rule["state"] == "firing"] == []


def test_sums_over_routers_count_everything_once(prometheus, fleet):
    replicas = fleet[0].ready().replicas()
    for metric, key in {
        "preemptions_total": "preemptions",
        "restarts_total": "restarts",
        "draft_tokens_total": "tokens_drafted",
        "draft_tokens_accepted_total": "drafts_accepted",
        "kv_blocks": "kv_blocks_total",
    }.items():
        assert prometheus.numbers(f"sum(shardfleet_{metric})") == [sum(each[key] for each in replicas)], metric


def test_promtool_accepts_the_rules_and_the_metrics(fleet):
    assert (result := promtool("check", "rules", ALERTS)).returncode == 0, result.stderr
    text = Scrape(fleet[0].ready()).text
    ours = "".join(line for line in text.splitlines(True) if re.match(r"(# \w+ )?shardfleet_", line))
    assert (result := promtool("check", "metrics", stdin=ours)).returncode == 0, result.stderr
    # Its style rules do not hold for names that TGI and vLLM chose, but they must parse.
    remarks = promtool("check", "metrics", stdin=text).stderr.splitlines()
    assert [remark for remark in remarks if not remark.startswith(("vllm:", "tgi_"))] == []


def test_every_alert_fires_on_its_fault_and_not_before(tmp_path):
    """Each series is healthy for half an hour, and then at fault for as long."""
    labels = 'model="m", replica="r"'
    steady, starting = "0+60x60", "0x30 0+60x30"
    series = {
        'up{job="shardfleet"}': "1x30 0x30",
        "shardfleet_ready": "1x30 0x30",
        "shardfleet_redis_up": "1x30 0x30",
        'shardfleet_model_ready{model="m"}': "1x30 0x30",
        f"shardfleet_replica_ready{{{labels}}}": "1x30 0x30",
        f"shardfleet_queue_depth{{{labels}}}": "3x30 50x30",
        f"shardfleet_restarts_total{{{labels}}}": starting,
        f"shardfleet_preemptions_total{{{labels}}}": starting,
        'shardfleet_requests_total{model="m", outcome="ok"}': steady,
        'shardfleet_requests_total{model="m", outcome="failed"}': starting,
        'shardfleet_requests_total{model="m", outcome="overloaded"}': starting,
        'shardfleet_request_first_token_seconds_bucket{model="m", le="1.0"}': "0+60x30 1800x30",
        'shardfleet_request_first_token_seconds_bucket{model="m", le="10.0"}': steady,
        'shardfleet_request_first_token_seconds_bucket{model="m", le="+Inf"}': steady,
    }
    firing = 'count by (alertname) (ALERTS{alertstate="firing"})'
    everything = [{"labels": f'{{alertname="{rule["alert"]}"}}', "value": 1} for rule in RULES]
    case = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [
            {"expr": firing, "eval_time": "29m", "exp_samples": []},
            {"expr": firing, "eval_time": "55m", "exp_samples": everything},
        ],
    }
    (tmp_path / "test.yml").write_text(yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": [case]}))
    result = promtool("test", "rules", tmp_path / "test.yml")
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_manual_names_every_metric(fleet):
    manual = (ROOT / "docs" / "observability.md").read_text()
    names = re.findall(r"# TYPE (?:shardfleet_|vllm:|tgi_)(\w+)", Scrape(fleet[0].ready()).text)
    assert [name for name in names if f"`{name}`" not in manual] == []
