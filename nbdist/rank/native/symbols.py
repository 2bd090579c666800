"""The C++ names of torch and gloo that nbdist uses, for what Python has no way to ask.

Like `torch_private`, a function here raises TorchIncompatible where torch lacks the name. While
the gate is closed, those that look find nothing, and those that act raise `memory.Closed`.
"""

from __future__ import annotations

import _thread
import ctypes
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from nbdist.rank.incompatible import adapter
from nbdist.rank.native import memory

GLOO_LOOP, GLOO_WORKER, AUTOGRAD_WORKER = "gloo_tcp_loop", "pt_gloo_runloop", "pt_autograd"

_PAIR = "N4gloo9transport3tcp4PairE"
_BUFFER = re.compile("N4gloo9transport3tcp13UnboundBufferE")
_WORK = re.compile(r"\*?N4c10d.*Async\w*WorkE")
_FUTURE = re.compile("N3c106ivalue6FutureE")
_AWAITABLE = re.compile("|".join(each.pattern for each in (_BUFFER, _WORK, _FUTURE)))

_RELEASE = "_ZN4c10d12ProcessGroup17release_resourcesEv"
_ERROR = "NSt15__exception_ptr13exception_ptrE"
_FAIL_BUFFER = f"_ZN4gloo9transport3tcp13UnboundBuffer15signalExceptionE{_ERROR}"
_FAIL_WAITERS = f"_ZN4c10d4Work6finishE{_ERROR}"
_FAIL_WORK = f"_ZN4c10d16ProcessGroupGloo9AsyncWork19finishWorkGlooErrorERK{_ERROR}"
_SERVE_QUEUE = "_ZN4c10d16ProcessGroupGloo7runLoopEi"
_PROFILER_BLOCKS = (
    "_ZZN5torch8profiler4impl19ThreadLocalSubqueue14TorchOpStorage10EventBlock"
    "INS1_21KinetoObserverContext5EventELm512EEC4EvE8counter_"
)
_EVENTS_IN_A_BLOCK = 512
_WORK_WORDS = 64  # its own future comes within these
_BACKEND_WORDS = 96  # more than a ProcessGroupGloo has


@adapter
def empty_group(group: Any, store_from: Any) -> None:
    """Drop a ProcessGroup's backends, and move another's store into it.

    Registering a backend only adds. Without this, every heal would leave three threads and a
    socket for each peer behind, and the 256 values of BackendType would run out.
    """
    memory.require_open()
    offset = _store_offset()
    mine, theirs = (ctypes.c_void_p.from_address(g._id() + offset) for g in (group, store_from))
    _call(_RELEASE, group._id())
    mine.value, theirs.value = theirs.value, None


@adapter
def gloo_address(group: Any) -> int:
    """Where a ProcessGroup's gloo backend is."""
    return int(group._backend_id(dist.ProcessGroup.BackendType.GLOO))


@adapter
def register_gloo(group: Any, backend: dist.ProcessGroupGloo) -> None:
    group._set_default_backend(gloo := dist.ProcessGroup.BackendType.GLOO)
    group._register_backend(torch.device("cpu"), gloo, backend)


def gloo_connections() -> Iterator[tuple[int, int, memory.Object]]:
    """The descriptor, inode and gloo Pair of each open connection to a peer."""
    for descriptor, inode, pointer in memory.polled_sockets():
        owner = memory.object_at(pointer)
        if owner and owner.type_name == _PAIR:
            yield descriptor, inode, owner


def awaited_by(tid: int) -> memory.Object | None:
    """The transfer, collective or future that a thread sleeps on."""
    return memory.sleeps_on(tid, _AWAITABLE)


def is_transfer(awaited: memory.Object) -> bool:
    return bool(_BUFFER.fullmatch(awaited.type_name))


def is_future(awaited: memory.Object) -> bool:
    return bool(_FUTURE.fullmatch(awaited.type_name))


