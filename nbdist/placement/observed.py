"""What a live rank really has, as opposed to what the plan gave it."""

from __future__ import annotations

from dataclasses import dataclass

from nbdist.placement.machine import Cpus


@dataclass(frozen=True)
class Observed:
    cpus: Cpus  # the union over the rank's threads; empty where the system has no masks
    threads: int  # torch's intra-op threads
    gpu: int | None = None  # the current CUDA device
    pci: str | None = None
    memory_node: int | None = None  # the NUMA node that its memory prefers
