import asyncio
from collections import namedtuple

import pytest

from nbdist.errors import ClusterError
from nbdist.head.operation import Operation
from nbdist.head.waiting import GivenUp, gather_ranks

Rank = namedtuple("Rank", "number")
NEVER = 600


def gathered(meanwhile, seconds=NEVER, patience=0):
    """Rank 0 has answered. `meanwhile` gets the operation and the others' futures."""

    async def main():
        operation = Operation(1)
        first, *rest = futures = [asyncio.Future() for _ in range(3)]
        first.set_result("a")
        answers = {Rank(number): future for number, future in enumerate(futures)}
        waiting = asyncio.create_task(gather_ranks(answers, seconds, operation, "Slow", patience))
        await asyncio.sleep(0)
        meanwhile(operation, *rest)
        return await asyncio.wait_for(waiting, NEVER / 10)

    return asyncio.run(main())


def test_the_deadline_names_the_ranks_that_are_late():
    with pytest.raises(ClusterError, match=r"no answer from rank 2 in 0\.01 s"):
        gathered(lambda operation, one, two: one.set_result("b"), seconds=0.01)


def test_an_interrupt_ends_the_wait():
    with pytest.raises(GivenUp):
        gathered(lambda operation, one, two: operation.interrupt())


def test_an_interrupt_before_the_wait_is_shown_costs_nothing():
    def meanwhile(operation, one, two):
        operation.interrupt()
        for future in (one, two):
            asyncio.get_running_loop().call_later(0.05, future.set_result, "b")

    assert gathered(meanwhile, patience=0.01) == ["a", "b", "b"]


def test_one_error_ends_the_wait_for_the_others():
    with pytest.raises(KeyError):
        gathered(lambda operation, one, two: two.set_exception(KeyError()), patience=NEVER)
