"""What `topology` shows: a plan, or where the ranks of a cluster are."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from nbdist.display.topology import Topology, as_reported
from nbdist.hardware.discovery import read_machine
from nbdist.hardware.machine_file import load_machine, save_machine
from nbdist.options import presets
from nbdist.options.placement import request_of
from nbdist.placement.layout import NodeLayout, planned_layout
from nbdist.placement.machine import Machine
from nbdist.placement.plan import plan
from nbdist.text.ranges import format_ranges

if TYPE_CHECKING:
    from nbdist.cluster.cluster import Cluster


def of_cluster(cluster: Cluster, given: Mapping[str, Any]) -> Topology:
    """What the ranks say of themselves, or with options a plan for their machines."""
    from nbdist.cluster.operations import call_ranks
    from nbdist.protocol.rpc import bind
    from nbdist.rank.api import on_rank

    status = cluster.status()
    if not status.ranks or set(given) - {"save"}:
        return planned(given, [node.machine for node in status.nodes])
    if "save" in given:
        save_machine(status.nodes[0].machine, given["save"])
    if status.fault or status.outage or any(rank.state != "idle" for rank in status.ranks):
        remark = "As the ranks reported it when they started: some are busy or gone now."
        return as_reported(status, [rank.observed for rank in status.ranks], remark)
    # Only the thread that runs cells knows its device.
    return as_reported(status, call_ranks(cluster.connection, bind(on_rank.pinning.observe)), "")


def planned(given: Mapping[str, Any], machines: Sequence[Machine] = ()) -> Topology:
    """The plan for the machine in --from, or else for these machines, or else for this one."""
    given = dict(given)
    source, cpus, target = (given.pop(name, None) for name in ("from", "cpus", "save"))
    request = request_of(presets.resolve(given))
    if source:
        machines = [load_machine(source)]
    machines = [_narrowed(machine, cpus) for machine in machines or [read_machine()]]
    if target:  # first, as a report may be about a plan that is refused
        save_machine(machines[0], target)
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
