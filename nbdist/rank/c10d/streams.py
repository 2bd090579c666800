"""Which NCCL kernels each CUDA stream has been told to wait for. CUDA itself does not say.

A stream's clock holds the latest such kernel of each communicator. Events carry clocks from one
stream to another.
"""

from __future__ import annotations

import threading
from typing import Any

import torch

from nbdist.rank.c10d import hooks, torch_private

Clock = dict[str, int]

DEFAULT = 0

_clocks: dict[int, Clock] = {}  # by stream
_of_all: Clock = {}  # waits that torch makes in C++, where the stream is not seen
_current: dict[int, int] = {}  # by thread

_record: Any = torch.cuda.Event.record


def install() -> None:
    hooks.wrap(torch.cuda.Event, "record", _record_event)
    hooks.wrap(torch.cuda.Event, "wait", _wait_for_event)
    hooks.wrap(*torch_private.SET_STREAM, _set_stream)


def add_wait(stream: int | None, clock: Clock) -> None:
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


def _record_event(original: Any, event: Any, stream: Any = None) -> None:
    stream = stream or torch.cuda.current_stream()
    original(event, stream)
    event.nbdist_clock = clock_of(stream.stream_id)


def _wait_for_event(original: Any, event: Any, stream: Any = None) -> None:
    stream = stream or torch.cuda.current_stream()
    original(event, stream)
    add_wait(stream.stream_id, clock_of_event(event))


def _set_stream(original: Any, stream_id: int, *args: Any, **kwargs: Any) -> None:
    original(stream_id, *args, **kwargs)
    _current[threading.get_ident()] = stream_id
