"""Send every cell to the ranks, or stop doing so: auto on|off. %%local keeps one cell here."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nbdist.notebook import routing
from nbdist.options import values
from nbdist.options.parser import read_arguments

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell


def run(shell: InteractiveShell, argv: list[str]) -> None:
    _, words = read_arguments(argv, (), words=1)
    if words:
        routing.auto = values.choice("on", "off")(words[0], "auto") == "on"
    if routing.auto:
        print("Cells run on the ranks, unless they start with %%local or %nbdist.")
    else:
        print("Only cells that start with %%distributed run on the ranks.")
