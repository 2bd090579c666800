"""What one rank finds in a comparison, and which of it is the first departure."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_GROSS = 0.05  # of the reference. Less could have been thinned out by what came after it.


class Role(enum.Enum):
    INPUT = "input"
    WEIGHT = "parameter"
    OUTPUT = "output"
    OUTPUT_GRADIENT = "gradient of the output"
    GRADIENT = "gradient"
    INPUT_GRADIENT = "gradient of the input"

    @property
    def is_backward(self) -> bool:
        return self in (Role.OUTPUT_GRADIENT, Role.GRADIENT, Role.INPUT_GRADIENT)


class ModuleCall(NamedTuple):
    module: str  # empty for the model itself
    number: int  # a module may run more than once


class Spot(NamedTuple):
    call: ModuleCall
    role: Role
    path: str  # a parameter's name, or where the tensor is among the inputs or outputs


class Distance(NamedTuple):
    error: float  # the root mean square of the difference
    scale: float  # and of the reference
    at: tuple[int, ...] = ()  # of the element that is furthest off
    ours: Any = 0
    theirs: Any = 0

    @property
    def relative(self) -> float:
        return self.error / self.scale if self.scale else float("inf")


class CallSpan(NamedTuple):
    """When the reference ran a call, counted in the starts and ends of all calls."""

    start: int
    end: int
    caller: ModuleCall | None


@dataclass(frozen=True)
class Observation:
    place: Spot
    shapes: tuple[tuple[int, ...], tuple[int, ...]]  # the parallel model's, and the reference's
    gap: Distance | None  # None if the shapes could not be matched
    agrees: bool
    rtol: float = 0.0
    sketches: tuple[tuple[float, ...], ...] = ()  # of both, if they are whole and depart
    mesh: tuple[int, ...] = ()  # the ranks that computed it together, where torch says so
    is_missing: bool = False  # a gradient that never came, and counts as zero

    @property
    def departs(self) -> bool:
        return self.gap is not None and not self.agrees


class Culprit(NamedTuple):
    order: tuple[int, int, int]
    finding: Observation
    inherited: bool  # what the module was given departs already
    caller: ModuleCall | None


class HandShard(NamedTuple):
    """A plain parameter with the shape of a slice of the reference's."""

    order: tuple[int, int, int]
    place: Spot
    shape: tuple[int, ...]  # the reference's
    dim: int
    ranges: tuple[tuple[int, int], ...]  # of the slices that it equals, if any


@dataclass
class Account:
    """All that a rank tells the others."""

    rank: int
    first: Culprit | None = None
    compared: tuple[int, int] = (0, 0)  # modules' outputs, and parameters' gradients
    inputs: tuple[tuple[float, ...], ...] = ()  # their sketches
    hand_shards: list[HandShard] = field(default_factory=list)
    notes: dict[str, list[str]] = field(default_factory=dict)  # each with the names it is about

    def note(self, text: str, *names: str) -> None:
        self.notes.setdefault(text, []).extend(names)


def order_of(place: Spot, spans: Mapping[ModuleCall, CallSpan]) -> tuple[int, int, int]:
    """The backward pass leaves a module when the forward pass entered it."""
    span, within = spans[place.call], list(Role).index(place.role)
    return (1, -span.start, within) if place.role.is_backward else (0, span.end, within)


def first_departure(
    findings: Sequence[Observation], spans: Mapping[ModuleCall, CallSpan]
) -> tuple[Culprit | None, list[Observation]]:
    """And those that are passed over, because a module around them agrees.

    Hand-written tensor parallelism has such layers: their partial sums are added up by a caller.
    """
    measured = {each.place[:2] for each in findings if each.gap}
    departing = {each.place[:2] for each in findings if each.departs}

    def callers(call: ModuleCall) -> Iterator[ModuleCall]:
        while caller := spans[call].caller:
            yield (call := caller)

    def is_mended(finding: Observation) -> bool:
        call, role, _ = finding.place
        is_gross = bool(finding.gap and finding.gap.relative > _GROSS)
        around = ((each, role) for each in callers(call))
        return is_gross and any(each in measured and each not in departing for each in around)

    suspects: list[Observation] = []
    mended: list[Observation] = []
    for each in findings:
        if each.departs and each.place.role in (Role.OUTPUT, Role.INPUT_GRADIENT):
            (mended if is_mended(each) else suspects).append(each)
        elif each.departs and each.place.role in (Role.WEIGHT, Role.GRADIENT):
            suspects.append(each)
    # The gradient between two modules matters only through a parameter's, or the model's input's.
    if all(e.place.role is Role.INPUT_GRADIENT and spans[e.place.call].caller for e in suspects):
        return None, mended
    first = min(suspects, key=lambda each: order_of(each.place, spans))
    call, role, _ = first.place
    given = Role.OUTPUT_GRADIENT if role.is_backward else Role.INPUT
    inherited = role is not Role.WEIGHT and (call, given) in departing
    return Culprit(order_of(first.place, spans), first, inherited, spans[call].caller), mended
