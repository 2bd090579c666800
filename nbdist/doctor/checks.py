"""The doctor's checks: the driver, NCCL, GPUs in use, cores, the host's limits, and versions."""

import ipaddress
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from nbdist.doctor.facts import NodeFacts, NvidiaDriver, TorchBuild
from nbdist.placement.plan import Plan, RankPlacement
from nbdist.system.nccl_settings import POSING, SOCKETS_ONLY
from nbdist.text.ranges import format_ranges
from nbdist.text.units import count

Level = Literal["ok", "warning", "problem"]

_INSTALL = "from pytorch.org/get-started"
_SLOW_SWITCHES = ("NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE", "NCCL_IB_DISABLE")

# A GPU's rank keeps one core busy with Python, and another with NCCL's proxy and its DataLoader.
_CORES_PER_GPU = 2
_LEAST_SHM = 2**30
_LEAST_FREE_SHM = 2**28
_LEAST_OPEN_FILES = 4096


@dataclass(frozen=True)
class Finding:
    check: str
    level: Level  # a problem stops ranks from working; a warning may slow or stop them later
    fact: str
    fix: str = ""
    hosts: tuple[str, ...] = ()


def _size(number: float) -> str:
    return f"{number / 2**30:.1f} GiB" if number >= 2**30 else f"{number / 2**20:.0f} MiB"


def check_driver(node: NodeFacts) -> Iterator[Finding]:
    torch, driver, gpus = node.torch, node.driver, node.machine.visible_gpus

    def problem(fact: str, fix: str) -> Finding:
        return Finding("driver", "problem", fact, fix)

    if isinstance(torch, str):
        fix = f"Install torch {_INSTALL}, or name a Python that has it with --python."
        yield problem(f"torch cannot be imported: {torch}", fix)
        return
    if isinstance(driver, str):
        fix = "See whether nvidia-smi works. After a driver upgrade, reboot."
        level: Level = "warning" if torch.devices else "problem"
        yield Finding("driver", level, f"NVIDIA's driver does not answer: {driver}.", fix)
    if not gpus:
        if hints := node.machine.why_no_gpu:
            fix = "If ranks should have GPUs, correct that variable or the driver."
            yield Finding("driver", "warning", " ".join(hints), fix)
        elif not isinstance(driver, str):
            yield Finding("driver", "ok", f"No GPU here: torch {torch.version} will use the CPU.")
        return

    amd = gpus[0].vendor == "amd"
    runtime, built_for = ("ROCm", torch.hip) if amd else ("CUDA", torch.cuda)
    if not built_for:
        yield problem(
            f"This machine has {count(len(gpus), 'GPU')}, but torch {torch.version} is not built "
            f"for {runtime}.",
            f"Install a {runtime} build {_INSTALL}.",
        )
    elif isinstance(driver, NvidiaDriver) and _is_too_old(driver, built_for) and not torch.devices:
        yield problem(
            f"torch {torch.version} needs CUDA {built_for}, but driver {driver.version} goes only "
            f"up to {driver.cuda[0]}.{driver.cuda[1]}.",
            f"Install a build for CUDA {driver.cuda[0]} {_INSTALL}, or upgrade the driver.",
        )
    elif torch.devices == 0:
        yield problem(
            f"torch {torch.version} can open none of the {count(len(gpus), 'GPU')}.",
            "Join the groups that own /dev/kfd and /dev/dri (render, video)."
            if amd
            else "python -c 'import torch; torch.cuda.init()' prints CUDA's reason.",
        )
    elif missing := _unsupported(node, torch):
        yield problem(
            f"torch {torch.version} has no kernels for compute capability {missing}, only for "
            f"{', '.join(torch.architectures)}.",
            f"Install a build that lists this GPU {_INSTALL}.",
        )
    else:
        under = f" under driver {driver.version}" if isinstance(driver, NvidiaDriver) else ""
        fact = f"torch {torch.version} ({runtime} {built_for}) suits {count(len(gpus), 'GPU')}"
        yield Finding("driver", "ok", f"{fact}{under}.")


