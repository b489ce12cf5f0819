"""The OpenAPI document, and requests that are generated from it."""

import json
import re
import subprocess
import sys
from pathlib import Path

from support.client import ENDLESS

EXTREMES = [0, -1, 1e-45, 1e-30, 1e-6, 1e30, 1e308, -1e308, 2**31, 2**63 - 1, -(2**63), 2**64, 1000, 2, -2]
NUMBERS = [
    *("temperature", "top_p", "top_k", "min_p", "typical_p", "seed", "n", "best_of", "priority", "logprobs"),
    *("repetition_penalty", "frequency_penalty", "presence_penalty", "min_tokens", "max_tokens"),
    "truncate_prompt_tokens",
]


def test_the_document_is_whole_and_served_where_tgi_has_it(server):
    document = server.get("/openapi.json").json()
    assert server.get("/api-doc/openapi.json").json() == document
    assert set(re.findall(r'"#/components/schemas/([^"]+)"', json.dumps(document))) <= {
        *document["components"]["schemas"]
    }
    assert "POST /v1/chat/completions" in server.get("/docs").text


def test_schemathesis_finds_no_server_error(services, tiny, tmp_path):
    client = services.serve(tiny, "--max-total-tokens", 256).ready()
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    options = [
        "--checks",
        checks,
        "--seed",
        "1",
        "--max-examples",
        "25",
        "--phases",
        "examples,coverage,fuzzing",
        "--no-color",
    ]
    options += ["--generation-database", "none", "--suppress-health-check", "all"]
    line = [Path(sys.executable).with_name("schemathesis"), "run", f"{client.url}/openapi.json", *options]
    run = subprocess.run(line, cwd=tmp_path, env={"no_proxy": "*"}, capture_output=True, text=True, timeout=600)
    print(run.stdout, run.stderr)
    assert run.returncode == 0
    assert client.replica()["steps"] > 100
    assert client.replica()["restarts"] == 0


def test_no_value_of_a_sampling_field_harms_another_request(services, tiny):
    client = services.serve(tiny).ready()
    seeded = {"temperature": 1, "seed": 1, "logprobs": 1}
    with client.stream("Hi", ENDLESS, **seeded) as beside:
        beside.wait_for_tokens(1)
        cases = [{field: value} for field in NUMBERS for value in EXTREMES if (field, value) != ("max_tokens", 1000)]
        cases += [{"logit_bias": dict.fromkeys(range(384), value)} for value in (-100, 100, 1e308)]
        cases += [
            {"min_tokens": 2, "stop_token_ids": list(range(256))},
            {"temperature": 2e-5, "repetition_penalty": 1e-3},
        ]
        for fields in cases:
            reply = client.post("/v1/completions", {"prompt": "Hi", "max_tokens": 2, "logprobs": 1, **fields})
            assert reply.status in (200, 400), (fields, reply.text)
    count = min(beside.count, len(beside.received.logprobs))
    alone = client.complete("Hi", count, **seeded)
    assert (beside.received.ids[:count], beside.received.logprobs[:count]) == (alone.ids, alone.logprobs)
    assert client.replica()["restarts"] == 0
