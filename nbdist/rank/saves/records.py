"""Writes and reads the records of the checkpoint's files. Every byte that is read is checked."""

from __future__ import annotations

import ctypes
import io
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import groupby
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
import xxhash

from nbdist.rank.saves import progress
from nbdist.saves.files import SaveFiles
from nbdist.saves.keys import Record, Sizes
from nbdist.system import pages

_LARGE = 2**14  # bytes; more than any other part of torch's archive has
_AT_ONCE = 2**19  # bytes that are hashed while they are in the processor's cache

Content = torch.Tensor | bytes


class RecordPool:
    """All that a rank would write, by digest. It holds views, and copies nothing."""

    def __init__(self) -> None:
        self.contents: dict[str, Content] = {}
        self._by_view: dict[object, str] = {}
        self._seen: list[torch.Tensor] = []  # so that no address comes to mean something else

    def add(self, content: Content) -> str:
        if isinstance(content, bytes):
            digest = xxhash.xxh3_128_hexdigest(content)
        else:
            view = (
                content.device,
                content.data_ptr(),
                content.dtype,
                content.shape,
                content.stride(),
            )
            if view not in self._by_view:
                self._by_view[view] = _digest(content)
                self._seen.append(content)
            digest = self._by_view[view]
        self.contents.setdefault(digest, content)
        return digest


def size_of(content: Content) -> int:
    return len(content) if isinstance(content, bytes) else content.nbytes


def _digest(values: torch.Tensor) -> str:
    hashed = xxhash.xxh3_128(f"{values.dtype} {tuple(values.shape)}".encode())
    hashed.update(_memory(on_host := values.contiguous().cpu()))
    progress.add(on_host.nbytes)
    return hashed.hexdigest()


def _memory(values: torch.Tensor) -> memoryview:
    """Only for as long as the caller holds the tensor."""
    return memoryview((ctypes.c_char * values.nbytes).from_address(values.data_ptr())).cast("B")


class _RecordSink:
    """A file for `torch.save`, which would hide the cause of a failed write."""

    def __init__(self, file: BinaryIO, values: memoryview | None, scratch: memoryview) -> None:
        self.hashed, self.length, self.values_at = xxhash.xxh3_128(), 0, 0
        self.error: OSError | None = None
        self._file, self._values, self._scratch = file, values, scratch

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B") if len(data) else memoryview(b"")
        if (
            self._values
            and len(view) == len(self._values)
            and (len(view) >= _LARGE or view == self._values)
        ):
            self.values_at = self.length
        try:
            for start in range(0, len(view), _AT_ONCE):
                # A copy, or a thread that writes the tensor would set it and its checksum apart.
                count = len(part := view[start : start + _AT_ONCE])
                self._scratch[:count] = part
                self.hashed.update(self._scratch[:count])
                self._file.write(self._scratch[:count])
        except OSError as error:
            self.error = self.error or error
        self.length += len(view)
        return len(view)

    def flush(self) -> None:
        pass


def write(files: SaveFiles, rank: int, contents: Mapping[str, Content]) -> dict[str, Record]:
    progress.begin(sum(map(size_of, contents.values())))
    records, offset, scratch = {}, 0, memoryview(bytearray(_AT_ONCE))
    with open(files.folder / files.tensors(rank), "xb") as file, _without_crc():
        for digest, content in contents.items():
            if isinstance(content, bytes):
                (sink := _RecordSink(file, None, scratch)).write(content)
            else:
                values = _alone(content)
                _save(values, sink := _RecordSink(file, _memory(values), scratch))
                del values  # or two copies from a GPU would be held at once
            if sink.error:
                raise sink.error
            records[digest] = Record(
                rank, offset, sink.length, sink.values_at, sink.hashed.hexdigest()
            )
            if sink.length >= _LARGE:  # this has the disk begin now, and not at the end
                os.posix_fadvise(file.fileno(), offset, sink.length, os.POSIX_FADV_DONTNEED)
            offset += sink.length
            progress.add(size_of(content))
        file.flush()
        os.fsync(file.fileno())
    return records


def drop_from_cache(file: Path) -> None:
    """One that is about to be replaced, so that the two do not both count as the job's memory."""
    with suppress(OSError), open(file, "rb") as opened:
        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _save(values: torch.Tensor, sink: Any) -> None:
    try:
        torch.save(values, sink)
    except RuntimeError as error:  # its own, from closing an archive that an interrupt has cut
        raise error.__context__ or error from None


