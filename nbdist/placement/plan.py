"""`plan(machine, request)`: a placement for each of a node's ranks, and what is wrong with them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from nbdist.errors import OptionError
from nbdist.placement.advice import Advice
from nbdist.placement.bind import CpuMap, parse_bind
from nbdist.placement.machine import NO_NODE, Cpus, Gpu, Machine
from nbdist.placement.shares import shares_for_cpu_ranks, shares_for_gpus
from nbdist.text.ranges import format_ranges
from nbdist.text.units import count

RANKS_WITHOUT_GPU = 2
WITH_FEWER_GPUS = (
    "With --share-gpus, several ranks run on one GPU. With --device cpu, any number of ranks run "
    "without GPUs."
)


@dataclass(frozen=True)
class PlacementRequest:
    """From cluster options, which have checked themselves."""

    nproc: int | None = None  # None for one rank per chosen GPU
    device: str = "auto"
    gpus: tuple[int, ...] | None = None  # places among the visible GPUs
    bind: str = "auto"
    threads: int | None = None
    host: str = ""  # for messages
    share_gpus: bool = False


@dataclass(frozen=True)
class RankPlacement:
    local_rank: int
    gpu: int | None  # as in torch.device("cuda", gpu)
    numa: int  # the GPU's node, or without a GPU the CPUs'; NO_NODE if there is no single one
    cpus: Cpus
    threads: int
    pci: str | None = None
    pinned: bool = True  # False under --bind none
    memory_node: int | None = None  # the node to prefer, where there is a choice
    gpu_ranks: int = 1  # how many ranks have its GPU, itself among them

    @property
    def sharing(self) -> str:
        """To follow the device's name."""
        return f" (shared by {self.gpu_ranks})" if self.gpu_ranks > 1 else ""


@dataclass(frozen=True)
class Plan:
    placements: tuple[RankPlacement, ...]
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()  # quiet one-liners, the machine's own among them

    @property
    def seats(self) -> tuple[RankPlacement, ...]:
        """The released name of `placements`."""
        return self.placements

    @property
    def shares_gpus(self) -> bool:
        return any(placement.gpu_ranks > 1 for placement in self.placements)


def plan(machine: Machine, request: PlacementRequest) -> Plan:
    bind = parse_bind(request.bind)
    host = request.host or machine.name
    devices = _choose_devices(machine, request, host)
    gpus = [machine.visible_gpus[device] for device in devices]
    ranks = len(gpus) or request.nproc or RANKS_WITHOUT_GPU

    shares: Sequence[Cpus]
    if not isinstance(bind, str):
        shares = _checked_map(bind, machine, ranks, host)
    elif bind == "none":
        shares = [machine.allowed_cpus] * ranks
    elif gpus:
        shares = shares_for_gpus(machine, gpus, only_local=bind == "local")
    else:
        shares = shares_for_cpu_ranks(machine, ranks)

    threads = _thread_counts(machine, shares)
    placements = []
    for rank, cpus in enumerate(shares):
        gpu = gpus[rank] if gpus else None
        home = _home(machine, gpu, cpus)
        prefer = bind != "none" and home != NO_NODE and len(machine.numa) > 1
        placements.append(
            RankPlacement(
                local_rank=rank,
                gpu=devices[rank] if gpu else None,
                numa=gpu.numa if gpu else home,
                cpus=cpus,
                threads=request.threads or threads[rank],
                pci=gpu.pci if gpu else None,
                pinned=bind != "none",
                memory_node=home if prefer else None,
                gpu_ranks=devices.count(devices[rank]) if gpu else 1,
            )
        )
    advice = Advice(machine, host, gpus, shares, bind)
    notes = [*machine.notes, *advice.notes]
    if unused := (request.gpus or ())[ranks:]:
        notes.append(f"--nproc {ranks} leaves {format_ranges(unused)} of --gpus without a rank.")
    if request.share_gpus and not gpus:
        notes.append(f"The ranks on {host} use the CPU, so --share-gpus has nothing to share.")
    return Plan(tuple(placements), tuple(advice.warnings), tuple(notes))


