"""What code from cells needs in another process: its source, its imports and its folders."""

from __future__ import annotations

import importlib
import linecache
import os
import re
import sys
import types
from collections.abc import Iterable, Mapping
from contextlib import suppress

from nbdist.rank import sources

_DOTTED = re.compile(r"\w+(?:\.\w+)+")
_IMPORT = re.compile(r"(?:^|[;:])\s*import\s+([^\n;#]+)", re.MULTILINE)

_imported: set[str] = set()  # for cells of another process


def sources_of(files: Iterable[str]) -> dict[str, str]:
    return {file: "".join(linecache.getlines(file)) for file in files if sources.is_cell(file)}


def imports() -> tuple[str, ...]:
    lines = _IMPORT.findall("\n".join(sources_of(list(linecache.cache)).values()))
    dotted = {name for line in lines for name in _DOTTED.findall(line) if name in sys.modules}
    return tuple(sorted(dotted | _imported))


def users_path() -> tuple[str, ...]:
    folders = (each for each in sys.path if isinstance(each, str) and os.path.isabs(each))
    return tuple(each for each in folders if sources.is_users(os.path.join(each, "any.py")))


def prepare(path: Iterable[str], modules: Iterable[str]) -> None:
    sys.path += [each for each in path if each not in sys.path and os.path.isdir(each)]
    for name in modules:
        with suppress(Exception):  # a variable that needs it will say so
            importlib.import_module(name)
            _imported.add(name)


def adopt(cells: Mapping[str, str]) -> dict[str, str]:
    """Lets tracebacks quote them. Gives their names here, where cell 3 may be another."""
    names = {}
    for file, source in cells.items():
        name = file
        while "".join(linecache.getlines(name)) not in ("", source):
            name = f"{name[:-1]}.0>"
        linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
        names[file] = name
    return names


def renamed(names: Mapping[str, str], code: types.CodeType) -> types.CodeType:
    if (name := names.get(code.co_filename, code.co_filename)) == code.co_filename:
        return code
    inner = (renamed(names, e) if isinstance(e, types.CodeType) else e for e in code.co_consts)
    return code.replace(co_filename=name, co_consts=tuple(inner))
