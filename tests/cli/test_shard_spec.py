"""What a shard of `serve` is told, and what an operator can see of that."""

import json
from pathlib import Path

from support.process import run

SECRET = "a-secret-that-no-shard-needs"


def test_ps_tells_shards_apart_and_their_specs_hold_the_plan_but_no_secret(services, tiny):
    flags = ("--num-shard", 2, "--replicas", 2, "--max-batch-size", 3, "--speculate", 2)
    serve = services.serve(tiny, *flags, "--cluster-token", SECRET, "--admin-key", SECRET)
    serve.ready()
    for replica in range(2):
        pids = serve.shard_pids(replica)
        assert len(pids) == 2
        for rank, pid in enumerate(pids):
            command = Path(f"/proc/{pid}/cmdline").read_text().replace("\0", " ")
            for words in (" shard ", f" --rank {rank} ", f" --log-replica={replica} ", str(tiny)):
                assert words in command
            text = Path(f"/proc/{pid}/fd/0").read_text()
            assert SECRET not in command + text
            spec = json.loads(text)["spec"]
            assert (spec["rank"], spec["replica"]["max_batch_size"], spec["replica"]["speculate"]) == (rank, 3, 2)
            assert spec["pool_is_derived"]
            assert spec["replica"]["max_batch_total_tokens"] > 0


def test_a_spec_of_another_version_is_refused(tmp_path):
    result = run("shard", "--supervised", "--listen", f"unix:{tmp_path}/0.sock", stdin='{"version": 99, "spec": {}}')
    assert result.returncode == 1
    assert "its version is 99, and this release reads 1" in result.stderr
