"""Looks at this process from below Python: its threads, and the C++ objects they sleep on.

Memory is read through /proc, so a wrong guess is an error and never a crash, and an object is
believed only when its own type information names it. Without Linux's /proc nothing is found.
While the gate is `closed`, no memory is read and so no object is found.
"""

from __future__ import annotations

import ctypes
import os
import re
import struct
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from nbdist.rank import descriptors
from nbdist.rank.incompatible import TorchIncompatible, adapter
from nbdist.system.files import read_text

WORD = 8
_OBJECT_REACH = 512  # how far into an object its locks may lie
_TASKS = Path("/proc/self/task")
_SYSTEM_CALLS = {
    "x86_64": {"202": "futex", "7": "poll", "271": "poll", "232": "epoll", "281": "epoll"},
    "aarch64": {"98": "futex", "73": "poll", "22": "epoll"},
    "ppc64le": {"221": "futex", "167": "poll", "281": "poll", "238": "epoll", "303": "epoll"},
}.get(os.uname().machine, {})

_STILL_S = 0.03
_TICKS_NS = 50_000_000

# Why torch's C++ memory and functions are out of bounds. Empty once `gate` has allowed them.
closed = "no gate has been opened in this process"

_epolls: dict[int, int] = {}  # by thread


class Closed(TorchIncompatible):
    """Callers give up as they do for a name that torch lacks."""


@dataclass(frozen=True)
class Object:
    address: int
    type_name: str  # mangled


def require_open() -> None:
    if closed:
        raise Closed(f"nbdist leaves torch's C++ memory alone ({closed})")


def threads_named(*prefixes: str) -> list[int]:
    tids = sorted(int(task.name) for task in _TASKS.glob("*"))
    return [tid for tid in tids if thread_name(tid).startswith(prefixes)]


def tid_of(thread: threading.Thread) -> int:
    # After a fork, Python keeps the parent's id for the main thread.
    return os.getpid() if thread is threading.main_thread() else thread.native_id or 0


def tid_of_ident(ident: int) -> int:
    """Of a live thread that Python has not made. Its clock's id is as in `cpu_time`."""
    try:
        return ~(time.pthread_getcpuclockid(ident) >> 3)
    except OSError:
        return 0


def thread_name(tid: int) -> str:
    return _about(tid, "comm")


def rename_thread(tid: int, name: str) -> None:
    with suppress(OSError):
        (_TASKS / str(tid) / "comm").write_text(name)


def is_asleep(tid: int) -> bool:
    return _about(tid, "stat").rpartition(")")[2].startswith(" S")


def cpu_time(tid: int) -> int:
    """The nanoseconds that a thread has run, for telling whether it has."""
    from nbdist.rank import signals  # it needs IPython, unlike a script that calls nbdist.log

    try:
        used = time.clock_gettime_ns(~tid << 3 | 6)  # the kernel's id for that thread's clock
    except OSError:
        return 0
    if tid == os.getpid() and signals.has_fast_timer():
        # Each tick costs it a little even in a wait. A handler runs only once it is out of that.
        return used - used % _TICKS_NS + signals.delivered
    return used


def system_call(tid: int) -> tuple[str, list[int]]:
    """The call that a thread is in, with its arguments: futex, poll, epoll, running or none."""
    number, *arguments = _about(tid, "syscall").split() or [""]
    call = number if number == "running" else _SYSTEM_CALLS.get(number, "")
    return call, [int(argument, 16) for argument in arguments]


def has_deadline(tid: int) -> bool:
    """Whether a thread sleeps on a lock or a condition with a timeout."""
    call, arguments = system_call(tid)
    return call == "futex" and arguments[3] != 0


def is_held_unseen(tid: int) -> bool:
    """Whether a thread stays in a wait that the closed gate keeps us from telling apart."""
    if not closed or system_call(tid)[0] not in ("futex", "poll"):
        return False
    before = cpu_time(tid)
    time.sleep(_STILL_S)  # one that only waits for the GIL gets it now
    return cpu_time(tid) == before and is_asleep(tid)


def epoll_of(tid: int, patience: float = 0.01) -> int | None:
    """The epoll set that a thread serves all its life. It shows only while the thread waits."""
    deadline = time.monotonic() + patience
    while tid not in _epolls and thread_name(tid) and time.monotonic() < deadline:
        call, arguments = system_call(tid)
        if call == "epoll":
            _epolls[tid] = arguments[0]
        else:
            time.sleep(0.001)
    return _epolls.get(tid)


def forget_epoll(tid: int) -> None:
    """Linux uses a thread's id again."""
    _epolls.pop(tid, None)


def sleeps_on(tid: int, types: re.Pattern[str]) -> Object | None:
    """The object whose condition variable a thread waits for, if it has one of these heap types."""
    call, arguments = system_call(tid)
    if closed or call != "futex":
        return None
    futex = arguments[0]
    start = futex - futex % WORD
    for address in range(start, start - _OBJECT_REACH, -WORD):
        if found := object_at(address):
            if not types.fullmatch(found.type_name):
                return None
            # Otherwise the lock belongs to a plain neighbour on the heap.
            inside = futex < found.address + _libc().malloc_usable_size(found.address)
            return found if inside else None
    return None


