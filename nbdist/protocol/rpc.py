"""Calls between processes: naming a function so that mypy checks it, and answering a call.

A request or reply is a header with the call's id, and then a pickle. So one whose pickle cannot be
read still fails the right call, and nothing else.
"""

from __future__ import annotations

import contextlib
import io
import logging
import pickle
import pkgutil
import struct
import traceback
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from nbdist.errors import ClusterError, Error, Interrupted

P = ParamSpec("P")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)

Message = bytes | bytearray | memoryview
Send = Callable[[bytes], object]

_HEADER = struct.Struct("!Q?")  # the id, and whether a rank's side thread is to answer
_SCALARS = (str, int, float, bytes)


class RemoteName:
    """Stands for a package or class of another process, without importing it.

    mypy is shown the real one, as in `nbdist.rank.api`.
    """

    def __init__(self, path: str) -> None:
        self._path = path

    def __getattr__(self, name: str) -> RemoteName:
        if name.startswith("__"):
            raise AttributeError(name)
        return RemoteName(f"{self._path}.{name}")

    def __str__(self) -> str:
        return self._path if ":" in self._path else ":".join(self._path.rsplit(".", 1))


def name_of(function: Callable[..., Any]) -> str:
    """As `module:function`."""
    if isinstance(function, RemoteName):
        return str(function)
    return f"{function.__module__}:{function.__qualname__}"


@dataclass(frozen=True)
class Call(Generic[R_co]):
    """A function of another process, with its arguments. It gives an `R_co` there."""

    function: str
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    args: tuple[Any, ...] = ()

    def run(self, *first: Any) -> Any:
        """`first` are the arguments that the receiver supplies, such as the head."""
        return pkgutil.resolve_name(self.function)(*first, *self.args, **self.kwargs)


def bind(function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Call[R]:
    """A call for a rank."""
    return Call(name_of(function), kwargs, args)


def bind_request(
    function: Callable[Concatenate[Any, P], Awaitable[R]], /, *args: P.args, **kwargs: P.kwargs
) -> Call[R]:
    """A call for the head or an agent, which passes itself first."""
    return Call(name_of(function), kwargs, args)


def bind_operation(
    function: Callable[Concatenate[Any, Any, P], Awaitable[R]], /, *args: P.args, **kwargs: P.kwargs
) -> Call[R]:
    """A call for the head to queue. It passes itself and the operation first."""
    return Call(name_of(function), kwargs, args)


class _PlainPickler(pickle.Pickler):
    """Sends a user's subclass of `str`, `int`, `float` or `bytes` as its base."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, _SCALARS) and not type(value).__module__.startswith("nbdist."):
            base: Any = next(each for each in _SCALARS if isinstance(value, each))
            return base, base.__getnewargs__(value)
        return NotImplemented


def encode(call_id: int, body: object, side: bool = False) -> bytes:
    message = io.BytesIO()
    message.write(_HEADER.pack(call_id, side))
    _PlainPickler(message, protocol=5).dump(body)
    return message.getvalue()


def id_of(message: Message) -> int:
    return int(_HEADER.unpack_from(message)[0])


def is_for_side_thread(request: Message) -> bool:
    return bool(_HEADER.unpack_from(request)[1])


def decode(message: Message) -> Any:
    try:
        return pickle.loads(memoryview(message)[_HEADER.size :])
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt):
            raise
        raise ClusterError(
            f"A value cannot be read by the process that it was sent to: {error!r}.\n"
            "Pass plain values, such as text, numbers and lists. Only push and pull carry others."
        ) from None


def result_of(reply: Message) -> Any:
    """The value in a reply. Raises its error, if it has one."""
    value, error = decode(reply)
    if error is not None:
        raise error
    return value


def internal_error(error: BaseException) -> ClusterError:
    """Logs it too."""
    logging.getLogger("nbdist").error("Unexpected error", exc_info=error)
    details = "".join(traceback.format_exception(error))
    return ClusterError(f"nbdist has a bug. Please report it, with this:\n{details}")


@dataclass(frozen=True)
class Dispatcher:
    """Answers the calls to the head, an agent or a rank. A bad one fails only itself."""

    run: Callable[[Call[Any]], Any]
    explain: Callable[[BaseException], Error] = internal_error  # an error that is not ours

    def answer(self, request: Message, send: Send) -> None:
        with self._guard(request, send, BaseException) as reply:
            reply(self.run(_call_in(request)))

    async def answer_async(self, request: Message, send: Send) -> None:
        """For a `run` that is awaited. Only a cancellation gets out."""
        with self._guard(request, send, Exception, KeyboardInterrupt, SystemExit) as reply:
            reply(await self.run(_call_in(request)))

    @contextlib.contextmanager
    def _guard(
        self, request: Message, send: Send, *caught: type[BaseException]
    ) -> Iterator[Callable[[Any], object]]:
        call_id = id_of(request) if len(request) >= _HEADER.size else 0
        try:
            yield lambda value: send(_encode_reply(call_id, value, None))
        except caught as error:
            is_ours = isinstance(error, Error | Interrupted)
            send(_encode_reply(call_id, None, error if is_ours else self.explain(error)))


def _call_in(request: Message) -> Call[Any]:
    if not isinstance(call := decode(request), Call):
        raise ClusterError(f"A request must be a call, and this is a {type(call).__name__}.")
    return call


def _encode_reply(call_id: int, value: object, error: BaseException | None) -> bytes:
    try:
        return encode(call_id, (value, error))
    except Exception as failure:
        return encode(call_id, (None, ClusterError(f"The result cannot be sent: {failure}")))
