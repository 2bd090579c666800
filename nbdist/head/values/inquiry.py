"""Finds out how ranks whose checksums differ do so: in which entry, and by how much."""

import asyncio
import cmath
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import starmap
from typing import Any, NamedTuple

from nbdist.errors import Interrupted
from nbdist.head import mismatches
from nbdist.head.head import Head
from nbdist.head.operation import Operation
from nbdist.head.waiting import Answers, first_error, wait_for_ranks
from nbdist.protocol.replicas import Members
from nbdist.rank.api import on_rank
from nbdist.text.ranges import name_ranks
from nbdist.text.table import group_by
from nbdist.values.diff import Departure, Diff, unlike_layouts
from nbdist.values.outline import Circle, Listed, Mismatch, Stub, Tolerance

_LISTED_AT_ONCE = 16  # camps
_MEASURED_AT_ONCE = 3  # and no more than these, where the checksums have given the verdict
_BATCH_BYTES, _BATCH_ENTRIES = 2**20, 256
_SPARE_BYTES = 2**24  # of a camp's entries that are held to a tolerance after one has failed it
_NUMBERS = {"int": int, "float": float, "complex": complex}

Listing = Mapping[str, Stub]


class Camp(NamedTuple):
    """Ranks of a circle with the same bits, which are not those of its largest camp."""

    circle: Circle
    ranks: Members
    reference: Members


class Inquiry:
    """Asks one rank of each camp how it differs, and adds that to a Diff."""

    def __init__(self, head: Head, operation: Operation, found: Diff) -> None:
        self._head, self._operation, self._found = head, operation, found
        self._is_exact = not any(found.tolerance)

    async def look_into(self, camps: Sequence[Camp]) -> None:
        found = self._found
        if self._is_exact:
            found.departures = await self._departures(camps)
        for its in () if self._is_exact else group_by(camps, lambda camp: camp.circle).values():
            found.departures += await self._beyond_tolerance(its)
        found.departures.sort(key=lambda each: each.first.position)

    async def _beyond_tolerance(self, camps: Sequence[Camp]) -> list[Departure]:
        """In one circle. If most ranks are far from the reference, it may be the odd one."""
        circle, reference = camps[0].circle, camps[0].reference
        every = [reference, *(camp.ranks for camp in camps)]
        departures = await self._departures(camps)
        if 2 * len(_ranks_of(departures)) > sum(map(len, every)):
            other = departures[0].ranks
            again = await self._departures([Camp(circle, e, other) for e in every if e != other])
            if 0 < len(_ranks_of(again)) < len(_ranks_of(departures)):
                departures, reference = again, other
        near = {rank for each in every for rank in each} - _ranks_of(departures) - set(reference)
        if departures and near:
            self._found.near[reference] = tuple(sorted(near))
        return departures

    async def _departures(self, camps: Sequence[Camp]) -> list[Departure]:
        departures: list[Departure] = []
        for start in range(0, len(camps), _LISTED_AT_ONCE):
            cases = await self._list(camps[start : start + _LISTED_AT_ONCE])
            while cases:
                some, cases = cases[:_MEASURED_AT_ONCE], cases[_MEASURED_AT_ONCE:]
                ranks = name_ranks(rank for camp, _ in some for rank in camp.ranks)
                self._operation.say(f"Measuring the differences on {ranks}")
                departures += filter(None, await asyncio.gather(*starmap(self._departure, some)))
                self._operation.say("")
                if self._is_exact and len(departures) >= _MEASURED_AT_ONCE:
                    rest = *(camp for camp, _ in cases), *camps[start + _LISTED_AT_ONCE :]
                    self._found.others += [camp.ranks for camp in rest]
                    return departures
        return departures

    async def _list(self, camps: Sequence[Camp]) -> list[tuple[Camp, Listing]]:
        """Each with the entries in which it differs, in their order. The earliest comes first."""
        ranks, cases = self._head.ranks, []
        for circle, its in group_by(camps, lambda camp: camp.circle).items():
            asked = [ranks.all[each[0]] for each in (its[0].reference, *(e.ranks for e in its))]
            listings = await self.wait(ranks.call(asked, on_rank.values.diff.listing, circle))
            cases += [(e, _unlike(listings[e.ranks[0]], listings[e.reference[0]])) for e in its]
        return sorted(cases, key=lambda case: next(iter(case[1].values()))[0])

    async def _departure(self, camp: Camp, unlike: Listing) -> Departure | None:
        """None if all that differs in its bits is within the tolerance."""
        differing: dict[str, tuple[Listed | None, Listed | None, Mismatch | None]] = {}
        spare, left = 0 if self._is_exact else _SPARE_BYTES, list(unlike)
        for batch, size in _batches(unlike):
            if differing and (spare := spare - size) < 0:
                break
            differing |= await self._measure(camp, batch)
            del left[: len(batch)]
        if not differing:
            return None
        first, *more = [*differing, *(left if self._is_exact else [])]
        paths, unsure = tuple(unlike[key][1] for key in more), 0 if self._is_exact else len(left)
        return Departure(camp.ranks, camp.reference, *differing[first], paths, unsure)

    async def _measure(
        self, camp: Camp, keys: Sequence[str]
    ) -> dict[str, tuple[Listed | None, Listed | None, Mismatch | None]]:
        """For those of the entries that do differ: the camp's, the reference's, and how."""
        head, found = self._head, self._found
        pair = head.ranks.all[camp.reference[0]], head.ranks.all[camp.ranks[0]]
        details = head.ranks.call(pair, on_rank.values.diff.details, camp.circle, keys)
        theirs, ours = (await self.wait(details)).values()
        both = {k: (ours[k].summary, theirs[k].summary) for k in ours if k in theirs}
        alike = {key: each for key, each in both.items() if not unlike_layouts(*each)}
        measured = {
            key: _between_numbers(own.type, own.text, reference.text, found.tolerance)
            for key, (own, reference) in alike.items()
        }
        if arrays := [key for key, (own, _) in alike.items() if own.shape is not None]:
            measured |= await mismatches.measure(head, self.wait, *pair, arrays, found.tolerance)
        close = {key: each.largest for key, each in measured.items() if each and not each.beyond}
        if close:
            found.largest = max(found.largest or 0.0, *close.values())
        return {k: (ours.get(k), theirs.get(k), measured.get(k)) for k in keys if k not in close}

    async def wait(self, answers: Answers[Any]) -> dict[int, Any]:
        if self._operation.interrupts or await wait_for_ranks(answers, math.inf, self._operation):
            raise Interrupted("Interrupted. The comparison was not finished.")
        if error := first_error(answers):
            raise error
        return {rank.number: answer.result() for rank, answer in answers.items()}


