"""Show the control panel: start a cluster from a form, watch its ranks, and time its links."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from nbdist.cluster import session
from nbdist.display import front_end
from nbdist.display.front_end import FrontEnd
from nbdist.display.status import describe
from nbdist.options.parser import read_arguments

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from nbdist.notebook.panel.controller import PanelController


def run(shell: InteractiveShell, argv: list[str]) -> None:
    read_arguments(argv, ())
    kind = front_end.detect()
    if front_end.widgets_wanted() is False:
        _print_status("The panel is off, because NBDIST_WIDGETS is 0.")
    elif not getattr(shell, "kernel", None):
        _print_status("The panel needs a notebook in a browser.")
    else:
        # A client that does not say what it is may still show widgets, as Notebook 6 does.
        _board(shell).open(FrontEnd.OTHER if kind is FrontEnd.TEXT else kind)


@functools.cache
def _board(shell: InteractiveShell) -> PanelController:
    from nbdist.notebook.panel.controller import PanelController

    return PanelController(shell)


def _print_status(reason: str) -> None:
    cluster = session.current()
    none = "No cluster is running. Start one with %nbdist start."
    print(reason, describe(cluster.status()) if cluster else none, sep="\n")
