"""Values packed for a push or a pull: a pickle, and the large buffers that it refers to."""

import functools
import mmap
import pickle
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from nbdist.errors import TransferError
from nbdist.system import pages
from nbdist.system.cgroups import free_memory
from nbdist.transfer import pickler, storages

CHUNK = 4 * 2**20  # larger payloads travel in pieces of this size
MOST_BYTES = 16 * 2**30  # to or from one rank


class LargePart(NamedTuple):
    """A part that the manifest has no room for."""

    size: int
    is_storage: bool


class Manifest(NamedTuple):
    names: Sequence[str]
    parts: Sequence[bytearray | LargePart]  # the pickles of the storages and values, and buffers


Piece = tuple[int, int, int]  # a part, and a start and an end in it


def pack(values: Mapping[str, Any], gather: bool = True) -> tuple[Manifest, list[memoryview]]:
    """A manifest that fits one message, and in order the parts that it has no room for.

    Without `gather`, a DTensor raises `pickler.Sharded`.
    """
    # One pickler, so that what the values share stays shared, as a model's and its optimizer's.
    packer = pickler.TensorPickler(MOST_BYTES, gather)
    for name, value in values.items():
        _add(packer, name, value)
    room = CHUNK
    parts: list[bytearray | LargePart] = []
    large = []
    for part in packer.parts():
        if len(part) <= room:
            room -= len(part)
            parts.append(bytearray(part))
        else:
            parts.append(LargePart(len(part), pickler.is_storage(part.obj)))
            large.append(part)
    return Manifest(list(values), parts), large


def _add(packer: pickler.TensorPickler, name: str, value: Any) -> None:
    try:
        packer.add(value)
    except pickler.Sharded:
        raise
    except pickler.TooLarge:
        raise TransferError(
            f"{name} is too large: one push or pull carries at most {MOST_BYTES // 2**30} GiB for "
            "each rank.\nSave it to a file, and load that on the other side."
        ) from None
    except TransferError as error:
        raise TransferError(f"{name} {error}") from None
    except Exception as error:
        raise TransferError(
            f"{name} ({type(value).__name__}) cannot be copied to another process: "
            f"{_brief(error)}.\n"
            "Copy the data that it holds instead, such as a model's state_dict()."
        ) from None


def large_parts(manifest: Manifest) -> list[LargePart]:
    return [part for part in manifest.parts if isinstance(part, LargePart)]


def require_memory(parts: Sequence[LargePart], copies: int, fix: str) -> None:
    """Refuse what would bring this machine's out-of-memory killer."""
    needed, free = copies * sum(part.size for part in parts), free_memory()
    if needed > free:
        raise TransferError(
            f"The values need {needed / 2**30:.1f} GiB where the machine or the job has "
            f"{free / 2**30:.1f} GiB free.\n{fix}"
        )


def make_room(parts: Sequence[LargePart]) -> list[Any]:
    """Memory for the parts, which the unpacked values keep as their own."""
    buffers = [
        pickler.new_storage(size) if is_storage else _new_buffer(size) for size, is_storage in parts
    ]
    for buffer in buffers:
        pages.ask_for_huge_pages(buffer)
    return buffers


def _new_buffer(size: int) -> Any:
    # A bytearray would be filled with zeros first.
    return bytearray(size) if size < CHUNK else mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)


def chunks(parts: Sequence[LargePart], most: int) -> Iterator[list[Piece]]:
    """Cuts the parts into chunks, each filled to this many bytes."""
    chunk: list[Piece] = []
    room = most
    for part, (size, _) in enumerate(parts):
        start = 0
        while start < size:
            end = min(size, start + room)
            chunk.append((part, start, end))
            room -= end - start
            start = end
            if not room:
                yield chunk
                chunk, room = [], most
    if chunk:
        yield chunk


def pieces(parts: Sequence[Any], chunk: Sequence[Piece]) -> list[memoryview]:
    return [memoryview(parts[part]).cast("B")[start:end] for part, start, end in chunk]


def fill(pieces: Sequence[memoryview], data: bytes) -> None:
    rest = memoryview(data)
    for piece in pieces:
        piece[:], rest = rest[: len(piece)], rest[len(piece) :]


def unpack(manifest: Manifest, large: list[Any]) -> dict[str, Any]:
    """The values by name. Empties `large` as it goes, to free the memory."""
    large.reverse()
    of_storages, data, *rest = (
        large.pop() if isinstance(part, LargePart) else part for part in manifest.parts
    )

    @functools.cache  # not before a tensor is met, so that a failure names its variable
    def placed() -> list[tuple[Any, storages.TensorSpan]]:
        return pickle.loads(of_storages, buffers=reversed(rest))  # type: ignore[no-any-return]

    unpickler = storages.SpanUnpickler(data, lambda n: storages.view_of(*placed()[n]), rest)
    del data
    values = {}
    for name in manifest.names:
        try:
            values[name] = unpickler.load()
        except Exception as error:
            raise TransferError(
                f"{name} arrived but cannot be rebuilt: {type(error).__name__}: {_brief(error)}.\n"
                "Its classes must be importable on both sides, or defined in a cell."
            ) from None
    return values


def _brief(error: Exception) -> str:
    return str(error).partition("\n")[0][:300].rstrip(".")
