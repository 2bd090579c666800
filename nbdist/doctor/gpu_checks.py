"""The driver against the torch build, NCCL, and GPUs that others use."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from nbdist.doctor.facts import NodeFacts, NvidiaDriver, TorchBuild
from nbdist.doctor.finding import Finding, Level, size
from nbdist.placement.plan import RankPlacement
from nbdist.system.nccl_settings import POSING, SOCKETS_ONLY
from nbdist.text.ranges import format_ranges
from nbdist.text.units import count

_INSTALL = "from pytorch.org/get-started"
_SLOW_SWITCHES = ("NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE", "NCCL_IB_DISABLE")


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
                + (f" with {size(process.memory)}" if process.memory else "")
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
