"""Time all_reduce and the other collectives over sizes, with algbw and busbw."""

from __future__ import annotations

from nbdist.options.parser import JSON
from nbdist.timings import terminal
from nbdist.timings.command import COLLECTIVES

OPTIONS = (JSON, *COLLECTIVES.options)


def main(argv: list[str]) -> int:
    return terminal.main(COLLECTIVES, argv)
