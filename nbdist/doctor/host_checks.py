"""Cores, shared memory, open files, the host's name, and versions."""

from __future__ import annotations

import ipaddress
from collections.abc import Iterator, Mapping, Sequence

from nbdist.doctor.facts import NodeFacts
from nbdist.doctor.finding import Finding, Level, size
from nbdist.placement.plan import Plan
from nbdist.text.units import count

# A GPU's rank keeps one core busy with Python, and another with NCCL's proxy and its DataLoader.
_CORES_PER_GPU = 2
_LEAST_SHM = 2**30
_LEAST_FREE_SHM = 2**28
_LEAST_OPEN_FILES = 4096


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
        yield Finding("/dev/shm", "warning", f"It holds only {size(total)}, and {why}.", grow)
    elif free < _LEAST_FREE_SHM:
        fact = f"Only {size(free)} of its {size(total)} is free, and {why}."
        yield Finding("/dev/shm", "warning", fact, "Remove what ended jobs left in /dev/shm.")
    else:
        yield Finding("/dev/shm", "ok", f"{size(free)} of {size(total)} is free.")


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
