"""One value with its storages, for another rank or for this rank's successor."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from typing import Any

import torch

from nbdist.rank.c10d import torch_private
from nbdist.rank.image.pickler import LivePickler
from nbdist.rank.image.rebuild import read_value
from nbdist.transfer import storages


def pack(value: Any, kind: type[LivePickler] = LivePickler) -> tuple[bytes, list[torch.Tensor]]:
    """A pickle, and the bytes of each storage that it refers to, which are not copied."""
    (pickler := kind(file := io.BytesIO())).add(value)
    table = pickler.table
    spans, blocks = [table.spans[n] for n in pickler.spans], map(storages.block_of, table.storages)
    outline = pickle.dumps((file.getvalue(), spans, list(blocks), torch_private.hook_ids()))
    return outline, list(map(storages.as_tensor, table.storages))


def unpack(outline: bytes, fill: Callable[[torch.Tensor], object]) -> Any:
    """`fill` is called for the bytes of each storage in turn."""
    stream, spans, blocks, hook_ids = pickle.loads(outline)
    torch_private.use_hook_ids(hook_ids)
    made = list(map(storages.new_storage, blocks))
    for storage in made:
        fill(storages.as_tensor(storage))

    def tensor(number: int) -> Any:
        return storages.view_of(made[spans[number].block], spans[number])

    return read_value(storages.SpanUnpickler(stream, tensor))
