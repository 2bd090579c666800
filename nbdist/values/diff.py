"""The result of `diff`, and its words."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from nbdist.protocol.replicas import Members
from nbdist.text.ranges import label, name_ranks
from nbdist.text.units import count
from nbdist.values.outline import Listed, Mismatch, Remarks, Tolerance
from nbdist.values.summary import Summary

_MOST_NAMES, _MOST_LINES = 4, 8
_RUNNING = ("running_mean", "running_var")


@dataclass(frozen=True)
class Departure:
    """Ranks that agree with each other, and not with the reference."""

    ranks: Members
    reference: Members
    own: Listed | None  # the first entry that differs; None where it is missing
    theirs: Listed | None
    mismatch: Mismatch | None = None  # between its values, if they were measured
    more: tuple[str, ...] = ()  # the paths of the other entries that differ
    unsure: int = 0  # entries that differ in their bits, and were not held to the tolerance

    @property
    def first(self) -> Listed:
        entry = self.theirs or self.own
        assert entry
        return entry


@dataclass(repr=False)
class Diff:
    """Where the ranks' values of an expression differ."""

    expression: str
    ranks: Members  # those on which it has a value
    tolerance: Tolerance = field(default_factory=Tolerance)
    departures: list[Departure] = field(default_factory=list)  # the earliest entry first
    others: list[Members] = field(default_factory=list)  # they differ too, and were not asked how
    agreeing: list[Members] = field(default_factory=list)  # replicas that agree in all they share
    near: dict[Members, Members] = field(default_factory=dict)  # by a reference that others miss
    failures: dict[str, Members] = field(default_factory=dict)  # by the error
    summaries: dict[Summary, Members] = field(default_factory=dict)  # of the value, if some failed
    notes: list[str] = field(default_factory=list)
    compared: int = 0  # entries of a rank whose values another rank has too
    unpaired: int = 0  # and those of which no other has
    staged: bool = False
    has_dtensors: bool = False
    largest: float | None = None  # within the tolerance; None if all that agree have the same bits
    nans: dict[Remarks, Members] = field(default_factory=dict)
    unread: Remarks = field(default_factory=Remarks)
    empty: Remarks = field(default_factory=Remarks)
    partial: Remarks = field(default_factory=Remarks)
    passing: Remarks = field(default_factory=Remarks)

    @property
    def equal(self) -> bool:
        """Whether all agrees that should. Not if it has failed, or a part could not be read."""
        return not (self.departures or self.failures or self.unread.entries)

    def __bool__(self) -> bool:
        return self.equal

    @property
    def first(self) -> str | None:
        """The path of the first entry that differs."""
        return self.departures[0].first.path if self.departures else None

    def __repr__(self) -> str:
        return "\n".join([*self._failures(), *self._verdict(), *self._remarks(), *self.notes])

    def _failures(self) -> Iterator[str]:
        if self.failures:
            failed = [rank for ranks in self.failures.values() for rank in ranks]
            yield f"{self.expression} fails on {name_ranks(failed)}."
            yield from _rows(self.failures.items())
            yield from _rows((_brief(each), ranks) for each, ranks in self.summaries.items())

    def _verdict(self) -> Iterator[str]:
        name, (rtol, atol) = self.expression, self.tolerance
        limits = f"rtol={rtol:g} and atol={atol:g}" if rtol or atol else ""
        if self.departures:
            yield f"{name} differs between the ranks{f', beyond {limits}' * bool(limits)}."
            for each in self.departures[:_MOST_LINES]:
                yield from _describe(each)
            if rest := [*(each.ranks for each in self.departures[_MOST_LINES:]), *self.others]:
                ranks = name_ranks(rank for each in rest for rank in each)
                yield f"It also differs on {ranks}, in {count(len(rest), 'more way')}."
            for reference, near in list(self.near.items())[:_MOST_LINES]:
                yield f"{name_ranks([*reference, *near])} agree within the tolerance."
            if self.agreeing:
                yield f"These agree in what they share: {_circles(self.agreeing)}."
        elif len(self.ranks) < 2:
            if not self.failures:
                yield f"{name} is only on {name_ranks(self.ranks)}, so nothing was compared."
        elif not self.compared and (self.unpaired or self.unread.entries or self.empty.entries):
            where = name_ranks(self.ranks)
            if self.unread.entries:
                yield f"No values of {name} could be compared on {where}."
            else:
                yield f"No mismatch in {name}: {where} have no values in common to compare."
        else:
            subject = f"What could be read of {name}" if self.unread.entries else name
            where = "on" if self.agreeing in ([], [self.ranks]) else "among its replicas, on"
            how = "bit for bit" if self.largest is None else "but for the bits of a zero or a NaN"
            if limits and self.largest:
                how = f"within {limits}, with gaps of up to {self.largest:.3g}"
            size = f" ({_entries(self.compared)})" * (self.compared > 1)
            circles = _circles(self.agreeing or [self.ranks])
            yield f"{subject} is equal {where} {circles}, {how}{size}."

    def _remarks(self) -> Iterator[str]:
        if self.unpaired and len(self.ranks) > 1:
            what = "Shards and pipeline stages" if self.staged else "Shards"
            yield (
                f"{what} have no replica among these ranks, so the values of "
                f"{_entries(self.unpaired)} on each were not compared."
                + " The shapes and placements of DTensors were."
                * self.has_dtensors
            )
        if self.partial.entries:
            yield f"Partial, with a term on each rank: {_some(self.partial)}."
        if self.passing.entries:
            yield (
                "Not compared, since each rank has its own running statistics until DDP's next "
                f"forward pass: {_some(self.passing)}."
            )
        if self.empty.entries:
            yield f"Meta or lazy, with no values yet: {_some(self.empty)}."
        if self.unread.entries:
            yield f"Of a type that cannot be compared, so .equal is False: {_some(self.unread)}."
        yield from _rows((f"NaN in {_some(each)}.", ranks) for each, ranks in self.nans.items())
        paths = [path for each in self.departures for path in (each.first.path, *each.more)]
        if paths and all(path.rstrip("']").endswith(_RUNNING) for path in paths):
            yield "These are running statistics, which a rank takes from its own batches."


