"""What a rank uses of its machine. None stands for a figure that cannot be read."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class GpuUsage:
    """Of the whole GPU, whoever uses it."""

    percent: int | None = None
    memory: int | None = None
    capacity: int | None = None


@dataclass(frozen=True)
class Usage:
    pid: int
    clock: float  # the node's, in seconds
    cpu_seconds: float  # since the process began
    memory: int  # resident
    gpu: GpuUsage
