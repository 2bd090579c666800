"""The limits of this process's cgroup and of those above it, in cgroup v2 and v1."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from nbdist.system.files import read_text

# By version: the limit, the use, and how memory.stat's keys begin.
_MEMORY_FILES = {
    2: ("memory.max", "memory.current", ""),
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def folders(controller: str, root: Path) -> Iterator[tuple[int, Path]]:
    """The version and folder of each cgroup that may limit this process, its own first."""
    for line in read_text(root / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            version, mount = (1, controller) if controllers else (2, "")
            own = Path(path.lstrip("/"))
            # A container sees its own cgroup at the top of the mount, whatever the path says.
            for group in (own, *own.parents):
                yield version, root / "sys/fs/cgroup" / mount / group


def cpu_quota(root: Path) -> float | None:
    """The tightest limit, in CPUs."""
    limits = []
    for version, folder in folders("cpu", root):
        if version == 1:
            words = [read_text(folder / f"cpu.cfs_{key}_us") for key in ("quota", "period")]
        else:
            words = read_text(folder / "cpu.max").split()
        if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
            limits.append(int(words[0]) / int(words[1]))
    return min(limits, default=None)


def free_memory(root: Path = Path("/")) -> int:
    """What the machine has free, or what a job's or container's limit leaves."""
    import psutil

    left = [psutil.virtual_memory().available]
    for version, folder in folders("memory", root):
        limit, use, prefix = _MEMORY_FILES[version]
        with suppress(ValueError):  # "max", or no such file
            stat = dict(row.split() for row in read_text(folder / "memory.stat").splitlines())
            cache = sum(int(stat.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))
            # Cached files count as free.
            left.append(int(read_text(folder / limit)) - int(read_text(folder / use)) + cache)
    return max(0, min(left))
