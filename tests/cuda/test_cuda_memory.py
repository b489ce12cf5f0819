"""Each shard tells the router how full its GPU is."""

from support import wait_until
from support.telemetry import Scrape


def test_gpu_memory_is_a_metric_of_each_rank(host, model):
    client = host.serve(model, "--num-shard", 2).ready()
    used, total = (f"shardfleet_device_memory_{kind}_bytes" for kind in ("used", "total"))
    wait_until(lambda: len(Scrape(client).values(used, device="cuda")) == 2, "both ranks' memory")
    scrape, half_of_the_weights = Scrape(client), (model / "model.safetensors").stat().st_size / 2
    for rank in "01":
        assert half_of_the_weights < scrape.sum(used, rank=rank) < scrape.sum(total, rank=rank)
