"""The form for starting a cluster, made from the cluster options and checked by their readers."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nbdist.errors import OptionError
from nbdist.options import presets
from nbdist.options.cluster import CLUSTER_OPTIONS, ClusterOptions, spell_options
from nbdist.options.launching import SLURM_OPTIONS
from nbdist.options.parser import Option, read_keywords, split_line

# In plain view. Slurm's options and all others are behind a heading each.
_FIRST = ("launcher", "nproc", "nnodes", "backend", "gpus", "share_gpus", "bind", "preset")


@dataclass(frozen=True)
class Form:
    texts: Mapping[str, str]  # as typed, by option
    given: Mapping[str, Any]
    errors: Mapping[str, str]  # by option; under "" if no single one is at fault

    @property
    def magic(self) -> str:
        # IPython would take single braces for an expression.
        options = spell_options(self.given).replace("{", "{{").replace("}", "}}")
        # Beside those or an apostrophe, it loses track of quotes and expands a quoted $name.
        if any(mark in options for mark in ("{", "}", '"\'"')):
            options = options.replace("$", "$''")
        return f"%nbdist start {options}".rstrip()


def fields() -> list[dict[str, Any]]:
    order = {name: place for place, name in enumerate(_FIRST)}
    options = sorted(CLUSTER_OPTIONS, key=lambda option: order.get(option.name, len(order)))
    return [_field(option) for option in options]


def _field(option: Option) -> dict[str, Any]:
    words = option.metavar.split("|")
    choices = [word for word in words if word.islower()]
    default = getattr(ClusterOptions, option.name, None)
    section = "Slurm" if option.name in SLURM_OPTIONS else "More options"
    return {
        "name": option.name,
        "flag": option.flag,
        "help": option.help,
        "hint": default if isinstance(default, str) else option.metavar,
        "kind": "switch" if not option.metavar else "choice" if choices == words else "text",
        "choices": choices,
        "section": "" if option.name in _FIRST else section,
    }


def check(texts: Mapping[str, str]) -> Form:
    given: dict[str, Any] = {}
    errors: dict[str, str] = {}
    for option in CLUSTER_OPTIONS:
        if text := texts.get(option.name, "").strip():
            try:
                value = True if not option.metavar else split_line(text) if option.repeats else text
                given.update(read_keywords({option.name: value}, [option]))
            except OptionError as error:
                errors[option.name] = str(error)
    if not errors:
        try:
            presets.resolve(given)
        except OptionError as error:
            errors[_at_fault(str(error), given)] = str(error)
    return Form(dict(texts), given, errors)


def _at_fault(message: str, given: Mapping[str, Any]) -> str:
    """The first of the given options that an error names."""
    for word in re.findall(r"(?<=--)[a-z][a-z-]*|\bpreset\b", message):
        if word.replace("-", "_") in given:
            return str(word.replace("-", "_"))
    return ""
