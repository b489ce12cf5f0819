"""Vision towers and the newer encoders on the stand-in, against transformers."""

import pytest

from emulation import SMALL_BUDGETS, TOLERANCES
from reference import pictures, retrieval
from support.recorded import check_calls, check_pictures

LIMITS = TOLERANCES["float16"].mean, TOLERANCES["float16"].worst


@pytest.mark.parametrize(("name", "shards"), [("idefics3", 1), ("qwen3-vl", 2), ("qwen3.5", 1), ("gemma3", 1)])
def test_each_tower(host, tmp_path, name, shards):
    server = host.serve(pictures.write(name, tmp_path), "--dtype", "float16", "--num-shard", shards)
    check_pictures(server.ready(), name, *LIMITS)


@pytest.mark.parametrize("name", ["mpnet", "modernbert-masks", "bert-tags", "qwen3-embedder"])
def test_each_encoder(host, tmp_path, name):
    flags = ("--dtype", "float16", "--max-input-tokens", 150, "--max-batch-prefill-tokens", 150, "--max-batch-size", 4)
    check_calls(host.serve(retrieval.write(name, tmp_path), *flags, without=SMALL_BUDGETS).ready(), name, *LIMITS)
