"""What kind of client asked for the running cell, as far as its request tells."""

import enum
import os
from typing import Any

from IPython.core.getipython import get_ipython

from nbdist.errors import OptionError


class FrontEnd(enum.Enum):
    TEXT = enum.auto()  # nbclient, nbval, a console, or a user who wants no widgets
    LAB = enum.auto()  # JupyterLab, and Notebook 7, which is built from it
    OTHER = enum.auto()  # VS Code, Colab and others with a widget renderer of their own


def widgets_wanted() -> bool | None:
    """What NBDIST_WIDGETS says, if it is set."""
    value = os.environ.get("NBDIST_WIDGETS", "").strip().lower()
    if not value:
        return None
    if value not in ("0", "false", "no", "off", "1", "true", "yes", "on"):
        raise OptionError(
            f"NBDIST_WIDGETS is {value!r}, but it takes 0 or 1.\n"
            "Set it to 0 for plain text, to 1 for widgets, or unset it."
        )
    return value in ("1", "true", "yes", "on")


def detect() -> FrontEnd:
    wanted, about = widgets_wanted(), _request_metadata()
    if wanted is False:
        return FrontEnd.TEXT
    if "deletedCells" in about:
        return FrontEnd.LAB
    return FrontEnd.OTHER if wanted or "cellId" in about or "colab" in about else FrontEnd.TEXT


def cell_id() -> str | None:
    return _request_metadata().get("cellId")


def _request_metadata() -> dict[str, Any]:
    request = getattr(get_ipython(), "parent_header", None) or {}
    return request.get("metadata") or {}
