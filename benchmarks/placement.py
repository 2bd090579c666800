"""Sets nbdist's plans beside torch.numa.binding's (torchrun --numa-binding=exclusive).

Both see the machines in tests/topologies. torch's own code runs, on a /sys tree written from each
machine, with stand-ins for its GPU addresses and its CPU mask. Nothing is timed.

    python benchmarks/placement.py [--each]
"""

import argparse
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch.numa import binding

from nbdist.placement.plan import PlacementRequest, plan
from nbdist.text.ranges import parse_ranges

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
import machines


def torch_exclusive(machine, root):
    def properties(index):
        domain, bus, rest = machines.address(machine.visible_gpus[index]).split(":")
        return SimpleNamespace(
            pci_domain_id=int(domain, 16), pci_bus_id=int(bus, 16), pci_device_id=int(rest[:2], 16)
        )

    options = binding.NumaOptions(binding.AffinityMode.EXCLUSIVE)
    with (
        mock.patch.object(binding, "open", lambda path: open(root + path), create=True),
        mock.patch("os.sched_getaffinity", lambda _: set(machine.allowed_cpus)),
        mock.patch.object(torch.cuda, "device_count", lambda: len(machine.visible_gpus)),
        mock.patch.object(torch.cuda, "get_device_properties", properties),
    ):
        return [
            binding._get_logical_cpus_to_bind_to(gpu_index=index, numa_options=options)
            for index in range(len(machine.visible_gpus))
        ]


def nbdist_with(bind):
    return lambda machine, _: [
        placement.cpus for placement in plan(machine, PlacementRequest(bind=bind)).placements
    ]


PLANNERS = {
    "torch exclusive": torch_exclusive,
    "nbdist local": nbdist_with("local"),
    "nbdist auto": nbdist_with("auto"),
}


def first_cores(machine):
    cores = machine.cores_of(machine.allowed_cpus)[: len(machine.gpus)]
    return machine.narrowed(cpu for core in cores for cpu in core)


# Each gives the jobs that run side by side on one machine.
SCENES = {
    "whole node": lambda m: [m],
    "GPUs visible in reverse": lambda m: [replace(m, visible=tuple(range(len(m.gpus)))[::-1])],
    "one job per GPU": lambda m: [replace(m, visible=(gpu.index,)) for gpu in m.gpus],
    "cpuset of one core per GPU": lambda m: [first_cores(m)],
}


def score(planner, jobs, root, recommended):
    machine = jobs[0]
    tally = Counter(ranks=len(machine.gpus))
    try:
        placements = [
            s for job in jobs for s in zip(job.visible_gpus, planner(job, root), strict=True)
        ]
    except RuntimeError:
        return tally + Counter(raises=1)
    users = Counter(core for _, cpus in placements for core in machine.cores_of(cpus))
    tally["shared"] = sum(number > 1 for number in users.values())
    tally["idle"] = len(machine.cores_of(machine.allowed_cpus)) - len(users)
    for gpu, cpus in placements:
        tally["some local"] += not machine.local_cpus(gpu).isdisjoint(cpus)
        tally["only local"] += machine.local_cpus(gpu).issuperset(cpus)
        if recommended:
            sites = parse_ranges(recommended[str(gpu.index)], "recommended")
            tally["off site's map"] += machine.cores_of(cpus) != machine.cores_of(sites)
    return tally


COLUMNS = ("ranks", "some local", "only local", "shared", "idle", "off site's map", "raises")


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--each", action="store_true", help="a row for each machine, not sums")
    each = parser.parse_args().each
    rows = {}
    for name in machines.NAMES:
        machine = machines.real(name)
        with tempfile.TemporaryDirectory() as root:
            machines.write_sysfs(Path(root), machine)
            for scene, jobs_on in SCENES.items():
                jobs = jobs_on(machine)
                whole = jobs[0].allowed_cpus == machine.allowed_cpus
                recommended = machines.raw(name)["recommended"] if whole else None
                for label, planner in PLANNERS.items():
                    key = (f"{name}, {scene}" if each else scene, label)
                    rows.setdefault(key, Counter()).update(score(planner, jobs, root, recommended))
    print(f"torch {torch.__version__}, {len(machines.NAMES)} machines\n")
    print_row("case", "planner", *COLUMNS)
    print_row(*["---"] * (2 + len(COLUMNS)))
    for key, tally in rows.items():
        print_row(*key, *(tally[column] for column in COLUMNS))


if __name__ == "__main__":
    main()
