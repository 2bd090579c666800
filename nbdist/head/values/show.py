"""Has the ranks summarise an expression."""

from collections.abc import Sequence

from nbdist.head.head import Head
from nbdist.head.operation import Operation
from nbdist.head.values.looking import look
from nbdist.protocol.rpc import bind
from nbdist.rank.api import on_rank
from nbdist.values.show import Overview, present


async def show(
    head: Head, operation: Operation, expression: str, ranks: Sequence[int] | None = None
) -> Overview:
    looks, notes = await look(head, operation, bind(on_rank.values.show.show, expression), ranks)
    return present(expression, looks, notes)
