"""The result of `collectives`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from nbdist.text import units
from nbdist.text.ranges import name_ranks
from nbdist.timings.document import Document, Table
from nbdist.timings.links import RankLocation, sharing_caveat
from nbdist.timings.rows import CollectiveRow
from nbdist.timings.stored import Timings

_HEADING = ("backend", "operation", "size", "first call", "median", "p99", "algbw", "busbw")
_NOTE = (
    "† The first call on a fresh group. A call's time is that of its slowest rank. algbw is size "
    "over time, and busbw scales it to what each link carries, as in nccl-tests. The data is "
    "float32, and results were checked before and after the timing."
)


@dataclass(frozen=True, repr=False, kw_only=True)
class CollectivesResult(Timings):
    """A row for each backend, operation and size. It displays itself in a notebook."""

    kind: ClassVar[str] = "collectives"

    rows: tuple[CollectiveRow, ...]
    members: tuple[int, ...]
    crowded: tuple[int, ...] = ()  # the ranks that take turns on a core
    rounded: bool = False  # whether the sizes are not quite those asked for

    def document(self) -> Document:
        notes = [_NOTE]
        if self.rounded:
            notes.append(
                f"Sizes are rounded to whole floats for each of {len(self.members)} ranks."
            )
        return Document(
            f"Collectives: {name_ranks(self.members)} on {self.where}, in "
            f"{units.duration(self.seconds)}",
            list(self._findings()),
            [Table("By operation and size", _HEADING, [_line(row) for row in self.rows], labels=2)],
            notes,
        )

    def svg(self) -> str:
        from nbdist.timings.charts import collectives_picture

        return collectives_picture.draw(self)

    @property
    def sites(self) -> list[RankLocation]:
        """Those of the ranks that took part."""
        return [site for site in self.machine if site.rank in self.members]

    def _findings(self) -> Iterator[str]:
        yield from sharing_caveat(self.sites, self.backends)
        for backend in self.backends:
            rows = [row for row in self.rows if row.backend == backend]
            if timed := [row for row in rows if not row.unsupported]:
                small = timed[0]
                best = max(
                    (r for r in timed if r.op == small.op), key=lambda r: r.busbw_gb_per_s or 0
                )
                yield (
                    f"Over {backend}, {small.op} of {units.size(small.bytes)} takes "
                    f"{units.duration(small.median_s or 0)} once warm, and "
                    f"{units.duration(small.warmup_s or 0)} the first time. Its busbw reaches "
                    f"{units.rate(best.busbw_gb_per_s or 0)} at {units.size(best.bytes)}."
                )
            for op, reason in {row.op: row.unsupported for row in rows if row.unsupported}.items():
                yield f"{backend} lacks {op} here: {reason.rstrip('.')}."
        if self.crowded:
            yield (
                f"{name_ranks(self.crowded).capitalize()} share cores, so the figures are the "
                "cores' and not the links'."
            )


def _line(row: CollectiveRow) -> list[str]:
    labels = [row.backend, row.op, units.size(row.bytes)]
    if row.unsupported:
        return [*labels, "not supported", "-", "-", "-", "-"]
    return [
        *labels,
        units.duration(row.warmup_s or 0) + ("†" if row.fresh else " "),
        *(units.duration(each or 0) for each in (row.median_s, row.p99_s)),
        *(units.rate(each or 0) for each in (row.algbw_gb_per_s, row.busbw_gb_per_s)),
    ]