def _describe(departure: Departure) -> Iterator[str]:
    odd, reference = name_ranks(departure.ranks), name_ranks(departure.reference)
    verb = "differs" if len(departure.ranks) == 1 else "differ"
    agree = ", which agree" * (len(departure.reference) > 1)
    where = "first in" if departure.more or departure.unsure else "in"
    entry = f", {where} {departure.first.path}" * bool(departure.first.position or departure.more)
    yield f"{odd} {verb} from {reference}{agree}{entry}:"
    own, theirs, found = departure.own, departure.theirs, departure.mismatch
    if not (own and theirs):
        yield f"  It is missing on {reference if own else odd}."
    elif found:
        in_shard = " of the shard" * (own.summary.local_shape != own.summary.shape)
        in_shard += " of the stored values" * bool(own.summary.text)  # of a sparse or nested one
        at = f"At {list(found.at)}{in_shard} it" if found.at else "It"
        text = f"  {at} is {found.own} on {odd} and {found.reference} on {reference}."
        yield " ".join(filter(None, [text, _extent(found, own.summary)]))
    elif texts := unlike_layouts(own.summary, theirs.summary):
        yield f"  It {texts[0]} on {odd}, and {texts[1]} on {reference}."
    elif own.summary.text != theirs.summary.text:
        verb = "has" if own.role == "container" else "is"
        yield f"  It {verb} {own.summary.text} on {odd} and {theirs.summary.text} on {reference}."
    else:
        yield f"  Both are of the type {own.summary.type}, with other contents."
    if more := departure.more:
        names = ", ".join([*more[:_MOST_NAMES], *["…"] * (len(more) > _MOST_NAMES)])
        yield f"  {_entries(len(more), 'more ')} {'differ' if more[1:] else 'differs'}: {names}"
    if departure.unsure:
        yield f"  Not the same bits, and not measured: {_entries(departure.unsure, 'more ')}."


def _extent(found: Mismatch, summary: Summary) -> str:
    amount = f"{found.largest:.3g}"
    if not found.at:
        return f"They are {amount} apart." if found.largest else ""
    total = "them" if summary.text else count(math.prod(summary.local_shape or ()), "value")
    verb = "differs" if found.beyond == 1 else "differ"
    by = f", by {'up to' if found.complete else 'at least'} {amount}" * bool(found.largest)
    return f"{'At least ' * (not found.complete)}{found.beyond:,} of {total} {verb}{by}."


def unlike_layouts(one: Summary, other: Summary) -> tuple[str, str] | None:
    """The first thing besides the values in which they differ, in words for each."""
    for name, verb in (
        ("placements", "has the placements"),
        ("mesh", "has a mesh of shape"),
        ("shape", "has the shape"),
        ("dtype", "has the dtype"),
        ("local_shape", "has a shard of shape"),
    ):
        values = getattr(one, name), getattr(other, name)
        if one.type == other.type and values[0] != values[1]:
            texts = (f"[{', '.join(map(str, e))}]" if isinstance(e, tuple) else e for e in values)
            return f"{verb} {next(texts)}", str(next(texts))
    is_sparse = one.shape and one.text != other.text
    if (one.type, one.unread) != (other.type, other.unread) or is_sparse:
        return f"is {_brief(one)}", _brief(other)
    return None


def _brief(summary: Summary) -> str:
    if summary.type == "NoneType":
        return "None"
    shape = "" if summary.shape is None else f"{summary.dtype}{list(summary.shape)}"
    where = summary.unread if summary.dtype else ""
    details = ", ".join(filter(None, [shape, *summary.placements, where, summary.text]))
    return f"{summary.type}({details})" if details else summary.type


def _rows(rows: Iterable[tuple[str, Members]]) -> Iterator[str]:
    every = list(rows)
    yield from (f"{label(ranks)} {text}" for text, ranks in every[:_MOST_LINES])
    if rest := [rank for _, ranks in every[_MOST_LINES:] for rank in ranks]:
        yield f"{label(rest)} …"


def _circles(circles: Sequence[Members]) -> str:
    more = len(circles) - _MOST_LINES
    named = map(name_ranks, circles[:_MOST_LINES])
    return "; ".join([*named, *[count(more, "more group")] * (more > 0)])


def _entries(number: int, adjective: str = "") -> str:
    return f"{number:,} {adjective}{'entry' if number == 1 else 'entries'}"


def _some(remarks: Remarks) -> str:
    return remarks.first + f" and {remarks.entries - 1:,} more" * (remarks.entries > 1)
