"""Makes `inspect` and tqdm work on a rank as they would in a script."""

import functools
import inspect
import linecache
import re
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from nbdist.rank.sources import is_cell


def find_classes_in_cells() -> None:
    """For `inspect.getsource`."""
    plain = inspect.getfile

    @functools.wraps(plain)
    def getfile(object: Any) -> str:
        in_a_cell = isinstance(object, type) and object.__module__ == "__main__"
        return (in_a_cell and _cell_of(object)) or plain(object)

    inspect.getfile = getfile


def _cell_of(cls: type) -> str | None:
    """The cell of one of its methods, or else the latest that defines a class of its name."""
    definition = re.compile(rf"\s*class\s+{re.escape(cls.__name__)}\b")
    methods = [each.__code__.co_filename for each in vars(cls).values() if inspect.isfunction(each)]
    for cell in filter(is_cell, [*methods, *reversed(linecache.cache)]):
        if any(map(definition.match, linecache.getlines(cell))):
            return cell
    return None


_TQDM_NOTEBOOK = "tqdm.notebook"


class _TextBars:
    """Finds and loads `tqdm.notebook`. It has no widgets, so tqdm.auto falls back to text too."""

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name == _TQDM_NOTEBOOK else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        std: Any = sys.modules["tqdm.std"]

        class tqdm_notebook(std.tqdm):  # type: ignore[misc]
            def __init__(self, *args: Any, display: bool = True, **kwargs: Any) -> None:
                if isinstance(kwargs.get("ncols"), str):  # a CSS width
                    del kwargs["ncols"]
                if not display:
                    kwargs["disable"] = True
                # In a notebook None means shown; for a text bar it would mean only on a terminal.
                kwargs["disable"] = bool(kwargs.get("disable"))
                super().__init__(*args, **kwargs)

        def tnrange(*args: int, **kwargs: Any) -> Any:
            return tqdm_notebook(range(*args), **kwargs)

        tqdm_notebook.__module__, tqdm_notebook.__qualname__ = _TQDM_NOTEBOOK, "tqdm_notebook"
        bars = {"tqdm": tqdm_notebook, "tqdm_notebook": tqdm_notebook}
        vars(module).update(bars, trange=tnrange, tnrange=tnrange)


def use_text_bars() -> None:
    """A widget made on a rank has no page to live in. Call this before anything imports tqdm."""
    sys.meta_path.insert(0, _TextBars())
