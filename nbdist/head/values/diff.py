"""Compares an expression's values on the ranks, by checksums first and by values where need be."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from nbdist.head.head import Head
from nbdist.head.operation import Operation
from nbdist.head.values.inquiry import Camp, Inquiry
from nbdist.head.values.looking import look
from nbdist.protocol.replicas import Members
from nbdist.protocol.rpc import bind
from nbdist.rank.api import on_rank
from nbdist.text.table import group_by
from nbdist.values.diff import Diff
from nbdist.values.look import Look
from nbdist.values.outline import Circle, Outline, Remarks, Tally, Tolerance


async def diff(
    head: Head,
    operation: Operation,
    expression: str,
    rtol: float = 0.0,
    atol: float = 0.0,
    ranks: tuple[int, ...] | None = None,
) -> Diff:
    there = on_rank.values.diff
    call = bind(there.outline, expression, ranks)
    try:
        answers, notes = await look(head, operation, call, ranks)
        found, circles, camps = survey(expression, Tolerance(rtol, atol), answers)
        found.notes = notes
        inquiry = Inquiry(head, operation, found)
        await inquiry.look_into(camps)
        if found.nans:  # the replicas have taken turns to search
            asked = (head.ranks.all[rank] for rank in found.ranks)
            found.nans = _nans(await inquiry.wait(head.ranks.call(asked, there.nans)))
    finally:
        head.ranks.call((rank for rank in head.ranks.all if rank.in_reach), there.release)
    odd = {*found.others, *(each.ranks for each in found.departures)}
    divided = {circles[camp.circle] for camp in camps if camp.ranks in odd}
    found.agreeing = [each for each in found.agreeing if each not in divided]
    return found


def survey(
    expression: str, tolerance: Tolerance, answers: Mapping[int, Outline | Look]
) -> tuple[Diff, dict[Circle, Members], list[Camp]]:
    """What the outlines alone tell, the ranks of each circle, and the camps that stand apart."""
    outlines = {rank: each for rank, each in answers.items() if isinstance(each, Outline)}
    found = Diff(expression, tuple(outlines), tolerance)
    found.failures = _alike({r: e.error for r, e in answers.items() if isinstance(e, Look)})
    if found.failures:
        found.summaries = _alike({r: e.summary._replace(device="") for r, e in outlines.items()})
    found.nans = _nans({rank: each.nans for rank, each in outlines.items()})
    found.has_dtensors = any(each.has_dtensors for each in outlines.values())
    for name in ("unread", "empty", "partial", "passing"):
        remarks = (getattr(each, name) for each in outlines.values())
        setattr(found, name, max(remarks, key=lambda each: each.entries, default=Remarks()))

    reported: dict[Circle, dict[int, Tally]] = defaultdict(dict)
    for rank, outline in outlines.items():
        for circle, tally in outline.tallies.items():
            reported[circle][rank] = tally
    circles, camps = {}, []
    compared, unpaired = dict.fromkeys(outlines, 0), dict.fromkeys(outlines, 0)
    for circle, tallies in reported.items():
        members = tallies if circle.stages else filter(outlines.__contains__, circle.ranks)
        circles[circle] = ranks = tuple(members)
        found.staged |= bool(circle.stages)
        for rank, tally in tallies.items():
            (compared if len(ranks) > 1 else unpaired)[rank] += tally.values
        alike = _alike({rank: tallies.get(rank, Tally()).checksum for rank in ranks}).values()
        reference, *odd = sorted(alike, key=len, reverse=True)
        camps += [Camp(circle, each, reference) for each in odd]
        if len(ranks) > 1 and any(each.values for each in tallies.values()):
            found.agreeing.append(ranks)
    found.agreeing = sorted(set(found.agreeing))
    found.compared, found.unpaired = (max(e.values(), default=0) for e in (compared, unpaired))
    return found, circles, camps


def _nans(remarks: Mapping[int, Remarks]) -> dict[Remarks, Members]:
    return _alike({rank: each for rank, each in remarks.items() if each.entries})


def _alike(values: Mapping[int, Any]) -> dict[Any, Members]:
    return {value: tuple(ranks) for value, ranks in group_by(values, values.__getitem__).items()}
