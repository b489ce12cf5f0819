"""tests/gpu/run and `shardfleet selftest` run here too, so that they work on the day that there is a GPU."""

import gzip
import re
import subprocess
import sys
from pathlib import Path

import pytest

from emulation import STANDIN
from gpu_check.experts import QWEN3_30B, cut_to_fit
from gpu_check.session import Skipped
from reference import families, load
from support.plans import plan
from support.process import BINARY, environment

RUN = STANDIN.parents[1] / "gpu" / "run"


def gpu_run(host, folder, *stages, binary=BINARY, python="/bin/false", **variables):
    report = folder / "report.md"
    # Without site-packages, as on a bare host.
    line = [sys.executable, "-S", RUN, *stages, "--small", "--patience=3", "--binary", binary, "--report", report]
    line += ["--python", python]
    status = subprocess.run(line, env=environment(host.environment(**variables))).returncode
    return status, report.read_text()


@pytest.mark.skipif(Path("/usr/local/cuda").exists(), reason="the real sanitizer cannot run on the stand-in")
def test_every_stage_on_two_gpus(host, tmp_path):
    # In place of vLLM, our own server takes its launch line.
    (tmp_path / "vllm").write_text(f'#!/bin/sh\nexec {BINARY} "$@" --device cpu\n')
    (tmp_path / "vllm").chmod(0o755)
    status, report = gpu_run(host, tmp_path, STANDIN_GPUS="9.0:16384,9.0:16384", PATH=tmp_path)
    assert status == 0
    # These are rehearsed below.
    assert re.findall(r"^\| (\S+) \| (?!passed)[^|]* \| \d+ \|$", report.partition("## Summary")[2], re.M) == [
        "pictures",
        "families",
        "sanitizer",
    ]
    assert re.search(r"\| --no-batch-invariance, which may differ \| (?!never)", report)
    assert re.search(r"\| vLLM, bf16 \| \d+ \|", report)
    assert f"with {tmp_path / 'cuda-tuning.tsv'}" in report
    timed_experts = report.partition("## experts")[2].partition("experts: passed")[0]
    for row in ("limit of memory bandwidth, bf16", "bf16", "FP8 weights", "int4", "vLLM, bf16"):
        assert re.search(rf"^\| {row} \| \d+ \| \d+ \|", timed_experts, re.M)
    assert re.search(r"^\| FP8( \| [\d.]+){5} \|$", report.partition("## images")[2], re.M)
    for source in ("n-grams", "a draft model", "the model's head"):
        assert re.search(rf"^\| {source} \| \d+ \| \d+ of \d+ \|$", report, re.M)
    assert "Two ranks, two GPUs" in report
    assert re.search("64-bit offsets +ok", report)
    assert "  skipped  " not in report


def test_stages_alone_on_one_old_gpu_from_a_compressed_binary(host, tmp_path):
    packed = tmp_path / "shardfleet.gz"
    packed.write_bytes(gzip.compress(Path(BINARY).read_bytes(), compresslevel=1))
    status, report = gpu_run(host, tmp_path, "selftest", "ranks", "scaling", binary=packed, STANDIN_GPUS="7.5")
    assert status == 0
    for words in ("| selftest | passed |", "| ranks | passed |", "share one GPU", "| scaling | skipped"):
        assert words in report
    assert "accuracy" not in report


def test_the_deadline_cuts_the_run_short_and_keeps_what_there_is(host, tmp_path):
    """In place of the sanitizer, a script hangs."""
    (tmp_path / "compute-sanitizer").write_text("#!/bin/sh\nexec /bin/sleep 600\n")
    (tmp_path / "compute-sanitizer").chmod(0o755)
    status, report = gpu_run(host, tmp_path, "sanitizer", "speed", "--seconds=4.5", PATH=tmp_path)
    assert status == 3
    assert "| sanitizer | cut short by the run's deadline |" in report
    assert "| speed | not run: no time was left |" in report


def test_the_families_stage(host, tmp_path):
    status, report = gpu_run(host, tmp_path, "families", python=sys.executable)
    assert (status, "| families | passed |" in report) == (0, True)
    # GPUs have no kernel for two of them, and ModelOpt's spelling of NVFP4 is one more.
    assert f"Of {sum(len(load(file)['checkpoints']) for file in families.RECORDS) - 1} checkpoints" in report


def test_the_pictures_stage(host, tmp_path):
    status, report = gpu_run(host, tmp_path, "pictures", python=sys.executable)
    assert (status, "| pictures | passed |" in report) == (0, True)
    assert "smolvlm2 against transformers" in report


def test_the_timed_mixture_has_the_shape_of_qwen3_30b_a3b_and_is_cut_to_fit(tmp_path):
    """A small run never writes this model, so the planner reads its config instead."""
    result = plan(families.write_config(tmp_path, QWEN3_30B.config()), "--gpu-count", 1, "--gpu-memory", "80GiB")
    assert QWEN3_30B.weight_bytes() == 2 * result["parameters"] == 2 * 30_532_122_624
    assert QWEN3_30B.bytes_a_token() == 2 * (result["active_parameters"] - 151936 * 2048)
    assert [cut_to_fit(QWEN3_30B, gib << 30).layers for gib in (64, 19, 3)] == [48, 15, 1]
    with pytest.raises(Skipped, match="--scratch"):
        cut_to_fit(QWEN3_30B, 2 << 30)


@pytest.mark.parametrize("name", ["shardfleet.xz", "shardfleet.gz"])
def test_a_damaged_archive_is_named(host, tmp_path, capfd, name):
    (tmp_path / name).write_text("not an archive")
    assert gpu_run(host, tmp_path, binary=tmp_path / name)[0] == 1
    assert f"cannot decompress --binary {tmp_path / name}" in capfd.readouterr().err


def test_a_failed_stage_fails_the_run_but_not_the_next_stage(host, tmp_path):
    """In place of the sanitizer, a script runs the command once and then reports a race."""
    fake = tmp_path / "compute-sanitizer"
    fake.write_text('#!/bin/sh\n[ "$2" = memcheck ] || { echo "a race"; exit 9; }\nshift 8\nexec "$@"\n')
    fake.chmod(0o755)
    status, report = gpu_run(host, tmp_path, "sanitizer", "accuracy", PATH=tmp_path)
    assert status == 1
    for words in ("memcheck exited with status 0", "a race", "| sanitizer | FAILED |", "| accuracy | passed |"):
        assert words in report
