"""What results have in common: their machine and software, and the files that they are kept in."""

from __future__ import annotations

import csv
import dataclasses
import functools
import io
import json
import math
import os
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from nbdist.errors import Error, OptionError
from nbdist.options import values
from nbdist.timings import units
from nbdist.timings.document import Presentable
from nbdist.timings.links import Site

if TYPE_CHECKING:
    from nbdist.timings.comparison import Comparison

FORMAT = 1

_NEVER_ZERO = ("bytes", "median_s", "gb_per_s", "busbw_gb_per_s")

PathLike = str | os.PathLike[str]


@dataclass(frozen=True, repr=False, kw_only=True)
class Timings(Presentable):
    kind: ClassVar[str]

    rows: tuple[Any, ...]
    created: str
    seconds: float
    machine: tuple[Site, ...]
    software: Mapping[str, str]

    @property
    def findings(self) -> list[str]:
        """What was found, in sentences."""
        return list(self.document().findings)

    @property
    def backends(self) -> list[str]:
        return list(dict.fromkeys(row.backend for row in self.rows))

    @property
    def sizes(self) -> list[int]:
        return sorted({row.bytes for row in self.rows})

    @property
    def where(self) -> str:
        hosts = list({site.node: site.host for site in self.machine}.values())
        return hosts[0] if len(hosts) == 1 else units.count(len(hosts), "node")

    def to_json(self) -> dict[str, Any]:
        head = {"format": FORMAT, "kind": self.kind, "findings": self.findings}
        return {**head, **json.loads(json.dumps(dataclasses.asdict(self)))}

    def to_csv(self, path: PathLike | None = None) -> str:
        """The rows as CSV, which is also written to `path` if one is given."""
        text = csv_text(self._records())
        if path is not None:
            write(path, text)
        return text

    def to_pandas(self) -> Any:
        return data_frame(self._records())

    def save(self, path: PathLike) -> None:
        """Write JSON for `nbdist.load_timings`. A name in .csv or .svg gives that instead."""
        suffix = suffix_of(path)
        writers = {".csv": self.to_csv, ".svg": self.svg}
        write(path, writers[suffix]() if suffix in writers else json.dumps(self.to_json()) + "\n")

    def compare(self, earlier: Timings | PathLike) -> Comparison:
        """What has changed since an earlier result, or the file that it was saved in."""
        from nbdist.timings.comparison import compare

        return compare(earlier if isinstance(earlier, Timings) else load_timings(earlier), self)

    def _records(self) -> list[dict[str, Any]]:
        return [{k: v for k, v in vars(row).items() if k != "samples_s"} for row in self.rows]


def csv_text(records: list[dict[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(records[0]) if records else [], lineterminator="\n")
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


def suffix_of(path: PathLike) -> str:
    return Path(values.text(path, "save")).suffix.lower()


def data_frame(records: list[dict[str, Any]]) -> Any:
    try:
        import pandas
    except ImportError:
        raise Error("pandas is not installed.\nInstall it: pip install pandas") from None
    return pandas.DataFrame(records)


def write(path: PathLike, text: str) -> None:
    try:
        Path(values.text(path, "save")).expanduser().write_text(text, encoding="utf-8")
    except OSError as error:
        raise OptionError(f"Cannot write {path}: {error.strerror}.\nChoose another file.") from None


def load_timings(path: PathLike) -> Timings:
    """Read the result of `p2p` or `collectives` from the JSON that `save` or --json wrote."""
    from nbdist.timings.collectives import CollectivesResult
    from nbdist.timings.p2p import P2PResult

    fix = "Give a .json file that p2p or collectives has saved."
    try:
        data = json.loads(Path(values.text(path, "load_timings")).expanduser().read_bytes())
        if isinstance(data["format"], int) and data["format"] > FORMAT:
            raise OptionError(
                f"{path} has format {data['format']}, and this nbdist reads format {FORMAT}.\n"
                "Upgrade nbdist."
            )
        kinds = {each.kind: each for each in (P2PResult, CollectivesResult)}
        result: Timings = _decode(kinds[data["kind"]], data)
        figures = [getattr(row, name, None) for row in result.rows for name in _NEVER_ZERO]
        if not figures or 0 in figures:
            raise ValueError("a measurement is missing")
        result.bundle()  # fails on rows that do not fit together
        return result
    except OptionError:
        raise
    except OSError as error:
        raise OptionError(f"Cannot read {path}: {error.strerror}.\n{fix}") from None
    except (ValueError, LookupError, TypeError, ArithmeticError, RecursionError):
        raise OptionError(f"{path} holds no timings, or they are damaged.\n{fix}") from None


def _decode(kind: Any, value: Any) -> Any:
    """A value of the annotated type, from JSON. Keys that this version lacks are passed over."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if dataclasses.is_dataclass(kind) and isinstance(kind, type) and isinstance(value, dict):
        hints = _hints(kind)
        names = (field.name for field in dataclasses.fields(kind) if field.name in value)
        return kind(**{name: _decode(hints[name], value[name]) for name in names})
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _decode(arguments[0], value)
    if origin is tuple and isinstance(value, list):
        return tuple(_decode(arguments[0], each) for each in value)
    if origin is Mapping and isinstance(value, dict):
        return {key: _decode(arguments[1], each) for key, each in value.items()}
    if kind in (int, float) and type(value) in (int, kind) and 0 <= value < math.inf:
        return value
    if kind in (str, bool) and type(value) is kind:
        return value
    raise TypeError(f"{value!r} is not {kind}")


_hints = functools.cache(typing.get_type_hints)
