"""Readers for option values. Each takes text or a Python value, and the flag to name in errors."""

import difflib
import itertools
import operator
import os
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping
from keyword import iskeyword
from typing import Any

from nbdist.errors import OptionError
from nbdist.text.ranges import LARGEST, parse_ranges

Reader = Callable[[Any, str], Any]

LONGEST = 100_000  # characters; Linux passes no argument or variable above 128 KiB to a program

_MOST_SECONDS = 36525 * 86400  # Python's own waits overflow at 292 years
_NUMBER_WORDS = ["one", "two", "three", "four", "five", "six", "seven", "eight"]
SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def brief(value: object) -> str:
    """A value as an error quotes it."""
    short = reprlib.Repr()
    short.maxstring = short.maxother = 80
    short.maxlevel = 2
    try:
        return short.repr(value)
    except ValueError:  # Python does not write out a number of over 4,300 digits
        return "a huge number"


def refuse(flag: str, wanted: str, value: object, fix: str = "") -> OptionError:
    """The error for a value of the wrong form."""
    if isinstance(value, str) and re.search(r"\$\w|\{[^{]+\}", value):
        fix = "$name and {expr} expand only when every name on the line exists in the notebook."
    return OptionError(f"{flag} takes {wanted}, not {brief(value)}.\n{fix}".strip())


def suggest(word: str, known: Iterable[str]) -> str:
    """`Did you mean …?` for the nearest known word, or nothing."""
    nearest = difflib.get_close_matches(word[:100], list(known), n=1)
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
    match = re.fullmatch(
        r"((?:[0-9]*\.)?[0-9]+(?:e[+-]?[0-9]{1,3})?)\s*([smhd]?)", str(value).strip()
    )
    total = float(match[1]) * SECONDS[match[2]] if match else 0.0
    if total <= 0:
        raise refuse(flag, "a time above zero, such as 30, 90s, 5m or 2h", value)
    if total > _MOST_SECONDS:
        raise refuse(flag, "a time of 100 years at most", value)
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
    if not isinstance(value, str) or not value.strip() or not is_passable(value):
        raise refuse(flag, "some text", value)
    if len(value) > LONGEST:
        raise refuse(flag, f"{LONGEST:,} characters at most", value)
    try:
        os.fsencode(value)
    except UnicodeEncodeError:
        fix = "Start Python in a UTF-8 locale, or with PYTHONUTF8=1."
        raise refuse(flag, "only characters that this locale has", value, fix) from None
    return value


def is_passable(text: str) -> bool:
    """Whether it could be a path, an argument or a variable."""
    try:
        return b"\0" not in text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        return False


def path(value: Any, flag: str) -> str:
    return os.path.expanduser(text(value, flag))


def folder(value: Any, flag: str) -> str:
    """From the notebook's folder, wherever the ranks are. It may begin with $SCRATCH."""
    given = path(value, flag)
    if isinstance(value, str) and (variable := re.match(r"\$(\w+|\{\w+\})", given)):
        if not (start := os.environ.get(variable[1].strip("{}"))):
            raise OptionError(f"{flag} names {variable[0]}, which is not set.\nWrite the path out.")
        given = start + given[variable.end() :]
    return os.path.abspath(given)


def switch(value: Any, flag: str) -> bool:
    if not isinstance(value, bool):
        raise OptionError(f"{flag} is on or off and takes no value, but was given {brief(value)}.")
    return value


def on_or_off(value: Any, flag: str) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return str(choice("on", "off")(value, flag))


def number_list(value: Any, flag: str) -> tuple[int, ...]:
    """`0,2-3`, one number, or several."""
    return parse_ranges(",".join(map(str, items(value, flag))), flag)


def items(value: Any, flag: str) -> list[Any]:
    """What any iterable gives, even an endless one, or else the value alone."""
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        return [value]
    found = list(itertools.islice(value, LARGEST + 2))
    if len(found) > LARGEST + 1:
        raise refuse(flag, f"{LARGEST + 1:,} values at most", value)
    return found


def several(value: Any) -> list[Any]:
    """The values of an option that may be repeated."""
    return list(value) if isinstance(value, list | tuple) else [value]


def comma_separated(value: Any, flag: str) -> list[str]:
    return [name.strip() for item in several(value) for name in text(item, flag).split(",")]


def modules(value: Any, flag: str) -> tuple[str, ...]:
    names = comma_separated(value, flag)
    for name in names:
        if not all(part.isidentifier() and not iskeyword(part) for part in name.split(".")):
            raise refuse(flag, "module names joined by commas, such as numpy,torch._dynamo", name)
    return tuple(dict.fromkeys(names))


def variables(value: Any, flag: str) -> dict[str, str]:
    """`K=V` items, or a mapping."""
    pairs = [f"{k}={v}" for k, v in value.items()] if isinstance(value, Mapping) else several(value)
    found = {}
    for item in pairs:
        if not (match := re.fullmatch(r"([A-Za-z_][A-Za-z0-9_]*)=(.*)", str(item), re.S)):
            raise refuse(flag, "NAME=VALUE", item, f"For example: {flag} NCCL_DEBUG=INFO.")
        text(match[0], flag)
        found[match[1]] = match[2]
    return found
