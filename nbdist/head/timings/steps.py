"""Checks that the ranks can be timed, and runs a step on some of them while the others sleep."""

import contextlib
import math
import secrets
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any, Concatenate

from nbdist.errors import ClusterError, Interrupted, OptionError, RankError
from nbdist.head import mending
from nbdist.head.head import Head
from nbdist.head.operation import Operation
from nbdist.head.ranks import Rank
from nbdist.head.recovery import deaths, heal, stopping
from nbdist.head.waiting import Answers, first_error, gather_ranks, wait_for_ranks
from nbdist.protocol.rpc import P, R
from nbdist.rank.api import on_rank
from nbdist.text import units
from nbdist.text.ranges import name_ranks
from nbdist.timings.links import RankLocation
from nbdist.timings.step_spec import StepSpec, Stopped, WrongData

_USABLE = 0.8  # of the free memory: the backends need some too

_WORTH_SAYING_S = 60.0
_LEAST_SHARE = 0.3  # of an even one: NCCL can spend a whole budget on connecting
_GRACE_S = 3.0  # for a step to end by itself, before its connections are cut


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
            per_gpu = Counter(
                (self.locations[rank].node, self.locations[rank].pci) for rank in group
            )
            for rank in group:
                location, free = self.locations[rank], self.surveys[rank]["free"]
                if self.on_gpus:
                    on_it = buffers * per_gpu[location.node, location.pci]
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


async def examine(head: Head, operation: Operation, command: str) -> BenchmarkEnv:
    await mending.make_ready(head, operation)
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
    locations = [_locate(*each, head.sockets_only) for each in zip(ranks, surveys, strict=True)]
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


def new_step(head: Head, members: Sequence[int], backend: str, device: str = "") -> StepSpec:
    key = f"nbdist/timings/{secrets.token_hex(8)}"
    return StepSpec(head.store, key, tuple(members), backend, device)


async def run_step(
    head: Head,
    operation: Operation,
    spec: StepSpec,
    function: Callable[Concatenate[StepSpec, P], R],
    /,
    *args: P.args,
    **kwargs: P.kwargs,
) -> list[R]:
    """Call a function of `rank.timings` on a fresh group, and give its values by member."""
    if operation.interrupts:
        raise Interrupted("Interrupted. Your variables and process groups are intact.")
    ranks = [head.ranks.all[number] for number in spec.members]
    answers = head.ranks.call(ranks, function, spec, *args, **kwargs)
    # A step takes as long as --budget and the link make it, so the user decides when it is enough.
    while late := await wait_for_ranks(answers, _WORTH_SAYING_S, operation, fail_fast=True):
        if operation.interrupts or first_error(answers):
            break
        operation.say(f"Still timing {name_ranks(r.number for r in late)} over {spec.backend}")
    if late or first_error(answers):
        raise await _call_off(head, operation, spec, answers)
    return [answer.result() for answer in answers.values()]


async def _call_off(
    head: Head, operation: Operation, spec: StepSpec, answers: Answers[Any]
) -> BaseException:
    by_user = operation.interrupts > 0
    head.require_healthy()
    head.ranks.ask(answers, on_rank.timings.benchmark_group.stop, spec.key)
    stuck = await wait_for_ranks(answers, _GRACE_S, None)
    errors = {
        rank.number: error
        for rank, answer in answers.items()
        if answer.done() and (error := answer.exception()) and not isinstance(error, Stopped)
    }
    dead = [rank for rank in head.ranks.all if not rank.alive]
    if stuck:
        head.ranks.ask(stuck, on_rank.timings.benchmark_group.abort)
        await stopping.bring_back(head, operation, answers)
    aftermath = "Your variables and process groups are intact."
    if stuck or dead:
        aftermath = await heal.heal(head, operation)

    if dead:
        return RankError(f"{deaths.describe(dead)}\n{aftermath}", deaths.failures(dead))
    if by_user:
        return Interrupted(f"Interrupted. {aftermath}")
    doing = f"Timing {name_ranks(spec.members)} over {spec.backend}"
    # A peer's lost connection is only the echo of the first failure.
    rank, error = min(errors.items(), key=lambda each: "gloo/transport" in str(each[1]))
    if isinstance(error, WrongData):
        return ClusterError(
            f"{doing} failed its check on rank {rank}: {error}.\nThe link, its driver or the "
            "memory at one end is faulty, so no figures are given. Show this to whoever runs it."
        )
    return ClusterError(f"{doing} failed on rank {rank}:\n{error}\n{aftermath}")


class Budget:
    """Shares time among steps, and learns what each costs beyond the time that it is given."""

    def __init__(self, seconds: float, steps: int) -> None:
        self._left = seconds
        self._steps = steps
        self._least = _LEAST_SHARE * seconds / steps
        self._overruns: list[float] = []

    @contextlib.contextmanager
    def share(self, most: float = math.inf) -> Iterator[float]:
        overrun = statistics.mean(self._overruns[-8:] or [0.0])
        given = min(most, max(self._least, self._left / self._steps - overrun))
        began = time.monotonic()
        yield given
        spent = time.monotonic() - began
        self._overruns.append(spent - given)
        self._left -= spent
        self._steps -= 1
