"""Imports run one way in every crate. To check only that, with nothing built: `python3 tests/support/layers.py`."""

from pathlib import Path

import pytest

from support import layers


@pytest.mark.parametrize("member", layers.members())
def test_imports_run_one_way(member):
    found = layers.violations(member)
    assert not found, "\n".join(found)


def test_the_rules_name_real_crates():
    assert {*layers.LAYERS, *layers.CONFINED} <= set(layers.members())


def sample(folder: Path, files: dict[str, str]) -> layers.Crate:
    """A crate in which `top` uses `low`, with `files` added or replaced."""
    usual = {
        "lib.rs": "mod low; mod top; pub use top::{Exported as Renamed, inner::*}; pub struct Shared;",
        "top/mod.rs": "pub mod inner; use crate::low::Low; pub struct Exported;",
        "top/inner.rs": "pub struct Deep;",
        "low.rs": "pub struct Low;",
    }
    for name, text in (usual | files).items():
        (folder / "src" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "src" / name).write_text(text)
    return layers.Crate(folder)


@pytest.mark.parametrize(
    "low",
    [
        "use crate::top::Exported;",
        "use super::top;",
        "use crate::{Shared, top::{self as t, inner::Deep}};",
        "fn f() { crate::top::inner::Deep; }",
        "fn f<'a>(c: &'a u8) { println!(\"{} {}\", '\"', super::top::Exported); }",
        "use crate::Renamed;",
        "use crate::Deep;",
        "use super::*; struct Low(Renamed);",
        "mod nested { use super::super::top::Exported; }",
        "#[cfg(test)] mod tests { fn f() {} } use crate::top;",
    ],
)
def test_a_cycle_is_found_however_it_is_spelt(tmp_path, low):
    crate = sample(tmp_path, {"low.rs": low})
    [cycle] = layers.cycles(crate)
    assert "low.rs:1 names" in cycle
    assert "top/mod.rs:1 names crate::low::Low" in cycle
    [upward] = layers.layer_violations(crate, ["top", "low"])
    assert upward.startswith("low uses top")


@pytest.mark.parametrize(
    "low",
    [
        "use crate::Shared;",
        '// crate::top::Exported\nconst A: [&str; 2] = ["crate::top::Exported", r#"" crate::top::Exported "#];',
        "#[cfg(test)] mod tests { use crate::top::Exported; }",
        "use super::*; fn f(top: Shared) {}",
    ],
)
def test_what_is_no_import_of_a_sibling_passes(tmp_path, low):
    crate = sample(tmp_path, {"low.rs": low})
    assert [*layers.cycles(crate), *layers.layer_violations(crate, ["top", "low"])] == []


def test_a_long_cycle_inside_a_folder_is_found(tmp_path):
    files = {f"top/{a}.rs": f"pub fn f() {{ super::{b}::f() }}" for a, b in ["ab", "bc", "ca"]}
    [cycle] = layers.cycles(sample(tmp_path, files | {"top/mod.rs": "mod a; mod b; mod c;"}))
    assert "top::a -> top::b" in cycle


def test_unlisted_folders_and_loose_files_are_found(tmp_path):
    crate = sample(tmp_path, {f"{number}.rs": "" for number in range(7)})
    missing, unlisted, loose = layers.layer_violations(crate, ["gone", "low"])
    assert ("layer gone" in missing, "folder top" in unlisted, "more than 8" in loose) == (True, True, True)


@pytest.mark.parametrize("low", ["use wire::{shard::Step};", "fn f(_: wire::shard::Step) {}", "use crate::top::Step;"])
def test_a_confined_path_is_found_outside_its_module(tmp_path, low):
    top = {"top/mod.rs": "pub use wire::shard::Step;"}
    assert not list(layers.leaks(sample(tmp_path, top), "wire::shard", "top"))
    [leak] = layers.leaks(sample(tmp_path, top | {"low.rs": low}), "wire::shard", "top")
    assert "low.rs:1" in leak
