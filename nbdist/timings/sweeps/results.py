"""The results of `p2p` and `collectives` as users get them: shown, saved, loaded and compared."""

from __future__ import annotations

import dataclasses
import json
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from nbdist.errors import OptionError
from nbdist.options import json_file, values
from nbdist.system.nccl_settings import HOST_ID
from nbdist.text import units
from nbdist.text.ranges import format_ranges
from nbdist.text.table import group_by
from nbdist.timings import files
from nbdist.timings.document import Document, Presentable, Table, as_figure
from nbdist.timings.files import FORMAT, PathLike
from nbdist.timings.sweeps import collectives_report, p2p_picture, p2p_report
from nbdist.timings.sweeps.measurements import (
    CollectiveMeasurements,
    Measurements,
    P2PMeasurements,
    PairRow,
)
from nbdist.timings.tracing.profile import Profile

_MOST_MIB = 256
_DIVISORS = ("bytes", "median_s", "gb_per_s", "busbw_gb_per_s")
_LEAST_FIGURE = 1e-15

_NOTABLE = 1.25  # a smaller ratio is within what one run differs from the next
_ONE_LINK = 2.0  # a single pair is named if it has changed this much more than its kind
_MOST_PAIRS_NAMED = 6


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
        before = earlier if isinstance(earlier, Timings) else load_sweep(earlier)
        if before.kind != self.kind:
            raise OptionError(
                f"Cannot compare {self.kind} with {before.kind}.\n"
                f"Give an earlier result of {self.kind}."
            )
        old = {row.key: row for row in before.rows if row.median_s}
        rows = [_change(old[row.key], row) for row in self.rows if row.median_s and row.key in old]
        if not rows:
            raise OptionError(
                "The two runs have no measurement in common.\n"
                f"To repeat the earlier one, use {_options_of(before)}."
            )
        return Comparison(before, self, tuple(rows))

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


def load_sweep(path: PathLike) -> Timings:
    """For a comparison."""
    if isinstance(result := load_timings(path), Profile):
        raise OptionError(
            f"{path} holds a profile, which cannot be compared.\n"
            "Give a .json file that p2p or collectives has saved."
        )
    return result


def load_timings(path: PathLike) -> Timings | Profile:
    """Read the result of `p2p`, `collectives` or --profile from the JSON that it was saved as."""
    fix = "Give a .json file that p2p or collectives has saved, or the trace of a profiled cell."
    kinds = {each.kind: each for each in (P2PResult, CollectivesResult)}
    name = values.path(path, "load_timings")
    try:
        data = json_file.read_object(name, _MOST_MIB)
        if (version := json_file.decode(int, data.get("format"), key="format")) > FORMAT:
            raise OptionError(
                f"{path} has format {version}, and this nbdist reads format {FORMAT}.\n"
                "Upgrade nbdist."
            )
        kind = json_file.decode(str, data.get("kind"), key="kind")
        if kind == "trace" and "profile" in data:
            return Profile.from_json(data["profile"])
        if kind not in kinds:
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


@dataclass(frozen=True)
class Change:
    backend: str
    what: str  # a pair, or an operation
    kind: str  # of the link, or the operation again
    bytes: int
    median_s_before: float
    median_s: float
    gb_per_s_before: float
    gb_per_s: float

    @property
    def slowdown(self) -> float:
        return self.median_s / self.median_s_before


