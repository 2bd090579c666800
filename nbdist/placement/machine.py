"""A machine, as far as placement cares."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from nbdist.errors import OptionError
from nbdist.text.ranges import format_ranges

NO_NODE = -1  # Linux's word for "no NUMA node in particular"

Cpus = tuple[int, ...]


@dataclass(frozen=True)
class NumaNode:
    id: int
    cpus: Cpus  # empty for a node that is only memory
    distances: tuple[int, ...] = ()  # to each of the machine's nodes, in their order


@dataclass(frozen=True)
class Gpu:
    """A GPU, or one MIG instance of it."""

    index: int  # the machine's own number, whatever the *_VISIBLE_DEVICES variables say
    vendor: str = "nvidia"
    pci: str | None = None
    numa: int = NO_NODE
    cpus: Cpus = ()  # those local to it; empty when unknown
    uuid: str | None = None
    name: str | None = None


@dataclass(frozen=True)
class Machine:
    name: str
    numa: tuple[NumaNode, ...]
    cores: tuple[Cpus, ...]  # the threads of each physical core
    allowed_cpus: Cpus
    gpus: tuple[Gpu, ...] = ()  # all that this job or container holds, visible or not
    visible: tuple[int, ...] | None = None  # Gpu.index in the runtime's order; None for all
    l3: tuple[Cpus, ...] = ()
    cpu_quota: float | None = None  # a cgroup's limit, in CPUs
    in_slurm_job: bool = False  # so that advice names the right flag
    notes: tuple[str, ...] = ()  # what could not be read
    why_no_gpu: tuple[str, ...] = field(default=(), compare=False)  # those notes that say so

    @property
    def visible_gpus(self) -> tuple[Gpu, ...]:
        """The GPUs that CUDA or HIP shows: `cuda:i` is the i-th."""
        if self.visible is None:
            return self.gpus
        by_index = {gpu.index: gpu for gpu in self.gpus}
        return tuple(by_index[index] for index in self.visible)

    @property
    def cpus(self) -> Cpus:
        return tuple(sorted(cpu for core in self.cores for cpu in core))

    def local_cpus(self, gpu: Gpu) -> frozenset[int]:
        """The whole cores beside a GPU. A GPU of unknown place is beside them all."""
        named = gpu.cpus or next((node.cpus for node in self.numa if node.id == gpu.numa), ())
        return frozenset(cpu for core in self.cores_of(named) or self.cores for cpu in core)

    def cores_of(self, cpus: Iterable[int]) -> tuple[Cpus, ...]:
        """The physical cores that have a thread among these CPUs."""
        wanted = set(cpus)
        return tuple(core for core in self.cores if not wanted.isdisjoint(core))

    def nodes_of(self, cpus: Iterable[int]) -> tuple[int, ...]:
        """The ids of the NUMA nodes that hold these CPUs."""
        wanted = set(cpus)
        return tuple(node.id for node in self.numa if not wanted.isdisjoint(node.cpus))

    def narrowed(self, cpus: Iterable[int]) -> Machine:
        """The same machine, for a job that may use only these of its allowed CPUs."""
        wanted = set(cpus)
        allowed = tuple(cpu for cpu in self.allowed_cpus if cpu in wanted)
        if not allowed:
            raise OptionError(
                f"--cpus {format_ranges(wanted)} leaves no CPU to run on.\n"
                f"Choose among those that a job may use: {format_ranges(self.allowed_cpus)}."
            )
        return replace(self, allowed_cpus=allowed)