@adapter
def fail_wait(awaited: memory.Object, message: str) -> None:
    """Make the wait for a transfer or a collective raise."""
    if not is_future(awaited):
        _fail(_FAIL_BUFFER if is_transfer(awaited) else _FAIL_WAITERS, awaited, message)


def running_collectives(backend_address: int) -> Iterator[memory.Object]:
    """What a gloo backend's workers are busy with. It keeps them in a vector, one for each."""
    fields = memory.words(backend_address, _BACKEND_WORDS)
    for begin, end, capacity in zip(fields, fields[1:], fields[2:], strict=False):
        if end == capacity and 0 < end - begin <= 16 * memory.WORD:
            works = map(memory.object_at, memory.words(begin, (end - begin) // memory.WORD))
            if found := [work for work in works if work and _WORK.fullmatch(work.type_name)]:
                yield from found
                return


@adapter
def fail_collective(work: memory.Object, message: str) -> None:
    """Fail a collective that will never finish, and its future."""
    # A worker also keeps a finished one while it runs the callbacks. A second ending would abort.
    futures = _futures_in(work.address, _WORK_WORDS)
    finished = futures and memory.words(futures[0] + _done_offset(), 1)[0] & 1
    if not finished:
        _fail(_FAIL_WORK, work, message)


@adapter
def add_worker(backend_address: int) -> None:
    """One more thread serves a gloo backend's queue. The backend must then never be destroyed."""
    serve = _library()[_SERVE_QUEUE]
    serve.restype = None
    _thread.start_new_thread(serve, (ctypes.c_void_p(backend_address), 0))


def _futures_in(address: int, words: int) -> list[int]:
    found = map(memory.object_at, memory.words(address, words))
    return [each.address for each in found if each and is_future(each)]


@cache
def _done_offset() -> int:
    """Where a future notes that it is complete, found by completing one."""
    future: torch.futures.Future[None] = torch.futures.Future()
    with suppress(IndexError, StopIteration):
        address = _futures_in(memory.words(id(future), 3)[2], 3)[0]  # through pybind11's instance
        before = memory.words(address, 12)
        future.set_result(None)
        changes = zip(before, memory.words(address, 12), strict=True)
        return memory.WORD * next(i for i, (was, now) in enumerate(changes) if now == was + 1)
    raise AttributeError("ivalue::Future no longer has a flag for its completion")


def _fail(symbol: str, target: memory.Object, message: str) -> None:
    error = memory.new_exception(message)
    _call(symbol, target.address, ctypes.addressof(error))


@cache
def _store_offset() -> int:
    """Where a ProcessGroup keeps its store, found by releasing one made for the purpose."""
    store = dist.HashStore()
    group: Any = dist.ProcessGroup(store, 0, 1)
    before = memory.words(group._id(), 8)
    _call(_RELEASE, group._id())
    after = memory.words(group._id(), 8)
    cleared = [i for i, (was, now) in enumerate(zip(before, after, strict=True)) if was and not now]
    if len(cleared) != 1 or group.get_group_store() is not None:
        raise AttributeError("ProcessGroup::release_resources no longer drops just the store")
    return cleared[0] * memory.WORD


@adapter
def profiler_counter() -> Callable[[], int]:
    """Gives a function that tells how many events the profiler has made room for, ever."""
    blocks = ctypes.cast(_library()[_PROFILER_BLOCKS], ctypes.POINTER(ctypes.c_uint64))
    return lambda: blocks[0] * _EVENTS_IN_A_BLOCK


def _call(symbol: str, *addresses: int) -> None:
    function = _library()[symbol]
    function.restype = None
    function(*map(ctypes.c_void_p, addresses))


def _library() -> ctypes.CDLL:
    memory.require_open()
    path = Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"
    try:
        return ctypes.CDLL(str(path) if path.exists() else path.name, mode=os.RTLD_NOLOAD)
    except OSError as error:
        raise AttributeError(f"torch's C++ library is out of reach: {error}") from None
