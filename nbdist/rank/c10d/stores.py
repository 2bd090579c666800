"""Lets an interrupt end a cell's wait on any store. torch waits in C++, where no signal reaches.

A wait for keys or for a server becomes a loop in Python, which leaves the store as it was. What
has no such form runs on a thread that can be left behind, or has its connection shut.
"""

from __future__ import annotations

import errno
import ipaddress
import os
import socket
import stat
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import lru_cache, partial
from typing import Any, TypeVar

import torch.distributed as dist

from nbdist.errors import CommAborted
from nbdist.rank import descriptors, environment, execute, signals
from nbdist.rank.c10d import counters, hooks, silence
from nbdist.rank.native import cuda_threads, gloo

T = TypeVar("T")
Address = tuple[str, int]

_LOCAL = (dist.FileStore, dist.HashStore)
_OTHER_CALLS = ("set", "add", "check", "compare_set", "delete_key", "num_keys")
_TIMEOUT = timedelta(seconds=300)  # torch's default
_LONGEST_PAUSE_S = 0.01
_STUCK_S = 0.3
_UNWIND_S = 0.5

_calls: dict[int, tuple[str, int]] = {}  # by thread
_asking: tuple[Address, float] | None = None  # whom the main thread waits for in C++, since when
_ended_at = 0.0


def install() -> None:
    arounds: dict[str, Callable[..., Any]] = {
        **dict.fromkeys(_OTHER_CALLS, _ask),
        **dict.fromkeys(("multi_get", "wait"), _once_set),
        "get": _get,
        "barrier": _barrier,
        "queue_pop": _pop,
    }
    # Not on their base: a Python store's call of `super()` would come back to itself.
    for kind in (dist.TCPStore, dist.PrefixStore, *_LOCAL):
        for name, around in arounds.items():
            if hasattr(kind, name):
                hooks.wrap(kind, name, partial(_in_cells, f"store.{name}", around))
    hooks.wrap(dist.TCPStore, "__init__", partial(_in_cells, "TCPStore", _connect))
    hooks.wrap(dist.FileStore, "__init__", partial(_in_cells, "FileStore", _open))
    if dist.is_gloo_available():
        hooks.wrap(dist.ProcessGroupGloo, "__init__", partial(_in_cells, "", _make_gloo))


def waits_in(thread: int) -> tuple[str, int] | None:
    """The store's call that a thread is in, and the `time.monotonic_ns` of its start."""
    return _calls.get(thread)


def end_waits() -> None:
    """Of the other threads, which get no interrupt."""
    global _ended_at
    _ended_at = time.monotonic()


def stuck_on() -> Address | None:
    """The server that has left the main thread without an answer."""
    asking = _asking
    return asking[0] if asking and time.monotonic() - asking[1] > _STUCK_S else None


def address_of(store: dist.Store) -> Address | None:
    inner = counters.innermost(store)
    return (inner.host, inner.port) if isinstance(inner, dist.TCPStore) else None


def is_local(store: dist.Store) -> bool:
    """Whether it is one of torch's that has no connection to shut."""
    return type(counters.innermost(store)) in _LOCAL


def meet_in_file(store: dist.Store, size: int, timeout: timedelta | None) -> None:
    """Before a default group: a thread left waiting in there would take the next attempt's peers.

    Members from outside the cluster don't come to this, so any other key ends it too.
    """
    key = "nbdist/met"

    def is_over() -> bool:
        return int(store.get(key)) >= size or store.num_keys() > 2  # one counts the file's users

    if isinstance(counters.innermost(store), dist.FileStore):
        store.add(key, 1)
        if not _poll(is_over, timeout or _TIMEOUT):
            raise dist.DistStoreError(f"Not all of {size} ranks came within {timeout}.")


def hang_up(server: Address) -> None:
    """Shut this rank's connections to one server."""
    silence.mute()
    for descriptor in [n for n, to in descriptors.open_now().items() if to.startswith("socket:")]:
        with _connection_to(server, descriptor) as connection, suppress(OSError):
            if connection:
                connection.shutdown(socket.SHUT_RDWR)


def leads_to(server: Address, descriptor: int) -> bool:
    with _connection_to(server, descriptor) as connection:
        return connection is not None


@contextmanager
def _connection_to(server: Address, descriptor: int) -> Iterator[socket.socket | None]:
    connection = found = None
    with suppress(OSError, OverflowError):
        if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
            connection = gloo.borrow(os.dup(descriptor))
            if connection.family in (socket.AF_INET, socket.AF_INET6):
                host, port = connection.getpeername()[:2]
                if port == server[1] and _plain(host) in _hosts(server[0]):
                    found = connection
    try:
        yield found
    finally:
        if connection:
            connection.close()


@lru_cache
def _hosts(name: str) -> set[str]:
    found = {_plain(str(each[4][0])) for each in socket.getaddrinfo(name or None, 0)}
    return found | {"127.0.0.1", "::1"} if found & {"0.0.0.0", "::"} else found


def _plain(host: str) -> str:
    address = ipaddress.ip_address(host.partition("%")[0])
    return str(getattr(address, "ipv4_mapped", None) or address)


def _in_cells(name: str, around: Callable[..., T], original: Any, /, *args: Any, **kw: Any) -> Any:
    """The head sees to nbdist's own waits."""
    thread = threading.get_ident()
    is_outermost = bool(name) and thread not in _calls
    try:
        if is_outermost:
            _calls[thread] = name, time.monotonic_ns()
        if execute.in_cell and threading.current_thread().name != cuda_threads.HELPER:
            return around(original, *args, **kw)
        return original(*args, **kw)
    finally:
        if is_outermost:
            _calls.pop(thread, None)


