"""Finds out how ranks whose checksums differ do so: in which entry, and by how much."""

import cmath
import math
from collections.abc import Iterator, Mapping, Sequence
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
from nbdist.values.outline import Circle, Listed, Mismatch, Tolerance

_LISTED_AT_ONCE = 16  # camps
_MOST_MEASURED = 3  # camps, where the checksums have given the verdict already
_BATCH_BYTES, _BATCH_ENTRIES = 2**20, 256
_SPARE_BYTES = 2**24  # of a camp's entries that are held to a tolerance after one has failed it
_NUMBERS = {"int": int, "float": float, "complex": complex}

Listing = Mapping[str, Listed]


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

        def knows_enough() -> bool:
            return self._is_exact and len(departures) >= _MOST_MEASURED

        for start in range(0, len(camps), _LISTED_AT_ONCE):
            if knows_enough():
                self._found.others += [camp.ranks for camp in camps[start:]]
                break
            for camp, ours, theirs, keys in await self._list(
                camps[start : start + _LISTED_AT_ONCE]
            ):
                if knows_enough():
                    self._found.others.append(camp.ranks)
                elif departure := await self._departure(camp, ours, theirs, keys):
                    departures.append(departure)
        return departures

    async def _list(self, camps: Sequence[Camp]) -> list[tuple[Camp, Listing, Listing, list[str]]]:
        """Each with its entries, the reference's, and the keys that differ. The earliest first."""
        ranks, listings = self._head.ranks, {}
        for circle, its in group_by(camps, lambda camp: camp.circle).items():
            asked = [ranks.all[each[0]] for each in (its[0].reference, *(e.ranks for e in its))]
            answers = ranks.call(asked, on_rank.values.diff.listing, circle)
            listings[circle] = await self.wait(answers)
        cases = []
        for camp in camps:
            ours, theirs = (listings[camp.circle][each[0]] for each in (camp.ranks, camp.reference))
            positions = {key: each.position for key, each in {**ours, **theirs}.items()}
            keys = [key for key in positions if not _is_same(ours.get(key), theirs.get(key))]
            keys.sort(key=positions.__getitem__)
            cases.append((positions[keys[0]], (camp, ours, theirs, keys)))
        return [case for _, case in sorted(cases, key=lambda each: each[0])]

    async def _departure(
        self, camp: Camp, ours: Listing, theirs: Listing, keys: Sequence[str]
    ) -> Departure | None:
        found, ranks = self._found, self._head.ranks.all
        both = {key: ours.get(key) or theirs[key] for key in keys}
        differing: dict[str, Mismatch | None] = {}
        spare, left = 0 if self._is_exact else _SPARE_BYTES, len(keys)
        self._operation.say(f"Measuring the differences on {name_ranks(camp.ranks)}")
        for batch, size in _batches(both):
            if differing and (spare := spare - size) < 0:
                break
            left -= len(batch)
            pairs = {
                k: (ours[k].summary, theirs[k].summary) for k in batch if k in ours and k in theirs
            }
            alike = {key: pair for key, pair in pairs.items() if not unlike_layouts(*pair)}
            measured = {
                key: between_numbers(own.type, own.text, reference.text, found.tolerance)
                for key, (own, reference) in alike.items()
            }
            if arrays := [key for key, (own, _) in alike.items() if own.shape is not None]:
                pair = ranks[camp.reference[0]], ranks[camp.ranks[0]]
                measured |= await mismatches.measure(
                    self._head, self.wait, *pair, arrays, found.tolerance
                )
            for key in batch:
                if (each := measured.get(key)) and not each.beyond:
                    found.largest = max(found.largest or 0.0, each.largest)
                else:
                    differing[key] = each
        self._operation.say("")
        if not differing:
            return None
        first, *more = [*differing, *(keys[len(keys) - left :] if self._is_exact else ())]
        paths, unsure = tuple(both[key].path for key in more), 0 if self._is_exact else left
        entries = ours.get(first), theirs.get(first)
        return Departure(camp.ranks, camp.reference, *entries, differing[first], paths, unsure)

    async def wait(self, answers: Answers[Any]) -> dict[int, Any]:
        if self._operation.interrupts or await wait_for_ranks(answers, math.inf, self._operation):
            raise Interrupted("Interrupted. The comparison was not finished.")
        if error := first_error(answers):
            raise error
        return {rank.number: answer.result() for rank, answer in answers.items()}


def _ranks_of(departures: Sequence[Departure]) -> set[int]:
    return {rank for each in departures for rank in each.ranks}


def _is_same(one: Listed | None, other: Listed | None) -> bool:
    return one is not None and other is not None and one.compared == other.compared


def _batches(listing: Listing) -> Iterator[tuple[list[str], int]]:
    """Keys, with the bytes of their entries."""
    batch, size = list[str](), 0
    for key, each in listing.items():
        if batch and (size + each.summary.nbytes > _BATCH_BYTES or len(batch) == _BATCH_ENTRIES):
            yield batch, size
            batch, size = [], 0
        batch.append(key)
        size += each.summary.nbytes or 8
    yield batch, size


def between_numbers(kind: str, own: str, reference: str, tolerance: Tolerance) -> Mismatch | None:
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
