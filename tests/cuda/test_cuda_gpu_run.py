"""tests/gpu/run and `shardfleet selftest` run here too, so that they work on the day that there is a GPU."""

import gzip
import re
import subprocess
import sys
from pathlib import Path

import pytest

from emulation import STANDIN
from support.process import BINARY, environment

RUN = STANDIN.parents[1] / "gpu" / "run"


def gpu_run(host, folder, *stages, binary=BINARY, **variables):
    report = folder / "report.md"
    # Without site-packages, as on a bare host.
    line = [sys.executable, "-S", RUN, *stages, "--small", "--patience=3", "--binary", binary, "--report", report]
    line += ["--python", "/bin/false"]
    status = subprocess.run(line, env=environment(host.environment(**variables))).returncode
    return status, report.read_text()


@pytest.mark.skipif(Path("/usr/local/cuda").exists(), reason="the real sanitizer cannot run on the stand-in")
def test_every_stage_on_two_gpus(host, tmp_path):
    status, report = gpu_run(host, tmp_path, STANDIN_GPUS="9.0:16384,9.0:16384", PATH="/nonexistent")
    assert status == 0
    for stage in ("selftest", "accuracy", "formats", "ranks", "encoders", "speed", "scaling"):
        assert f"| {stage} | passed |" in report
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
