"""The release archive, and what the binary says about itself."""

import hashlib
import json
import re
import subprocess
import tarfile
from pathlib import Path

import pytest

from support import PATIENCE, ROOT, process
from support.process import BINARY, run


def test_the_version_names_a_commit_of_this_repository():
    version = re.fullmatch(r"shardfleet \d+\.\d+\.\d+ \((.+)\)\n", run("--version").stdout)
    assert version
    if (ROOT / ".git").exists():
        subprocess.run(["git", "-C", ROOT, "cat-file", "-e", f"{version[1]}^{{commit}}"], check=True)
    else:
        assert version[1] == "unknown commit"


def test_the_flag_reference_is_current():
    page = run("flags", env={"API_KEY": "secret", "NUM_SHARD": "7"}).stdout
    assert page == (ROOT / "docs" / "flags.md").read_text(), "run `cargo run -- flags > docs/flags.md`"
    for command in ("serve", "router", "shard", "bench"):
        section = page.split(f"## shardfleet {command}\n")[1].split("\n## ")[0] + page.split("\n## ")[1]
        flags = re.findall(r"^ {2,6}(?:-\w, )?(--[\w-]+)", run(command, "-h").stdout, re.M)
        assert len(flags) > 10
        assert [flag for flag in flags if not re.search(f"`{flag}[ `]", section)] == ["--help"]


def test_the_archive_completes_flags_and_serves_from_anywhere(services, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    line = [ROOT / "deploy" / "package", "--binary", BINARY, "--output", "an output"]
    archive = Path(subprocess.run(line, stdout=subprocess.PIPE, text=True, check=True).stdout.strip())
    checksum = Path(f"{archive}.sha256").read_text().split()
    assert checksum == [hashlib.sha256(archive.read_bytes()).hexdigest(), archive.name]
    with tarfile.open(archive) as contents:
        assert all(member.isfile() or member.isdir() for member in contents)
        contents.extractall(filter="data")
    prefix = tmp_path / archive.name.removesuffix(".tar.gz")
    assert json.loads((prefix / "share/doc/shardfleet/deploy/helm/shardfleet/files/grafana-dashboard.json").read_text())
    assert (prefix / "share/zsh/site-functions/_shardfleet").read_text().startswith("#compdef shardfleet")
    assert "-l num-shard" in (prefix / "share/fish/vendor_completions.d/shardfleet.fish").read_text()

    script = 'source "$0"; COMP_WORDS=(shardfleet serve --num-sh) COMP_CWORD=2'
    script += '; _shardfleet shardfleet --num-sh serve; echo "${COMPREPLY[@]}"'
    line = ["bash", "-c", script, prefix / "share/bash-completion/completions/shardfleet"]
    assert subprocess.run(line, capture_output=True, text=True, timeout=PATIENCE).stdout == "--num-shard\n"

    monkeypatch.setattr(process, "BINARY", str(prefix / "bin" / "shardfleet"))
    reply = services.serve(tiny).ready().chat("Hi", max_tokens=4, ignore_eos=True).json()
    assert reply["usage"]["completion_tokens"] == 4


@pytest.mark.parametrize("flags", [["--binary"], ["--binary", "/bin/true"], ["--other", "x"]], ids=" ".join)
def test_packaging_refuses_what_it_cannot_use(flags, tmp_path):
    result = subprocess.run([ROOT / "deploy" / "package", "--output", tmp_path, *flags], capture_output=True, text=True)
    assert result.returncode != 0
    assert "usage" in result.stderr or "not a shardfleet binary" in result.stderr
    assert not list(tmp_path.iterdir())
