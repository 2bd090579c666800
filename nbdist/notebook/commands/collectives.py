"""Time all_reduce and the other collectives over sizes, with algbw and busbw."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nbdist.notebook import timing
from nbdist.timings.command import COLLECTIVES

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from nbdist.timings.stored import Timings

OPTIONS = COLLECTIVES.options


def run(shell: InteractiveShell, argv: list[str]) -> Timings:
    return timing.run(COLLECTIVES, argv)
