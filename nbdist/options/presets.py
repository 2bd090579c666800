"""Reading `nbdist.toml`, and laying flags over a preset and the preset over the defaults."""

import codecs
import datetime
import os
import re
import stat
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nbdist.errors import OptionError
from nbdist.options import launching, values
from nbdist.options.cluster import CLUSTER_OPTIONS, ClusterOptions
from nbdist.options.parser import (
    Option,
    find_option,
    first_pasted,
    flag_of,
    pasted_error,
    read_value,
)

FILE_NAME = "nbdist.toml"
FORMAT = 1

_FLAG = "flag"
_MOST_BYTES = 2**20
_ENDLESS_KEY = re.compile(
    r"""^[ \t\[]*(?:(?:[\w-]+|"[^"\n]*"|'[^'\n]*')[ \t]*\.[ \t]*){50}""", re.M
)


class _OptionLayer(NamedTuple):
    source: str
    given: Mapping[str, Any]


class _PresetFile(NamedTuple):
    path: Path
    defaults: Mapping[str, Any]
    presets: Mapping[str, Mapping[str, Any]]


def resolve(
    given: Mapping[str, Any], earlier: ClusterOptions | None = None, folder: Path | None = None
) -> ClusterOptions:
    """The options for a start with these flags, or for a restart of a cluster that has `earlier`.

    A restart reads the files again and keeps the earlier flags, except where a preset that is new
    to the cluster sets the same option.
    """
    files = _find_files(folder)
    defaults = [_OptionLayer(str(file.path), file.defaults) for file in files]
    kept, flags = _kept_flags(earlier, given), _OptionLayer(_FLAG, given)
    names = (layer.given.get("preset") for layer in (flags, kept, *reversed(defaults)))
    preset = _preset(next(filter(None, names), None), files)
    if earlier and given.get("preset", earlier.preset) != earlier.preset:
        return _combine([*defaults, kept, *preset, flags])
    return _combine([*defaults, *preset, kept, flags])


def asked_of(running: ClusterOptions, given: Mapping[str, Any]) -> dict[str, Any]:
    """What these flags ask of a running cluster, with the preset that they name spelled out."""
    if not {"preset", "env"} & set(given):
        return dict(given)
    wanted = resolve(given, running)
    preset = _preset(given.get("preset"), _find_files())
    named = {*given, *(name for layer in preset for name in layer.given)}
    return {name: value for name, value in wanted.given().items() if name in named}


def _kept_flags(earlier: ClusterOptions | None, given: Mapping[str, Any]) -> _OptionLayer:
    """The earlier flags that these do not replace."""
    if earlier is None:
        return _OptionLayer(_FLAG, {})
    flags = {name: v for name, v in earlier.given().items() if earlier.sources[name] == _FLAG}
    if typed := [name for name, source in earlier.env_sources.items() if source == _FLAG]:
        flags["env"] = {name: earlier.env[name] for name in typed if name in earlier.env}
    # Variables add up, so only an empty `env` takes the earlier ones away.
    gone = set(given) - ({"env"} if given.get("env") else set())
    return _OptionLayer(_FLAG, {name: flags[name] for name in flags if name not in gone})


def _preset(name: str | None, files: Sequence[_PresetFile]) -> list[_OptionLayer]:
    """The preset of this name. The project's takes the place of the user's."""
    if name is None:
        return []
    for file in reversed(files):
        if name in file.presets:
            return [_OptionLayer(f"preset {name} in {file.path}", file.presets[name])]
    if not files:
        raise OptionError(
            f"There is no preset {name}: no {FILE_NAME} is in the working folder, above it, "
            f"or in {_user_file().parent}.\nWrite one with a table [presets.{name}]."
        )
    known = sorted({each for file in files for each in file.presets})
    fix = f"The presets are {', '.join(known)}." if known else f"Add a table [presets.{name}]."
    raise OptionError(
        f"There is no preset {name} in {' or '.join(str(file.path) for file in files)}.\n"
        f"{values.suggest(name, known) or fix}"
    )


def _combine(layers: Sequence[_OptionLayer]) -> ClusterOptions:
    """Later layers win. Only the outcome is checked, as one layer may need another's options."""
    chosen: dict[str, Any] = {}
    sources: dict[str, str] = {}
    variables: dict[str, str] = {}  # where each one of --env came from
    for source, given in layers:
        for name in launching.displaced(chosen, given):
            del chosen[name], sources[name]
        env = {**chosen.get("env", {}), **given.get("env", {})}
        chosen.update(given)
        sources.update(dict.fromkeys(given, source))
        if "env" in given:
            variables.update(dict.fromkeys(given["env"], source))
            chosen["env"] = env
            each = "; ".join(f"{name}: {where}" for name, where in variables.items())
            places = set(variables.values()) or {source}
            sources["env"] = each if len(places) > 1 else places.pop()
    try:
        return ClusterOptions(**chosen, sources=sources, env_sources=variables)
    except launching.OptionConflict as error:
        blamed = [
            f"{flag_of(name)} comes from {source}."
            for name, source in sources.items()
            if source != _FLAG and name in error.names
        ]
        raise OptionError("\n".join([str(error), *blamed])) from None


def _user_file() -> Path:
    folder = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return Path(folder, "nbdist", FILE_NAME)


def _find_files(folder: Path | None = None) -> list[_PresetFile]:
    """The user's file, then the nearest one from this folder upwards. Either may be missing."""
    try:
        start = (folder or Path()).resolve()
        candidates = [each / FILE_NAME for each in (start, *start.parents)]
    except FileNotFoundError:  # the working folder was deleted
        candidates = []
    nearest = [path for path in candidates if os.path.isfile(path)][:1]
    own = [_user_file()] if os.path.isfile(_user_file()) else []
    return [_read_file(path) for path in dict.fromkeys([*own, *nearest])]


def _read_file(path: Path) -> _PresetFile:
    try:
        _refuse_strangers(path)
        table = _parse(_read_text(path))
        if (found := values.whole_number(1, 10**6)(table.pop("format", FORMAT), "format")) > FORMAT:
            raise OptionError(
                f"The file has format {found}, and this nbdist reads {FORMAT}.\nUpgrade nbdist."
            )
        presets = table.pop("presets", {})
        if not isinstance(presets, dict) or not all(isinstance(p, dict) for p in presets.values()):
            raise OptionError("presets must hold tables.\nBegin each preset with [presets.NAME].")
        return _PresetFile(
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
            f"Put a {FILE_NAME} of your own, even an empty one, in a folder nearer to your work."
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
        is_folder = found.name == "autosave" and value != "off" and not value.startswith("$")
        if is_folder or found.name == "join_file" or (found.name == "python" and "/" in value):
            return os.path.normpath(folder / values.path(value, found.name))
    return value


def _variable(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str | float | int) or (isinstance(value, int) and abs(value) > 2**64):
        raise values.refuse(f"env.{name}", "text or a number", value)
    return str(value)
