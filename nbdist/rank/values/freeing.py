"""Holds up the freeing of a storage while a peek reads it."""

import contextlib
import os
import threading
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch

from nbdist.rank.c10d import hooks, torch_private
from nbdist.rank.values.alone import Refused

_LAUNCH_S = 1.0  # by then a kernel has the address, and the stream keeps the order

_reading: dict[int, list[torch.UntypedStorage]] = {}  # by thread
_turn = threading.Condition()


@contextlib.contextmanager
def holding(tensors: list[torch.Tensor]) -> Iterator[None]:
    """FSDP frees a storage while tensors still point into it. To read that would end the rank."""
    try:
        with _turn:
            storages = _reading[threading.get_ident()] = [e.untyped_storage() for e in tensors]
        if any(t.numel() and not s.nbytes() for t, s in zip(tensors, storages, strict=True)):
            raise Refused(
                "The expression reads a tensor whose memory has been freed, as FSDP does between "
                "passes.\nPeek at the whole model, which shows its shards."
            )
        yield
    finally:
        with _turn:
            _reading.pop(threading.get_ident(), None)
            _turn.notify_all()


@cache
def install() -> None:
    def resize(original: Any, storage: torch.UntypedStorage, size: int) -> Any:
        def is_unread() -> bool:
            return not any(each is storage for held in _reading.values() for each in held)

        with _turn:
            _turn.wait_for(is_unread, None if storage.device.type == "cpu" else _LAUNCH_S)
            return original(storage, size)

    os.register_at_fork(after_in_child=_forget_readers)
    torch_private.hide_from_compiler(resize.__code__)
    hooks.wrap(torch.UntypedStorage, "resize_", resize)


def _forget_readers() -> None:
    global _turn
    _turn = threading.Condition()
    _reading.clear()
