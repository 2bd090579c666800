"""Has the ranks summarise an expression, watched and interrupted like a cell."""

from collections.abc import Sequence

from nbdist.errors import Failure, RankError
from nbdist.head import cell
from nbdist.head.hangs.root_errors import is_lost_connection
from nbdist.head.head import Head
from nbdist.head.operation import Operation
from nbdist.head.recovery import settling
from nbdist.head.snapshots.messages import with_line
from nbdist.head.waiting import outcomes_of
from nbdist.options.cell import CellOptions
from nbdist.protocol.rpc import bind
from nbdist.protocol.run import RunRequest
from nbdist.rank.api import on_rank
from nbdist.values.show import Overview, describe_errors, present


async def show(
    head: Head, operation: Operation, expression: str, ranks: Sequence[int] | None = None
) -> Overview:
    request = RunRequest(call=bind(on_rank.values.show.show, expression))
    options = CellOptions(ranks=None if ranks is None else tuple(ranks))
    try:
        outcomes = await cell.run(head, operation, request, options)
    except RankError as error:
        # The verdict says that a rank has left a collective, and this says why.
        answers = {
            r: e.answer for r in head.ranks.all if (e := r.latest) and e.operation is operation
        }
        looks = {rank.number: e.value for rank, e in outcomes_of(answers).items() if e.value}
        own = {
            r: e for r, e in looks.items() if not is_lost_connection(Failure((), "", e.error, ""))
        }
        raise with_line(error, "\n".join(describe_errors(own))) from None
    looks = {rank: each.value for rank, each in outcomes.items()}
    notes = []
    if any(each.cut_a_pass for each in looks.values()) and not head.is_degraded:
        notes = (await settling.after_failure(head, operation)).text.splitlines()
    return present(expression, looks, notes)
