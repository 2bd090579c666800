"""Does each thing that nbdist does to torch's C++ memory, and checks that it had its effect.

One process plays both ranks of real gloo groups. It is left with stuck threads, so it must be a
child that ends afterwards.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from nbdist.rank.native import gloo, memory, symbols

T = TypeVar("T")

_PATIENCE_S = 10.0
_MESSAGE = "failed by the self-test"

_kept: list[object] = []  # a destructor would wait for the stuck threads


class _BlockingCall:
    """A call that may block, on a thread of its own."""

    def __init__(self, function: Callable[[], object]) -> None:
        self.outcome: Future[Any] = Future()
        self._thread = threading.Thread(target=self._run, args=(function,), daemon=True)
        self._thread.start()
        _kept.append(function)

    def _run(self, function: Callable[[], object]) -> None:
        try:
            self.outcome.set_result(function())
        except Exception as error:
            self.outcome.set_exception(error)

    def awaited(self) -> memory.Object:
        tid = memory.tid_of(self._thread)
        return _until(lambda: symbols.awaited_by(tid), "nothing awaited was found")

    def must_have_failed(self) -> None:
        _until(self.outcome.done, "the wait did not end")
        _require(_MESSAGE in str(self.outcome.exception()), "the wait did not raise our error")


def _find_connections() -> None:
    _pair()
    found = list(symbols.gloo_connections())
    _require(len(found) == 2, f"{len(found)} were found, not 2")


def _fail_transfer() -> None:
    group, _ = _pair()
    call = _BlockingCall(group.recv_anysource([torch.ones(1)], 0).wait)
    awaited = call.awaited()
    _require(symbols.is_transfer(awaited), f"it waits for {awaited.type_name}")
    symbols.fail_wait(awaited, _MESSAGE)
    call.must_have_failed()


def _fail_wait() -> None:
    group, _ = _pair()
    call = _BlockingCall(group.allreduce([torch.ones(1)]).wait)
    symbols.fail_wait(call.awaited(), _MESSAGE)
    call.must_have_failed()


def _fail_collective() -> None:
    group, _ = _pair()
    _kept.append(work := group.allreduce([torch.ones(1)]))
    call = _BlockingCall(work.get_future().wait)
    _require(symbols.is_future(call.awaited()), "no future was found")
    [running] = _until(lambda: _running(group), "no running collective was found")
    symbols.fail_collective(running, _MESSAGE)
    call.must_have_failed()
    symbols.fail_collective(running, _MESSAGE)  # aborts, unless it is seen to be finished


def _add_worker() -> None:
    group, peer = _pair()
    held = threading.Semaphore(0)

    def hold(_: object) -> None:
        held.release()
        threading.Event().wait()

    for _ in range(2):  # as many as a backend has
        _kept.append(group.allreduce([torch.ones(1)]).get_future().then(hold))
        peer.allreduce([torch.ones(1)]).wait()
        _require(held.acquire(timeout=_PATIENCE_S), "a callback did not run")
    total = torch.ones(1)
    _kept.extend([work := group.allreduce([total]), peer.allreduce([torch.ones(1)])])
    symbols.add_worker(symbols.gloo_address(group))
    _until(work.is_completed, "the queued collective did not run")
    _require(total.item() == 2, "the sum is wrong")


def _empty_group() -> None:
    def loops() -> set[int]:
        return set(memory.threads_named(symbols.GLOO_LOOP))

    others = loops()
    with gloo.adopting_threads():
        old = _join(dist.HashStore(), 0, 1)[0]
    retired = loops() - others
    with gloo.adopting_threads():
        new, backend = _join(dist.HashStore(), 0, 1)
    new.get_group_store().set("whose", "new")
    address = symbols.gloo_address(new)
    symbols.empty_group(old, store_from=new)
    symbols.register_gloo(old, backend)
    del new
    _require(symbols.gloo_address(old) == address, "it kept its backend")
    _require(old.get_group_store().check(["whose"]), "it kept its store")
    _until(lambda: retired and not retired & loops(), "its old backend lives on")
    old.allreduce([torch.ones(1)]).wait()


def _survive_overflow() -> None:
    group, peer = _pair()
    gloo.survive_size_mismatch(lambda: None)
    call = _BlockingCall(group.recv([torch.ones(1)], 1, 0).wait)
    _kept.append(peer.send([torch.ones(9)], 0, 0))
    _until(lambda: gloo.stopped_by or call.outcome.done(), "nothing happened")
    if gloo.stopped_by:  # otherwise this gloo raises the error itself
        _require(gloo.overflowed(), f"gloo stopped with {gloo.stopped_by}")
        symbols.fail_wait(call.awaited(), _MESSAGE)
        call.must_have_failed()
        # This needs the connection's lock, which the stopped thread held.
        sending = _BlockingCall(lambda: group.send([torch.ones(1)], 1, 1))
        _until(sending.outcome.done, "the connection is still locked")
        _kept.append(sending)


def _pair() -> tuple[Any, Any]:
    """Both ranks of a new group."""
    store = dist.HashStore()
    with gloo.adopting_threads():
        peer = _BlockingCall(lambda: _join(store, 1, 2)[0])
        pair = _join(store, 0, 2)[0], peer.outcome.result()
    _kept.append(pair)
    _until(lambda: not any(map(_running, pair)), "a finished collective is still listed")
    return pair


def _join(store: dist.Store, rank: int, size: int) -> tuple[Any, Any]:
    """A new group, and its backend."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    backend = dist.ProcessGroupGloo(store, rank, size, timedelta(hours=1))
    group = dist.ProcessGroup(store, rank, size)
    symbols.register_gloo(group, backend)
    group.allreduce([torch.ones(1)]).wait()  # gloo may connect lazily
    return group, backend


def _running(group: Any) -> list[memory.Object]:
    return list(symbols.running_collectives(symbols.gloo_address(group)))


def _until(look: Callable[[], T | None], otherwise: str) -> T:
    deadline = time.monotonic() + _PATIENCE_S
    while not (found := look()):
        _require(time.monotonic() < deadline, otherwise)
        time.sleep(0.002)
    return found


def _require(condition: object, otherwise: str) -> None:
    if not condition:  # not an assert, which python -O would drop
        raise RuntimeError(otherwise)


STEPS = {
    "finding gloo's connections": _find_connections,
    "failing the wait for a transfer": _fail_transfer,
    "failing the wait for a collective": _fail_wait,
    "failing a running collective": _fail_collective,
    "adding a worker": _add_worker,
    "emptying a process group": _empty_group,
    "surviving a message that is too long": _survive_overflow,
}
