"""Encoders on the stand-in: their results, and how they share GPUs."""

import pytest

from emulation import SMALL_BUDGETS, uuid
from reference.encoders import RANDOM
from support.encoders import check_recorded

# Warm-up runs the worst step, which on a CPU must be a small one.
STEP = ("--max-batch-prefill-tokens", 100, "--max-batch-size", 8)
# Activations have 16 bits, and these checkpoints' logits are large.
LOGIT_ERROR = 0.02


def serve(host, model, *flags, **variables):
    return host.serve(model, *STEP, *flags, without=SMALL_BUDGETS, **variables)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        *((name, ()) for name in ("distilbert-max", "distilbert-tags", "roberta-classifier", "xlm-roberta-last")),
        ("bert-reranker", ("--num-shard", 2)),
        ("roberta-mean", ("--no-overlap",)),
    ],
    ids=str,
)
def test_each_family_and_head_agrees_with_transformers(host, tmp_path, name, flags):
    client = serve(host, RANDOM[name].write(tmp_path), *flags).ready()
    assert client.get("/info").json()["model_dtype"] == "float16"
    check_recorded(client, name, LOGIT_ERROR)


def test_replicas_take_the_gpus_in_turn(host, tmp_path):
    server = serve(host, RANDOM["bert-first"].write(tmp_path), "--replicas", 3, "--gpus", "0,1", STANDIN_GPUS="9.0,9.0")
    client = server.ready()
    client.wait_for_replicas(3)
    used = {pid: gpu for gpu, pid in host.used_bytes()}
    assert [used[server.shard_pids(replica)[0]] for replica in range(3)] == [0, 1, 0]
    for replica, gpu in zip(client.replicas(), [0, 1, 0], strict=True):
        [device] = replica["devices"]
        assert uuid(gpu) in device
    check_recorded(client, "bert-first")


def test_replicas_that_do_not_fit_are_refused(host, tmp_path):
    server = serve(host, RANDOM["bert-first"].write(tmp_path), "--replicas", 3, STANDIN_GPUS="9.0:2500")
    assert "replica 3 of 3 does not fit" in server.refusal()


def test_a_decoder_takes_what_encoders_leave_of_a_gpu(host, model, tmp_path):
    client = serve(host, RANDOM["bert-first"].write(tmp_path), "--admin-key", "key", STANDIN_GPUS="9.0").ready()
    budgets = {flag.removeprefix("--"): value for flag, value in SMALL_BUDGETS.items()}

    def launch(name, path, **settings):
        body = {"model_name": name, "model_path": str(path), **settings}
        return client.post("/v1/models", body, {"Authorization": "Bearer key"})

    launch("chat", model, **budgets).json()
    assert len(client.complete([5, 6], 3, model="chat").ids) == 3
    assert "starts before a decoder" in launch("late", tmp_path).json(503)["detail"]
    assert "too few GPUs" in launch("second", model, **budgets).json(503)["detail"]
