"""The calls to one agent or rank that have yet to be answered."""

import asyncio
from typing import Any

from nbdist.errors import ClusterError, Error
from nbdist.protocol import rpc
from nbdist.protocol.rpc import R


class PendingCalls:
    def __init__(self) -> None:
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._lasting: dict[int, asyncio.Future[Any]] = {}

    def expect(self, call_id: int) -> asyncio.Future[Any]:
        answer = self._answers[call_id] = asyncio.get_running_loop().create_future()
        return answer

    def outlast(self, answer: asyncio.Future[R]) -> asyncio.Future[R]:
        """A twin that `fail_all` spares, so that it still gets a reply that comes late."""
        for call_id, each in self._answers.items():
            if each is answer:
                return self._lasting.setdefault(call_id, answer.get_loop().create_future())
        return answer

    def deliver(self, reply: bytes) -> None:
        """A reply that cannot be read fails its call."""
        twins = (each.pop(rpc.id_of(reply), None) for each in (self._answers, self._lasting))
        if answers := [answer for answer in twins if answer is not None and not answer.done()]:
            try:
                value = rpc.result_of(reply)
            except BaseException as error:  # an exit or an interrupt would end the event loop
                for answer in answers:
                    _fail(answer, error if isinstance(error, Error) else ClusterError(repr(error)))
            else:
                for answer in answers:
                    answer.set_result(value)

    def fail_all(self, error: ClusterError) -> None:
        for answer in self._answers.values():
            if not answer.done():
                _fail(answer, error)
        self._answers.clear()


def _fail(answer: asyncio.Future[Any], error: Exception) -> None:
    answer.set_exception(error)
    answer.exception()  # its caller may have stopped waiting, which is no cause for a log
