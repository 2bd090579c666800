"""The result of `--trace` and `--profile`: in words and tables, and as JSON for Perfetto."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from nbdist.text import units
from nbdist.text.ranges import format_ranges, name_ranks
from nbdist.timings import files
from nbdist.timings.document import MOST_RANKS_IN_A_MATRIX, Document, Presentable, Table, matrix
from nbdist.timings.files import FORMAT, PathLike
from nbdist.timings.tracing import perfetto, stragglers, timeline
from nbdist.timings.tracing.profile import Profile
from nbdist.timings.tracing.recording import EARLIER_CALL, CallSite, Recording, Total

_MOST_LINES = 25
_MOST_PAIRS = 10
_SOURCE_WIDTH = 36

Traffic = dict[tuple[int, int], int]  # bytes by source and destination


@dataclass(frozen=True)
class TraceRow:
    """One operation at one line, over all the ranks that called it."""

    op: str
    file: str
    line: int
    source: str
    ranks: tuple[int, ...]
    calls: int
    bytes: int
    first_s: float | None  # the first call, on the rank where it took longest
    mean_s: float | None  # of the later calls
    longest_s: float | None
    total_s: float


@dataclass(frozen=True, repr=False)
class Trace(Presentable):
    recordings: Sequence[Recording]  # on one clock, which starts with the first rank's cell
    hosts: Mapping[int, str]
    clock_error_s: float | None = None  # None on one node
    caveat: str = ""
    profile: Profile | None = None  # it is shown in the calls' place
    with_calls: bool = False  # or after them, for --trace beside --profile

    @property
    def seconds(self) -> float:
        return max(recording.ended for recording in self.recordings)

    @cached_property
    def rows(self) -> list[TraceRow]:
        """Those that took the most time come first."""
        totals: dict[CallSite, dict[int, Total]] = defaultdict(dict)
        for recording in self.recordings:
            for origin, total in recording.totals.items():
                totals[origin][recording.rank] = total
        return sorted((_row(*each) for each in totals.items()), key=lambda row: -row.total_s)

    @property
    def sent(self) -> Traffic:
        """By sends."""
        return {(r.rank, peer): size for r in self.recordings for peer, size in r.sent.items()}

    @property
    def shared(self) -> Traffic:
        """By collectives, as if each piece went straight to the rank that needs it."""
        return {(r.rank, peer): size for r in self.recordings for peer, size in r.shared.items()}

    @cached_property
    def waits(self) -> list[stragglers.Wait]:
        return stragglers.waits(self.recordings)

    @cached_property
    def culprits(self) -> list[stragglers.Straggler]:
        """The ranks that others waited for most. There are several if none stands out."""
        kept_s = max(r.ended - (r.gap[1] - r.gap[0] if r.gap else 0) for r in self.recordings)
        return stragglers.culprits(self.waits, kept_s, self.clock_error_s or 0.0)

    @property
    def straggler(self) -> stragglers.Straggler | None:
        return self.culprits[0] if len(self.culprits) == 1 else None

    def save(self, path: PathLike) -> None:
        """Write JSON that ui.perfetto.dev opens. A name in .csv or .svg gives that instead."""
        shown = self.profile or self
        files.save(path, self.to_perfetto, shown.to_csv, shown.svg)

    def to_perfetto(self) -> dict[str, Any]:
        events = perfetto.events(self.recordings, self.hosts)
        data = {"format": FORMAT, "kind": "trace", "displayTimeUnit": "ms", "traceEvents": events}
        return {**data, "profile": self.profile.to_json()} if self.profile else data

    def to_csv(self) -> str:
        records = [{**vars(row), "ranks": format_ranges(row.ranks)} for row in self.rows]
        return files.csv_text(records)

    def to_pandas(self) -> Any:
        return files.data_frame([vars(row) for row in self.rows])

    def __repr__(self) -> str:
        return "\n\n".join(map(repr, self._parts)) or super().__repr__()

    def html(self) -> str:
        return "".join(part.html() for part in self._parts) or super().html()

    @cached_property
    def _parts(self) -> list[Presentable]:
        if not self.profile:
            return []
        return [replace(self, profile=None), self.profile] if self.with_calls else [self.profile]

    def svg(self) -> str:
        if self.profile:
            return self.profile.svg()
        if not self.rows:
            return ""
        late = self.straggler.rank if self.straggler else None
        return timeline.draw(self.recordings, self.hosts, self._traffic, self.waits, late)

    def document(self) -> Document:
        calls = units.count(sum(row.calls for row in self.rows), "call")
        ranks = name_ranks(recording.rank for recording in self.recordings)
        title = f"Trace: {calls} on {ranks} in {units.duration(self.seconds)}"
        if not self.rows:
            return Document(title, ["The cell made no send, receive or collective."], [])
        heading = ["operation", "line", "ranks", "calls", "bytes"]
        heading += ["first call", "later, mean", "longest", "total"]
        lines = [_line(row) for row in self.rows[:_MOST_LINES]]
        table = Table("By operation and line, summed over ranks", heading, lines, labels=3)
        return Document(
            title,
            [stragglers.describe(self.culprits) + self._blind_spots()],
            [table],
            list(self._notes()),
            list(self._traffic_tables()),
        )

    def _blind_spots(self) -> str:
        text = ""
        if any(recording.left_out for recording in self.recordings):
            kept = max(len(recording.spans) for recording in self.recordings) // 2
            text += f" That counts only each rank's first and last {kept:,} calls."
        if earlier := [row for row in self.rows if row.op == EARLIER_CALL]:
            ranks = name_ranks({rank for row in earlier for rank in row.ranks})
            text += (
                f" Not put down to any rank: {units.duration(sum(r.total_s for r in earlier))} in "
                f"which {ranks} waited for calls that an earlier cell began."
            )
        return text

    def _notes(self) -> Iterator[str]:
        yield "A call's time runs from its start to its end, so it includes waiting for peers."
        if any(span.backward for each in self.recordings for span in each.spans):
            yield (
                "DDP's buckets overlap each other and the backward pass, so their total is not "
                "time lost. A rank is counted as waiting only once it has begun its last bucket."
            )
        if any(row.op in ("send", "recv") for row in self.rows):
            yield "An isend or irecv lasts until its wait() returns, however late that is called."
        if self.shared:
            yield "Collectives' bytes are counted as if each piece went straight to who needs it."
        if len(self.rows) > _MOST_LINES:
            yield f"{units.count(len(self.rows) - _MOST_LINES, 'more line')} took less time."
        if left_out := sum(recording.left_out for recording in self.recordings):
            yield (
                f"The timeline and the waits leave out {units.count(left_out, 'call')} from the "
                "middle of the cell. The table and the bytes count them all."
            )
        if unfinished := sum(recording.unfinished for recording in self.recordings):
            yield f"No end was seen for {units.count(unfinished, 'call')}; times leave them out."
        yield from self.caveats

    @property
    def caveats(self) -> Iterator[str]:
        if self.clock_error_s is not None:
            yield f"The nodes' clocks are aligned to within {units.duration(self.clock_error_s)}."
        if self.caveat:
            yield self.caveat

    @property
    def _traffic(self) -> dict[str, Traffic]:
        titled = {"Bytes in sends": self.sent, "Bytes in collectives": self.shared}
        return {title: traffic for title, traffic in titled.items() if traffic}

    def _traffic_tables(self) -> Iterator[Table]:
        for title, traffic in self._traffic.items():
            ranks = sorted({rank for pair in traffic for rank in pair})
            if len(ranks) > MOST_RANKS_IN_A_MATRIX:
                most = sorted(traffic, key=lambda pair: -traffic[pair])[:_MOST_PAIRS]
                lines = [[f"{a} → {b}", units.size(traffic[a, b])] for a, b in most]
                heading = f"{title}: the busiest of {len(traffic):,} pairs"
                yield Table(heading, ["pair", "bytes"], lines)
            else:
                yield matrix(title, ranks, {pair: units.size(n) for pair, n in traffic.items()})


def _row(origin: CallSite, by_rank: Mapping[int, Total]) -> TraceRow:
    totals = list(by_rank.values())
    firsts = [total.first_s for total in totals if total.first_s is not None]
    later_calls, later_s = sum(t.later_calls for t in totals), sum(t.later_s for t in totals)
    return TraceRow(
        *origin,
        source=totals[0].source,
        ranks=tuple(by_rank),
        calls=sum(total.calls for total in totals),
        bytes=sum(total.bytes for total in totals),
        first_s=max(firsts, default=None),
        mean_s=later_s / later_calls if later_calls else None,
        longest_s=max(total.longest_s for total in totals) if later_calls else None,
        total_s=sum(firsts) + later_s,
    )


def _line(row: TraceRow) -> list[str]:
    source = row.source
    if len(source) > _SOURCE_WIDTH:
        source = f"{source[: _SOURCE_WIDTH - 1]}…"
    times = (row.first_s, row.mean_s, row.longest_s, row.total_s or None)
    return [
        row.op,
        ": ".join(filter(None, [CallSite(row.op, row.file, row.line).place, source])),
        format_ranges(row.ranks),
        f"{row.calls:,}",
        units.size(row.bytes),
        *("-" if each is None else units.duration(each) for each in times),
    ]
