"""Makes one answer of all ranks' accounts of a comparison."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nbdist.rank.compare import shards
from nbdist.rank.compare.findings import Account, Culprit, ModuleCall, Role, Spot
from nbdist.text.ranges import name_ranks
from nbdist.text.units import count

ROOT = "(the model)"
UNMATCHED = "Not compared, because the shapes cannot be matched"
_MOST_NAMES = 3  # in a note


@dataclass(frozen=True, repr=False)
class ModelComparison:
    """What `nbdist.compare` has found. It is true if the models agree."""

    equal: bool  # all that could be compared agrees, the model's own output included
    first: str | None  # the first module that departs, as the reference names it
    ranks: tuple[int, ...]  # on which it departs
    text: str

    def __bool__(self) -> bool:
        return self.equal

    def __repr__(self) -> str:
        return self.text


def conclude(accounts: Sequence[Account]) -> ModelComparison:
    notes = list(_notes(accounts))
    departures = {each.rank: each.first for each in accounts if each.first}
    earliest = min(departures.values(), key=lambda each: each.order, default=None)
    if wrong := shards.first_wrong(accounts, earliest):
        place, ranks, why = wrong
        lines = [_headline(place, ranks), why, *notes]
        return ModelComparison(False, name_of(place.call), ranks, "\n".join(lines))
    if earliest:
        place = earliest.finding.place
        alike = {rank: each for rank, each in departures.items() if each.finding.place == place}
        inputs = {each.rank: each.inputs for each in accounts}
        lines = [_headline(place, tuple(alike)), *_explain(alike, inputs), *notes]
        return ModelComparison(False, name_of(place.call), tuple(alike), "\n".join(lines))
    outputs, gradients = map(min, zip(*(each.compared for each in accounts), strict=True))
    if not outputs:
        headline = "Nothing departs, but the model's own output could not be compared."
        return ModelComparison(False, None, (), "\n".join([headline, *notes]))
    what = f"the outputs of {count(outputs, 'module')}"
    what += f" and the gradients of {count(gradients, 'parameter')}" * bool(gradients)
    headline = f"The models agree on {name_ranks(each.rank for each in accounts)}, in {what}."
    return ModelComparison(True, None, (), "\n".join([headline, *notes]))


def name_of(call: ModuleCall) -> str:
    return call.module or ROOT


def _headline(place: Spot, ranks: Sequence[int]) -> str:
    what = {
        Role.WEIGHT: f"its parameter {place.path}",
        Role.OUTPUT: f"its output{place.path}",
        Role.GRADIENT: f"the gradient of {place.path}",
        Role.INPUT_GRADIENT: "the gradient that it gives back for its input",
    }[place.role]
    again = f", in call {place.call.number + 1} of it" * bool(place.call.number)
    first = name_of(place.call)
    return (
        f"The first module that departs is {first}: {what} differs on {name_ranks(ranks)}{again}."
    )


def _explain(alike: Mapping[int, Culprit], inputs: Mapping[int, Any]) -> Iterator[str]:
    rank, (_, finding, inherited, caller) = next(iter(alike.items()))
    gap, role = finding.gap, finding.place.role
    assert gap
    at = f"At {list(gap.at)}, rank" if gap.at else "Rank"
    ours, theirs = (f"{each:.6g}".replace("nan", "NaN") for each in (gap.ours, gap.theirs))
    yield f"{at} {rank} has {ours} and the reference {theirs}."
    if math.isfinite(gap.relative):
        yield (
            f"The difference is {gap.relative:.2g} of the reference's size, where rounding is "
            f"allowed {finding.rtol:g}."
        )
    if role is Role.WEIGHT:
        yield "The models do not have the same weights here."
    elif finding.is_missing:
        yield "It gives back none. A detach cuts the graph, and so does a plain dist.all_gather."
    elif inherited and caller:
        given = "gradient that it is given" if role.is_backward else "input that it is given"
        side = "after" if role.is_backward else "before"
        yield f"The {given} differs already: look at what {name_of(caller)} does {side} calling it."
    elif len({inputs.get(each, inputs[rank]) for each in finding.mesh}) > 1:
        yield f"The inputs are not the same on {name_ranks(finding.mesh)}, which share this layer."
    elif summed := _add_up(alike, rank):
        where = " in the backward pass" * role.is_backward
        yield f"Its sum over {name_ranks(summed)} agrees, so an all_reduce may be missing{where}."


def _add_up(alike: Mapping[int, Culprit], rank: int) -> list[int]:
    """The ranks that expect what this one does, if their values add up to that."""
    finding = alike[rank].finding
    if not finding.sketches:
        return []
    expected = finding.sketches[1]
    room = max(finding.rtol, 1e-6) * math.hypot(*expected)
    sketches = {number: each.finding.sketches for number, each in alike.items()}
    parts = {n: e[0] for n, e in sketches.items() if e and math.dist(e[1], expected) <= room}
    total = [sum(each) for each in zip(*parts.values(), strict=True)]
    return list(parts) if len(parts) > 1 and math.dist(total, expected) <= room else []


def _notes(accounts: Sequence[Account]) -> Iterator[str]:
    for text in dict.fromkeys(text for each in accounts for text in each.notes):
        names = list(dict.fromkeys(name for e in accounts for name in e.notes.get(text, ())))
        more = f" and {len(names) - _MOST_NAMES:,} more" * (len(names) > _MOST_NAMES)
        yield f"{text}: {', '.join(names[:_MOST_NAMES])}{more}." if names else f"{text}."
