"""The rank's side of push and pull."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nbdist import parcel
from nbdist.errors import TransferError
from nbdist.options.values import suggest
from nbdist.rank import shell

_large: dict[str, list[Any]] = {}  # by transfer: the parts that travel in chunks


def make_room(transfer: str, sizes: Sequence[int]) -> None:
    _large[transfer] = [bytearray(size) for size in sizes]


def receive(transfer: str, chunk: Sequence[parcel.Piece], data: bytes) -> None:
    parcel.write_chunk(_large[transfer], chunk, data)


def assign(transfer: str, manifest: parcel.Manifest) -> None:
    """Set all the variables, or none."""
    shell.current().user_ns.update(parcel.unpack(manifest, _large.pop(transfer, [])))


def offer(transfer: str, names: Sequence[str]) -> parcel.Manifest:
    namespace = shell.current().user_ns
    for name in names:
        if name not in namespace:
            fix = suggest(name, namespace) or "Set it there first, or choose a rank with --rank."
            raise TransferError(f"There is no variable {name}.\n{fix}")
    manifest, large = parcel.pack({name: namespace[name] for name in names})
    if large:
        _large[transfer] = large
    return manifest


def fetch(transfer: str, chunk: Sequence[parcel.Piece]) -> bytes:
    return parcel.read_chunk(_large[transfer], chunk)


def discard(transfer: str) -> None:
    _large.pop(transfer, None)
