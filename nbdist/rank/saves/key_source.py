"""Finds a holder's saved values among the keys, and the parts of them that this rank needs."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from nbdist.rank.saves.records import RecordReader
from nbdist.rank.saves.tiles import Tile, Tiled, Unkeyable
from nbdist.saves.keys import NEVER_SHARED, Chunk, KeyEntry, KeyTable, Sizes


class Misfit(Exception):
    """Its text says how what exists differs from what was saved."""


class KeySource:
    """One holder's keys, and what is to be done with them."""

    def __init__(self, table: KeyTable, keys: set[str], rank: int | None, reader: RecordReader):
        self.keys, self.unused = keys, set(keys)
        self.notes: dict[str, None] = {}
        self.reads: list[Callable[[], object]] = []
        self.changes: list[Callable[[], object]] = []
        self.last: Callable[[], str] | None = None  # after all holders' changes; it gives a note
        self._table, self._rank, self._reader = table, rank, reader

    def entry(self, key: str) -> KeyEntry:
        if key not in self.keys:
            raise Misfit(f"the save has no {key}")
        self.unused.discard(key)
        own = self._table.own.get(key, {})
        if any(each.rule == NEVER_SHARED for each in own.values()):
            raise Unkeyable(f"{key} was a partial sum, or no rectangular shard")
        if self._rank is not None and self._rank in own:
            return own[self._rank]
        if key not in self._table.common:
            raise Unkeyable(f"the ranks had different values of {key}, and not as shards")
        if own:
            self.notes[f"its buffers differed between the ranks, and are rank {min(own)}'s"] = None
        return self._table.common[key]

    def has(self, key: str) -> bool:
        """A key that only other ranks had is not this one's, if each stands for its own."""
        own = self._table.own.get(key, {})
        is_others = self._rank is not None and self._rank not in own
        return key in self.keys and not (own and is_others and key not in self._table.common)

    def value(self, key: str) -> Any:
        return self._value(self.entry(key))

    def every_value(self, key: str) -> list[Any]:
        """Those of all ranks."""
        self.unused.discard(key)
        entries = self._table.own[key].values() if key in self._table.own else [self.entry(key)]
        return list(map(self._value, set(entries)))

    def _value(self, entry: KeyEntry) -> Any:
        try:
            return self._reader.value(entry.chunks[0].digest)
        except (ImportError, AttributeError) as error:
            raise Unkeyable(f"a part of its state cannot be unpickled here ({error})") from None

    def fill(self, key: str, tiled: Tiled, is_new: bool = False) -> None:
        """Nothing holds a new tensor yet, so that is filled at once."""
        entry = self.entry(key)
        if not entry.is_tensor or entry.shape != tiled.shape:
            raise Misfit(f"{key} has the shape {[*tiled.shape]} here and {[*entry.shape]} there")
        if tiled.rule == NEVER_SHARED:
            raise Unkeyable(f"{key} is a partial sum here, or no rectangular shard")
        if (dtype := getattr(torch, entry.dtype)) != tiled.dtype:
            self.notes[f"it was converted from {dtype} to {tiled.dtype}"] = None
        for offset, values in tiled.tiles:
            into = values
            if not (is_new and dtype == tiled.dtype):
                into = torch.empty(values.shape, dtype=dtype, device="cpu")
                self.changes.append(partial(values.copy_, into))
            if sum(self._want(each, Tile(offset, into)) for each in entry.chunks) < into.numel():
                raise Unkeyable(f"the ranks had different values of {key}, in other shards")

    def _want(self, chunk: Chunk, tile: Tile) -> int:
        """Gives the number of values that they have in common."""
        along = zip(chunk.offset, chunk.sizes, tile.offset, tile.values.shape, strict=True)
        common = [(max(a, b), min(a + m, b + n)) for a, m, b, n in along]
        if any(start >= end for start, end in common):
            return 0

        def within(offset: Sizes) -> tuple[slice, ...]:
            return tuple(slice(a - at, b - at) for (a, b), at in zip(common, offset, strict=True))

        into, part = tile.values[within(tile.offset)], within(chunk.offset)
        self.reads.append(partial(self._reader.want, chunk.digest, into, chunk.sizes, part))
        return math.prod(end - start for start, end in common)
