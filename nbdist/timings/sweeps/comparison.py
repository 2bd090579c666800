"""What has changed between two results."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from nbdist.errors import OptionError
from nbdist.system.nccl_settings import HOST_ID
from nbdist.text import units
from nbdist.text.ranges import format_ranges
from nbdist.timings.document import Document, Presentable, Table
from nbdist.timings.files import data_frame
from nbdist.timings.sweeps.measurements import Measurements
from nbdist.timings.sweeps.rows import PairRow

_NOTABLE = 1.25  # a smaller ratio is within what one run differs from the next
_ONE_LINK = 2.0  # a single pair is named if it has changed this much more than its kind
_MOST_PAIRS_NAMED = 6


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
    before: Measurements
    now: Measurements
    rows: tuple[Change, ...]  # for what both runs measured

    def to_pandas(self) -> Any:
        return data_frame([{**vars(row), "slowdown": row.slowdown} for row in self.rows])

    def document(self) -> Document:
        groups: dict[tuple[str, str, int], list[Change]] = {}
        for row in self.rows:
            groups.setdefault((row.backend, row.kind, row.bytes), []).append(row)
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


def compare(before: Measurements, now: Measurements) -> Comparison:
    if before.kind != now.kind:
        raise OptionError(
            f"Cannot compare {now.kind} with {before.kind}.\nGive an earlier result of {now.kind}."
        )
    earlier = {row.key: row for row in before.rows if row.median_s}
    rows = [_change(earlier[r.key], r) for r in now.rows if r.median_s and r.key in earlier]
    if not rows:
        raise OptionError(
            "The two runs have no measurement in common.\n"
            f"To repeat the earlier one, use {_options_of(before)}."
        )
    return Comparison(before, now, tuple(rows))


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
        "--share-gpus": "in use" if any(s.sockets_only for s in result.machine) else "not in use",
        # No two runs have the same one.
        **{name: value for name, value in result.software.items() if name != HOST_ID},
    }


def _size_of(ratio: float) -> float:
    return max(ratio, 1 / ratio)


def _said(slowdown: float) -> str:
    return f"{units.times(_size_of(slowdown))} {'slower' if slowdown > 1 else 'faster'}"
