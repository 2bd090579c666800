"""Readers for option values. Each takes text or a Python value, and the flag to name in errors."""

from __future__ import annotations

import difflib
import math
import operator
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from nbdist.errors import OptionError
from nbdist.ranges import parse_ranges

Reader = Callable[[Any, str], Any]

_NUMBER_WORDS = ["one", "two", "three", "four", "five", "six", "seven", "eight"]
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def refuse(flag: str, wanted: str, value: object, fix: str = "") -> OptionError:
    """The error for a value of the wrong form."""
    if isinstance(value, str) and re.search(r"\$\w|\{.+\}", value):
        fix = "$name and {expr} expand only when every name on the line exists in the notebook."
    return OptionError(f"{flag} takes {wanted}, not {value!r}.\n{fix}".strip())


def suggest(word: str, known: Iterable[str]) -> str:
    """`Did you mean …?` for the nearest known word, or nothing."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f"Did you mean {nearest[0]}?" if nearest else ""


def whole_number(least: int, most: int) -> Reader:
    def read(value: Any, flag: str) -> int:
        wanted = f"a whole number from {least} to {most}"
        if isinstance(value, str) and re.fullmatch(r"\s*[+-]?[0-9]{1,18}\s*", value):
            number = int(value)
        elif hasattr(value, "__index__") and not isinstance(value, bool):
            number = operator.index(value)
        elif isinstance(value, str) and value in ("auto", "gpu", "cpu"):  # as torchrun takes
            raise refuse(flag, wanted, value, f"Leave {flag} out to get the automatic value.")
        else:
            example = _NUMBER_WORDS.index(value) + 1 if value in _NUMBER_WORDS else least
            raise refuse(flag, wanted, value, f"Write it in digits: {flag} {example}.")
        if not least <= number <= most:
            raise refuse(flag, wanted, number, f"Try {flag} {min(max(number, least), most)}.")
        return number

    return read


def seconds(value: Any, flag: str) -> float:
    """A positive time: seconds, or a number with s, m, h or d."""
    match = re.fullmatch(r"\s*([0-9]*\.?[0-9]+(?:e-?[0-9]{1,2})?)\s*([smhd]?)\s*", str(value))
    total = float(match[1]) * _SECONDS[match[2]] if match else 0.0
    if not 0 < total < math.inf:
        raise refuse(flag, "a time above zero, such as 30, 90s, 5m or 2h", value)
    return total


def choice(*choices: str) -> Reader:
    def read(value: Any, flag: str) -> str:
        if not isinstance(value, str) or value not in choices:
            wanted = f"{', '.join(choices[:-1])} or {choices[-1]}"
            raise refuse(flag, wanted, value, suggest(str(value).lower(), choices))
        return value

    return read


def text(value: Any, flag: str) -> str:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise refuse(flag, "some text", value)
    return value


def switch(value: Any, flag: str) -> bool:
    if not isinstance(value, bool):
        raise OptionError(f"{flag} is on or off and takes no value, but was given {value!r}.")
    return value


def number_list(value: Any, flag: str) -> tuple[int, ...]:
    """`0,2-3`, one number, or several."""
    if isinstance(value, Iterable) and not isinstance(value, str):
        value = ",".join(map(str, value))
    return parse_ranges(str(value), flag)


def several(value: Any) -> list[Any]:
    """The values of an option that may be repeated."""
    return list(value) if isinstance(value, list | tuple) else [value]


def modules(value: Any, flag: str) -> tuple[str, ...]:
    names = [name.strip() for item in several(value) for name in text(item, flag).split(",")]
    for name in names:
        if not all(part.isidentifier() for part in name.split(".")):
            raise refuse(flag, "module names joined by commas, such as numpy,torch._dynamo", name)
    return tuple(dict.fromkeys(names))


def variables(value: Any, flag: str) -> dict[str, str]:
    """`K=V` items, or a mapping."""
    items = [f"{k}={v}" for k, v in value.items()] if isinstance(value, Mapping) else several(value)
    found = {}
    for item in items:
        match = re.fullmatch(r"([A-Za-z_][A-Za-z0-9_]*)=([^\0]*)", str(item))
        if not match:
            raise refuse(flag, "NAME=VALUE", item, f"For example: {flag} NCCL_DEBUG=INFO.")
        found[match[1]] = match[2]
    return found
