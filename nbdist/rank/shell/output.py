"""Sends all that a rank says down its pipe. `protocol.frames` has the format."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import io
import os
import sys
import threading
from typing import Any

from jupyter_client.jsonutil import json_default

from nbdist.output.events import Display
from nbdist.protocol.events import RankEvent
from nbdist.protocol.frames import FrameWriter

_LINE_BUFFERED = 1  # _IOLBF

_libc = ctypes.CDLL(None)
_pipe: _Pipe


class _Pipe:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.frames = FrameWriter(descriptor, json_default)
        self.lock = threading.RLock()
        self.pid = os.getpid()
        self.stdout, self.stderr = _new_stdout(), _new_stderr()


class _FramedStderr(io.RawIOBase):
    name = "<stderr>"

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 2

    def write(self, data: Any) -> int:
        _flush_stdout()
        _pipe.frames.write_stderr(data := bytes(data))
        return len(data)


def _new_stdout() -> io.TextIOWrapper:
    return _text_stream(io.FileIO(1, "w", closefd=False), line_buffering=True)


def _new_stderr() -> io.TextIOWrapper:
    return _text_stream(_FramedStderr(), write_through=True)


def _text_stream(raw: Any, **mode: Any) -> io.TextIOWrapper:
    # No BufferedWriter: its lock would stay held in a child that is forked during a write.
    return io.TextIOWrapper(raw, encoding="utf-8", errors="backslashreplace", **mode)


def capture(descriptor: int) -> None:
    global _pipe
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    _pipe = _Pipe(descriptor)
    # Log handlers that were made in the fork server go on writing to its stream.
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    sys.stdout, sys.stderr = _pipe.stdout, _pipe.stderr
    with contextlib.suppress(ValueError):  # glibc's name for it
        _libc.setvbuf(ctypes.c_void_p.in_dll(_libc, "stdout"), None, _LINE_BUFFERED, 0)
    faulthandler.enable(descriptor, all_threads=False)


def mend() -> None:
    """Open the streams that a cell has closed. Otherwise a socket would take their numbers."""
    os.set_blocking(_pipe.descriptor, True)  # 1 and 2 share that setting
    for number in (0, 1, 2):
        try:
            os.get_inheritable(number)
        except OSError:
            if number:
                os.dup2(_pipe.descriptor, number)
            else:
                os.set_inheritable(os.open(os.devnull, os.O_RDONLY), True)
    for name, make in (("stdout", _new_stdout), ("stderr", _new_stderr)):
        if _is_closed(getattr(_pipe, name)):
            setattr(_pipe, name, make())
        if _is_closed(getattr(sys, name, None)):
            setattr(sys, name, getattr(_pipe, name))


def _is_closed(stream: Any) -> bool:
    try:
        return stream is None or getattr(stream, "closed", False) is True
    except Exception:  # it has been detached
        return True


def warn(text: str) -> None:
    """To the notebook, whatever `sys.stderr` has become."""
    with contextlib.suppress(OSError):
        _FramedStderr().write(f"{text}\n".encode(errors="backslashreplace"))


def send(event: RankEvent) -> None:
    """Send an event, after the text that was printed before it."""
    _flush_stdout()
    if os.getpid() == _pipe.pid:
        with _pipe.lock:
            _pipe.frames.write_event(event)
    elif isinstance(event, Display):  # a forked worker cannot share the lock
        print(event.data["text/plain"])


def flush() -> None:
    _flush_stdout()
    with contextlib.suppress(ValueError):
        _libc.fflush(ctypes.c_void_p.in_dll(_libc, "stdout"))


def _flush_stdout() -> None:
    with contextlib.suppress(OSError, ValueError):  # the user may have closed it
        _pipe.stdout.flush()
