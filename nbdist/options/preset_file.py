"""Finding and reading `nbdist.toml`."""

from __future__ import annotations

import codecs
import datetime
import os
import re
import stat
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nbdist.errors import OptionError
from nbdist.options import values
from nbdist.options.cluster import CLUSTER_OPTIONS
from nbdist.options.parser import Option, find_option, read_value
from nbdist.options.pasted import first_pasted, pasted_error

NAME = "nbdist.toml"
FORMAT = 1

_MOST_BYTES = 2**20
_ENDLESS_KEY = re.compile(
    r"""^[ \t\[]*(?:(?:[\w-]+|"[^"\n]*"|'[^'\n]*')[ \t]*\.[ \t]*){50}""", re.M
)


@dataclass(frozen=True)
class PresetFile:
    path: Path
    defaults: Mapping[str, Any]
    presets: Mapping[str, Mapping[str, Any]]


def user_file() -> Path:
    return Path(
        os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "nbdist", NAME
    )


def find_files(folder: Path | None = None) -> list[PresetFile]:
    """The user's file, then the nearest one from this folder upwards. Either may be missing."""
    try:
        start = (folder or Path()).resolve()
        candidates = [each / NAME for each in (start, *start.parents)]
    except FileNotFoundError:  # the working folder was deleted
        candidates = []
    nearest = [path for path in candidates if os.path.isfile(path)][:1]
    own = [user_file()] if os.path.isfile(user_file()) else []
    return [read_file(path) for path in dict.fromkeys([*own, *nearest])]


def read_file(path: Path) -> PresetFile:
    try:
        _refuse_strangers(path)
        table = _parse(_read_text(path))
        _check_format(table.pop("format", FORMAT))
        presets = table.pop("presets", {})
        if not isinstance(presets, dict) or not all(isinstance(p, dict) for p in presets.values()):
            raise OptionError("presets must hold tables.\nBegin each preset with [presets.NAME].")
        return PresetFile(
            path,
            _read_table(table, path.parent),
            {name: _read_preset(name, each, path.parent) for name, each in presets.items()},
        )
    except OSError as error:
        raise OptionError(f"Cannot read {path}: {error.strerror}.") from None
    except OptionError as error:
        raise OptionError(f"In {path}: {error}") from None


def _refuse_strangers(path: Path) -> None:
    # The file can name commands to run, and anyone can leave one in /tmp.
    if path.lstat().st_uid not in (0, os.getuid()) and path.parent.stat().st_mode & stat.S_IWOTH:
        raise OptionError(
            "The file is another user's, in a folder that anyone can write to.\n"
            f"Put a {NAME} of your own, even an empty one, in a folder nearer to your work."
        )


def _read_text(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(_MOST_BYTES + 1)
    if len(data) > _MOST_BYTES:
        raise OptionError("The file is larger than 1 MiB.\nIs it the right one?")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise OptionError(f"Line {line} is not UTF-8.\nSave the file as UTF-8.") from None
    return re.sub(r"\r+\n?", "\n", text)


def _parse(text: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    if _ENDLESS_KEY.search(text):  # tomllib's time and memory grow with the square of its parts
        raise OptionError("A key has too many dots.\nA preset is [presets.NAME].")
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        lines = text.split("\n")
        where = re.search(r"at line (\d+)", str(error))
        number = int(where[1]) if where else len(lines)
        line = lines[number - 1].strip(" \t")
        if character := first_pasted(line.partition("#")[0]):
            raise pasted_error(character, f"Line {number} contains") from None
        raise OptionError(
            f"{error}: {line[:80]}\n"
            'Each line is key = value, with text in quotes, as in backend = "gloo".'
        ) from None


def _check_format(value: Any) -> None:
    if (number := values.whole_number(1, 10**6)(value, "format")) > FORMAT:
        raise OptionError(
            f"The file has format {number}, and this nbdist reads {FORMAT}.\nUpgrade nbdist."
        )


def _read_preset(name: str, table: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    try:
        if "preset" in table:
            raise OptionError("A preset cannot name another.\nPut what they share at the top.")
        return _read_table(table, folder)
    except OptionError as error:
        raise OptionError(f"[presets.{name}]: {error}") from None


def _read_table(table: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, dict) and key != "env":
            raise OptionError(f"Did not expect the table [{key}].\nA preset is [presets.NAME].")
        found = find_option(key, CLUSTER_OPTIONS)
        if found.name in given:
            raise OptionError(f"{key} is set twice, under two spellings.\nKeep one of them.")
        given[found.name] = read_value(found, _as_typed(found, value, folder), key)
    return given


def _as_typed(found: Option, value: Any, folder: Path) -> Any:
    """A TOML value as the option's reader takes it."""
    if isinstance(value, dict):
        return {name: _variable(name, each) for name, each in value.items()}
    if isinstance(value, datetime.time):  # time = 01:30:00
        return value.isoformat()
    if isinstance(value, str):
        if (not found.metavar or found.bare is True) and value.lower() in ("true", "false"):
            return value.lower() == "true"
        if found.name == "join_file" or (found.name == "python" and "/" in value):
            return os.path.normpath(folder / values.path(value, found.name))
    return value


def _variable(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str | float | int) or (isinstance(value, int) and abs(value) > 2**64):
        raise values.refuse(f"env.{name}", "text or a number", value)
    return str(value)