def _is_too_old(driver: NvidiaDriver, built_for: str) -> bool:
    # Within one major version, a newer runtime works on an older driver.
    return int(built_for.partition(".")[0]) > driver.cuda[0]


def _unsupported(node: NodeFacts, torch: TorchBuild) -> str:
    """A visible GPU's capability, if the build has neither its machine code nor older PTX."""
    found = (re.match(r"(sm|compute)_(\d+)(\d)", name) for name in torch.architectures)
    built = [(match[1], int(match[2]), int(match[3])) for match in found if match]
    if built and isinstance(node.driver, NvidiaDriver):
        for gpu in node.machine.visible_gpus:
            has = node.driver.capabilities.get(gpu.pci or "")
            if has and not any(
                (major, minor) <= has and (kind == "compute" or major == has[0])
                for kind, major, minor in built
            ):
                return f"{has[0]}.{has[1]}"
    return ""


def check_nccl(
    node: NodeFacts, placements: Sequence[RankPlacement], sharing: bool
) -> Iterator[Finding]:
    """`sharing` is whether ranks share a GPU on any node."""
    for name in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        value = node.variables.get(name)
        if value and not _names_interfaces(name, value, node.interfaces):
            fix = f"Unset it, or choose among {', '.join(node.interfaces)}."
            used = name.startswith("GLOO") or _on_gpus(placements)
            level: Level = "problem" if used else "warning"
            yield Finding("NCCL", level, f"{name}={value} names no interface here.", fix)
    if isinstance(node.torch, str):
        return
    if not _on_gpus(placements):
        yield Finding("NCCL", "ok", "Not needed: ranks on the CPU use gloo.")
    elif not node.torch.nccl:
        fix = f"Install a GPU build for Linux {_INSTALL}, or use --backend gloo."
        yield Finding("NCCL", "problem", f"torch {node.torch.version} has no NCCL.", fix)
    else:
        yield Finding("NCCL", "ok", f"torch has NCCL {node.torch.nccl}.")
        if sharing:
            fact = "Ranks share GPUs, so NCCL goes through sockets: good for trying code, and slow."
            yield Finding("NCCL", "ok", fact)
        elif _may_use_nvls(node, placements):
            yield Finding("NCCL", "ok", _about_nvls(node.variables.get("NCCL_NVLS_ENABLE")))
        posing = any(each.gpu_ranks > 1 for each in placements)
        ours = {**(SOCKETS_ONLY if sharing else {}), **(POSING if posing else {})}
        for name in _SLOW_SWITCHES:
            if node.variables.get(name, "0") != "0" and name not in ours:
                fact = f"{name}={node.variables[name]} keeps NCCL off a fast path."
                yield Finding("NCCL", "warning", fact, "Unset it, unless your site asks for it.")


def _may_use_nvls(node: NodeFacts, placements: Sequence[RankPlacement]) -> bool:
    """NVLink SHARP, which sums inside an NVSwitch, came with Hopper. NCCL wants 3 GPUs for it."""
    capabilities = node.driver.capabilities if isinstance(node.driver, NvidiaDriver) else {}
    return sum(capabilities.get(each.pci or "", (0, 0)) >= (9, 0) for each in placements) > 2


def _about_nvls(enable: str | None) -> str:
    if enable == "0":
        return (
            "NCCL_NVLS_ENABLE=0 turns NVLink SHARP off, as NVIDIA asks of ranks that make their "
            "groups again after a fault. If an NVSwitch joins these GPUs, that costs bandwidth."
        )
    return (
        "If an NVSwitch joins these GPUs, NCCL may use NVLink SHARP. NVIDIA asks ranks that make "
        "their groups again after a fault, as a heal does, to turn it off, which costs bandwidth. "
        "If a heal fails here, start with --env NCCL_NVLS_ENABLE=0."
    )


def _on_gpus(placements: Sequence[RankPlacement]) -> bool:
    return any(placement.gpu is not None for placement in placements)


