"""Takes a snapshot. The earlier one is given up only once every rank has written the new one."""

import asyncio
import contextlib
import secrets
from collections import defaultdict
from collections.abc import Mapping

from nbdist.errors import ClusterError, Error, Interrupted, RankError
from nbdist.head import cell, mending
from nbdist.head.backups import Snapshot
from nbdist.head.head import Head
from nbdist.head.operation import Operation
from nbdist.head.snapshots import messages, steps
from nbdist.head.waiting import wait_for_agents
from nbdist.node.api import on_agent
from nbdist.protocol.rpc import bind
from nbdist.protocol.snapshots import SnapshotPart
from nbdist.rank.api import on_rank
from nbdist.text import units
from nbdist.text.ranges import name_ranks
from nbdist.transfer.shared_memory import BufferAddress

_SPARE_BYTES = 2**27  # of a node's memory, which a snapshot leaves for all else


async def snapshot(head: Head, operation: Operation) -> str:
    taken = await take(head, operation)
    return "\n".join([messages.describe_taken(taken), *messages.describe_unkept(taken)])


async def drop(head: Head, operation: Operation) -> str:
    dropped, head.backups.snapshot, head.backups.owed_rollback = head.backups.snapshot, None, False
    await _free_others(head, operation)
    if dropped is None:
        return "There is no snapshot."
    return f"The snapshot is dropped, which frees {units.size(dropped.size)}."


async def take(head: Head, operation: Operation) -> Snapshot:
    await mending.make_ready(head, operation)
    earlier = head.backups.snapshot
    try:
        taken = head.backups.snapshot = await _take(head, operation)
    except (Error, Interrupted) as error:
        kept = " The earlier one is kept." * bool(earlier and not earlier.is_lost)
        raise messages.with_line(error, f"No snapshot was taken.{kept}") from None
    finally:
        operation.say("")
        await _free_others(head, operation)
    for line in messages.describe_superseded(earlier, taken):
        operation.note(line, warning=True)
    return taken


async def _take(head: Head, operation: Operation) -> Snapshot:
    operation.say("Taking a snapshot")
    await steps.before_capture(head, operation)
    name = f"nbdist-snapshot-{secrets.token_hex(8)}"
    measured = await cell.call_all(head, operation, bind(on_rank.snapshot.measure, name))
    parts = {number: part for number, (part, _) in measured.items()}
    _spare_lost_work(head, parts)
    _require_memory(head, measured)
    nodes = [rank.node for rank in head.ranks.all]
    taken = Snapshot(nodes, parts, head.cells, {rank.slot for rank in head.ranks.all})
    operation.say(f"Taking a snapshot of {units.size(taken.size)}")
    addresses = await addresses_of(head, operation, taken)
    await cell.call_all(head, operation, bind(on_rank.snapshot.write, addresses))
    return taken


def _spare_lost_work(head: Head, parts: Mapping[int, SnapshotPart]) -> None:
    """What a dead rank held may be nowhere but in the earlier snapshot."""
    earlier = head.backups.snapshot
    if not (earlier and earlier.fits(head.ranks.all)):
        return
    anywhere = {name for part in parts.values() for name in part.names}
    emptied = [
        rank.number
        for rank in head.ranks.all
        if rank.slot not in earlier.filled
        and (rank.replaced or rank in head.lineage.legacies)
        and (lacking := set(earlier.parts[rank.number].names) - set(parts[rank.number].names))
        and (rank.replaced or lacking & anywhere)
    ]
    if emptied:
        raise RankError(
            f"Only the earlier snapshot has what was lost on {name_ranks(emptied)}.\nGet that back "
            "with %nbdist rollback, or give it up with %nbdist snapshot --drop."
        )


def _require_memory(head: Head, measured: Mapping[int, tuple[SnapshotPart, int]]) -> None:
    by_machine = defaultdict(list)
    for rank in head.ranks.all:
        by_machine[rank.node.host].append(measured[rank.number])
    for host, own in by_machine.items():
        needed, free = sum(part.size for part, _ in own), min(free for _, free in own)
        if needed + _SPARE_BYTES > free:
            raise ClusterError(messages.describe_no_room(host, needed, free, head.backups.snapshot))


async def addresses_of(
    head: Head, operation: Operation, snapshot: Snapshot
) -> dict[int, BufferAddress]:
    asked = (
        head.nodes.call(node, on_agent.hold_buffer, _buffer_of(snapshot, number))
        for number, node in enumerate(snapshot.nodes)
    )
    found = await wait_for_agents(asyncio.gather(*asked), operation, "Waiting for the nodes")
    if None in found:
        raise ClusterError("A snapshot needs Linux's shared memory.\nUse %nbdist save DIR here.")
    return {number: address for number, address in enumerate(found) if address}


def _buffer_of(snapshot: Snapshot, number: int) -> str:
    return f"{snapshot.parts[number].buffer}-{number}"


async def _free_others(head: Head, operation: Operation) -> None:
    kept = head.backups.snapshot
    head.ranks.call(
        head.ranks.all, on_rank.snapshot.keep_only, kept.parts[0].buffer if kept else ""
    )
    freeing = []
    for node in (each for each in head.nodes.all if not each.out_of_reach):
        own = [_buffer_of(kept, n) for n, e in enumerate(kept.nodes) if e is node] if kept else []
        freeing.append(head.nodes.call(node, on_agent.keep_buffers, own))
    with contextlib.suppress(ClusterError):  # the next snapshot frees it
        freed = asyncio.gather(*freeing, return_exceptions=True)
        await wait_for_agents(freed, operation, "Waiting for the nodes")
