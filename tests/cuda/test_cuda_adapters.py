"""LoRA adapters on the stand-in, against PEFT."""

import pytest

from emulation import TOLERANCES
from gpu_check import lora
from reference import adapters
from support.adapters import check_recorded, replies

FLOAT16 = TOLERANCES["float16"]


@pytest.mark.parametrize(
    ("name", "gpus", "flags"),
    [
        ("every-matrix", "7.5", ()),
        ("patterns", "9.0,9.0,9.0", ("--num-shard", 3)),
        ("transposed", "8.0", ()),
        ("awq", "8.0,8.0", ("--num-shard", 2)),
        ("gptq", "8.0", ("--no-batch-invariance",)),
    ],
    ids=str,
)
def test_each_adapter_agrees_with_peft(host, tmp_path, name, gpus, flags):
    base, adapter = adapters.write(name, tmp_path)
    client = host.serve(base, "--lora-modules", f"{name}={adapter}", *flags, STANDIN_GPUS=gpus).ready()
    check_recorded(client, name, FLOAT16.mean, FLOAT16.worst)


def test_no_neighbour_swap_or_graph_changes_a_bit(host, model, tmp_path):
    modules = lora.named(model, tmp_path, 3, rank=4)
    flags, names = ("--lora-modules", *modules.values(), "--max-lora-rank=4", "--dtype=bfloat16"), ["", *modules]
    graphs, eager = host.serve(model, *flags, "--max-loras=2"), host.serve(model, *flags, "--no-cuda-graphs")
    alone = replies(eager.ready(), names, at_once=1, count=3)
    assert len({str(each.logprobs) for each in alone}) == len(alone)
    client, held = graphs.ready(), host.used_bytes()
    assert replies(client, names, at_once=8, count=3) == alone
    assert host.used_bytes() == held, "all memory is set aside before it is ready"