@contextmanager
def _without_crc() -> Iterator[None]:
    """It takes longer than the rest of `torch.save`, and `torch.load` never looks at it."""
    before = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(False)
    try:
        yield
    finally:
        torch.serialization.set_crc32_options(before)


def _alone(values: torch.Tensor) -> torch.Tensor:
    """On the host, with a storage that has nothing else, since `torch.save` writes all of that."""
    values = values.contiguous().cpu()
    start = int(values.storage_offset()) * values.element_size()
    storage: Any = values.untyped_storage()[start : start + values.nbytes]
    empty = torch.empty(0, dtype=values.dtype, device="cpu")
    return empty.set_(storage).view(values.shape)


class _Wanted(NamedTuple):
    sizes: Sizes  # of the record
    part: tuple[slice, ...]
    into: torch.Tensor


class RecordReader:
    """Collects what is wanted, and then reads each record once, in the order of the files."""

    def __init__(self, files: SaveFiles) -> None:
        self.records: dict[str, Record] = {}
        self._files = files
        self._wanted: dict[str, list[_Wanted]] = defaultdict(list)
        self._checked: set[str] = set()

    def want(
        self, digest: str, into: torch.Tensor, sizes: Sizes = (), part: tuple[slice, ...] = ()
    ) -> None:
        """All of a record, or a part of one that has these sizes. The dtypes must be equal."""
        self._wanted[digest].append(_Wanted(sizes or tuple(into.shape), part, into))

    def read(self) -> None:
        wanted, self._wanted = self._wanted, defaultdict(list)
        for digest, file in self._each(wanted):
            wishes = wanted.pop(digest)
            direct = next(filter(_takes_it_directly, wishes), None)
            values = direct.into if direct else _on_host(wishes[0].sizes, wishes[0].into.dtype)
            self._read_tensor(file, self.records[digest], values)
            for each in wishes:
                if each is not direct:
                    each.into.copy_(values[each.part])

    def value(self, digest: str) -> Any:
        record = self.records[digest]
        with self._opened(record.rank) as file:
            content = self._read(file, record)
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=False)

    def check(self, digests: Iterable[str]) -> None:
        """Those that have not been read."""
        for digest, file in self._each(set(digests) - self._checked):
            self._read(file, self.records[digest])

    def _each(self, digests: Iterable[str]) -> Iterator[tuple[str, io.FileIO]]:
        ordered = sorted(digests, key=self.records.__getitem__)
        progress.begin(sum(self.records[each].length for each in ordered))
        for rank, some in groupby(ordered, lambda each: self.records[each].rank):
            with self._opened(rank) as file:
                for digest in some:
                    yield digest, file
                    self._checked.add(digest)
                    progress.add(self.records[digest].length)

    def _opened(self, rank: int) -> io.FileIO:
        try:
            return io.FileIO(self._files.folder / self._files.tensors(rank))
        except OSError as error:
            raise self._files.unreadable(self._files.tensors(rank), error) from None

    def _read_tensor(self, file: io.FileIO, record: Record, into: torch.Tensor) -> None:
        if record.values_at:
            pages.populate(_memory(into))
            self._read(file, record, _memory(into))
        else:
            into.copy_(torch.load(io.BytesIO(self._read(file, record)), weights_only=True))

    def _read(self, file: io.FileIO, record: Record, values: memoryview | None = None) -> bytearray:
        """Gives the bytes that have not gone into `values`."""
        rest = bytearray(record.length - len(values or b""))
        around, at = memoryview(rest), record.values_at
        hashed, name = xxhash.xxh3_128(), self._files.tensors(record.rank)
        try:
            file.seek(record.offset)
            for view in (around[:at], values, around[at:]):
                while view and (count := file.readinto(view[:_AT_ONCE])):
                    hashed.update(view[:count])
                    view = view[count:]
        except OSError as error:
            raise self._files.unreadable(name, error) from None
        if hashed.hexdigest() != record.checksum:
            raise self._files.changed(name)
        return rest


def _takes_it_directly(wish: _Wanted) -> bool:
    return wish.into.is_cpu and wish.into.is_contiguous() and wish.into.shape == wish.sizes


def _on_host(sizes: Sizes, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(sizes, dtype=dtype, device="cpu")