def _ranks_of(departures: Sequence[Departure]) -> set[int]:
    return {rank for each in departures for rank in each.ranks}


def _unlike(ours: Listing, theirs: Listing) -> Listing:
    same = {key for key, stub in ours.items() if key in theirs and theirs[key][3] == stub[3]}
    unlike = (each for each in {**ours, **theirs}.items() if each[0] not in same)
    return dict(sorted(unlike, key=lambda each: each[1]))


def _batches(listing: Listing) -> Iterator[tuple[list[str], int]]:
    """Keys, with the bytes of their entries."""
    batch, size = list[str](), 0
    for key, (_, _, nbytes, _) in listing.items():
        if batch and (size + nbytes > _BATCH_BYTES or len(batch) == _BATCH_ENTRIES):
            yield batch, size
            batch, size = [], 0
        batch.append(key)
        size += nbytes or 8
    yield batch, size


def _between_numbers(kind: str, own: str, reference: str, tolerance: Tolerance) -> Mismatch | None:
    """For Python's numbers, whose summaries have all their digits. None for anything else."""
    try:
        one, other = _NUMBERS[kind](own), _NUMBERS[kind](reference)
        apart = float(abs(one - other))
        is_close = apart <= tolerance.atol + tolerance.rtol * abs(other)
    except (KeyError, ValueError, OverflowError):
        return None
    is_finite = cmath.isfinite(apart)
    texts = own.replace("nan", "NaN"), reference.replace("nan", "NaN")
    return Mismatch(int(not (is_close and is_finite)), apart if is_finite else 0.0, (), *texts)
