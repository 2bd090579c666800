"""What results have in common: their machine and software, and the files that they are kept in."""

from __future__ import annotations

import csv
import dataclasses
import io
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from nbdist.errors import Error, OptionError
from nbdist.options import json_file, values
from nbdist.text import units
from nbdist.timings.document import Presentable
from nbdist.timings.links import RankLocation

if TYPE_CHECKING:
    from nbdist.timings.comparison import Comparison

FORMAT = 1

_MOST_MIB = 256
_DIVISORS = ("bytes", "median_s", "gb_per_s", "busbw_gb_per_s")
_LEAST_FIGURE = 1e-15

PathLike = str | os.PathLike[str]


@dataclass(frozen=True, repr=False, kw_only=True)
class Timings(Presentable):
    kind: ClassVar[str]

    rows: tuple[Any, ...]
    created: str
    seconds: float
    machine: tuple[RankLocation, ...]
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
        Path(values.path(path, "save")).write_text(text, encoding="utf-8")
    except OSError as error:
        raise OptionError(f"Cannot write {path}: {error.strerror}.\nChoose another file.") from None


def load_timings(path: PathLike) -> Timings:
    """Read the result of `p2p` or `collectives` from the JSON that `save` or --json wrote."""
    from nbdist.timings.collectives import CollectivesResult
    from nbdist.timings.p2p import P2PResult

    fix = "Give a .json file that p2p or collectives has saved."
    kinds = {each.kind: each for each in (P2PResult, CollectivesResult)}
    name = values.path(path, "load_timings")
    try:
        data = json_file.read_object(name, _MOST_MIB)
        if (version := json_file.decode(int, data.get("format"), key="format")) > FORMAT:
            raise OptionError(
                f"{path} has format {version}, and this nbdist reads format {FORMAT}.\n"
                "Upgrade nbdist."
            )
        if (kind := json_file.decode(str, data.get("kind"), key="kind")) not in kinds:
            raise ValueError(f"its kind is {values.brief(kind)}")
        result: Timings = json_file.decode(kinds[kind], data)
        _check_whole(result)
        return result
    except OptionError:
        raise
    except OSError as error:
        raise OptionError(f"Cannot read {path}: {error.strerror}.\n{fix}") from None
    except ValueError as error:
        raise OptionError(
            f"{path} holds no timings, or they are damaged: {error}.\n{fix}"
        ) from None


def _check_whole(result: Timings) -> None:
    """Raises ValueError unless the result can be shown and compared."""
    if not (result.rows and result.machine):
        raise ValueError("it has no rows, or no machine")
    for number, row in enumerate(result.rows):
        if getattr(row, "unsupported", "") and row.median_s is None:
            continue
        for name in _DIVISORS:
            if (getattr(row, name, 1) or 0) < _LEAST_FIGURE:
                raise ValueError(f"row {number} has no {name}")
    try:
        result.bundle()
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError):
        raise ValueError("its rows do not fit together") from None
