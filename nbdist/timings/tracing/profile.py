"""The result of `%%distributed --profile`, as it is shown, saved and loaded."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from nbdist.options import json_file
from nbdist.text import units
from nbdist.text.ranges import name_ranks
from nbdist.timings import files
from nbdist.timings.document import Document, Presentable, Table
from nbdist.timings.tracing import shares
from nbdist.timings.tracing.activity import COMMUNICATION, CPU, GPU, RANGE

_MOST_OPERATORS = 12
_MOST_RANGES = 6
_MOST_RANKS = 16
_STANDS_OUT = 1.2  # over the median
_NAME_WIDTH = 40
_PARTS = (
    "Compute: in torch's operators, or on a GPU in kernels, even beside a transfer. Waiting: "
    "otherwise in a call that a peer has not begun. Communication: otherwise in a call. Other: the "
    "rest, such as Python, sleep and loading data. Caused: the others' waiting for it, summed."
)


@dataclass(frozen=True)
class RankRow:
    """Compute, communication, waiting and other add up to `seconds`."""

    rank: int
    seconds: float  # that the profile covers
    compute_s: float
    communication_s: float
    waiting_s: float
    other_s: float
    caused_s: float  # how long other ranks waited for this one, summed
    peak_cpu_bytes: int | None  # resident
    peak_gpu_bytes: int | None  # in tensors

    @property
    def parts(self) -> tuple[float, ...]:
        return self.compute_s, self.communication_s, self.waiting_s, self.other_s

    @property
    def figures(self) -> tuple[float | None, ...]:
        return self.seconds, *self.parts, self.caused_s, self.peak_cpu_bytes, self.peak_gpu_bytes


@dataclass(frozen=True)
class OperatorRow:
    """The time that each rank spent in one operator, less that of the operators inside it."""

    name: str
    kind: str  # operator, communication, or range: that of record_function, with all inside it
    device: str  # whose time it is: CPU or GPU
    calls: int  # on the highest rank. For a GPU, kernels.
    lowest_s: float
    lowest_rank: int
    median_s: float
    highest_s: float
    highest_rank: int


@dataclass(frozen=True, repr=False)
class Profile(Presentable):
    kind: ClassVar[str] = "profile"

    seconds: float
    ranks: tuple[RankRow, ...]
    operators: tuple[OperatorRow, ...]  # of each device, the highest first
    stragglers: tuple[int, ...] = ()  # there are several if none stands out
    findings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    def to_json(self) -> dict[str, Any]:
        rows = {name: list(map(vars, getattr(self, name))) for name in ("ranks", "operators")}
        lists = {name: list(getattr(self, name)) for name in ("stragglers", "findings", "notes")}
        return {"seconds": self.seconds, **rows, **lists}

    @staticmethod
    def from_json(data: Any) -> Profile:
        """Raises ValueError, with a cause that can follow a colon."""
        profile: Profile = json_file.decode(Profile, data, key="profile")
        if not profile.ranks:
            raise ValueError("its profile has no ranks")
        return profile

    def to_csv(self) -> str:
        return files.csv_text(list(map(dataclasses.asdict, self.operators)))

    def to_pandas(self) -> Any:
        """The operators."""
        return files.data_frame(list(map(dataclasses.asdict, self.operators)))

    def svg(self) -> str:
        late = self.stragglers[0] if len(self.stragglers) == 1 else None
        return shares.draw({row.rank: row.parts for row in self.ranks}, late)

    def document(self) -> Document:
        ranks = name_ranks(row.rank for row in self.ranks)
        tables = [*self._operator_tables(), self._rank_table()]
        notes = [_PARTS]
        if any(row.kind == COMMUNICATION for row in self.operators):
            notes.append("The row of a collective, send or receive includes waiting for peers.")
        findings = [*self.findings, *["No operator was recorded."] * (not self.operators)]
        title = f"Profile of {ranks}: {units.duration(self.seconds)}"
        return Document(title, findings, tables, [*notes, *self.notes])

    def _operator_tables(self) -> Iterator[Table]:
        times = ["lowest", "on", "median", "highest", "on"]
        for title, heading, device, most in (
            ("Top operators by GPU time", ["operator", "kernels"], GPU, _MOST_OPERATORS),
            ("Top operators by self CPU time", ["operator", "calls"], CPU, _MOST_OPERATORS),
            ("Ranges of record_function, by CPU time", [RANGE, "calls"], CPU, _MOST_RANGES),
        ):
            rows = [row for row in self.operators if row.device == device]
            if rows := [row for row in rows if (row.kind == RANGE) == (RANGE in heading)]:
                shown = f" ({most} of {len(rows)})" * (len(rows) > most)
                lines = list(map(_operator_line, rows[:most]))
                yield Table(f"{title}, over the ranks{shown}", [*heading, *times], lines)

    def _rank_table(self) -> Table:
        heading = ["", "covered", *shares.PARTS, "caused", "peak CPU memory", "peak GPU memory"]
        named = self._notable() if len(self.ranks) > _MOST_RANKS else self.ranks
        lines = [_rank_line(f"rank {row.rank}", row.figures) for row in named]
        if others := [row.figures for row in self.ranks if row not in named]:
            columns = [[x for x in each if x is not None] for each in zip(*others, strict=True)]
            for word, pick in (("lowest", min), ("median", statistics.median), ("highest", max)):
                figures = [pick(column) if column else None for column in columns]
                who = f"{len(others):,} {'others' if named else 'ranks'}"
                lines.append(_rank_line(f"{who}, {word}", figures))
        width = len(heading) - all(row.peak_gpu_bytes is None for row in self.ranks)
        return Table("Each rank's time and memory", heading[:width], [ln[:width] for ln in lines])

    def _notable(self) -> list[RankRow]:
        """The stragglers, and the rank with the most of each figure, if that stands out."""
        chosen = set(self.stragglers[:3])
        for column in zip(*(row.figures[1:] for row in self.ranks), strict=True):
            figures = [each or 0 for each in column]
            if max(figures) > _STANDS_OUT * statistics.median(figures):
                chosen.add(self.ranks[figures.index(max(figures))].rank)
        return [row for row in self.ranks if row.rank in chosen]


def _operator_line(row: OperatorRow) -> list[str]:
    name = " ".join(row.name.split()).replace("autograd::engine::evaluate_function", "autograd")
    return [
        name if len(name) <= _NAME_WIDTH else f"{name[: _NAME_WIDTH - 1]}…",
        f"{row.calls:,}",
        _time(row.lowest_s),
        f"rank {row.lowest_rank}",
        _time(row.median_s),
        _time(row.highest_s),
        f"rank {row.highest_rank}",
    ]


def _rank_line(label: str, figures: Sequence[float | None]) -> list[str]:
    sizes = ["-" if each is None else units.size(round(each, -3)) for each in figures[-2:]]
    times = map(_time, figures[:-2]) if figures[0] else "-" * len(figures[:-2])
    return [label, *times, *sizes]


def _time(seconds: float | None) -> str:
    return units.duration(seconds) if seconds and seconds >= 1e-9 else "0"
