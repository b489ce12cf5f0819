"""The newer encoders and the heads for single tokens give what transformers' pipelines give."""

import pytest

from reference.models import Model
from reference.retrieval import PUBLISHED, RANDOM, write
from support.recorded import check_calls

MEAN, WORST = 0.001, 0.01


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_models(services, name):
    check_calls(services.serve(Model(name, *PUBLISHED[name]).folder()).ready(), name, MEAN, WORST)


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("name", RANDOM)
def test_each_family_and_head(services, tmp_path, name, shards):
    server = services.serve(write(name, tmp_path), "--num-shard", shards, "--threads", 1, *RANDOM[name].flags)
    check_calls(server.ready(), name, MEAN, WORST)