@dataclass(frozen=True, repr=False)
class Comparison(Presentable):
    """What has changed between two results."""

    before: Measurements
    now: Measurements
    rows: tuple[Change, ...]  # for what both runs measured

    def to_pandas(self) -> Any:
        return files.data_frame([{**vars(row), "slowdown": row.slowdown} for row in self.rows])

    def document(self) -> Document:
        groups = group_by(self.rows, lambda row: (row.backend, row.kind, row.bytes))
        heading = ["backend", "kind", "size", "time before", "now", "ratio"]
        heading += ["bandwidth before", "now", "ratio"]
        lines = [
            [backend, kind, units.size(size), *_figures(rows)]
            for (backend, kind, size), rows in groups.items()
        ]
        return Document(
            f"Compared with the run of {self.before.created} on {self.before.where}",
            [*self._findings(groups), *self._differences()],
            [Table("Medians; a ratio is now over before", heading, lines, labels=2)],
        )

    def _findings(self, groups: dict[tuple[str, str, int], list[Change]]) -> Iterator[str]:
        ratios = {key: statistics.median(r.slowdown for r in rows) for key, rows in groups.items()}
        (backend, kind, size), ratio = max(ratios.items(), key=lambda each: _size_of(each[1]))
        if _size_of(ratio) < _NOTABLE:
            yield f"No median time in the table has changed by as much as {units.times(_NOTABLE)}."
        else:
            yield (
                f"The largest change: {kind} at {units.size(size)} over {backend} is "
                f"{_said(ratio)}."
            )
        odd = max(self.rows, key=lambda row: _size_of(row.slowdown))
        if _size_of(odd.slowdown / ratios[odd.backend, odd.kind, odd.bytes]) >= _ONE_LINK:
            yield (
                f"Of single pairs, {odd.what} at {units.size(odd.bytes)} over {odd.backend} has "
                f"changed most: it is {_said(odd.slowdown)}."
            )

    def _differences(self) -> Iterator[str]:
        before, now = _facts(self.before), _facts(self.now)
        changed = [
            f"{name} was {before.get(name, 'not set')} and is {now.get(name, 'not set')}"
            for name in {**before, **now}
            if before.get(name) != now.get(name)
        ]
        if changed:
            yield f"Also changed: {'; '.join(changed)}."
        if unmatched := len(self.before.rows) + len(self.now.rows) - 2 * len(self.rows):
            yield f"Left out: {units.count(unmatched, 'row')} without figures from both runs."


def _options_of(result: Any) -> str:
    options = f"--backend {','.join(result.backends)} --sizes {','.join(map(str, result.sizes))}"
    if result.kind == "collectives":
        ops = ",".join(dict.fromkeys(row.op for row in result.rows))
        return f"{options} --ops {ops} --ranks {format_ranges(result.members)}"
    if len(result.pairs) > _MOST_PAIRS_NAMED:
        return f"{options} on {len(result.machine)} ranks"
    return f"{options} --pairs {','.join(f'{src}:{dst}' for src, dst in result.pairs)}"


def _change(old: Any, new: Any) -> Change:
    if isinstance(new, PairRow):
        what, kind, rate = f"{new.src} → {new.dst}", new.label, "gb_per_s"
    else:
        what, kind, rate = new.op, new.op, "busbw_gb_per_s"
    rates = getattr(old, rate), getattr(new, rate)
    return Change(new.backend, what, kind, new.bytes, old.median_s, new.median_s, *rates)


def _figures(rows: Sequence[Change]) -> Iterator[str]:
    for name, spell in (("median_s", units.duration), ("gb_per_s", units.rate)):
        before, now = (
            statistics.median(getattr(r, n) for r in rows) for n in (f"{name}_before", name)
        )
        yield from (spell(before), spell(now), f"{now / before:.2f}")


def _facts(result: Measurements) -> dict[str, str]:
    return {
        "the machine": result.where,
        "the number of ranks": str(len(result.machine)),
        "the device": result.machine[0].device_name,
        "--share-gpus": "in use" if any(r.sockets_only for r in result.machine) else "not in use",
        # No two runs have the same one.
        **{name: value for name, value in result.software.items() if name != HOST_ID},
    }


def _size_of(ratio: float) -> float:
    return max(ratio, 1 / ratio)


def _said(slowdown: float) -> str:
    return f"{units.times(_size_of(slowdown))} {'slower' if slowdown > 1 else 'faster'}"
