"""The rank's side of push and pull."""

import contextlib
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from nbdist.errors import TransferError
from nbdist.identity import context
from nbdist.options.values import suggest
from nbdist.rank.c10d import groups
from nbdist.rank.shell import interpreter
from nbdist.rank.values.alone import Refused, alone
from nbdist.rank.values.evaluate import evaluate
from nbdist.transfer import cell_objects, payload, pickler
from nbdist.transfer.shared_memory import BufferAddress, SharedBuffer

_LONGEST_PAUSE_S = 0.1

_used_keys: list[str] = []
_large: dict[str, list[Any]] = {}  # by transfer: the parts that travel in chunks
_shared: dict[str, SharedBuffer] = {}


def open_shared_buffer(transfer: str, address: BufferAddress) -> bool:
    if buffer := SharedBuffer.open(address):
        _shared[transfer] = buffer
    return buffer is not None


def make_room(transfer: str, parts: Sequence[payload.LargePart]) -> None:
    fix = "Each rank gets a copy. Have each load only its own part from a file."
    payload.require_memory(parts, context().local_world_size, fix)
    _large[transfer] = payload.make_room(parts)


def receive(transfer: str, chunk: Sequence[payload.Piece], data: bytes | None) -> None:
    """Take in a chunk: from the data, or without any from the shared buffer."""
    pieces = payload.pieces(_large[transfer], chunk)
    if data is None:
        _shared[transfer].read_into(pieces)
    else:
        payload.fill(pieces, data)


def assign(transfer: str, manifest: payload.Manifest) -> None:
    """Set all the variables, or none."""
    cell_objects.assign(payload.unpack(manifest, _large.pop(transfer, [])))


def offer(
    transfer: str, names: Sequence[str], gather: bool, is_expression: bool = False
) -> payload.Manifest | None:
    """None if the values need the other ranks, as a DTensor does, and those do not `gather`."""
    with contextlib.suppress(pickler.Sharded, Refused):
        if not is_expression:
            return _pack(transfer, _variables(names), gather)
        with evaluate(names[0], None if gather else alone()) as value:
            return _pack(transfer, {names[0]: value}, gather)
    return None


def _pack(transfer: str, values: dict[str, Any], gather: bool) -> payload.Manifest:
    manifest, large = payload.pack(values, gather)
    if large:
        _large[transfer] = large
    return manifest


def _variables(names: Sequence[str]) -> dict[str, Any]:
    namespace = interpreter.current().user_ns
    for name in names:
        if name not in namespace:
            fix = suggest(name, namespace) or "Set it there first, or choose a rank with --rank."
            raise TransferError(f"There is no variable {name}.\n{fix}")
    return {name: namespace[name] for name in names}


def offer_evaluated(transfer: str, expression: str, giver: int) -> payload.Manifest | None:
    """The others stand by until the giver needs them, so no rank evaluates it twice."""
    store, key = groups.side_store(), f"nbdist/eval/{transfer}"
    if context().rank != giver:
        began = time.monotonic()
        while not store.check([key]):
            time.sleep(min(0.001 + (time.monotonic() - began) / 10, _LONGEST_PAUSE_S))
        if store.get(key) == b"join":
            # A rank that the giver does not need may lack the variables. One it needs is missed.
            with contextlib.suppress(NameError), evaluate(expression) as value:
                pickler.help_gather([value])
        return None
    if _used_keys:  # an earlier eval's, which nobody reads any more
        store.delete_key(_used_keys.pop())
    _used_keys.append(key)
    say = partial(store.compare_set, key, "")  # the first word counts
    try:
        with evaluate(expression, alone(fetch_others=partial(say, "join"))) as value:
            with contextlib.suppress(pickler.Sharded):
                return _pack(transfer, {expression: value}, gather=False)
            say("join")
            return _pack(transfer, {expression: value}, gather=True)
    finally:
        say("done")


def offer_together(transfer: str, names: Sequence[str], giver: int) -> payload.Manifest | None:
    """One rank offers its values, and the others add their shards."""
    if context().rank == giver:
        return offer(transfer, names, gather=True)
    namespace = interpreter.current().user_ns
    pickler.help_gather(namespace[name] for name in names if name in namespace)
    return None


def fetch(transfer: str, chunk: Sequence[payload.Piece]) -> bytes | None:
    """Give a chunk, or put it in the shared buffer if there is one."""
    pieces = payload.pieces(_large[transfer], chunk)
    if transfer not in _shared:
        return b"".join(pieces)
    _shared[transfer].write(pieces)
    return None


def discard(transfer: str) -> None:
    _large.pop(transfer, None)
    if buffer := _shared.pop(transfer, None):
        buffer.close()
