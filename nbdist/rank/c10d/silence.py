"""Keeps the chatter of torch's C++ out of the cell's output. Python's streams go another way."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch

_real_stderr: int | None = None
_muting = threading.Lock()


def mute() -> None:
    """torch logs what we break with pages of C++ frames."""
    global _real_stderr
    with _muting:
        if _real_stderr is None:
            with suppress(OSError):  # the cell has closed it, or used up the descriptors
                _real_stderr = _divert(2)


def unmute() -> None:
    global _real_stderr
    with _muting:
        if _real_stderr is not None:
            _restore(2, _real_stderr)
            _real_stderr = None


@contextmanager
def briefly() -> Iterator[None]:
    """For a call that does not block. What was muted before stays muted."""
    with _muting, ExitStack() as undo:
        with suppress(OSError):
            undo.callback(_restore, 2, _divert(2))
        yield


@contextmanager
def connecting() -> Iterator[None]:
    """torch 2.9's gloo prints a line on every rank for every group that it connects."""
    if torch.__version__ >= "2.13" or "NCCL_DEBUG" in os.environ:
        yield
        return
    stdout = _divert(1)
    try:
        yield
    finally:
        _restore(1, stdout)


def _divert(descriptor: int) -> int:
    os.fstat(descriptor)  # if it is closed, the next line would take its number
    with open(os.devnull, "wb") as nowhere:
        real = os.dup(descriptor)
        os.dup2(nowhere.fileno(), descriptor)
    return real


def _restore(descriptor: int, real: int) -> None:
    os.dup2(real, descriptor)
    os.close(real)
