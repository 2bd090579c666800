"""Chooses the view for the front end that is asking."""

import contextlib
import sys
from collections.abc import Iterator
from contextvars import ContextVar

from nbdist.display.views import View

_redirected: ContextVar[View | None] = ContextVar("redirected", default=None)


@contextlib.contextmanager
def redirected(view: View) -> Iterator[None]:
    """Have `open_view` give this view, in this thread."""
    token = _redirected.set(view)
    try:
        yield
    finally:
        _redirected.reset(token)


def open_view(owns_cell: bool = False, background: bool = False) -> View:
    """The view for this front end. With `owns_cell`, nothing else has output in the cell.

    With `background`, it takes its place in the calling cell at once. Any thread may then drive
    it, and its record goes to that same place, with the error that ended it.
    """
    if view := _redirected.get():
        return view
    ipython = sys.modules.get("IPython")
    if ipython and getattr(ipython.get_ipython(), "kernel", None):
        from nbdist.display.notebook_view import NotebookView

        return NotebookView(owns_cell, background)
    from nbdist.display.terminal_view import TerminalView

    return TerminalView(background)
