"""Time sends between pairs of ranks: the first call, latency and bandwidth."""

from __future__ import annotations

from nbdist.options.parser import JSON
from nbdist.timings import terminal
from nbdist.timings.command import P2P

OPTIONS = (JSON, *P2P.options)


def main(argv: list[str]) -> int:
    return terminal.main(P2P, argv)
