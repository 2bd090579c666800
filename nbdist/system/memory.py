"""How much memory this process can still take."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

import psutil

from nbdist.hardware.sysfs import read_text

_CGROUPS = Path("/sys/fs/cgroup")
# For cgroup v2 and v1: the folder, the limit, the use, and how memory.stat's keys begin.
_MEMORY_FILES = {
    "": ("", "memory.max", "memory.current", ""),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def free_memory(cgroups: Path = _CGROUPS, membership: Path = Path("/proc/self/cgroup")) -> int:
    """What the machine has free, or what a job's or container's limit leaves."""
    free = [psutil.virtual_memory().available]
    for line in read_text(membership).splitlines():
        _, controller, path = line.split(":", 2)
        if controller not in _MEMORY_FILES:
            continue
        top, limit, use, prefix = _MEMORY_FILES[controller]
        own = Path(path.lstrip("/"))
        for folder in (cgroups / top / part for part in (own, *own.parents)):
            with suppress(ValueError):  # "max", or no such file
                stat = dict(row.split() for row in read_text(folder / "memory.stat").splitlines())
                cache = sum(
                    int(stat.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive")
                )
                free.append(int(read_text(folder / limit)) - int(read_text(folder / use)) + cache)
    return max(0, min(free))
