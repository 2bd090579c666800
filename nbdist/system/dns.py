"""Keeps a slow name server from holding up a connection to the store.

torch asks for the name of every address that it connects to, even 127.0.0.1, only for its logs.
When many ranks ask at once a query gets lost, and the whole start waits 5 s for the retry.
"""

import ctypes
import ipaddress
from collections.abc import Iterator
from contextlib import contextmanager


class _ResolverState(ctypes.Structure):
    """The start of glibc's `struct __res_state`, of which each thread has its own."""

    _fields_ = (("seconds", ctypes.c_int), ("tries", ctypes.c_int))


@contextmanager
def short_timeout(host: str) -> Iterator[None]:
    """Have this thread ask again after one second, unless it needs an answer to find the host."""
    libc = ctypes.CDLL(None)
    try:
        ipaddress.ip_address(host)
        own_state, initialize = libc["__res_state"], libc["__res_init"]
    except (ValueError, AttributeError):  # a name, or not glibc
        resolver = _ResolverState()  # which nothing reads
    else:
        own_state.restype = ctypes.POINTER(_ResolverState)
        initialize()
        resolver = own_state().contents
    usual = resolver.seconds, resolver.tries
    resolver.seconds, resolver.tries = 1, 3
    try:
        yield
    finally:
        resolver.seconds, resolver.tries = usual
