"""What to tell the user about a plan: each cause with the flag that fixes it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nbdist.placement.bind import CpuMap
from nbdist.placement.machine import NO_NODE, Cpus, Gpu, Machine
from nbdist.text.ranges import format_ranges, name_ranks
from nbdist.text.units import count


@dataclass(frozen=True)
class Advice:
    machine: Machine
    host: str
    gpus: Sequence[Gpu]  # by local rank; empty for ranks on the CPU
    shares: Sequence[Cpus]
    bind: str | CpuMap

    def warnings(self) -> Iterator[str]:
        ranks = len(self.shares)
        if self._too_few_cores and not self._is_small_machine:
            yield (
                f"{ranks} ranks share {count(self._cores, 'core')} on {self.host}: "
                f"{self._cause}.\n{self._fix_for_few}"
            )
        elif not isinstance(self.bind, str) and not self._too_few_cores and self._sharing:
            yield (
                f"Local {name_ranks(self._sharing)} share cores on {self.host}: the --bind map "
                "gives them the same CPUs, or threads of one core.\n--bind auto keeps them apart."
            )
        if self.bind != "none" and (far := self._far_ranks):
            local = {cpu for rank in far for cpu in self.machine.local_cpus(self.gpus[rank])}
            fact = (
                f"Local {name_ranks(far)} on {self.host} {'has' if len(far) == 1 else 'have'} no "
                f"core beside {'its GPU' if len(far) == 1 else 'their GPUs'}"
            )
            if isinstance(self.bind, str):
                yield (
                    f"{fact}: {self._cause}, and the local CPUs are {format_ranges(local)}.\n"
                    f"{self._fix_for_far}"
                )
            else:
                yield (
                    f"{fact}: the --bind map gives none of the local CPUs, "
                    f"{format_ranges(local)}.\n--bind auto picks local cores."
                )
        if self.bind in ("auto", "local") and (lone := self._gpus_on_empty_nodes):
            yield (
                f"GPU {format_ranges(lone)} on {self.host} has no local core: its NUMA node has no "
                "CPUs, so it gets an equal share of the others'.\n"
                "To choose cores, give --bind a map."
            )

    def notes(self) -> Iterator[str]:
        ranks, quota = len(self.shares), self.machine.cpu_quota
        if self._too_few_cores and self._is_small_machine:
            yield f"{ranks} ranks share {count(self._cores, 'core')} on {self.host}."
        elif self._shares_gpus and self.bind in ("auto", "local") and self._crowded:
            yield (
                f"Local {name_ranks(self._sharing)} share cores on {self.host}, as the ranks of a "
                "GPU divide its cores. With --bind none they may use any."
            )
        if quota and quota < self._cores:
            yield (
                f"A cgroup limits {self.host} to the time of {quota:g} CPUs, "
                "so ranks use fewer threads than they have cores."
            )
        everywhere = frozenset(self.machine.cpus)
        if lost := [
            gpu.index
            for gpu in dict.fromkeys(self.gpus)
            if gpu.numa == NO_NODE and self.machine.local_cpus(gpu) == everywhere
        ]:
            yield (
                f"{self.host} names no NUMA node for GPU {format_ranges(lost)}, "
                "so every core counts as local."
            )

    @property
    def _cores(self) -> int:
        return len(self.machine.cores_of(self.machine.allowed_cpus))

    @property
    def _too_few_cores(self) -> bool:
        return self._cores < len(self.shares)

    @property
    def _is_confined(self) -> bool:
        return self._cores < len(self.machine.cores)

    @property
    def _is_small_machine(self) -> bool:
        """No flag would bring more cores, and no GPU is meant to run at full speed."""
        return (not self.gpus or self._shares_gpus) and not self._is_confined

    @property
    def _shares_gpus(self) -> bool:
        return len(set(self.gpus)) < len(self.gpus)

    @property
    def _crowded(self) -> bool:
        return bool(self._sharing) and not self._too_few_cores

    @property
    def _sharing(self) -> list[int]:
        cores = [self.machine.cores_of(cpus) for cpus in self.shares]
        users = Counter(core for own in cores for core in own)
        return [rank for rank, own in enumerate(cores) if any(users[core] > 1 for core in own)]

    @property
    def _far_ranks(self) -> list[int]:
        return [
            rank
            for rank, gpu in enumerate(self.gpus)
            if self.machine.local_cpus(gpu).isdisjoint(self.shares[rank])
        ]

    @property
    def _gpus_on_empty_nodes(self) -> list[int]:
        empty = {node.id for node in self.machine.numa if not node.cpus}
        return [gpu.index for gpu in self.gpus if gpu.numa in empty and not gpu.cpus]

    @property
    def _cause(self) -> str:
        if not self._is_confined:
            return f"the machine has only {count(self._cores, 'core')}"
        return f"this job may use only CPUs {format_ranges(self.machine.allowed_cpus)}"

    @property
    def _fix_for_few(self) -> str:
        fewer = f"start fewer ranks with --nproc {self._cores}"
        if not self._is_confined:
            return f"To give each a core, {fewer}."
        if self.machine.in_slurm_job:
            return f"Ask for more with --cpus-per-rank (Slurm's --cpus-per-task), or {fewer}."
        return (
            "Allow more (--cpus-per-rank under Slurm, --cpuset-cpus under Docker, or taskset), "
            f"or {fewer}."
        )

    @property
    def _fix_for_far(self) -> str:
        other = "choose other GPUs with --gpus"
        if not self._is_confined:
            return f"To stay local, {other}."
        if self.machine.in_slurm_job:
            return (
                "Ask for more with --cpus-per-rank, for local ones with "
                "--slurm-arg=--gres-flags=enforce-binding, or for all with --slurm-arg=--exclusive."
            )
        return (
            "Allow those (--cpus-per-rank under Slurm, --cpuset-cpus under Docker, or taskset), "
            f"or {other}."
        )
