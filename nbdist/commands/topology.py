"""Show this machine's NUMA nodes, cores and GPUs, and where each rank would sit."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from nbdist.display.topology import Topology
from nbdist.hardware.discovery import read_machine
from nbdist.options import presets
from nbdist.options.parser import read_arguments
from nbdist.options.placement import TOPOLOGY_OPTIONS, request_of
from nbdist.placement.layout import NodeLayout, planned_layout
from nbdist.placement.machine import Machine
from nbdist.placement.machine_file import load_machine, save_machine
from nbdist.placement.plan import plan
from nbdist.text.ranges import format_ranges

OPTIONS = TOPOLOGY_OPTIONS


def main(argv: list[str]) -> int:
    given, _ = read_arguments(argv, OPTIONS)
    as_json = given.pop("json", False)
    topology = planned(given)
    print(json.dumps(topology.to_json()) if as_json else topology)
    return 0


def planned(given: Mapping[str, Any], machines: Sequence[Machine] = ()) -> Topology:
    """The plan for the machine in --from, or else for these machines, or else for this one."""
    given = dict(given)
    source, cpus, target = (given.pop(name, None) for name in ("from", "cpus", "save"))
    request = request_of(presets.resolve(given))
    if source:
        machines = [load_machine(os.path.expanduser(source))]
    machines = [_narrowed(machine, cpus) for machine in machines or [read_machine()]]
    if target:  # first, as a report may be about a plan that is refused
        save_machine(machines[0], os.path.expanduser(target))
    layouts: list[NodeLayout] = []
    for machine in machines:
        first_rank = sum(len(layout.placements) for layout in layouts)
        layouts.append(planned_layout(machine, plan(machine, request), first_rank))
    return Topology(layouts, live=False)


def _narrowed(machine: Machine, cpus: Sequence[int] | None) -> Machine:
    if cpus is None:
        return machine
    narrowed = machine.narrowed(cpus)
    if outside := set(cpus).difference(machine.allowed_cpus):
        note = f"A job may not use CPU {format_ranges(outside)} of --cpus on {machine.name}."
        return replace(narrowed, notes=(*narrowed.notes, note))
    return narrowed