def _names_interfaces(variable: str, value: str, interfaces: Sequence[str]) -> bool:
    """gloo needs every name. NCCL needs one match: of prefixes, = for whole names, ^ to invert."""
    if variable.startswith("GLOO"):
        return set(value.split(",")) <= set(interfaces)
    invert, value = value.startswith("^"), value.removeprefix("^")
    exact, value = value.startswith("="), value.removeprefix("=")
    names = tuple(name.partition(":")[0] for name in value.split(","))
    return any(
        (have in names if exact else have.startswith(names)) != invert for have in interfaces
    )


def check_gpu_processes(
    node: NodeFacts, placements: Sequence[RankPlacement], pids: Sequence[int]
) -> Iterator[Finding]:
    """`pids` are those of the node's live ranks, by local rank."""
    if not _on_gpus(placements):
        return
    if node.gpu_processes is None:
        fix = "Look with nvidia-smi or rocm-smi."
        yield Finding("GPUs in use", "warning", "The driver does not say who uses the GPUs.", fix)
        return
    # In a container the driver gives the host's process ids, so ours cannot be told by number.
    disguised = bool(pids) and not any(process.pid in pids for process in node.gpu_processes)
    busy = {process.pci for process in node.gpu_processes}
    free = [place for place, gpu in enumerate(node.machine.visible_gpus) if gpu.pci not in busy]
    choose = f"Choose free ones with --gpus {format_ranges(free)}, or end" if free else "End"
    findings = []
    for gpu, pci in {each.gpu: each.pci for each in placements}.items():
        own = [pid for pid, each in zip(pids, placements, strict=False) if each.gpu == gpu]
        there = [process for process in node.gpu_processes if process.pci == pci]
        others = [process for process in there if process.pid not in pids]
        if len(others) > disguised * len(own):
            who = ", ".join(
                f"process {process.pid}"
                + (f" ({process.owner})" if process.owner else "")
                + (f" with {_size(process.memory)}" if process.memory else "")
                for process in others
            )
            among = "; one is its rank" if len(own) == 1 else f"; {len(own)} are its ranks"
            fact = f"cuda:{gpu} is in use by {who}{among if disguised else ''}."
            fix = f"{choose} what is yours among these processes."
            findings.append(Finding("GPUs in use", "warning", fact, fix))
        if strays := [p.pid for p in there if p.pid in pids and p.pid not in own]:
            ranks = format_ranges(pids.index(pid) for pid in strays)
            fact = f"Local rank {ranks} has a context on cuda:{gpu}, which is another's GPU."
            fix = "Use `device` in place of a fixed cuda:N, and give torch.load a map_location."
            findings.append(Finding("GPUs in use", "warning", fact, fix))
    yield from findings or [Finding("GPUs in use", "ok", "Nobody else computes on these GPUs.")]


