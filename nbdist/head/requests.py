"""What a kernel can ask of the head. Each function takes the head first, and answers soon."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nbdist.errors import ClusterError, Error, Interrupted
from nbdist.head import metrics, signatures
from nbdist.head.automatic import turns
from nbdist.head.head import Head
from nbdist.head.operation import Operation
from nbdist.head.state import log
from nbdist.head.waiting import gather_ranks
from nbdist.protocol import cluster_record
from nbdist.protocol.cluster_record import ClusterRecord
from nbdist.protocol.rpc import Call, R, internal_error, name_of
from nbdist.protocol.status import Progress
from nbdist.rank.api import on_rank
from nbdist.system.processes import birth_of


async def serve(head: Head, token: str, call: Call[Any]) -> Any:
    """Only the kernel that drives the cluster may ask. Others may look, or take it over."""
    if token != head.ownership.token and call.function not in (name_of(attach), name_of(describe)):
        raise ClusterError(
            f"Another kernel (process {head.ownership.pid}) has attached to cluster {head.id}, and "
            f"drives it now.\nTo take it back: %nbdist attach {head.id}"
        )
    signatures.check(call, head)
    return await call.run(head)


async def begin(head: Head, call: Call[Any], seconds: float) -> Progress:
    """Queue an operation, and take a first look at it."""
    operation = head.new_operation()
    head.tasks.start(_perform(head, operation, call))
    return await watch(head, operation.number, 0, seconds)


async def _perform(head: Head, operation: Operation, call: Call[Any]) -> None:
    value, failure = None, None
    began = time.monotonic()
    try:
        signatures.check(call, head, operation)
        async with head.turn_of(operation):
            log.info("Operation %d begins: %s", operation.number, call.function)
            try:
                value = await turns.run(head, operation, call)
            finally:
                await metrics.collect(head, operation)
    except (Error, Interrupted) as error:
        failure = error
    except (Exception, KeyboardInterrupt, SystemExit) as error:
        failure = internal_error(error)
    if operation.interrupts and isinstance(value, str):  # the kernel raises, and prints no report
        operation.note(f"It had finished all the same. {value}", warning=True)
    if trouble := head.ranks.logs.take_trouble():
        operation.note(trouble, warning=True)
    operation.finish(value, failure)
    ended = type(failure).__name__ if failure else "done"  # its text may hold the user's data
    log.info("Operation %d: %s after %.3f s", operation.number, ended, time.monotonic() - began)


async def watch(head: Head, operation: int, seen: int, seconds: float) -> Progress:
    """An operation is forgotten once a live kernel has seen it end."""
    if operation not in head.operations:
        raise ClusterError(f"Cluster {head.id} has no operation {operation}.")
    progress = await head.operations[operation].watch(seen, seconds)
    if progress.done and head.ownership.is_driven:
        head.operations.pop(operation, None)
    return progress


async def interrupt(head: Head, operation: int | None = None, shown: int | None = None) -> bool:
    """Interrupt one operation, or whichever runs. False if it has ended."""
    for each in (*head.operations.values(), head.running):
        if each and not each.done and operation in (None, each.number):
            log.info("Operation %d is interrupted", each.number)
            each.interrupt(shown)
            return True
    return False


async def has_ended(head: Head, operation: int) -> bool:
    return operation not in head.operations or head.operations[operation].done


async def has_outage(head: Head) -> bool:
    return head.outage is not None


async def begin_transfer(head: Head) -> bool:
    """Whether a push or a pull must first wait for its turn, to have ranks to talk to."""
    head.vigil.note_use()
    return bool(head.outage or head.vigil.release or head.vigil.is_saving)


async def ask_ranks(
    head: Head, call: Call[R], ranks: Sequence[int] | None, seconds: float
) -> list[R]:
    """Call a function on the ranks' side threads, which answer during a cell too."""
    if release := head.vigil.release:
        raise ClusterError(release.describe())
    if call.function in (name_of(on_rank.transfer.fetch), name_of(on_rank.transfer.receive)):
        head.vigil.note_use()  # a large push or pull is all such calls
    chosen = head.ranks.all if ranks is None else [head.ranks.all[number] for number in ranks]
    if head.has_failed or not all(rank.in_reach for rank in chosen):
        head.require_healthy()
    return await gather_ranks(head.ranks.send(chosen, call, side=True), seconds, None)


async def keep(head: Head, idle_limit: float, path: Path, record: ClusterRecord) -> None:
    cluster_record.write(path, record)
    head.ownership.idle_limit, head.ownership.record = idle_limit, path


async def release(head: Head) -> None:
    head.ownership.release()


async def attach(head: Head, token: str, pid: int) -> tuple[int | None, list[int]]:
    """Gives the live kernel that loses the cluster, and the operations that nobody saw end."""
    if birth_of(pid) is None:  # the head would take it for a kernel that has ended, and end too
        raise ClusterError(
            f"The head of cluster {head.id} cannot see process {pid}.\n"
            "Attach from the machine and the container in which the cluster was started."
        )
    owner = head.ownership
    loser = owner.pid if owner.is_driven and owner.pid != pid else None
    log.info("Process %d attaches", pid)
    owner.hand_to(token, pid)
    return loser, list(head.operations)


async def describe(head: Head) -> dict[str, object]:
    owner, busy = head.ownership, head.is_busy()
    waiting = owner.idle_limit is not None and not owner.is_driven and not busy
    at_rest = "released" if head.vigil.release else "idle"
    return {
        "ranks": len(head.ranks.all),
        "state": "broken" if head.has_failed else "running" if busy else at_rest,
        "kernel_pid": owner.pid if owner.is_driven else None,
        "ends_in_s": round(owner.idle_seconds_left) if waiting else None,
    }
