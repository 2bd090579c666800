"""Fills the tensors that no model or optimizer has, such as a trainer's batch or its best weights.

Those that share memory here may not have when they were saved. So each storage is written for one
owner only, and any other tensor in it that does not then have its saved values is replaced.
"""

from __future__ import annotations

import sys
from collections.abc import Collection, Mapping
from functools import cached_property, partial
from typing import Any

import torch

from nbdist.rank.saves import binding, contents, holders, tiles
from nbdist.rank.saves.holders import Holdership
from nbdist.rank.saves.key_source import KeySource
from nbdist.rank.saves.tiles import Tile, Tiled
from nbdist.rank.summaries import checksums
from nbdist.saves.keys import KeyEntry
from nbdist.system import pages


class LooseTensors:
    def __init__(
        self, found: Holdership, loaded: Collection[str], buried: Mapping[object, str]
    ) -> None:
        self._found, self._loaded, self._buried = found, loaded, buried
        self._written: dict[object, KeyEntry] = {}  # by view
        self._made: dict[object, torch.Tensor] = {}  # so that two names for one stay that

    @cached_property
    def _owners(self) -> dict[object, str]:
        """By storage: a model, an optimizer, what is not being loaded, or the first to ask."""
        others = {
            contents.identity(each): place
            for place, each in self._found.contents.items()
            if contents.is_tensor(each) and holders.variable_of(place) not in self._loaded
        }
        return {**self._buried, **others, **self._found.storages}

    @cached_property
    def _arrays(self) -> list[tuple[int, int]]:
        """The address and the size of each of NumPy's."""
        arrays = getattr(sys.modules.get("numpy"), "ndarray", ())
        found = (each for each in self._found.contents.values() if issubclass(type(each), arrays))
        return [(each.ctypes.data, each.nbytes) for each in found]

    @cached_property
    def _mapped(self) -> list[range]:
        return pages.not_to_be_written()

    def _is_writable(self, tensor: torch.Tensor) -> bool:
        """Not a part of a larger tensor or array, nor a mapped file."""
        local = checksums.local(tensor)
        size, at = local.untyped_storage().nbytes(), local.data_ptr()
        if local.nbytes != size or not tiles.is_one_stretch(local) or local.is_inference():
            return False
        return local.untyped_storage().resizable() or not (  # only lent memory is not
            any(start <= at < start + more for start, more in self._arrays if more > size)
            or any(at in each for each in self._mapped)
        )

    def write(self, source: KeySource, key: str, tiled: Tiled) -> None:
        """In place, as for a weight."""
        source.fill(key, tiled)
        self._written |= dict.fromkeys(map(_view, tiled.tiles), source.entry(key))

    def fill(self, source: KeySource, key: str, place: str, tensor: torch.Tensor) -> None:
        tiled, entry = tiles.of_tensor(tensor), source.entry(key)
        storage = contents.identity(tensor)
        alike = [self._written.get(_view(each)) for each in tiled.tiles]
        must_part = storage in self._found.storages and not entry.is_linked
        if alike and not must_part and all(each and each.chunks == entry.chunks for each in alike):
            return  # as with a state_dict(), which then needs no room of its own
        saved = getattr(torch, entry.dtype) if entry.is_tensor else tiled.dtype
        dtype = tiled.dtype if torch.can_cast(saved, tiled.dtype) else saved
        if dtype == tiled.dtype and storage not in self._owners and self._is_writable(tensor):
            self.write(source, key, tiled)
            self._owners[storage] = place
            return
        staged = [
            Tile(at, torch.empty(e.shape, dtype=dtype, device="cpu")) for at, e in tiled.tiles
        ]
        source.fill(key, tiled._replace(dtype=dtype, tiles=staged), is_new=True)
        if staged:
            source.last = partial(self._replace, place, tensor, staged[0].values, entry, must_part)

    def _replace(
        self, place: str, tensor: Any, saved: torch.Tensor, entry: KeyEntry, must: bool
    ) -> str:
        """Gives a note, unless the tensor has the saved values and can stay."""
        may_stay = not must and tensor.dtype == saved.dtype
        if may_stay and _bytes(checksums.local(tensor)).equal(_bytes(saved)):
            return ""
        if (same := (id(tensor), entry.chunks)) not in self._made:
            self._made[same] = torch.empty_like(tensor, dtype=saved.dtype)
            checksums.local(self._made[same]).copy_(saved)
        binding.bind(place, self._made[same])
        owner = self._owners.get(contents.identity(tensor))
        return f"it no longer shares memory with {owner}" if owner else "it is a new tensor"


def _view(tile: Tile) -> object:
    offset, values = tile
    return offset, values.device, values.data_ptr(), values.dtype, values.shape, values.stride()


def _bytes(values: torch.Tensor) -> torch.Tensor:
    dense = values.to("cpu", copy=True, memory_format=torch.contiguous_format)
    return dense.view(-1).view(torch.uint8)
