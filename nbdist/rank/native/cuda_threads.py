"""CUDA and threads: which thread is held inside CUDA, and threads for calls that may never return.

A thread that waits for its GPU spins, and so looks like one that computes. Its program counter
tells them apart. Linux writes that to the thread's alternate stack when it delivers a signal.
"""

from __future__ import annotations

import ctypes
import os
import signal
import struct
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

import torch

from nbdist.errors import CommAborted
from nbdist.rank import pinning
from nbdist.rank.native import memory

T = TypeVar("T")

HELPER = "nbdist-cuda"

_POLL_S = 0.02
_STACK_BYTES = 2**17  # faulthandler uses it too
_SA_ONSTACK, _SA_RESTART = 0x08000000, 0x10000000
_RELAXED_CAPTURE, _NOT_READY = 2, 600
# In words from a ucontext's `uc_stack`: the program counter, the stack pointer, the link register.
_REGISTERS = {"x86_64": (19, 18, None), "aarch64": (53, 52, 51)}.get(os.uname().machine)
_SAMPLES, _NEEDED = 12, 3
_SYSTEM_LIBRARIES = ("libc.", "libc-", "libpthread", "[vdso]")

_libc = ctypes.PyDLL(None)  # keeps the GIL, so that a thread which is not held stops at it
_stacks: dict[int, tuple[threading.Thread, int, ctypes.Array[ctypes.c_char]]] = {}  # by ident


class _Action(ctypes.Structure):
    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_ulong * 16),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


def start(function: Callable[[], T]) -> Future[T]:
    """Run a function on a thread that may be abandoned."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            with suppress(RuntimeError):  # a sticky error is for the function to find
                pinning.select_device()
            _spare_graph_captures()
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    users = threading.stack_size(0)  # theirs may be too small for torch
    try:
        threading.Thread(target=run, name=HELPER, daemon=True).start()
    finally:
        threading.stack_size(users)
    return future


def run_unless(is_given_up: Callable[[], bool], function: Callable[[], T]) -> T:
    """Run a function that may block for good, and raise `CommAborted` once it is given up."""
    if is_given_up():
        raise CommAborted
    thread: Future[int] = Future()

    def run() -> T:
        thread.set_result(threading.get_ident())
        return function()

    outcome = start(run)
    try:
        while not wait([outcome], _POLL_S).done:
            if is_given_up():
                raise CommAborted
    finally:
        if not outcome.done():  # if it wakes, it must not enter its group in torch's tables
            ender = threading.Thread(target=_end_on_waking, args=(thread.result(), outcome))
            ender.start()
            ender.join()
    return outcome.result()


def _end_on_waking(ident: int, outcome: Future[T]) -> None:
    """Python 3.11 flags an exception that a thread is owed for all threads, and one that is traced
    or profiled spins until the flag is cleared. So this thread takes one too, which clears it."""
    with suppress(SystemExit):
        for each in () if outcome.done() else (ident, threading.get_ident()):
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(each), ctypes.py_object(SystemExit)
            )


def await_driver(event: torch.cuda.Event) -> None:
    """A query can block on a lock of a stuck thread's. torch's would do so holding the GIL."""
    with suppress(AttributeError):  # the runtime is linked statically, or is not CUDA's
        runtime = _process()
        if runtime.cudaEventQuery(ctypes.c_void_p(event.cuda_event)) == _NOT_READY:
            runtime.cudaGetLastError()


def can_be_profiled() -> bool:
    """CUPTI reaches the driver by its export table. 13.2 crashes on one that has none."""
    return _driver() is None or hasattr(_driver(), "cuGetExportTable")


def enrol() -> None:
    """Let `is_held` see the calling thread."""
    thread = threading.current_thread()
    if _REGISTERS and _stacks.get(threading.get_ident(), (None,))[0] is not thread:
        stack = ctypes.create_string_buffer(_STACK_BYTES)
        _libc.sigaltstack((ctypes.c_size_t * 3)(ctypes.addressof(stack), 0, _STACK_BYTES), None)
        _stacks[threading.get_ident()] = thread, threading.get_native_id(), stack


def enrolled(name: str) -> dict[int, int]:
    """The system's id of each enrolled thread with this name, by Python's."""
    tids = ((ident, tid) for ident, (_, tid, _) in list(_stacks.items()))
    return {ident: tid for ident, tid in tids if memory.thread_name(tid).startswith(name)}


def is_held(ident: int) -> bool:
    """Whether a thread keeps running inside CUDA's driver or runtime."""
    if ident not in _stacks or memory.closed or not _has_signal():
        return False
    _, tid, stack = _stacks[ident]
    code, inside = _code_mappings(), 0
    for _ in range(_SAMPLES):
        if memory.is_asleep(tid) or not (sample := _sample(ident, stack)):
            return False
        files = (next((f for span, f in code if each in span), "") for each in sample)
        file, caller = files
        if os.path.basename(file).startswith(_SYSTEM_LIBRARIES):
            inside += _is_cuda(caller)  # only a leaf's caller is known, as sched_yield's is
        elif _is_cuda(file):
            inside += 1
        else:
            return False
        if inside == _NEEDED:
            return True
    return False


