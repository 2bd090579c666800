"""Lists the keys as torch.distributed.checkpoint does, in torch's classes alone."""

from __future__ import annotations

import pickle
from collections.abc import Iterator

import torch

from nbdist.rank.c10d import torch_private
from nbdist.saves.files import SaveFiles
from nbdist.saves.keys import BUILTIN, KeyEntry, KeyTable


def pickled(files: SaveFiles, table: KeyTable) -> bytes:
    from torch.distributed.checkpoint import metadata as dcp  # it imports much of torch

    listed: dict[str, dcp.TensorStorageMetadata | dcp.BytesStorageMetadata] = {}
    places = {}
    for key, entry in _entries(table):
        if entry.is_tensor:
            boxes = ((torch.Size(each.offset), torch.Size(each.sizes)) for each in entry.chunks)
            listed[key] = dcp.TensorStorageMetadata(
                dcp.TensorProperties(getattr(torch, entry.dtype)),
                torch.Size(entry.shape),
                [dcp.ChunkStorageMetadata(*each) for each in boxes],
            )
        else:
            listed[key] = dcp.BytesStorageMetadata()
        for i, chunk in enumerate(entry.chunks):
            record = table.records[chunk.digest]
            file = files.tensors(record.rank).removeprefix("tensors/")
            at = (chunk.offset, i) if entry.is_tensor else (None, None)
            place = torch_private.checkpoint_place(file, record.offset, record.length)
            places[dcp.MetadataIndex(key, *at)] = place
    paths = {key: (key,) for key in listed}
    described = dcp.Metadata(listed, paths, places, dcp.StorageMeta(save_id=files.id))
    described.version = "1.0.0"
    return pickle.dumps(described, protocol=4)


def _entries(table: KeyTable) -> Iterator[tuple[str, KeyEntry]]:
    """Only whole tensors, since torch would leave the rest of one as it is without a word."""
    own = {
        f"{key}@rank{rank}": _cropped(entry)
        for key, by_rank in table.own.items()
        for rank, entry in by_rank.items()
    }
    for key, entry in (*table.common.items(), *own.items()):
        if entry.is_complete and (entry.is_tensor or entry.dtype == BUILTIN):
            yield key, entry


def _cropped(entry: KeyEntry) -> KeyEntry:
    """A rank's own shard, as a tensor by itself."""
    if entry.is_complete or not entry.chunks:
        return entry
    dims = range(len(entry.shape))
    low = [min(each.offset[d] for each in entry.chunks) for d in dims]
    shape = tuple(max(e.offset[d] + e.sizes[d] for e in entry.chunks) - low[d] for d in dims)
    moved = (e._replace(offset=tuple(e.offset[d] - low[d] for d in dims)) for e in entry.chunks)
    return entry._replace(shape=shape, chunks=tuple(moved))
