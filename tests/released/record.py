"""Records what the binary under test offers and stores. `tests/run release NAME [CHECKOUT]` runs it."""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

from reference.random_llama import TINY
from support import ROOT
from support.hub import COMMIT, MODEL_ID, Hub
from support.process import Environment, Services, run

from . import DATA, command_line, metrics, proto_crate, schemas, stored

MODELS_TOML = f"""\
version = 1

[[models]]
model_id = "{MODEL_ID}"
revision = "{COMMIT}"
served_model_name = "split"
device = "cpu"
dtype = "float32"
tensor_parallel_size = 2
threads = 1
max_input_tokens = 200
max_model_len = 256
max_batch_prefill_tokens = 64
max_batch_total_tokens = 512
max_batch_size = 4
trust_remote_code = true

[[models]]
model_id = "{MODEL_ID}"
served_model_name = "org/replicated"
device = "cpu"
replicas = 2
request_limits = 5
quantize = "int8"
speculate = 2
max-total-tokens = 128
max-batch-total-tokens = 256
"""
LAUNCHES = [
    {"model_uid": "split", "revision": COMMIT, "num_shard": 2, "max_model_len": 256, "max_batch_total_tokens": 512},
    {"model_uid": "org/replicated", "replica": 2, "request_limits": 5, "quantize": "int8", "model_engine": "vllm"}
    | {"model_type": "LLM", "max_total_tokens": 128, "max_batch_total_tokens": 256},
]
# Of the models of either.
REPLICAS = 3


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def record_surface(folder: Path, checkout: Path, model: Path) -> None:
    sources = command_line.rust_sources(checkout)
    candidates = {name.strip("-").upper().replace("-", "_") for name in command_line.hidden_names(sources)}
    helm = json.loads((checkout / "deploy/helm/shardfleet/values.schema.json").read_text())
    with Services() as services:
        parts = {
            "commands": command_line.all_commands(sources),
            "variables": command_line.variables(sources, run("flags").stdout, model, candidates),
            "routes": schemas.served_routes(services.serve(model).ready()),
            "protobufs": proto_crate.protobufs(checkout / "proto"),
            "proto-crate": proto_crate.rust_items(checkout / "proto"),
            "metrics": metrics.served_metrics(model),
            "helm-values": schemas.helm_values(helm),
        }
    for part, facts in parts.items():
        (folder / f"{part}.txt").write_text("".join(f"{fact}\n" for fact in sorted(facts)))


def record_stored(folder: Path, scratch: Path, hub: Environment) -> None:
    with Services() as services:
        (folder / "models.toml").write_text(MODELS_TOML)
        client = services.start("serve", folder / "models.toml", "--port", 0, env=hub).ready()
        write_json(folder / "models.toml.served.json", stored.served_models(client, REPLICAS))

        url = services.serve(MODEL_ID, env=hub).ready().url
        bench = run("bench", "--url", f"recorded={url}", "--sweep", "20,40", "--max-latency", 60_000, *stored.BENCH)
        assert bench.returncode == 0, bench.stdout + bench.stderr
        (folder / "bench.json").write_text(bench.stdout)

        flags = ("--port", 0, "--admin-key", "key", "--state-dir", scratch / "state")
        client = services.start("serve", *flags, env=hub).listening()
        for launch in LAUNCHES:
            body = {"model_name": MODEL_ID, "n_gpu": None, **launch}
            client.post("/v1/models", body, {"Authorization": "Bearer key"}).json()
        write_json(folder / "state.served.json", stored.served_models(client, REPLICAS))
        shutil.copytree(scratch / "state", folder / "state", ignore=shutil.ignore_patterns("lock"))

        write_json(folder / "redis.json", stored.redis_records(services, hub))


def main() -> None:
    parser = argparse.ArgumentParser(prog="tests/run release", description="Records what a release offers and stores.")
    parser.add_argument("name", help="of the release")
    parser.add_argument("checkout", type=Path, nargs="?", default=ROOT, help="the source of SHARDFLEET_BIN")
    args = parser.parse_args()
    if (DATA / args.name).exists():
        parser.error(f"{DATA / args.name} exists, and a release's record does not change")
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        (folder := scratch / "record").mkdir()
        model = TINY.write(scratch / "model")
        record_surface(folder, args.checkout, model)
        with Hub(model) as hub:
            record_stored(folder, scratch, hub.environment(scratch / "cache"))
        shutil.copytree(folder, DATA / args.name)
    print(f"recorded {run('--version').stdout.strip()} in {DATA / args.name}")


if __name__ == "__main__":
    main()