def _choose_devices(machine: Machine, request: PlacementRequest, host: str) -> tuple[int, ...]:
    """The CUDA device of each rank; empty for ranks on the CPU."""
    if request.device == "cpu":
        return ()
    visible = len(machine.visible_gpus)
    has = f"it has {count(visible, 'GPU')}"
    if visible < len(machine.gpus):
        has = f"it shows {visible} of its {count(len(machine.gpus), 'GPU')}"
    if not visible:
        if request.device == "auto" and not request.gpus:
            return ()
        flag = "--gpus" if request.gpus else "--device cuda"
        in_job = machine.in_slurm_job
        ask = "Ask for GPUs with --gpus-per-node" if in_job else "Run `nbdist doctor` there"
        fact = f"Cannot use {flag} on {host}: {has}."
        raise OptionError("\n".join([fact, *machine.notes, f"{ask}, or drop {flag}."]))
    devices = request.gpus or tuple(range(visible))
    if absent := [device for device in devices if not 0 <= device < visible]:
        raise OptionError(
            f"Cannot use GPU {format_ranges(absent)} on {host}: {has}.\n"
            f"--gpus counts each node's visible GPUs from 0, so choose among "
            f"{format_ranges(range(visible))}."
        )
    nproc = request.nproc or len(devices)
    if nproc > len(devices) and not request.share_gpus:
        if len(devices) < visible:
            has = f"--gpus names {count(len(devices), 'GPU')}"
            fix = f"Each rank needs a GPU of its own: add to --gpus, or use --nproc {len(devices)}."
        elif nproc % visible:
            fix = f"--nproc counts ranks per node, one for each GPU. Use --nproc {visible}."
        else:
            fix = (
                f"--nproc counts ranks per node. For {nproc} ranks in all, "
                f"use --nnodes {nproc // visible} --nproc {visible}."
            )
        raise OptionError(f"Cannot start {nproc} ranks on {host}: {has}.\n{fix}\n{WITH_FEWER_GPUS}")
    return tuple(devices[rank % len(devices)] for rank in range(nproc))


def _checked_map(cpu_map: CpuMap, machine: Machine, ranks: int, host: str) -> CpuMap:
    if len(cpu_map) != ranks:
        raise OptionError(
            f"--bind has {count(len(cpu_map), 'CPU list')} for {count(ranks, 'rank')} on {host}.\n"
            f"Give one list per local rank, joined by colons, or use --nproc {len(cpu_map)}."
        )
    if outside := {cpu for cpus in cpu_map for cpu in cpus}.difference(machine.allowed_cpus):
        raise OptionError(
            f"--bind names CPU {format_ranges(outside)}, which this job may not use on {host}.\n"
            f"Choose among {format_ranges(machine.allowed_cpus)}, or use --bind auto."
        )
    return cpu_map


def _thread_counts(machine: Machine, shares: Sequence[Cpus]) -> list[int]:
    """A thread for each physical core; shared cores and the quota count in part."""
    cores = {cpus: machine.cores_of(cpus) for cpus in set(shares)}
    users = Counter(core for cpus in shares for core in cores[cpus])
    own = {cpus: round(sum(1 / users[core] for core in cores[cpus]), 6) for cpus in cores}
    limit = machine.cpu_quota / len(shares) if machine.cpu_quota else len(machine.cores)
    return [max(1, min(int(own[cpus]), int(limit))) for cpus in shares]


def _home(machine: Machine, gpu: Gpu | None, cpus: Cpus) -> int:
    if gpu and any(node.id == gpu.numa and node.cpus for node in machine.numa):
        return gpu.numa
    nodes = machine.nodes_of(cpus)
    return nodes[0] if len(nodes) == 1 else NO_NODE
