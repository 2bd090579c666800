"""Before anything is timed: where the ranks sit, and whether what was asked can be done."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

from nbdist.errors import OptionError, RankError
from nbdist.head.head import Head
from nbdist.head.operation import Operation
from nbdist.head.ranks import Rank
from nbdist.head.recovery import deaths, heal
from nbdist.head.waiting import gather_ranks
from nbdist.rank.api import on_rank
from nbdist.text import units
from nbdist.timings.links import RankLocation

_USABLE = 0.8  # of the free memory: the backends need some too


@dataclass(frozen=True)
class BenchmarkEnv:
    locations: list[RankLocation]
    surveys: list[dict[str, Any]]

    @property
    def on_gpus(self) -> bool:
        return self.locations[0].device != "cpu"

    @property
    def has_fast_links(self) -> bool:
        """Whether NCCL may be quick enough to need, and to bear, very large messages."""
        return self.on_gpus and not self.locations[0].sockets_only

    def described(self) -> dict[str, Any]:
        """The fields that every kind of result has."""
        return {
            "created": datetime.now(timezone.utc).isoformat(timespec="seconds"),
            "machine": tuple(self.locations),
            "software": self.surveys[0]["software"],
        }

    def backends(self, wanted: Sequence[str] | None, cluster_backend: str) -> Sequence[str]:
        have_nccl = all("nccl" in survey["backends"] for survey in self.surveys)
        if not wanted:
            uses_nccl = self.on_gpus and have_nccl and cluster_backend != "gloo"
            return ["nccl" if uses_nccl else "gloo"]
        if "nccl" in wanted and not (self.on_gpus and have_nccl):
            cause = "this torch was built without it"
            if not self.on_gpus:
                cause = "it needs a GPU for every rank, and these ranks are on the CPU"
            raise OptionError(
                f"Cannot time nccl: {cause}.\n"
                "Use --backend gloo, or see %nbdist doctor if there should be GPUs."
            )
        return wanted

    def check_room(
        self, groups: Sequence[Sequence[int]], size: int, buffers: int, backends: Sequence[str]
    ) -> None:
        """Refuse a size unless each group's ranks can hold that many buffers of it at once."""
        needs: list[tuple[str, int, int]] = []  # where, how many buffers, and the free bytes
        for group in groups:
            per_node = Counter(self.locations[rank].node for rank in group)
            per_gpu = Counter(_gpu_of(self.locations[rank]) for rank in group)
            for rank in group:
                location, free = self.locations[rank], self.surveys[rank]["free"]
                if self.on_gpus:
                    on_it = buffers * per_gpu[_gpu_of(location)]
                    needs.append((f"{location.device} of {location.host}", on_it, free["cuda"]))
                if "gloo" in backends:
                    needs.append((location.host, buffers * per_node[location.node], free["cpu"]))
        where, count, room = min(needs, key=lambda need: need[2] / need[1])
        largest = int(room * _USABLE / count)
        if size > largest:
            fitting = units.size(1 << max(0, largest.bit_length() - 1)).replace(" ", "")
            raise OptionError(
                f"Cannot time {units.size(size)}: that needs {units.size(count * size)} on "
                f"{where}, which has {units.size(room)} free.\nUse --sizes of {fitting} at most."
            )


def _gpu_of(location: RankLocation) -> tuple[int, str]:
    return location.node, location.pci


async def examine(head: Head, operation: Operation, command: str) -> BenchmarkEnv:
    head.require_healthy()
    head.remind(operation)
    ranks = head.ranks.all
    if dead := [rank for rank in ranks if not rank.alive]:
        lines = [deaths.describe(dead), await heal.heal(head, operation), "Nothing was timed."]
        raise RankError("\n".join(lines), deaths.failures(dead))
    if len(ranks) < 2:
        raise OptionError(
            f"{command} needs two ranks or more, and the cluster has one.\nUse --nproc 2."
        )
    operation.say("Looking at the ranks")
    surveying = gather_ranks(
        head.ranks.call(ranks, on_rank.timings.survey.survey), head.options.start_timeout, None
    )
    surveys = await operation.unless_interrupted(surveying, "Interrupted. Nothing was timed.")
    locations = [
        _locate(rank, survey, head.sockets_only)
        for rank, survey in zip(ranks, surveys, strict=True)
    ]
    return BenchmarkEnv(locations, surveys)


def _locate(rank: Rank, survey: Mapping[str, Any], sockets_only: bool) -> RankLocation:
    machine = rank.node.machine
    assert machine and rank.node.plan
    cpus = survey["cpus"] or machine.allowed_cpus
    nodes = [node for node in machine.numa if node.id in machine.nodes_of(cpus)]
    own = nodes[0] if len(nodes) == 1 else None
    distances = zip(machine.numa, own.distances if own else (), strict=False)
    return RankLocation(
        rank=rank.number,
        node=rank.node.rank,
        host=rank.node.host,
        device=rank.device,
        device_name=survey["device_name"],
        cores=tuple(core[0] for core in machine.cores_of(cpus)),
        numa=own.id if own else None,
        numa_distances={str(node.id): distance for node, distance in distances},
        boot=survey["boot"],
        pci=survey["pci"],
        gpu_links=survey["gpu_links"],
        shares_gpus=rank.node.plan.shares_gpus,
        sockets_only=sockets_only,
    )
