"""Keeps a slow name server from holding up a connection to the store.

torch asks for the name of every address that it connects to, even 127.0.0.1, only for its logs.
When many ranks ask at once a query gets lost, and the whole start waits 5 s for the retry.
"""

from __future__ import annotations

import ctypes
import ipaddress
from collections.abc import Iterator
from contextlib import contextmanager


class _ResolverState(ctypes.Structure):
    """The start of glibc's `struct __res_state`, of which each thread has its own."""

    _fields_ = (("seconds", ctypes.c_int), ("tries", ctypes.c_int))


@contextmanager
def impatient(host: str) -> Iterator[None]:
    """Have this thread ask again after one second, unless it needs an answer to find the host."""
    resolver = _own_state() if _is_address(host) else None
    if resolver is None:
        yield
        return
    usual = resolver.seconds, resolver.tries
    resolver.seconds, resolver.tries = 1, 3
    try:
        yield
    finally:
        resolver.seconds, resolver.tries = usual


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def _own_state() -> _ResolverState | None:
    libc = ctypes.CDLL(None)
    try:
        state, initialize = libc["__res_state"], libc["__res_init"]
    except AttributeError:  # not glibc
        return None
    state.restype = ctypes.POINTER(_ResolverState)
    initialize()
    resolver: _ResolverState = state().contents
    return resolver
