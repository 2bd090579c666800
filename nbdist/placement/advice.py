"""What to tell the user about a plan: each cause with the flag that fixes it."""

from collections import Counter
from collections.abc import Sequence

from nbdist.placement.bind import CpuMap
from nbdist.placement.machine import NO_NODE, Cpus, Gpu, Machine
from nbdist.text.ranges import format_ranges, name_ranks
from nbdist.text.units import count

_WAYS_TO_ALLOW = "--cpus-per-rank under Slurm, --cpuset-cpus under Docker, or taskset"


class Advice:
    """`gpus` and `shares` are by local rank. Ranks on the CPU have no `gpus`."""

    def __init__(
        self,
        machine: Machine,
        host: str,
        gpus: Sequence[Gpu],
        shares: Sequence[Cpus],
        bind: str | CpuMap,
    ) -> None:
        self.warnings: list[str] = []
        self.notes: list[str] = []
        self._machine, self._host, self._bind = machine, host, bind
        self._cores = len(machine.cores_of(machine.allowed_cpus))
        self._is_confined = self._cores < len(machine.cores)
        self._cause = f"the machine has only {count(self._cores, 'core')}"
        if self._is_confined:
            self._cause = f"this job may use only CPUs {format_ranges(machine.allowed_cpus)}"
        self._check_crowding(gpus, shares)
        if bind != "none":
            self._check_locality(gpus, shares)
        self._check_numa_nodes(gpus)

    def _check_crowding(self, gpus: Sequence[Gpu], shares: Sequence[Cpus]) -> None:
        cores = [self._machine.cores_of(cpus) for cpus in shares]
        users = Counter(core for own in cores for core in own)
        crowded = [rank for rank, own in enumerate(cores) if any(users[core] > 1 for core in own)]
        shares_gpus = len(set(gpus)) < len(gpus)
        if self._cores < len(shares):
            fact = f"{len(shares)} ranks share {count(self._cores, 'core')} on {self._host}"
            if self._is_confined or (gpus and not shares_gpus):
                self.warnings.append(f"{fact}: {self._cause}.\n{self._fix_for_few()}")
            else:  # no flag would bring more cores, and no GPU is meant to run at full speed
                self.notes.append(f"{fact}.")
        elif crowded and not isinstance(self._bind, str):
            self.warnings.append(
                f"Local {name_ranks(crowded)} share cores on {self._host}: the --bind map gives "
                "them the same CPUs, or threads of one core.\n--bind auto keeps them apart."
            )
        elif crowded and shares_gpus and self._bind != "none":
            self.notes.append(
                f"Local {name_ranks(crowded)} share cores on {self._host}, as the ranks of a "
                "GPU divide its cores. With --bind none they may use any."
            )
        if (quota := self._machine.cpu_quota) and quota < self._cores:
            self.notes.append(
                f"A cgroup limits {self._host} to the time of {quota:g} CPUs, "
                "so ranks use fewer threads than they have cores."
            )

    def _check_locality(self, gpus: Sequence[Gpu], shares: Sequence[Cpus]) -> None:
        near = [self._machine.local_cpus(gpu) for gpu in gpus]
        if far := [rank for rank, cpus in enumerate(near) if cpus.isdisjoint(shares[rank])]:
            local = format_ranges(cpu for rank in far for cpu in near[rank])
            has, its_gpu = ("has", "its GPU") if len(far) == 1 else ("have", "their GPUs")
            fact = f"Local {name_ranks(far)} on {self._host} {has} no core beside {its_gpu}"
            if isinstance(self._bind, str):
                cause, fix = f"{self._cause}, and the local CPUs are {local}", self._fix_for_far()
            else:
                cause = f"the --bind map gives none of the local CPUs, {local}"
                fix = "--bind auto picks local cores."
            self.warnings.append(f"{fact}: {cause}.\n{fix}")

    def _check_numa_nodes(self, gpus: Sequence[Gpu]) -> None:
        empty = {node.id for node in self._machine.numa if not node.cpus}
        lone = [gpu.index for gpu in gpus if gpu.numa in empty and not gpu.cpus]
        if lone and self._bind in ("auto", "local"):
            self.warnings.append(
                f"GPU {format_ranges(lone)} on {self._host} has no local core: its NUMA node has "
                "no CPUs, so it gets an equal share of the others'.\n"
                "To choose cores, give --bind a map."
            )
        everywhere = frozenset(self._machine.cpus)
        homeless = {gpu for gpu in gpus if gpu.numa == NO_NODE}
        if lost := [gpu.index for gpu in homeless if self._machine.local_cpus(gpu) == everywhere]:
            self.notes.append(
                f"{self._host} names no NUMA node for GPU {format_ranges(lost)}, "
                "so every core counts as local."
            )

    def _fix_for_few(self) -> str:
        fewer = f"start fewer ranks with --nproc {self._cores}"
        if not self._is_confined:
            return f"To give each a core, {fewer}."
        if self._machine.in_slurm_job:
            return f"Ask for more with --cpus-per-rank (Slurm's --cpus-per-task), or {fewer}."
        return f"Allow more ({_WAYS_TO_ALLOW}), or {fewer}."

    def _fix_for_far(self) -> str:
        if not self._is_confined:
            return "To stay local, choose other GPUs with --gpus."
        if self._machine.in_slurm_job:
            return (
                "Ask for more with --cpus-per-rank, for local ones with "
                "--slurm-arg=--gres-flags=enforce-binding, or for all with --slurm-arg=--exclusive."
            )
        return f"Allow those ({_WAYS_TO_ALLOW}), or choose other GPUs with --gpus."
