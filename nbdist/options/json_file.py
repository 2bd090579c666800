"""Reading a JSON file that may hold anything, into values of known types."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import re
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any

from nbdist.options.values import brief, is_passable

_LARGEST = 2**63
# Control characters, and others that no picture or terminal can hold.
_UNSHOWABLE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")

_hints = functools.cache(typing.get_type_hints)


def read_object(path: str | os.PathLike[str], most_mib: int) -> dict[str, Any]:
    """In UTF-8, -16 or -32. Raises OSError, or ValueError with a cause that can follow a colon."""
    data = bytearray()
    with open(path, "rb") as file:
        while chunk := file.read(2**20):
            data += chunk
            if len(data) > most_mib * 2**20:
                raise ValueError(f"it is larger than {most_mib} MiB")
    try:
        found = json.loads(data)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8") from None
    if not isinstance(found, dict):
        raise ValueError("it is not a JSON object")
    return found


def showable(text: str) -> str:
    return _UNSHOWABLE.sub("\ufffd", text)


def for_system(text: str) -> str:
    """Text for a path, an argument or a variable, which must stay as it is."""
    if not is_passable(text):
        raise ValueError(f"{brief(text)} is damaged text")
    return text


def decode(kind: Any, value: Any, text: Callable[[str], str] = showable, key: str = "") -> Any:
    """A value of the annotated type, whose strings have passed through `text`.

    Numbers are finite and not negative. Keys that this version lacks are passed over. Raises
    ValueError, with a cause that can follow a colon.
    """
    if kind in (int, float) and type(value) in (int, kind) and 0 <= value < _LARGEST:
        return value
    if kind in (str, bool) and type(value) is kind:
        return text(value) if kind is str else value
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if dataclasses.is_dataclass(kind) and isinstance(kind, type) and isinstance(value, dict):
        known = {}
        for field in dataclasses.fields(kind):
            if (name := field.name) in value:
                known[name] = decode(_hints(kind)[name], value[name], text, name)
            elif field.default is field.default_factory is dataclasses.MISSING:
                raise ValueError(f"it lacks the key {name!r}")
        return kind(**known)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else decode(arguments[0], value, text, key)
    if origin in (tuple, list) and isinstance(value, list):
        alike = origin is list or arguments[-1] is ...
        kinds = arguments[:1] * len(value) if alike else arguments
        if len(kinds) == len(value):
            return origin(decode(k, each, text, key) for k, each in zip(kinds, value, strict=True))
    if origin in (dict, Mapping) and isinstance(value, dict):
        return {text(name): decode(arguments[1], each, text, key) for name, each in value.items()}
    raise ValueError(f"{key} cannot be {brief(value)}")
