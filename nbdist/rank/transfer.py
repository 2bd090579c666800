"""The rank's side of push and pull."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nbdist import definitions, parcel, pickling
from nbdist.errors import TransferError
from nbdist.identity import context
from nbdist.options.values import suggest
from nbdist.rank import shell
from nbdist.window import Address, Window

_large: dict[str, list[Any]] = {}  # by transfer: the parts that travel in chunks
_windows: dict[str, Window] = {}


def open_window(transfer: str, address: Address) -> bool:
    if window := Window.open(address):
        _windows[transfer] = window
    return window is not None


def make_room(transfer: str, parts: Sequence[parcel.Apart]) -> None:
    fix = "Each rank gets a copy. Have each load only its own part from a file."
    parcel.require_memory(parts, context().local_world_size, fix)
    _large[transfer] = parcel.make_room(parts)


def receive(transfer: str, chunk: Sequence[parcel.Piece], data: bytes | None) -> None:
    """Take in a chunk: from the data, or without any from the window."""
    pieces = parcel.pieces(_large[transfer], chunk)
    if data is None:
        _windows[transfer].read_into(pieces)
    else:
        parcel.fill(pieces, data)


def assign(transfer: str, manifest: parcel.Manifest) -> None:
    """Set all the variables, or none."""
    definitions.assign(parcel.unpack(manifest, _large.pop(transfer, [])))


def offer(transfer: str, names: Sequence[str], gather: bool) -> parcel.Manifest | None:
    """None if the values hold a DTensor, and the other ranks are not there to `gather` it."""
    namespace = shell.current().user_ns
    for name in names:
        if name not in namespace:
            fix = suggest(name, namespace) or "Set it there first, or choose a rank with --rank."
            raise TransferError(f"There is no variable {name}.\n{fix}")
    try:
        manifest, large = parcel.pack({name: namespace[name] for name in names}, gather)
    except pickling.Sharded:
        return None
    if large:
        _large[transfer] = large
    return manifest


def offer_together(transfer: str, names: Sequence[str], giver: int) -> parcel.Manifest | None:
    """One rank offers its values, and the others add their shards."""
    if context().rank == giver:
        return offer(transfer, names, gather=True)
    namespace = shell.current().user_ns
    pickling.help_gather(namespace[name] for name in names if name in namespace)
    return None


def fetch(transfer: str, chunk: Sequence[parcel.Piece]) -> bytes | None:
    """Give a chunk, or put it in the window if there is one."""
    pieces = parcel.pieces(_large[transfer], chunk)
    if transfer not in _windows:
        return b"".join(pieces)
    _windows[transfer].write(pieces)
    return None


def discard(transfer: str) -> None:
    _large.pop(transfer, None)
    if window := _windows.pop(transfer, None):
        window.close()
