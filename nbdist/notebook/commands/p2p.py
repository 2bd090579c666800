"""Time sends between pairs of ranks: the first call, latency and bandwidth."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nbdist.notebook import timing
from nbdist.timings.command import P2P

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from nbdist.timings.stored import Timings

OPTIONS = P2P.options


def run(shell: InteractiveShell, argv: list[str]) -> Timings:
    return timing.run(P2P, argv)
