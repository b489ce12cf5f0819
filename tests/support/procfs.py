"""What Linux knows about a process."""

import contextlib
import time
from pathlib import Path


def stat(pid: int) -> list[str] | None:
    """The fields of /proc/PID/stat from the state on."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None


def birth(pid: int) -> int | None:
    """When a living process started, which tells it from a later one with the same pid."""
    fields = stat(pid)
    return int(fields[19]) if fields and fields[0] not in "ZX" else None


def cpu_seconds(pid: int) -> float:
    """From the clock that `clock_getcpuclockid` names. /proc counts ticks, and any work at all may add one."""
    return time.clock_gettime(~pid << 3 | 2)


def memory(pid: int, *names: str) -> int:
    """The sum of some sizes in /proc/PID/status, in bytes."""
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return sum(int(status[name].split()[0]) * 1024 for name in names)


def shared_memory_files(pid: int) -> set[Path]:
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {Path(word) for line in lines for word in line.split() if word.startswith("/dev/shm/")}


def listening_ports(pid: int) -> list[int]:
    """Its TCP ports."""
    own = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            own.add(str(descriptor.readlink()))
    rows = (line.split() for table in Path(f"/proc/{pid}/net").glob("tcp*") for line in table.read_text().splitlines())
    return [int(row[1].split(":")[1], 16) for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own]


def wait_for_freed_memory() -> None:
    """The allocator gives pages back over two seconds, so a process that has just loaded a model still has some."""
    time.sleep(2.5)
