"""Memory that the kernel shares with ranks on its own machine, for the chunks of a transfer.

It spares them two encrypted hops. It has no name in any folder, so nothing can be left behind, and
only processes of the same user can open it.
"""

from __future__ import annotations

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

    def write(self, pieces: Sequence[memoryview]) -> None:
        self._file.seek(0)
        for piece in pieces:
            while piece:
                piece = piece[self._file.write(piece) :]

    def read_into(self, pieces: Sequence[memoryview], threads: int = 1) -> None:
        """Most of the time goes to faulting in the pieces' pages, which threads can share."""
        reads = []
        offset = 0
        for piece in pieces:
            reads += [(piece[at : at + _READ], offset + at) for at in range(0, len(piece), _READ)]
            offset += len(piece)
        with ThreadPoolExecutor(threads) as pool:
            counts = (pool.map if threads > 1 else map)(self._read, reads)
            if sum(counts) != offset:
                raise EOFError("The shared memory holds less than was sent.")

    def _read(self, read: tuple[memoryview, int]) -> int:
        target, offset = read
        return os.preadv(self._file.fileno(), [target], offset)

    def close(self) -> None:
        self._file.close()
