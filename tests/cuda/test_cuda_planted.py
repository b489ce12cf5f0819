"""The tests here can fail: each planted fault is caught by the same comparison that the sound code passes."""

import json
import shutil

import pytest

from emulation import KERNELS, build, build_folder, uuid

PROMPT = list(range(10, 160)) * 2
# How the comparison fails. A server that did not start, or that failed the request, fails in other words.
WRONG_ANSWER = "^the reply"

# The file to build, the file to change, the change, and what the stand-in says.
KERNEL_FAULTS = {
    "overrun": (
        "layers.cu", "layers.cu", "load_eight(p.weight + ", "load_eight(p.weight + 8 + ",
        "out of bounds in kernel add_norm",
    ),
    "lane-skips-shuffle": (
        "layers.cu", "block.cuh", "    value = warp_reduce(", "    if (threadIdx.x != 3) value = warp_reduce(",
        "a lane missed its warp's instruction",
    ),
    "misaligned-store": (
        "layers.cu", "eight.cuh", "store16(to, packed)", "store16(to + 4, packed)", "misaligned access",
    ),
}  # fmt: skip

# The stand-in reports no fault for these races. It runs them in their worst order, so that the answer is wrong.
RACES = {
    "missing-barrier": ("layers.cu", "block.cuh", "= value;\n    sync_block();", "= value;"),
    "early-read-of-a-copy": ("attention.cu", "attention.cu", "copy_wait<1>()", "copy_wait<2>()"),
}

HOST_FAULTS = {
    "sync-during-capture": "cuStreamSynchronize during capture",
    "memory-on-gpu-1": "wrong device",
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


@pytest.mark.parametrize("name", RACES)
def test_a_race_in_a_kernel_gives_a_wrong_answer(check, tmp_path, name):
    library = plant(tmp_path, *RACES[name])
    with pytest.raises(AssertionError, match=WRONG_ANSWER):
        check(STANDIN_PLANTED=library)


def test_selftest_goes_on_past_a_fault_and_names_the_kernel(host, tmp_path):
    *change, diagnosis = KERNEL_FAULTS["overrun"]
    library = plant(tmp_path, *change)
    result = host.run("selftest", "--small", "--json", "--stages", "primitives,kernels", STANDIN_PLANTED=library)
    assert result.returncode == 1
    assert diagnosis in host.take_faults()
    checks = json.loads(result.stdout)["checks"]
    failed = [check["check"] for check in checks if check["status"] == "failed"]
    # An image's modulated norm runs the same kernel.
    assert failed == ["add and norm", "images: modulation and RoPE"]
    assert checks[-1]["status"] == "ok"


def test_decoding_is_split_unless_that_is_switched_off(check, tmp_path):
    library = plant(tmp_path, "attention.cu", "attention.cu", "i < split.partials; ++i", "i < 1; ++i")
    with pytest.raises(AssertionError, match=WRONG_ANSWER):
        check(STANDIN_PLANTED=library)
    check("--no-split-kv", STANDIN_PLANTED=library)


def failed_start(host, model, name, *flags):
    """The failure report of a server whose driver has this mistake planted in front of it."""
    folder = build_folder() / f"planted-{name}"
    build(folder / "libcuda.so")
    server = host.serve(model, "--dtype", "bfloat16", *flags, LD_LIBRARY_PATH=folder)
    server.refusal()
    [report] = server.failure_reports()
    return report


@pytest.mark.parametrize("name", HOST_FAULTS)
def test_a_fault_in_the_host_code_is_caught(host, model, name):
    assert failed_start(host, model, name).startswith("rank 0 on Stand-in")
    assert HOST_FAULTS[name] in host.take_faults()


def test_ranks_that_all_open_one_gpu_are_caught(host, model):
    assert f"ranks 0 and 1 both opened {uuid(0)}" in failed_start(host, model, "all-on-gpu-0", "--num-shard", 2)
