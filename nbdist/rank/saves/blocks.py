"""Puts an image's storages together from records: those of the keys, and others for the rest."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from nbdist.rank.saves import tiles
from nbdist.rank.saves.records import RecordPool, RecordReader
from nbdist.rank.saves.tiles import Tile
from nbdist.saves.keys import Sizes
from nbdist.transfer import storages

Patch = tuple[str, int, Sizes, Sizes, str]  # dtype, offset, sizes and strides in a block; digest


class Patchwork:
    def __init__(self, pool: RecordPool) -> None:
        self._pool = pool
        self._keyed: dict[object, list[torch.Tensor]] = defaultdict(list)

    def add_keyed(self, chunk: torch.Tensor) -> str:
        if tiles.is_one_stretch(chunk):
            self._keyed[_identity(chunk.untyped_storage())].append(chunk)
        return self._pool.add(chunk)

    def cover(self, storage: torch.UntypedStorage) -> list[Patch]:
        everything, size = storages.as_tensor(storage), storage.nbytes()
        parts, covered = [], 0
        for each in sorted(self._keyed[_identity(storage)], key=lambda e: (_start(e), -e.nbytes)):
            if covered < (end := _start(each) + each.nbytes) <= size:
                parts += [*_chunks(everything[covered : _start(each)]), each]
                covered = end
        return [self._patch(each) for each in (*parts, *_chunks(everything[covered:]))]

    def _patch(self, view: torch.Tensor) -> Patch:
        place = int(view.storage_offset()), tuple(view.shape), view.stride()
        return tiles.dtype_name(view.dtype), *place, self._pool.add(view)


def want(reader: RecordReader, storage: torch.UntypedStorage, patches: Iterable[Patch]) -> None:
    for dtype, offset, sizes, strides, digest in patches:
        reader.want(digest, _view(storage, getattr(torch, dtype), offset, sizes, strides))


def _chunks(gap: torch.Tensor) -> list[torch.Tensor]:
    return [each.values for each in tiles.split(Tile((0,), gap))] if len(gap) else []


def _identity(storage: torch.UntypedStorage) -> object:
    return storage.device, storage.data_ptr()


def _start(view: torch.Tensor) -> int:
    return int(view.storage_offset()) * view.element_size()


def _view(storage: Any, dtype: torch.dtype, at: int, sizes: Sizes, strides: Sizes) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, at, sizes, strides)
