"""What each release offered and wrote, in a folder of data/ for each. `tests/run release NAME` adds one."""

from pathlib import Path

DATA = Path(__file__).parent / "data"


def releases() -> list[Path]:
    found = sorted(DATA.iterdir())
    assert found, f"{DATA} holds no release"
    return found


def recorded_facts(release: Path, part: str) -> set[str]:
    facts = set((release / f"{part}.txt").read_text().splitlines())
    assert facts, f"{release.name} recorded no {part}"
    return facts