def polls(tid: int) -> int | None:
    """The descriptor that a thread waits for, if it polls just one."""
    call, arguments = system_call(tid)
    if call == "poll" and arguments[1] == 1:
        return next((word & 0xFFFFFFFF for word in words(arguments[0], 1)), None)
    return None


def object_at(address: int) -> Object | None:
    """The whole polymorphic object of which a base lies at this address."""
    with suppress(Closed, OSError, OverflowError, ValueError, struct.error), _Memory() as memory:
        offset, type_info = struct.unpack("qQ", memory.read(memory.word(address) - 2 * WORD, 16))
        if -_OBJECT_REACH < offset <= 0:
            name = memory.read(memory.word(type_info + WORD), 128).partition(b"\0")[0]
            if name.lstrip(b"*").startswith((b"N4c10d", b"N3c10", b"N4gloo")):
                return Object(address + offset, name.decode())
    return None


def words(address: int, count: int) -> tuple[int, ...]:
    """Up to `count` words; fewer where the memory ends."""
    with suppress(Closed, OSError, OverflowError), _Memory() as memory:
        data = memory.read(address, count * WORD)
        return struct.unpack_from(f"{len(data) // WORD}Q", data)
    return ()


def polled_sockets() -> Iterator[tuple[int, int, int]]:
    """Each descriptor that an epoll set watches, with its inode and its owner's pointer."""
    with suppress(OSError):
        for epoll in _epoll_sets(tuple(os.listdir(_TASKS))):
            yield from polled_by(epoll)


@lru_cache(maxsize=1)
def _epoll_sets(threads: tuple[str, ...]) -> list[int]:
    """A search is slow among thousands of descriptors. Each new set of gloo's has a new thread."""
    return [n for n, target in descriptors.targets().items() if target == "anon_inode:[eventpoll]"]


def polled_by(epoll: int) -> Iterator[tuple[int, int, int]]:
    with suppress(OSError):
        for line in Path(f"/proc/self/fdinfo/{epoll}").read_text().splitlines():
            fields = line.replace(":", " ").split()
            entry = dict(zip(fields[::2], fields[1::2], strict=False))
            if {"tfd", "ino", "data"} <= entry.keys():
                yield int(entry["tfd"]), int(entry["ino"], 16), int(entry["data"], 16)


def unlock_if_mine(owner: Object, tid: int) -> None:
    """Release the mutexes inside an object that the calling thread, `tid`, holds."""
    content = words(owner.address, _libc().malloc_usable_size(owner.address) // WORD)
    for index in range(len(content) - 1):
        # glibc's mutex begins: locked, recursion count, owner, number of users.
        if content[index] in (1, 2) and content[index + 1] == 1 << 32 | tid:
            _libc().pthread_mutex_unlock(ctypes.c_void_p(owner.address + index * WORD))


def new_exception(message: str) -> ctypes.c_void_p:
    """A std::exception_ptr to a std::runtime_error. One reference to it is never dropped."""
    runtime = _cxx_runtime()
    allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)
    error = ctypes.c_void_p(allocate(("__cxa_allocate_exception", runtime))(8 * WORD))
    type_info = ctypes.byref(ctypes.c_char.in_dll(runtime, "_ZTISt13runtime_error"))
    runtime["__cxa_init_primary_exception"](error, type_info, None)
    runtime["_ZNSt13runtime_errorC1EPKc"](error, message.encode())
    pointer = ctypes.c_void_p()
    for _ in range(2):  # the callee may move from its argument, and later release it
        runtime["_ZNSt15__exception_ptr13exception_ptrC1EPv"](ctypes.byref(pointer), error)
    return pointer


def uncaught_message() -> str:
    """The `what()` of the exception for which std::terminate was called."""

    class Returned(ctypes.Structure):  # big enough to be returned in memory, as the class is
        _fields_ = (("error", ctypes.c_void_p), ("padding", ctypes.c_char * 32))

    error = ctypes.CFUNCTYPE(Returned)(("_ZSt17current_exceptionv", _cxx_runtime()))().error
    if not error or not object_at(error):  # gloo's and torch's all derive from std::exception
        return ""
    what = words(words(error, 1)[0], 3)[2]
    text: bytes = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_void_p)(what)(error)
    return text.decode(errors="replace")


@adapter
def set_terminate() -> Any:
    return _cxx_runtime()["_ZSt13set_terminatePFvvE"]


def _cxx_runtime() -> ctypes.CDLL:
    require_open()
    return ctypes.CDLL("libstdc++.so.6", mode=os.RTLD_NOLOAD)


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    libc.malloc_usable_size.argtypes = [ctypes.c_void_p]
    libc.malloc_usable_size.restype = ctypes.c_size_t
    return libc


def _about(tid: int, what: str) -> str:
    return read_text(_TASKS / str(tid) / what)


class _Memory:
    def __enter__(self) -> _Memory:
        require_open()
        self._fd = os.open("/proc/self/mem", os.O_RDONLY)
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._fd)

    def read(self, address: int, size: int) -> bytes:
        return os.pread(self._fd, size, address)

    def word(self, address: int) -> int:
        return int(struct.unpack("Q", self.read(address, WORD))[0])
