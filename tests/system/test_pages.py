import mmap
import os
from pathlib import Path

import psutil
import pytest

from nbdist.system import pages

SIZE = 32 * 2**20
RELEASE = tuple(int(each) for each in os.uname().release.replace("-", ".").split(".")[:2])


@pytest.fixture
def new():
    """As a tensor's memory, it does not begin with a page."""
    return memoryview(mmap.mmap(-1, SIZE, flags=mmap.MAP_PRIVATE))[64:]


def advised_bytes():
    lines = [each.split() for each in Path("/proc/self/smaps").read_text().splitlines()]
    sizes = (int(each[1]) * 1024 for each in lines if each[0] == "Size:")
    flags = (each for each in lines if each[0] == "VmFlags:")
    return sum(size for size, its in zip(sizes, flags, strict=True) if "hg" in its)


@pytest.mark.skipif(not os.path.exists("/sys/kernel/mm/transparent_hugepage"), reason="none here")
@pytest.mark.parametrize("advise", [pages.ask_for_huge_pages, pages.populate])
def test_large_buffers_get_huge_pages(advise, new):
    before = advised_bytes()
    advise(new)
    assert advised_bytes() - before > SIZE / 2


@pytest.mark.skipif(RELEASE < (5, 14), reason="this kernel cannot populate")
def test_populating_brings_the_pages_and_keeps_what_they_hold(new):
    new[10_000:10_004] = b"kept"
    before = psutil.Process().memory_info().rss
    pages.populate(new)
    assert psutil.Process().memory_info().rss - before > SIZE / 2
    assert new[10_000:10_004] == b"kept"
