"""The calls to one agent or rank that have yet to be answered."""

import asyncio
from typing import Any

from nbdist.errors import ClusterError, Error
from nbdist.protocol import rpc


class PendingCalls:
    def __init__(self) -> None:
        self._answers: dict[int, asyncio.Future[Any]] = {}

    def expect(self, call_id: int) -> asyncio.Future[Any]:
        answer = self._answers[call_id] = asyncio.get_running_loop().create_future()
        return answer

    def deliver(self, reply: bytes) -> None:
        """A reply that cannot be read fails its call."""
        answer = self._answers.pop(rpc.id_of(reply), None)
        if answer is not None and not answer.done():
            try:
                answer.set_result(rpc.result_of(reply))
            except BaseException as error:  # an exit or an interrupt would end the event loop
                _fail(answer, error if isinstance(error, Error) else ClusterError(repr(error)))

    def fail_all(self, error: ClusterError) -> None:
        for answer in self._answers.values():
            if not answer.done():
                _fail(answer, error)
        self._answers.clear()


def _fail(answer: asyncio.Future[Any], error: Exception) -> None:
    answer.set_exception(error)
    answer.exception()  # its caller may have stopped waiting, which is no cause for a log
