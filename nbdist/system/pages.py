"""This process's memory, as Linux has it."""

import ctypes
import mmap
import sys
from pathlib import Path
from typing import Any

_LARGE = 4 * 2**20  # bytes: the least that holds a whole huge page wherever it begins
_MADV_HUGEPAGE, _MADV_POPULATE_WRITE = 14, 23


def ask_for_huge_pages(buffer: Any) -> None:
    """As numpy does for its arrays. Faulting in small pages takes longer than a copy into them."""
    if len(buffer) >= _LARGE:
        _advise(buffer, _MADV_HUGEPAGE)


def populate(buffer: Any) -> None:
    """All of its pages in one call, which is quicker than a fault for each. Old kernels refuse."""
    ask_for_huge_pages(buffer)
    _advise(buffer, _MADV_POPULATE_WRITE)


def not_to_be_written() -> list[range]:
    """The addresses at which a write would crash this process, or change a file."""
    found = []
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, rights, *_ = line.split()
        is_files = rights.endswith(b"s") and not line.endswith(b"(deleted)")
        if is_files or b"w" not in rights:
            found.append(range(*(int(each, 16) for each in span.split(b"-"))))
    return found


def _advise(buffer: Any, advice: int) -> None:
    if sys.platform == "linux" and len(buffer) > mmap.PAGESIZE:
        start = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
        skipped = -start % mmap.PAGESIZE
        span = ctypes.c_void_p(start + skipped), ctypes.c_size_t(len(buffer) - skipped)
        ctypes.CDLL(None).madvise(*span, advice)
