"""The limits that a cell sets hold for the user's code, and are lifted for nbdist's.

A hard limit, once lowered, could not be lifted. So `resource` only notes it, and lowers the soft
one. The last descriptors below the real hard limit are kept back in the same way.
"""

import mmap
import os
import resource
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import wraps
from resource import RLIM_INFINITY, RLIMIT_AS, RLIMIT_DATA, RLIMIT_NOFILE
from typing import Any

Limit = tuple[int, int]  # soft and hard

_KINDS = (
    *(RLIMIT_NOFILE, RLIMIT_AS, RLIMIT_DATA),
    *(resource.RLIMIT_NPROC, resource.RLIMIT_FSIZE, resource.RLIMIT_CPU),
)
_MOST_KEPT_BACK = 2048
_DESCRIPTORS_TO_ANSWER, _BYTES_TO_ANSWER = 8, 2**27
_USUAL_DEPTH, _LEAST_DEPTH = 1000, 100  # of recursion. With less, no cell could put it right.

_set, _get = resource.setrlimit, resource.getrlimit

_users: dict[int, Limit] = {}
_real: dict[int, Limit] = {}  # as they were last seen or set
_depth = _USUAL_DEPTH  # the user's
_lifts = 0
_in_cell = False
_lock = threading.RLock()
_pid = 0


def install() -> None:
    global _pid
    _pid = os.getpid()
    _real.update({kind: _get(kind) for kind in _KINDS})
    soft, hard = _get(RLIMIT_NOFILE)
    if hard != RLIM_INFINITY:
        hard -= min(hard // 8, _MOST_KEPT_BACK)
    _ask_for(RLIMIT_NOFILE, (_lower(soft, hard), hard))
    vars(resource).update(setrlimit=_ask_for, getrlimit=_asked_for)
    if hasattr(resource, "prlimit"):
        vars(resource).update(prlimit=_for_any_process(resource.prlimit))
    os.register_at_fork(after_in_child=_step_aside)


@contextmanager
def lifted() -> Iterator[None]:
    """For the whole process, since Linux has no limits for one thread."""
    try:
        _count(1)
        yield
    finally:
        _count(-1)


@contextmanager
def imposed() -> Iterator[None]:
    """Around a cell, inside `lifted`."""
    global _depth, _in_cell
    if _depth < sys.getrecursionlimit() == _USUAL_DEPTH:
        sys.setrecursionlimit(max(_depth, _LEAST_DEPTH))
    try:
        _in_cell = True
        _count(-1)
        yield
    finally:
        _in_cell = False
        _depth = sys.getrecursionlimit()
        sys.setrecursionlimit(max(_depth, _USUAL_DEPTH))
        _count(1)


@contextmanager
def lifted_if_reached() -> Iterator[None]:
    """For the side thread. Otherwise a running cell could slip past its limits meanwhile."""
    if sys.getrecursionlimit() < _LEAST_DEPTH:
        sys.setrecursionlimit(_LEAST_DEPTH)
    with ExitStack() as stack:
        if not _has_room():
            stack.enter_context(lifted())
        yield


def _has_room() -> bool:
    """Counts, and opens nothing: a descriptor taken here could be the one that a cell lacks."""
    with _lock:
        _notice_changes()
        limits = dict(_users)
    try:
        if RLIMIT_AS in limits or RLIMIT_DATA in limits:
            mmap.mmap(-1, _BYTES_TO_ANSWER, mmap.MAP_PRIVATE).close()
    except (OSError, MemoryError):
        return False
    soft = limits[RLIMIT_NOFILE][0]
    return _with_room(soft) == soft


def _with_room(limit: int) -> int:
    """The lowest limit from this one up whose last descriptors are free. Those are used last."""
    if limit != RLIM_INFINITY:
        limit = max(limit, _DESCRIPTORS_TO_ANSWER)
        while used := list(filter(_is_open, range(limit - _DESCRIPTORS_TO_ANSWER, limit))):
            limit = used[-1] + 1 + _DESCRIPTORS_TO_ANSWER
    return limit


def _is_open(descriptor: int) -> bool:
    try:
        os.get_inheritable(descriptor)
    except OSError:
        return False
    return True


def _count(change: int) -> None:
    global _lifts
    if os.getpid() == _pid:
        with _lock:
            _notice_changes()
            _lifts += change
            _apply()


def _notice_changes() -> None:
    """Those made past `resource`, by C code or the prlimit command."""
    for kind in _KINDS:
        if (now := _get(kind)) != _real[kind]:
            _users[kind] = _real[kind] = now


def _apply() -> None:
    for kind, (soft, _) in list(_users.items()):
        hard = _get(kind)[1]
        if _lifts:  # a cell that opens all it can must not get those that a heal needs
            soft = _with_room(soft) if kind == RLIMIT_NOFILE and _in_cell else hard
        elif kind == RLIMIT_NOFILE and soft != RLIM_INFINITY:
            soft = max(soft, 3)  # or even poll would be refused
        with suppress(OSError, ValueError):  # macOS refuses its own "unlimited"
            _set(kind, (_lower(soft, hard), hard))
        _real[kind] = _get(kind)


def _lower(first: int, second: int) -> int:
    return min(first, second, key=lambda limit: limit % 2**64)  # none is -1


@wraps(_set)
def _ask_for(kind: int, limits: Any, /) -> None:
    if kind not in _KINDS or os.getpid() != _pid:
        return _set(kind, limits)
    soft, hard = limits = tuple(limits)
    real_soft, real_hard = _get(kind)
    if not all(isinstance(each, int) for each in limits) or _lower(soft, hard) != soft:
        return _set(kind, limits)  # which says what is wrong
    with _lock:
        _notice_changes()
        if _lower(hard, real_hard) != hard:
            _set(kind, (real_soft, hard))  # if the user may
        if kind == RLIMIT_NOFILE and hard != RLIM_INFINITY and hard >= real_hard:
            with suppress(OSError, ValueError):
                _set(kind, (real_soft, hard + _MOST_KEPT_BACK))
        _users[kind] = soft, hard
        _apply()
    return None


@wraps(_get)
def _asked_for(kind: int, /) -> Limit:
    now = _get(kind)
    return _users.get(kind, now) if now == _real.get(kind) else now


def _for_any_process(prlimit: Any) -> Any:
    @wraps(prlimit)
    def asking(pid: int, kind: int, limits: Any = None, /) -> Any:
        if pid not in (0, os.getpid()):
            return prlimit(pid, kind, *[limits] * (limits is not None))
        before = _asked_for(kind)
        if limits is not None:
            _ask_for(kind, limits)
        return before

    return asking


def _step_aside() -> None:
    """A forked child is the user's alone."""
    while _users:
        kind, limits = _users.popitem()
        with suppress(OSError, ValueError):
            if _get(kind) == _real[kind]:
                _set(kind, limits)
