"""Why the ranks cannot work together for now, and what the user can do about it."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from nbdist.head.backups import Backups
from nbdist.head.nodes.agents import AgentHandle
from nbdist.head.nodes.membership import Stage
from nbdist.head.nodes.pool import NodePool
from nbdist.head.ranks import Rank
from nbdist.protocol.handshake import SILENCE_SECONDS
from nbdist.protocol.recovery import Rescued
from nbdist.protocol.run import Outcome
from nbdist.text.ranges import format_ranges, name_ranks
from nbdist.text.units import count

REBUILD = (
    "Build again whatever depends on the world's size: DDP and FSDP wrappers, subgroups, device "
    "meshes and samplers"
)


@dataclass
class Outage:
    """It lasts from the trouble until a heal or a resize has come through."""

    cell: int = 0  # the number of the operation that it has ended
    losses: list[str] = field(default_factory=list)  # of nodes, stores and fork servers
    were_silent: list[AgentHandle] = field(default_factory=list)
    obstacle: str = ""  # why it will not end unless the user asks
    resizing: bool = False  # the old world is no more, so a heal cannot end it
    cut_short: dict[Rank, asyncio.Future[Outcome]] = field(default_factory=dict)  # a cell's
    rescued: dict[int, Rescued] = field(default_factory=dict)  # by a heal that then failed
    interrupted: set[Rank] = field(default_factory=set)
    stopped: set[Rank] = field(default_factory=set)  # at the prompt, with their connections closed
    stubborn: list[Rank] = field(default_factory=list)  # those that are slow to stop

    def needs_resize(self, nodes: NodePool) -> bool:
        return self.resizing or any(node.gone for node in nodes.all)

    def ends_by_itself(self, nodes: NodePool) -> bool:
        """Once no node is silent."""
        return not self.obstacle and (nodes.membership.can_run or not self.needs_resize(nodes))

    def history(self) -> list[str]:
        back = hosts_of([node for node in self.were_silent if not node.out_of_reach])
        headlines = [loss.partition("\n")[0] for loss in self.losses]
        return [*headlines, *[f"The link to {back} was lost, and is back."] * bool(back)]

    def describe(self, nodes: NodePool, ranks: Sequence[Rank], backups: Backups) -> str:
        lines = [*self.losses, *self.history()[len(self.losses) :]]
        if nodes.silent:
            lines += self._silence(nodes, ranks)
        elif self.obstacle:
            lines.append(self.obstacle)
        elif self.needs_resize(nodes):
            lines.append(_prospect(nodes))
        else:
            lines.append(
                "What ran is stopped. The cluster heals by itself and keeps its variables."
            )
        if late := [rank.number for rank in self.stubborn if rank.in_reach]:
            command = "resize" if self.needs_resize(nodes) else "heal"
            lines.append(
                f"The cell has not stopped on {name_ranks(late)}. Wait, or run %nbdist {command}, "
                "which offers to replace a rank that will not stop."
            )
        if nodes.silent or not self.ends_by_itself(nodes):
            lines += _meanwhile(ranks, backups.load_hint())
        return "\n".join(lines)

    def _silence(self, nodes: NodePool, ranks: Sequence[Rank]) -> list[str]:
        silent = nodes.silent
        one = len({node.member for node in silent}) == 1
        it, its = ("it", "Its") if one else ("them", "Their")
        held = name_ranks(rank.number for rank in ranks if rank.node in silent)
        left = math.ceil(min(map(nodes.silences.seconds_left, silent)))
        back = "When it is back" if one else "When they are back"
        lines = [
            f"Lost the node{'s' * (not one)} {hosts_of(silent)} for now: nothing has been heard "
            f"from {it} for {SILENCE_SECONDS} s or more, as in a cut in the network, a suspended "
            "job or a node failure.",
            f"{its} variables ({held}) are held for {left} s more (--grace)."
            + f" {back}, the cluster heals by itself." * self.ends_by_itself(nodes),
        ]
        if nodes.can_spare_the_silent:
            lines.append(f"To go on without {it} now, and lose those variables: %nbdist resize")
        return lines


def hosts_of(nodes: Sequence[AgentHandle]) -> str:
    return ", ".join({node.member: node.host for node in nodes}.values())


def _prospect(nodes: NodePool) -> str:
    state = nodes.membership
    rest = hosts_of([node for node in nodes.all if not node.gone])
    if state.can_run:
        comes = "A node is taken in. " * (state.phase is Stage.SHORT)
        goes_on = f"The ranks on {rest} are renumbered and go on with their variables."
        return f"{comes}{goes_on} {REBUILD}."
    if not nodes.elastic:
        return f"To go on with {rest} alone, renumbered and with their variables: %nbdist resize"
    return (
        f"That leaves {count(len(state.present), 'node')}, below the minimum of {state.least}. The "
        f"ranks on {rest} and their variables are kept until a node comes.\n"
        "%nbdist resize asks for one and waits for it."
    )


def _meanwhile(ranks: Sequence[Rank], way_back: str) -> list[str]:
    restart = f"%nbdist restart gives new, empty ranks. {way_back}"
    if not (kept := [rank.number for rank in ranks if rank.serves_in_outage]):
        return [] if any(rank.node.silent for rank in ranks) else [restart]
    return [
        f"The variables of {name_ranks(kept)} are in reach: pull, push, stacks and cells with "
        f"--ranks {format_ranges(kept)} work, without process groups.",
        f"Only if you can spare the variables: {restart}",
    ]
