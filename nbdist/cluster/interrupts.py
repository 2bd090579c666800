"""Holds back the kernel's interrupts, so that each is passed on at a safe point."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass
class Interrupts:
    count: int = 0


@contextlib.contextmanager
def counted() -> Iterator[Interrupts]:
    """Count interrupts instead of raising them. Only the main thread ever gets one."""
    interrupts = Interrupts()
    if threading.current_thread() is not threading.main_thread():
        yield interrupts
        return

    def count(*_: object) -> None:
        interrupts.count += 1

    previous = signal.signal(signal.SIGINT, count)
    try:
        yield interrupts
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler if previous is None else previous)


@contextlib.contextmanager
def postponed() -> Iterator[None]:
    """Raise an interrupt only once the block has ended."""
    with counted() as interrupts:
        yield
    if interrupts.count:
        raise KeyboardInterrupt


@contextlib.contextmanager
def raised() -> Iterator[None]:
    """Inside `counted`, on the main thread: let an interrupt raise again."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
