"""`shardfleet profile` accounts for a model's work. How fast it is, no test says."""

import json

import pytest

from support.process import run


def test_the_work_counted_is_the_model_s(tiny):
    config = json.loads((tiny / "config.json").read_text())
    load = ("--input-tokens", 40, "--output-tokens", 3, "--batch-size", 2, "--max-batch-prefill-tokens", 16)
    prompt, decoding = json.loads(run("profile", tiny, *load, "--json").stdout)["phases"]

    hidden, layers, heads = config["hidden_size"], config["num_hidden_layers"], config["num_attention_heads"]
    head = config.get("head_dim") or hidden // heads
    layer = hidden * (2 * head * (heads + config["num_key_value_heads"]) + 3 * config["intermediate_size"])
    attention = layers * 2 * heads * head * 42  # The three steps see 41, 42 and 43 keys.
    assert decoding["multiply_adds"] == 2 * (layers * layer + hidden * config["vocab_size"] + attention)
    for phase in (prompt, decoding):
        assert phase["seconds"] == pytest.approx(sum(operation["seconds"] for operation in phase["operations"]))
        assert phase["least_seconds"] > 0


def test_the_tables_name_each_operation(tiny):
    tables = run("profile", tiny, "--quantize", "int4", "--input-tokens", 8, "--output-tokens", 1).stdout
    for name in ("a prompt of 8 tokens", "a decoding step", "attention", "product", "sampling", "of limit"):
        assert name in tables


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (("--input-tokens", 100, "--max-total-tokens", 64), "--max-total-tokens of 133"),
        (("--num-shard", 2), "drop --num-shard"),
        (("--device", "cuda"), "shardfleet selftest"),
    ],
)
def test_what_it_cannot_time_is_refused(tiny, flags, advice):
    result = run("profile", tiny, *flags)
    assert result.returncode == 1
    assert advice in result.stderr
