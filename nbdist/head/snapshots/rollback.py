"""Takes all ranks back to the snapshot."""

from nbdist.errors import ClusterError, Error, Interrupted
from nbdist.head import mending
from nbdist.head.backups import Snapshot
from nbdist.head.head import Head
from nbdist.head.operation import Operation
from nbdist.head.snapshots import messages, steps, taking
from nbdist.protocol.rpc import bind
from nbdist.protocol.snapshots import RolledBack
from nbdist.rank.api import on_rank
from nbdist.text import units


async def rollback(head: Head, operation: Operation) -> str:
    snapshot, healed, outcome = await roll_back(head, operation)
    done = f"All ranks are back at the snapshot of {units.age(snapshot.age)} ago."
    return "\n".join(filter(None, [healed, done, *messages.describe_rollback(outcome)]))


async def catch_up(head: Head, operation: Operation) -> None:
    """With one that an outage or a death has held up."""
    try:
        report = await rollback(head, operation)
    except (Error, Interrupted) as error:
        raise messages.with_line(error, "A rollback was due, so nothing was run.") from None
    operation.note(f"A rollback was due. {report}", warning=True)


async def roll_back(
    head: Head, operation: Operation
) -> tuple[Snapshot, str, dict[int, RolledBack]]:
    """Also gives the report of a heal, if that was needed first."""
    if head.backups.snapshot and not head.backups.snapshot.is_lost:
        await mending.make_ready(head, operation)
    snapshot = _require_snapshot(head)
    healed = await steps.before_restore(head, operation)
    operation.say("Rolling back")
    parts = snapshot.parts
    await steps.provide_groups(head, operation, {n: part.groups for n, part in parts.items()})
    addresses = await taking.addresses_of(head, operation, snapshot)
    sizes = {number: part.outline_size for number, part in parts.items()}
    head.backups.owed_rollback = True  # no cell may run on ranks of which only some are back
    try:
        restoring = bind(on_rank.snapshot.roll_back, addresses, sizes)
        outcome = await steps.commit(head, operation, restoring)
    except Error as error:
        raise messages.with_line(error, messages.UNFINISHED) from None
    finally:
        operation.say("")
    head.backups.owed_rollback = False
    snapshot.filled.update(rank.slot for rank in head.ranks.all)
    await steps.after_restore(head, operation, snapshot.cells, whole=True)
    return snapshot, healed, outcome


def _require_snapshot(head: Head) -> Snapshot:
    snapshot, ranks = head.backups.snapshot, head.ranks.all
    if snapshot and snapshot.fits(ranks):
        return snapshot
    head.backups.owed_rollback = False
    fix = head.backups.way_back(()) if head.backups.save else ""
    if snapshot is None:
        fact, fix = "There is no snapshot.", fix or "Take one with %nbdist snapshot."
    elif snapshot.is_lost:
        hosts = ", ".join(dict.fromkeys(node.host for node in snapshot.nodes if node.gone))
        fact = f"The snapshot was in the memory of {hosts}, and has ended with the agent there."
        fix = fix or "%nbdist save DIR keeps variables where they outlive a node."
    else:
        had, has = (units.count(len(each), "rank") for each in (snapshot.nodes, ranks))
        now = f"there are {has} now" if had != has else "these are on other nodes"
        fact = f"The snapshot is of {had}, and {now}."
        fix = fix or "Only %nbdist save DIR and %nbdist load DIR carry variables over that."
    raise ClusterError(f"{fact}\n{fix}")
