"""How much memory this process can still take."""

from pathlib import Path

import psutil

from nbdist.system import cgroups


def free_memory(root: Path = Path("/")) -> int:
    """What the machine has free, or what a job's or container's limit leaves."""
    return max(0, min([psutil.virtual_memory().available, *cgroups.memory_left(root)]))
