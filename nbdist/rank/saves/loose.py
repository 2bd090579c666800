"""Fills the tensors that no model or optimizer has, such as a trainer's batch or its best weights.

Those that share memory here may not have when they were saved. So each storage is written for one
owner only, and any other tensor in it that does not then have its saved values is replaced.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from functools import cached_property, partial
from typing import Any

import torch

from nbdist.rank.recovery import checksums, variables
from nbdist.rank.saves import contents, holders, tiles
from nbdist.rank.saves.holders import Holdership
from nbdist.rank.saves.key_source import KeySource
from nbdist.rank.saves.tiles import Tile, Tiled
from nbdist.saves.keys import KeyEntry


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
        held = [(name, each) for name, e in self._found.all.items() for each in _tensors_of(e)]
        held += [
            (place, each)
            for place, each in self._found.contents.items()
            if holders.variable_of(place) not in self._loaded
        ]
        tensors = (each for each in reversed(held) if issubclass(type(each[1]), torch.Tensor))
        return {**self._buried} | {contents.identity(tensor): name for name, tensor in tensors}

    def write(self, source: KeySource, key: str, tiled: Tiled) -> None:
        """In place, as for a weight."""
        source.fill(key, tiled)
        self._written |= dict.fromkeys(map(_view, tiled.tiles), source.entry(key))

    def fill(self, source: KeySource, key: str, place: str, tensor: torch.Tensor) -> None:
        tiled, entry, storage = (
            tiles.of_tensor(tensor),
            source.entry(key),
            contents.identity(tensor),
        )
        alike = [self._written.get(_view(each)) for each in tiled.tiles]
        if alike and all(each and each.chunks == entry.chunks for each in alike):
            return  # as with a state_dict(), which then needs no room of its own
        saved = getattr(torch, entry.dtype) if entry.is_tensor else tiled.dtype
        dtype = tiled.dtype if torch.can_cast(saved, tiled.dtype) else saved
        if dtype == tiled.dtype and storage not in self._owners and _is_writable(tensor):
            self.write(source, key, tiled)
            self._owners[storage] = place
            return
        staged = [
            Tile(at, torch.empty(e.shape, dtype=dtype, device="cpu")) for at, e in tiled.tiles
        ]
        source.fill(key, tiled._replace(dtype=dtype, tiles=staged), is_new=True)
        if staged:
            source.last = partial(self._replace, place, tensor, staged[0].values, entry)

    def _replace(self, place: str, tensor: Any, saved: torch.Tensor, entry: KeyEntry) -> str:
        """Gives a note, if that has cut a link."""
        if tensor.dtype == saved.dtype and _bytes(checksums.local(tensor)).equal(_bytes(saved)):
            return ""
        if (same := (id(tensor), entry.chunks)) not in self._made:
            self._made[same] = torch.empty_like(tensor, dtype=saved.dtype)
            checksums.local(self._made[same]).copy_(saved)
        contents.bind(place, self._made[same])
        owner = self._owners.get(contents.identity(tensor))
        return f"it no longer shares memory with {owner}" if owner else ""


def _tensors_of(holder: Any) -> Iterator[Any]:
    if (kind := holders.kind_of(holder)) == "model":
        yield from (*holder.parameters(), *holder.buffers())
    elif kind == "optimizer":
        yield from variables.parameters_of(holder)
        for table in (*holder.param_groups, *variables.inner(holder).state.values()):
            yield from table.values() if isinstance(table, dict) else ()
    elif kind == "tensor" and holder.requires_grad:
        yield holder


def _view(tile: Tile) -> object:
    values = tile.values
    return (
        tile.offset,
        values.device,
        values.data_ptr(),
        values.dtype,
        values.shape,
        values.stride(),
    )


def _is_writable(tensor: torch.Tensor) -> bool:
    """Not a part of something larger, nor memory that NumPy or a mapped file has lent."""
    local = checksums.local(tensor)
    storage = local.untyped_storage()
    is_whole = local.nbytes == storage.nbytes() and tiles.is_one_stretch(local)
    return is_whole and storage.resizable() and not local.is_inference()


def _bytes(values: torch.Tensor) -> torch.Tensor:
    dense = values.to("cpu", copy=True, memory_format=torch.contiguous_format)
    return dense.view(-1).view(torch.uint8)
