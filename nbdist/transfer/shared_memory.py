"""Memory that processes on one machine share: for the chunks of a transfer, and for snapshots.

It has no name in any folder, so nothing can be left behind, and only processes of the same user
can open it.
"""

from __future__ import annotations

import mmap
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

_READ = 4 * 2**20


class BufferAddress(NamedTuple):
    path: str
    name: str


class SharedBuffer:
    def __init__(self, descriptor: int, name: str) -> None:
        self._file = open(descriptor, "r+b", buffering=0)  # noqa: SIM115
        self.address = BufferAddress(f"/proc/{os.getpid()}/fd/{descriptor}", name)

    @classmethod
    def create(cls, name: str) -> SharedBuffer | None:
        """None where the system has no such memory."""
        try:
            return cls(os.memfd_create(name), name)
        except (AttributeError, OSError):
            return None

    @classmethod
    def open(cls, address: BufferAddress) -> SharedBuffer | None:
        """None on another machine or in another container, where the path means something else."""
        try:
            if os.readlink(address.path) == f"/memfd:{address.name} (deleted)":
                return cls(os.open(address.path, os.O_RDWR), address.name)
        except OSError:
            pass
        return None

    def write(self, pieces: Sequence[memoryview], offset: int = 0) -> None:
        self._file.seek(offset)
        for piece in pieces:
            while piece:
                piece = piece[self._file.write(piece) :]

    def read_into(self, pieces: Sequence[memoryview], threads: int = 1, offset: int = 0) -> None:
        """Most of the time goes to faulting in the pieces' pages, which threads can share."""
        reads = []
        for piece in pieces:
            reads += [(piece[at : at + _READ], offset + at) for at in range(0, len(piece), _READ)]
            offset += len(piece)
        with ThreadPoolExecutor(threads) as pool:
            counts = (pool.map if threads > 1 else map)(self._read, reads)
            if sum(counts) != sum(map(len, pieces)):
                raise EOFError("The shared memory holds less than was sent.")

    def _read(self, read: tuple[memoryview, int]) -> int:
        target, offset = read
        return os.preadv(self._file.fileno(), [target], offset)

    def map(self, offset: int, size: int) -> memoryview:
        """That part of it, which it grows to have."""
        if os.fstat(self._file.fileno()).st_size < offset + size:
            self._file.truncate(offset + size)
        skipped = offset % mmap.ALLOCATIONGRANULARITY
        mapping = mmap.mmap(self._file.fileno(), skipped + size, offset=offset - skipped)
        return memoryview(mapping)[skipped:]

    def close(self) -> None:
        self._file.close()
