"""The tests here can fail: each planted fault is caught by the same comparison that the sound code passes."""

import json
import shutil

import pytest

from emulation import KERNELS, build, build_folder

PROMPT = list(range(10, 160)) * 2

# The file to build, the file to change, the change, and what the stand-in says, where it is not just a wrong answer.
KERNEL_FAULTS = {
    "overrun": (
        "layers.cu", "layers.cu", "load_eight(p.weight + ", "load_eight(p.weight + 8 + ",
        "out of bounds in kernel add_norm",
    ),
    "missing-barrier": (
        "layers.cu", "block.cuh", "= value;\n    sync_block();", "= value;", "",
    ),
    "lane-skips-shuffle": (
        "layers.cu", "block.cuh", "    value = warp_reduce(", "    if (threadIdx.x != 3) value = warp_reduce(",
        "a lane missed its warp's instruction",
    ),
    "misaligned-store": (
        "layers.cu", "eight.cuh", "store16(to, packed)", "store16(to + 4, packed)", "misaligned access",
    ),
    "early-read-of-a-copy": (
        "attention.cu", "attention.cu", "copy_wait<1>()", "copy_wait<2>()", "",
    ),
}  # fmt: skip

HOST_FAULTS = {
    "sync-during-capture": (1, "cuStreamSynchronize during capture"),
    "memory-on-gpu-1": (1, "wrong device"),
    "all-on-gpu-0": (2, ""),
}


@pytest.fixture
def check(host, model, against_cpu):
    compare = against_cpu("head-64", "bfloat16")

    def serve_and_compare(*flags, **variables):
        client = host.serve(model, "--dtype", "bfloat16", *flags, **variables).ready()
        compare.greedy("the reply", [PROMPT], [client.complete(PROMPT, 8, logprobs=1)])

    return serve_and_compare


def plant(folder, built, changed, before, after):
    kernels = shutil.copytree(KERNELS, folder / "kernels")
    source = (kernels / changed).read_text()
    assert before in source, f"{changed} has changed: plant this fault anew"
    (kernels / changed).write_text(source.replace(before, after))
    library = (kernels / built).with_suffix(".so")
    build(library)
    return library


def test_planting_nothing_changes_nothing(check, tmp_path):
    check("--num-shard", 2, STANDIN_PLANTED=plant(tmp_path, "layers.cu", "layers.cu", "", ""))


@pytest.mark.parametrize("name", KERNEL_FAULTS)
def test_a_fault_in_a_kernel_is_caught(host, check, tmp_path, name):
    *change, diagnosis = KERNEL_FAULTS[name]
    library = plant(tmp_path, *change)
    with pytest.raises(AssertionError):
        check(STANDIN_PLANTED=library)
    faults = host.take_faults()
    assert diagnosis in faults
    assert str(library) not in faults, "it did not even load"


def test_selftest_goes_on_past_a_fault_and_names_the_kernel(host, tmp_path):
    *change, diagnosis = KERNEL_FAULTS["overrun"]
    library = plant(tmp_path, *change)
    result = host.run("selftest", "--small", "--json", "--stages", "primitives,kernels", STANDIN_PLANTED=library)
    assert result.returncode == 1
    assert diagnosis in host.take_faults()
    checks = json.loads(result.stdout)["checks"]
    [failed] = [check for check in checks if check["status"] == "failed"]
    assert "norm" in failed["check"].lower()
    assert checks[-1]["status"] == "ok"


def test_decoding_is_split_unless_that_is_switched_off(check, tmp_path):
    library = plant(tmp_path, "attention.cu", "attention.cu", "i < split.partials;", "i < 1;")
    with pytest.raises(AssertionError):
        check(STANDIN_PLANTED=library)
    check("--no-split-kv", STANDIN_PLANTED=library)


@pytest.mark.parametrize("name", HOST_FAULTS)
def test_a_fault_in_the_host_code_is_caught(host, check, name):
    shards, diagnosis = HOST_FAULTS[name]
    folder = build_folder() / f"planted-{name}"
    build(folder / "libcuda.so")
    with pytest.raises(AssertionError, match="the log never showed 'ready'") as failure:
        check("--num-shard", shards, LD_LIBRARY_PATH=folder)
    assert diagnosis in host.take_faults()
    assert "failed while" in str(failure.value)