def _poll(is_done: Callable[[], object], timeout: timedelta) -> bool:
    began = time.monotonic()
    while not is_done():
        waited = time.monotonic() - began
        if _ended_at > began:
            raise CommAborted
        if timeout and waited > timeout.total_seconds():
            return False
        time.sleep(min(0.0002 + waited / 10, _LONGEST_PAUSE_S))
    return True


@contextmanager
def _asking_in(store: dist.Store) -> Iterator[None]:
    global _asking
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    address = address_of(store)
    try:
        _asking = address and (address, time.monotonic())
        yield
    finally:
        _asking = None


def _on_another_thread(function: Callable[[], T]) -> T:
    began = time.monotonic()
    return cuda_threads.run_unless(lambda: _ended_at > began, function)


def _ask(original: Any, store: dist.Store, /, *args: Any, **kwargs: Any) -> Any:
    with _asking_in(store):
        return original(store, *args, **kwargs)


def _barrier(original: Any, store: dist.Store, /, *args: Any, **kwargs: Any) -> Any:
    if is_local(store):
        return _on_another_thread(partial(original, store, *args, **kwargs))
    return _ask(original, store, *args, **kwargs)


def _get(original: Any, store: Any, /, *args: Any, **kwargs: Any) -> Any:
    _await_keys(store, args[:1])
    return _ask(original, store, *args, **kwargs)


def _once_set(original: Any, store: Any, /, *args: Any, **kwargs: Any) -> Any:
    _await_keys(store, *args[:2])
    return _ask(original, store, *args, **kwargs)


def _await_keys(store: Any, keys: Any = (), timeout: Any = None) -> None:
    if keys and (address_of(store) or is_local(store)):
        timeout = store.timeout if timeout is None else timeout
        try:
            if isinstance(timeout, timedelta) and not _poll(partial(store.check, keys), timeout):
                raise _timed_out(timeout, keys)
        except TypeError:
            pass  # torch's own call says what is wrong
        except KeyboardInterrupt:
            # A heal gives the groups new keys, without those of an exchange that is half done.
            counters.disconnected |= address_of(store) == environment.store_address()
            raise


def _pop(original: Any, store: Any, /, key: str, block: bool = True) -> Any:
    popped = []

    def pop() -> bool:
        with suppress(dist.QueueEmptyError):
            popped.append(_ask(original, store, key, False))
        return bool(popped)

    if not block:
        return _ask(original, store, key, block)
    if not _poll(pop, store.timeout):
        raise _timed_out(store.timeout, [key])
    return popped[0]


def _timed_out(timeout: timedelta, keys: Any) -> Exception:
    milliseconds = timeout // timedelta(milliseconds=1)
    return dist.DistStoreError(
        f"wait timeout after {milliseconds}ms, keys: {', '.join(map(str, keys))}"
    )


def _connect(original: Any, store: Any, /, *args: Any, **kwargs: Any) -> Any:
    names = ("host_name", "port", "world_size", "is_master", "timeout", "wait_for_workers")
    asked = {**dict(zip(names, args, strict=False)), **kwargs}
    host, port, timeout = asked.get("host_name"), asked.get("port"), asked.get("timeout", _TIMEOUT)
    if not (isinstance(host, str) and isinstance(port, int) and isinstance(timeout, timedelta)):
        return _on_another_thread(partial(original, store, *args, **kwargs))
    if not asked.get("is_master"):
        # A thread that was left dialling would be counted as a worker by the next server.
        if not _poll(partial(_is_listening, (host, port)), timeout):
            raise dist.DistNetworkError(
                f"The client socket has timed out after {timeout // timedelta(milliseconds=1)}ms "
                f"while trying to connect to ({host}, {port})."
            )
        return _on_another_thread(partial(original, store, *args, **kwargs))

    ended = threading.Event()

    def serve() -> None:
        try:
            original(store, *args, **kwargs)
        finally:
            ended.set()

    try:
        _on_another_thread(serve)
    finally:
        if not ended.is_set() and (host, port) != environment.store_address():
            hang_up((host, port))  # it counts its workers as its own client. This frees the port.
            ended.wait(_UNWIND_S)
    return None


def _is_listening(address: Address) -> bool:
    try:
        with socket.create_connection(address, timeout=3) as connection:
            return bool(connection.getsockname() != connection.getpeername())  # not with itself
    except OSError as error:
        if signals.is_from_handler(error):  # an alarm's TimeoutError
            raise
        return error.errno in (errno.EMFILE, errno.ENFILE)  # torch will say so


def _open(original: Any, store: Any, /, *args: Any, **kwargs: Any) -> None:
    """torch waits for a missing folder, and holds the GIL."""
    file = args[0] if args else kwargs.get("file_name")
    folder = os.path.dirname(os.path.abspath(file)) if isinstance(file, str) else os.sep
    if not _poll(partial(os.path.exists, folder), _TIMEOUT):
        raise dist.DistStoreError(f"The folder of the store's file does not exist: {folder}")
    original(store, *args, **kwargs)


def _make_gloo(original: Any, backend: Any, /, *args: Any, **kwargs: Any) -> Any:
    store = args[0] if args else kwargs.get("store")
    make = partial(original, backend, *args, **kwargs)
    if not isinstance(store, dist.Store):
        return make()
    if is_local(store):
        return _on_another_thread(make)
    with _asking_in(store):
        return make()
