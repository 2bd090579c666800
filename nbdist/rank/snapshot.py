"""A rank's snapshot: its storages and their image, in memory that the node's agent holds."""

from __future__ import annotations

import gc
import itertools
import pickle
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.weak import WeakIdRef

from nbdist.errors import ClusterError
from nbdist.identity import context
from nbdist.protocol.snapshots import RolledBack, SnapshotPart
from nbdist.rank.image import ambient
from nbdist.rank.image.capture import Captured
from nbdist.rank.image.image import Image
from nbdist.rank.image.rebuild import Rebuilt
from nbdist.rank.recovery import namespace
from nbdist.rank.shell import interpreter
from nbdist.system.cgroups import free_memory
from nbdist.transfer import cell_objects, storages
from nbdist.transfer.shared_memory import BufferAddress, SharedBuffer


@dataclass
class _Remains:
    """What a process has of a snapshot that it has taken, or was rolled back to."""

    storages: list[WeakIdRef]  # in torch 2.9, what a plain reference gives dies with its tensor
    held: list[Any] | None  # in the one that took it


_pending: tuple[Captured, bytes] | None = None
_remains: dict[str, _Remains] = {}  # by buffer


def measure(buffer: str) -> tuple[SnapshotPart, int]:
    """Take the variables apart, but copy no tensor yet. Also gives the memory that is free."""
    global _pending
    captured = namespace.capture()
    image = captured.image
    outline = pickle.dumps((image, ambient.read(), cell_objects.pushed_names()))
    _pending = captured, outline
    part = SnapshotPart(
        buffer=buffer,
        size=sum(block.size for block in image.blocks) + len(outline),
        outline_size=len(outline),
        names=tuple(image.variables),
        left_out=image.left_out,
        holding=_holding(image),
        groups=image.groups,
    )
    return part, free_memory()


def _holding(image: Image) -> dict[str, str]:
    return {name: " and ".join(each.holes) for name, each in image.variables.items() if each.holes}


def write(addresses: Mapping[int, BufferAddress]) -> None:
    assert _pending
    (captured, outline), address = _pending, addresses[context().rank]
    with closing(_open(address)) as buffer:
        buffer.write([memoryview(outline)])
        for offset, storage in zip(_offsets(captured.image, len(outline)), captured.storages):  # noqa: B905
            if storage.device.type == "cpu":
                buffer.write([memoryview(storages.bytes_of(storage)).cast("B")], offset)
            elif storage.nbytes():
                _mapped(buffer, offset, storage.nbytes()).copy_(storages.as_tensor(storage))
    _remains[address.name] = _Remains(list(map(WeakIdRef, captured.storages)), captured.held)


def keep_only(buffer: str) -> None:
    """After a snapshot, however it has ended."""
    global _pending
    _pending = None
    for name in [name for name in _remains if name.rpartition("-")[0] != buffer]:
        del _remains[name]


def roll_back(addresses: Mapping[int, BufferAddress], sizes: Mapping[int, int]) -> RolledBack:
    """`sizes` are those of the outlines."""
    shell, number = interpreter.current(), context().rank
    with closing(_open(addresses[number])) as buffer:
        buffer.read_into([memoryview(outline := bytearray(sizes[number]))])
        image, state, pushed = pickle.loads(outline)
        stay = image.variables.keys() | image.left_out.keys()
        made_since = [name for name in namespace.users() if name not in stay]
        if shell.failed_frames is not None and shell.failed_variables is None:
            shell.failed_variables = namespace.users()
        for name in made_since:
            del shell.user_ns[name]
        namespace.assign({n: v for n, v in namespace.at_start().items() if n not in stay})
        rebuilt = None
        with suppress(torch.OutOfMemoryError):
            rebuilt = _rebuild(image, buffer, len(outline), addresses[number].name)
        if rebuilt is None:
            _make_room(image.variables)
            rebuilt = _rebuild(image, buffer, len(outline), addresses[number].name)
    namespace.assign(rebuilt.values)
    cell_objects.assign({name: rebuilt.values[name] for name in pushed if name in rebuilt.values})
    if shell.failed_variables is None:
        gc.collect()  # the old models hold their gradients and buffers in cycles
    ambient.restore(state)
    lost = {name: f"it was {what}" for name, what in image.left_out.items()}
    lost |= {name: f"in part: it holds {what}" for name, what in _holding(image).items()}
    lost |= rebuilt.failed
    return RolledBack(
        removed=tuple(name for name in made_since if name not in shell.user_ns),
        unchanged={name: why for name, why in lost.items() if name in shell.user_ns},
        missing={name: why for name, why in lost.items() if name not in shell.user_ns},
        failed=bool(rebuilt.failed),
    )


def _rebuild(image: Image, buffer: SharedBuffer, start: int, name: str) -> Rebuilt:
    """Into the storages that the snapshot was taken of, if they live, so that it takes no more."""
    remains = _remains.get(name)
    namespace.await_gpu()
    filled = {}
    for number, (offset, block) in enumerate(zip(_offsets(image, start), image.blocks)):  # noqa: B905
        storage = remains.storages[number]() if remains else None
        # One that cannot be resized may be a file's or another process's.
        if storage is None or not (0 < storage.nbytes() == block.size and storage.resizable()):
            storage = storages.new_storage(block)
        if block.device == "cpu":
            buffer.read_into([memoryview(storages.bytes_of(storage)).cast("B")], offset=offset)
        elif block.size:
            storages.as_tensor(storage).copy_(_mapped(buffer, offset, block.size))
        filled[number] = storage
    held = remains.held if remains else None
    _remains[name] = _Remains(list(map(WeakIdRef, filled.values())), held)
    return namespace.rebuild(image, filled, image.variables, held)


def _make_room(names: Iterable[str]) -> None:
    shell = interpreter.current()
    shell.forget_failure()
    for name in (*names, "_"):
        shell.user_ns.pop(name, None)
    gc.collect()


def _offsets(image: Image, start: int) -> Iterable[int]:
    return itertools.accumulate((block.size for block in image.blocks), initial=start)


def _mapped(buffer: SharedBuffer, offset: int, size: int) -> torch.Tensor:
    """So that a GPU's memory is copied once, and through nothing else."""
    return torch.frombuffer(buffer.map(offset, size), dtype=torch.uint8)


def _open(address: BufferAddress) -> SharedBuffer:
    if (buffer := SharedBuffer.open(address)) is None:
        raise ClusterError(
            f"The snapshot's memory cannot be opened through {address.path}.\n"
            "Use %nbdist save DIR and %nbdist load DIR here."
        )
    return buffer
