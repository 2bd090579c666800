"""Keeps `os.close`, `os.closerange` and `os.dup2` off the descriptors that the rank lives by."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import wraps

_FOLDER = "/proc/self/fd"
_OF_BACKENDS = ("socket:", "anon_inode:", "/dev/nvidia", "/dev/kfd", "/dev/dri", "/dev/infiniband")

_close, _close_range, _dup2 = os.close, os.closerange, os.dup2

_claimed: dict[int, str] = {}  # with what each leads to, since its number may be used again


def install() -> None:
    """Claim all that is open, but for the standard streams."""
    _claimed.update({number: target for number, target in open_now().items() if number > 2})
    for guard in (_close_unless_ours, _close_around, _dup2_unless_ours):
        guard.__module__ = os.__name__  # where pickle finds it
        setattr(os, guard.__name__, guard)
    os.register_at_fork(after_in_child=_claimed.clear)


@contextmanager
def claiming() -> Iterator[None]:
    """Around the making of connections."""
    before = open_now()
    try:
        yield
    finally:
        for number, target in open_now().items() - before.items() if before else ():
            with suppress(OSError):  # gloo's pipes are inheritable, and those of Python code not
                is_gloos = target.startswith("pipe:") and os.get_inheritable(number)
                if number > 2 and (is_gloos or target.startswith(_OF_BACKENDS)):
                    _claimed[number] = target


def targets() -> dict[int, str]:
    """What each open descriptor leads to. Raises OSError without /proc or a free descriptor."""
    return {number: to for number in map(int, os.listdir(_FOLDER)) if (to := _target(number))}


def open_now() -> dict[int, str]:
    """The same, or else nothing."""
    with suppress(OSError):
        return targets()
    return {}


def _target(number: int) -> str:
    try:
        return os.readlink(f"{_FOLDER}/{number}")
    except OSError:
        return ""


def _is_ours(number: int) -> bool:
    return number in _claimed and _claimed[number] == _target(number)


def _refuse_ours(number: int) -> None:
    if _is_ours(number):
        said = f"Descriptor {number} is one by which the rank talks to its cluster, and stays open"
        raise OSError(errno.EBUSY, said)


@wraps(_close)
def _close_unless_ours(fd: int) -> None:
    _refuse_ours(fd)
    _close(fd)


@wraps(_dup2)
def _dup2_unless_ours(fd: int, fd2: int, inheritable: bool = True) -> int:
    _refuse_ours(fd2)
    return _dup2(fd, fd2, inheritable)


@wraps(_close_range)
def _close_around(fd_low: int, fd_high: int, /) -> None:
    for number in sorted(filter(_is_ours, list(_claimed))):
        if fd_low <= number < fd_high:
            if fd_low < number:
                _close_range(fd_low, number)
            fd_low = number + 1
    if fd_low < fd_high:
        _close_range(fd_low, fd_high)
