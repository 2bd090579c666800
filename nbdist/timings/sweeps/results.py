"""The results of `p2p` and `collectives` as users get them: shown, saved, loaded and compared."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

from nbdist.errors import OptionError
from nbdist.options import json_file, values
from nbdist.timings import files
from nbdist.timings.document import Document, Presentable, as_figure
from nbdist.timings.files import FORMAT, PathLike
from nbdist.timings.sweeps import collectives_report, p2p_picture, p2p_report
from nbdist.timings.sweeps.comparison import Comparison, compare
from nbdist.timings.sweeps.measurements import CollectiveMeasurements, Measurements, P2PMeasurements

_MOST_MIB = 256
_DIVISORS = ("bytes", "median_s", "gb_per_s", "busbw_gb_per_s")
_LEAST_FIGURE = 1e-15


class Timings(Measurements, Presentable):
    @property
    def findings(self) -> list[str]:
        """What was found, in sentences."""
        return list(self.document().findings)

    def to_json(self) -> dict[str, Any]:
        head = {"format": FORMAT, "kind": self.kind, "findings": self.findings}
        return {**head, **json.loads(json.dumps(dataclasses.asdict(self)))}

    def to_csv(self, path: PathLike | None = None) -> str:
        """The rows as CSV, which is also written to `path` if one is given."""
        text = files.csv_text(self._records())
        if path is not None:
            files.write(path, text)
        return text

    def to_pandas(self) -> Any:
        return files.data_frame(self._records())

    def save(self, path: PathLike) -> None:
        """Write JSON for `nbdist.load_timings`. A name in .csv or .svg gives that instead."""
        files.save(path, self.to_json, self.to_csv, self.svg)

    def compare(self, earlier: Timings | PathLike) -> Comparison:
        """What has changed since an earlier result, or the file that it was saved in."""
        return compare(earlier if isinstance(earlier, Timings) else load_timings(earlier), self)

    def _records(self) -> list[dict[str, Any]]:
        return [{k: v for k, v in vars(row).items() if k != "samples_s"} for row in self.rows]


@dataclass(frozen=True, repr=False, kw_only=True)
class P2PResult(P2PMeasurements, Timings):
    """A row for each backend, source, destination and size. It displays itself in a notebook."""

    def document(self) -> Document:
        return p2p_report.document(self)

    def svg(self) -> str:
        return p2p_picture.draw(self)

    def html(self) -> str:
        return self.document().html(as_figure(self.svg(), p2p_picture.exploration(self)))


@dataclass(frozen=True, repr=False, kw_only=True)
class CollectivesResult(CollectiveMeasurements, Timings):
    """A row for each backend, operation and size. It displays itself in a notebook."""

    def document(self) -> Document:
        return collectives_report.document(self)

    def svg(self) -> str:
        return collectives_report.draw(self)


def load_timings(path: PathLike) -> Timings:
    """Read the result of `p2p` or `collectives` from the JSON that `save` or --json wrote."""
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