def check_cores(node: NodeFacts, plan: Plan) -> Iterator[Finding]:
    for warning in plan.warnings:
        fact, _, fix = warning.partition("\n")
        yield Finding("cores", "warning", fact, fix)
    if plan.warnings:
        return
    machine, ranks = node.machine, len(plan.placements)
    shares = [set(machine.cores_of(placement.cpus)) for placement in plan.placements]
    total = len(set().union(*shares))
    fewest = min(total // ranks, *map(len, shares))
    needed = 1 if plan.placements[0].gpu is None else _CORES_PER_GPU
    if machine.cpu_quota and machine.cpu_quota < min(total, ranks * needed):
        fact = f"A cgroup gives {count(ranks, 'rank')} the time of {machine.cpu_quota:g} CPUs."
        fix = f"Raise the limit (--cpus under Docker, limits.cpu in a pod) to {ranks * needed}."
        yield Finding("cores", "warning", fact, fix)
    elif not fewest:
        fact = f"{ranks} ranks share {count(total, 'core')}, so they wait for each other."
        yield Finding("cores", "warning", fact, f"For timings, use --nproc {total}.")
    elif fewest < needed:
        fact = "A rank has only 1 core for Python, NCCL and its DataLoader."
        fix = "Give it more: --cpus-per-rank under Slurm, or a wider cpuset."
        yield Finding("cores", "warning", fact, fix)
    else:
        fact = f"{count(ranks, 'rank')} on {count(total, 'core')}, at least {fewest} each."
        yield Finding("cores", "ok", fact)


def check_shm(node: NodeFacts) -> Iterator[Finding]:
    grow = "Start the container with --shm-size=8g or --ipc=host, or remount /dev/shm larger."
    why = "NCCL and DataLoader workers pass data through it"
    if node.shm is None:
        yield Finding("/dev/shm", "ok", "This system has none.")
        return
    total, free = node.shm
    if total < _LEAST_SHM:
        yield Finding("/dev/shm", "warning", f"It holds only {_size(total)}, and {why}.", grow)
    elif free < _LEAST_FREE_SHM:
        fact = f"Only {_size(free)} of its {_size(total)} is free, and {why}."
        yield Finding("/dev/shm", "warning", fact, "Remove what ended jobs left in /dev/shm.")
    else:
        yield Finding("/dev/shm", "ok", f"{_size(free)} of {_size(total)} is free.")


def check_open_files(node: NodeFacts, world_size: int) -> Iterator[Finding]:
    soft, hard = node.open_files
    wanted = max(_LEAST_OPEN_FILES, 8 * world_size)
    if soft < 0 or soft >= wanted:
        yield Finding("open files", "ok", f"The limit is {soft}." if soft > 0 else "No limit.")
        return
    fact = f"The limit is {soft}, and each peer and each tensor from a DataLoader takes one."
    if hard < 0 or hard >= wanted:
        command = f"ulimit -n {65536 if hard < 0 else min(hard, 65536)}"
        fix = f"Run `{command}` before Jupyter, or use --setup '{command}'."
    else:
        fix = (
            f"Have the hard limit of {hard} raised to {wanted}: nofile in "
            "/etc/security/limits.conf, or --ulimit nofile=65536 under Docker."
        )
    yield Finding("open files", "warning", fact, fix)


def check_host_name(node: NodeFacts) -> Iterator[Finding]:
    outward = [a for a in node.addresses if not ipaddress.ip_address(a.split("%")[0]).is_loopback]
    # gloo takes the first address that it can bind.
    if outward and outward[0] == node.addresses[0]:
        yield Finding("host name", "ok", "It resolves to an address that other nodes can use.")
        return
    what = f"resolves to loopback ({node.addresses[0]})" if node.addresses else "does not resolve"
    yield Finding(
        "host name",
        "warning",
        f"{node.host} {what}. On one machine that does no harm, but other nodes cannot reach "
        "what listens by that name.",
        "Give it its network address in /etc/hosts, or name the network with --interface.",
    )


def check_versions(kernel: Mapping[str, str], nodes: Sequence[NodeFacts]) -> Iterator[Finding]:
    findings = []
    for package in dict.fromkeys(name for node in nodes for name in node.versions):
        places: dict[str, list[str]] = {}
        for node in nodes:
            places.setdefault(node.versions.get(package, "none"), []).append(node.host)
        among_nodes = len(places) > 1
        if package in kernel:  # it needs no torch of its own
            places.setdefault(kernel[package], []).insert(0, "the kernel")
        if len(places) == 1:
            continue
        level: Level = "warning"
        if package == "Python":
            # Functions travel as bytecode, which changes with the minor version only.
            if len({version.rpartition(".")[0] for version in places}) == 1:
                continue
            fix = "Use one Python everywhere (--python, --setup), or functions cannot be pushed."
        else:
            fix = f"Install the same {package} everywhere, or choose the environment with --python."
            if package == "nbdist" or (package == "torch" and among_nodes):
                level = "problem"
        where = "; ".join(f"{version} on {', '.join(hosts)}" for version, hosts in places.items())
        findings.append(Finding("versions", level, f"{package} differs: {where}.", fix))
    same = ", ".join(f"{name} {version}" for name, version in nodes[0].versions.items())
    yield from findings or [Finding("versions", "ok", f"{same}.")]
