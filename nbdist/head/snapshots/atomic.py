"""Runs the user's cells, and undoes one that fails under --atomic."""

from nbdist.errors import Error, Interrupted
from nbdist.head import cell
from nbdist.head.head import Head
from nbdist.head.operation import Operation
from nbdist.head.snapshots import messages, rollback, taking
from nbdist.head.timings import trace
from nbdist.options.cell import CellOptions
from nbdist.protocol.run import Outcome, RunRequest


async def run(
    head: Head, operation: Operation, request: RunRequest, options: CellOptions
) -> dict[int, Outcome]:
    """As `cell.run`."""
    run_cell = trace.run if options.trace or options.profile else cell.run
    if not options.atomic:
        return await run_cell(head, operation, request, options)
    head.require_no_fault()
    options.check_against(len(head.ranks.all))
    await _take_snapshot(head, operation)
    with operation.undoing() as aftermath:
        try:
            return await run_cell(head, operation, request, options)
        except (Error, Interrupted) as raised:
            error = raised
    raise messages.with_line(error, await _undo(head, operation, aftermath))


async def _take_snapshot(head: Head, operation: Operation) -> None:
    earlier = head.backups.snapshot
    try:
        taken = await taking.take(head, operation)
    except (Error, Interrupted) as error:
        raise messages.with_line(error, "This cell was not run.") from None
    known = messages.describe_unkept(earlier) if earlier else []
    for line in messages.describe_unkept(taken):
        if line not in known:
            operation.note(line, warning=True)


async def _undo(head: Head, operation: Operation, aftermath: list[str]) -> str:
    """`aftermath` says what the failure has left, which matters only if it cannot be undone."""
    snapshot = head.backups.snapshot
    if head.has_failed or not snapshot or snapshot.is_lost:
        return "The cell could not be rolled back."
    head.backups.owed_rollback = True
    if head.is_degraded:
        return messages.OWED
    try:
        with operation.past_interrupts():
            _, healed, outcome = await rollback.roll_back(head, operation)
    except (Error, Interrupted) as error:
        failed = f"The cell could not be rolled back. {getattr(error, 'report', error)}"
        return "\n".join([*aftermath, failed])
    is_whole = not any(each.failed for each in outcome.values())
    done = "The cell was rolled back on all ranks" + ("." if is_whole else ", but not wholly.")
    lines = [healed, *aftermath * (not is_whole), done, *messages.describe_rollback(outcome)]
    return "\n".join(filter(None, lines))