def _sample(ident: int, stack: ctypes.Array[ctypes.c_char]) -> tuple[int, int] | None:
    """Where a thread is, and where it returns to if that is a leaf function."""
    assert _REGISTERS
    # The thread may have yet to return through the last ucontext, and needs all of it but uc_link.
    while old := _new_context(stack):
        struct.pack_into("Q", stack, old - memory.WORD, 1)
    signal.pthread_kill(ident, _signal())
    for _ in range(100):
        _libc.usleep(300)
        if start := _new_context(stack):
            _libc.usleep(50)  # Linux may still be writing
            words = struct.unpack_from("54Q", stack, start)
            counter, pointer, link = _REGISTERS
            caller = words[link] if link else next(iter(memory.words(words[pointer], 1)), 0)
            return words[counter], caller
    return None


def _new_context(stack: ctypes.Array[ctypes.c_char]) -> int | None:
    """Where a ucontext's uc_stack is, if the uc_link before it is still 0 as Linux wrote it."""
    raw, start = stack.raw, struct.pack("QQ", 0, ctypes.addressof(stack))
    found = raw.rfind(start) + memory.WORD
    is_context = found >= memory.WORD and struct.unpack_from("3Q", raw, found)[2] == _STACK_BYTES
    return found if is_context else None


def _signal() -> int:
    return signal.SIGRTMAX - 3


def _has_signal() -> bool:
    """Have a signal that nobody else uses do nothing, on the alternate stack."""
    nothing = ctypes.cast(_libc.getpid, ctypes.c_void_p).value
    found = _Action()
    _libc.sigaction(_signal(), None, ctypes.byref(found))
    if found.handler is None:
        ours = _Action(handler=nothing, flags=_SA_ONSTACK | _SA_RESTART)
        return not _libc.sigaction(_signal(), ctypes.byref(ours), None)
    return bool(found.handler == nothing)


def _code_mappings() -> list[tuple[range, str]]:
    lines = (line.split(None, 5) for line in Path("/proc/self/maps").read_text().splitlines())
    return [
        (range(*(int(end, 16) for end in fields[0].split("-"))), fields[5])
        for fields in lines
        if "x" in fields[1] and len(fields) == 6
    ]


def _is_cuda(file: str) -> bool:
    return os.path.basename(file).startswith("libcudart") or file == _driver_file()


@cache
def _process() -> ctypes.CDLL:
    return ctypes.CDLL(None)


@cache
def _driver() -> ctypes.CDLL | None:
    with suppress(OSError):  # ROCm has none
        return ctypes.CDLL("libcuda.so.1")
    return None


@cache
def _driver_file() -> str | None:
    driver = _driver()
    address = driver and ctypes.cast(driver.cuInit, ctypes.c_void_p).value
    return next((file for span, file in _code_mappings() if address and address in span), None)


def _spare_graph_captures() -> None:
    """Otherwise a query from this thread would break a CUDA graph that another is capturing."""
    with suppress(AttributeError):
        mode = ctypes.c_int(_RELAXED_CAPTURE)
        _driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))  # type: ignore[union-attr]
