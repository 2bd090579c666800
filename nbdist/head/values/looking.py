"""Has the ranks evaluate an expression, watched and interrupted like a cell."""

from collections.abc import Sequence

from nbdist.errors import Failure, RankError
from nbdist.head import cell
from nbdist.head.hangs.root_errors import is_lost_connection
from nbdist.head.head import Head
from nbdist.head.operation import Operation
from nbdist.head.recovery import settling
from nbdist.head.snapshots.messages import with_line
from nbdist.head.waiting import T, outcomes_of
from nbdist.options.cell import CellOptions
from nbdist.protocol.rpc import Call
from nbdist.protocol.run import RunRequest
from nbdist.values.look import Look
from nbdist.values.show import describe_errors


async def look(
    head: Head, operation: Operation, call: Call[T], ranks: Sequence[int] | None
) -> tuple[dict[int, T], list[str]]:
    """The answers by rank, and notes. A rank on which it raises answers with a Look."""
    options = CellOptions(ranks=None if ranks is None else tuple(ranks))
    try:
        outcomes = await cell.run(head, operation, RunRequest(call=call), options)
    except RankError as error:
        # The verdict says that a rank has left a collective, and this says why.
        ours = {r: e.answer for r in head.ranks.all if (e := r.latest) and e.operation is operation}
        own = {
            rank.number: each.value
            for rank, each in outcomes_of(ours).items()
            if isinstance(each.value, Look)
            and not is_lost_connection(Failure((), "", each.value.error, ""))
        }
        raise with_line(error, "\n".join(describe_errors(own))) from None
    answers = {rank: each.value for rank, each in sorted(outcomes.items())}
    if any(isinstance(e, Look) and e.cut_a_pass for e in answers.values()) and not head.is_degraded:
        return answers, (await settling.after_failure(head, operation)).text.splitlines()
    return answers, []
