"""Laying flags over a preset, and the preset over the defaults of `nbdist.toml`."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nbdist.errors import OptionError
from nbdist.options import launching, preset_file
from nbdist.options.cluster import ClusterOptions
from nbdist.options.parser import flag_of
from nbdist.options.preset_file import PresetFile
from nbdist.options.values import suggest

_FLAG = "flag"


class _OptionLayer(NamedTuple):
    source: str
    given: Mapping[str, Any]


def resolve(
    given: Mapping[str, Any], earlier: ClusterOptions | None = None, folder: Path | None = None
) -> ClusterOptions:
    """The options for a start with these flags, or for a restart of a cluster that has `earlier`.

    A restart reads the files again and keeps the earlier flags, except where a preset that is new
    to the cluster sets the same option.
    """
    files = preset_file.find_files(folder)
    defaults = [_OptionLayer(str(file.path), file.defaults) for file in files]
    kept, flags = (
        _OptionLayer(_FLAG, _flags_of(earlier) if earlier else {}),
        _OptionLayer(_FLAG, given),
    )
    names = (layer.given.get("preset") for layer in (flags, kept, *reversed(defaults)))
    preset = _preset(next(filter(None, names), None), files)
    if earlier and given.get("preset", earlier.preset) != earlier.preset:
        return _combine([*defaults, _without(kept, given), *preset, flags])
    return _combine([*defaults, *preset, _without(kept, given), flags])


def asked_of(running: ClusterOptions, given: Mapping[str, Any]) -> dict[str, Any]:
    """What these flags ask of a running cluster, with the preset that they name spelled out."""
    if not {"preset", "env"} & set(given):
        return dict(given)
    wanted = resolve(given, running)
    preset = _preset(given.get("preset"), preset_file.find_files())
    named = {*given, *(name for layer in preset for name in layer.given)}
    return {name: value for name, value in wanted.given().items() if name in named}


def _without(layer: _OptionLayer, names: Mapping[str, Any]) -> _OptionLayer:
    """Variables add up, so only an empty `env` takes the earlier ones away."""
    gone = set(names) - ({"env"} if names.get("env") else set())
    return _OptionLayer(
        layer.source, {n: value for n, value in layer.given.items() if n not in gone}
    )


def _preset(name: str | None, files: Sequence[PresetFile]) -> list[_OptionLayer]:
    """The preset of this name. The project's takes the place of the user's."""
    if name is None:
        return []
    for file in reversed(files):
        if name in file.presets:
            return [_OptionLayer(f"preset {name} in {file.path}", file.presets[name])]
    if not files:
        raise OptionError(
            f"There is no preset {name}: no {preset_file.NAME} is in the working folder, above it, "
            f"or in {preset_file.user_file().parent}.\nWrite one with a table [presets.{name}]."
        )
    known = sorted({each for file in files for each in file.presets})
    fix = f"The presets are {', '.join(known)}." if known else f"Add a table [presets.{name}]."
    raise OptionError(
        f"There is no preset {name} in {' or '.join(str(file.path) for file in files)}.\n"
        f"{suggest(name, known) or fix}"
    )


def _combine(layers: Sequence[_OptionLayer]) -> ClusterOptions:
    """Later layers win. Only the outcome is checked, as one layer may need another's options."""
    chosen: dict[str, Any] = {}
    sources: dict[str, str] = {}
    variables: dict[str, str] = {}  # where each one of --env came from
    for source, given in layers:
        for name in _displaced(chosen, given) & set(chosen):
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
    except OptionError as error:
        blamed = [
            f"{flag_of(name)} comes from {source}."
            for name, source in sources.items()
            if source != _FLAG and re.search(rf"{flag_of(name)}(?![\w-])", str(error))
        ]
        raise OptionError("\n".join([str(error), *blamed])) from None


def _displaced(chosen: Mapping[str, Any], given: Mapping[str, Any]) -> set[str]:
    """Earlier options that cannot stand beside these."""
    gone = launching.displaced_by(given)
    if given.get("device") == "cpu":
        gone.add("gpus")
    if given.get("gpus") and chosen.get("device") == "cpu":
        gone.add("device")
    return gone


def _flags_of(options: ClusterOptions) -> dict[str, Any]:
    flags = {name: v for name, v in options.given().items() if options.sources[name] == _FLAG}
    if typed := [name for name, source in options.env_sources.items() if source == _FLAG]:
        flags["env"] = {name: options.env[name] for name in typed if name in options.env}
    return flags
