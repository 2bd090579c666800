"""Which NCCL kernels each CUDA stream has been told to wait for. CUDA itself does not say.

A stream's clock holds the latest such kernel of each communicator. Events carry clocks from one
stream to another.
"""

from __future__ import annotations

import threading
from functools import wraps
from typing import Any

import torch

from nbdist.rank.c10d import torch_private

Clock = dict[str, int]

DEFAULT = 0

_clocks: dict[int, Clock] = {}  # by stream
_of_all: Clock = {}  # waits that torch makes in C++, where the stream is not seen
_current: dict[int, int] = {}  # by thread

_record: Any = torch.cuda.Event.record
_wait: Any = torch.cuda.Event.wait


def install() -> None:
    @wraps(_record)
    def record(event: Any, stream: Any = None) -> None:
        stream = stream or torch.cuda.current_stream()
        _record(event, stream)
        event.nbdist_clock = clock_of(stream.stream_id)

    @wraps(_wait)
    def wait(event: Any, stream: Any = None) -> None:
        stream = stream or torch.cuda.current_stream()
        _wait(event, stream)
        hold(stream.stream_id, clock_of_event(event))

    wrapper: Any
    for wrapper in (record, wait):
        torch_private.hide_from_compiler(wrapper.__code__)
        setattr(torch.cuda.Event, wrapper.__name__, wrapper)
    torch_private.on_change_of_stream(_note_current)


def hold(stream: int | None, clock: Clock) -> None:
    """Note that a stream waits for these kernels. None stands for every stream."""
    _merge(_of_all if stream is None else _clocks.setdefault(stream, {}), clock)


def clock_of(stream: int) -> Clock:
    return _merge(dict(_of_all), dict(_clocks.get(stream, {})))


def clock_of_thread(ident: int) -> Clock:
    return clock_of(_current.get(ident, DEFAULT))


def clock_of_event(event: Any) -> Clock:
    return getattr(event, "nbdist_clock", {})


def mark(stream: torch.cuda.Stream) -> torch.cuda.Event:
    """An event that is reached when the stream has done all that it has been given so far."""
    event = torch.cuda.Event()
    _record(event, stream)
    return event


def reset() -> None:
    _clocks.clear()
    _of_all.clear()


def _merge(into: Clock, clock: Clock) -> Clock:
    for communicator, number in clock.items():
        into[communicator] = max(number, into.get(communicator, 0))
    return into


def _note_current(stream: int) -> None:
    _current[threading.get_ident()] = stream
