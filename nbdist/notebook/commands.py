"""The table of `%nbdist`, with the commands that need the extension's own objects."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from IPython.core.getipython import get_ipython
from IPython.core.interactiveshell import InteractiveShell

from nbdist.commands import (  # noqa: F401
    backups,
    export,
    inspection,
    lifecycle,
    looking,
    timings,
    variables,
)
from nbdist.commands.registry import CommandTable, Invocation, Where, command
from nbdist.display import front_end
from nbdist.display.front_end import FrontEnd
from nbdist.display.status import describe
from nbdist.notebook import routing
from nbdist.options import values

if TYPE_CHECKING:
    from nbdist.notebook.panel.controller import PanelController

NOTEBOOK = CommandTable("%nbdist", Where.NOTEBOOK)


@command("auto", words=1)
def auto(call: Invocation) -> None:
    """Send every cell to the ranks, or stop doing so: auto on|off. %%local keeps one cell here."""
    if call.words:
        routing.auto = values.choice("on", "off")(call.words[0], "auto") == "on"
    if routing.auto:
        print("Cells run on the ranks, unless they start with %%local or %nbdist.")
    else:
        print("Only cells that start with %%distributed run on the ranks.")


@command("panel")
def panel(call: Invocation) -> None:
    """Show the control panel: start a cluster from a form, watch its ranks, and time its links."""
    shell, kind = get_ipython(), front_end.detect()
    if front_end.widgets_wanted() is False:
        _print_status(call, "The panel is off, because NBDIST_WIDGETS is 0.")
    elif not getattr(shell, "kernel", None):
        _print_status(call, "The panel needs a notebook in a browser.")
    else:
        # A client that does not say what it is may still show widgets, as Notebook 6 does.
        _controller(shell).open(FrontEnd.OTHER if kind is FrontEnd.TEXT else kind)


@functools.cache
def _controller(shell: InteractiveShell) -> PanelController:
    from nbdist.notebook.panel.controller import PanelController

    return PanelController(shell)


def _print_status(call: Invocation, reason: str) -> None:
    cluster = call.current
    none = "No cluster is running. Start one with %nbdist start."
    print(reason, describe(cluster.status()) if cluster else none, sep="\n")
