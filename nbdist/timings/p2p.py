"""The result of `p2p`."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from nbdist.text import units
from nbdist.timings import p2p_findings
from nbdist.timings.document import MOST_RANKS_IN_A_MATRIX, Document, Table
from nbdist.timings.rows import PairRow, SlowLink, middle
from nbdist.timings.stored import Timings


@dataclass(frozen=True, repr=False, kw_only=True)
class P2PResult(Timings):
    """A row for each backend, source, destination and size. It displays itself in a notebook."""

    kind: ClassVar[str] = "p2p"

    rows: tuple[PairRow, ...]
    sampled: bool = False
    slow_links: tuple[SlowLink, ...] = ()
    unsettled: int = 0  # links that seemed slow, and that there was no time to try again

    @property
    def ranks(self) -> list[int]:
        """The ranks that took part."""
        return sorted({rank for row in self.rows for rank in (row.src, row.dst)})

    @property
    def pairs(self) -> list[tuple[int, int]]:
        return sorted({(row.src, row.dst) for row in self.rows})

    def by_kind(self) -> dict[tuple[str, str], list[PairRow]]:
        """The rows by backend and kind of link. Pairs that share a core are a kind of their own."""
        kinds: dict[tuple[str, str], list[PairRow]] = {}
        for row in sorted(self.rows, key=lambda row: (row.shared_core, row.link)):
            kinds.setdefault((row.backend, row.label), []).append(row)
        order = self.backends
        return dict(sorted(kinds.items(), key=lambda each: order.index(each[0][0])))

    def document(self) -> Document:
        return Document(
            f"Point to point: {units.count(len(self.pairs), 'pair')} of {len(self.machine)} ranks "
            f"on {self.where}, in {units.duration(self.seconds)}",
            p2p_findings.findings(self),
            [self._summary()],
            p2p_findings.notes(self),
            list(self._matrices()),
        )

    def svg(self) -> str:
        from nbdist.timings.charts import p2p_picture

        return p2p_picture.draw(self)

    def html(self) -> str:
        from nbdist.timings.charts import p2p_picture, page

        return self.document().html(page.figure(self.svg(), p2p_picture.exploration(self)))

    def _summary(self) -> Table:
        staged = any(row.copy_s is not None for row in self.rows)
        heading = ["backend", "link", "size", "first call", "median", "p99", "spread"]
        heading += ["of it, copies"] * staged + ["one way", "both ways"]
        lines = [
            [backend, link, units.size(size), *_figures(rows, staged)]
            for (backend, link), kind in self.by_kind().items()
            for size in self.sizes
            if (rows := [row for row in kind if row.bytes == size])
        ]
        return Table("The median over the pairs of each kind", heading, lines, labels=2)

    def _matrices(self) -> Iterable[Table]:
        ranks, sizes = self.ranks, self.sizes
        if not 2 < len(ranks) <= MOST_RANKS_IN_A_MATRIX:
            return
        found = {row.key: row for row in self.rows}
        for backend in self.backends:
            for size, measure, scale, name in (
                (sizes[0], "median_s", 1e6, "Latency in µs"),
                (sizes[-1], "gb_per_s", 1, "Bandwidth in GB/s"),
            ):
                lines = [
                    [
                        str(src),
                        *_cells(
                            [found.get((backend, src, d, size)) for d in ranks], measure, scale
                        ),
                    ]
                    for src in ranks
                ]
                title = f"{name} at {units.size(size)} over {backend}"
                yield Table(title, ["from \\ to", *(f"{rank} " for rank in ranks)], lines)


def _cells(rows: Sequence[PairRow | None], measure: str, scale: float) -> Iterator[str]:
    for row in rows:
        if row is None:
            yield "- "
        else:
            yield units.figure(getattr(row, measure) * scale) + ("*" if row.shared_core else " ")


def _figures(rows: Sequence[PairRow], staged: bool) -> list[str]:
    copies = [row.copy_s for row in rows if row.copy_s is not None]
    return [
        units.duration(middle(rows, "warmup_s")) + ("†" if rows[0].fresh else " "),
        *(units.duration(middle(rows, name)) for name in ("median_s", "p99_s", "iqr_s")),
        *[units.duration(statistics.median(copies)) if copies else "-"] * staged,
        *(units.rate(middle(rows, name)) for name in ("gb_per_s", "both_ways_gb_per_s")),
    ]
