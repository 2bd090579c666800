"""Tells what an expression is on this rank, in a few numbers."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from nbdist.rank.saves import tiles
from nbdist.rank.summaries import checksums, entries, summary
from nbdist.rank.summaries.entries import ValueEntry
from nbdist.rank.summaries.kinds import is_sharded
from nbdist.rank.values import holdings
from nbdist.rank.values.evaluate import evaluate
from nbdist.rank.values.failure import failed
from nbdist.values.look import Flaw, Look, ShardPlace
from nbdist.values.names import fold_names
from nbdist.values.summary import OPAQUE, Summary

_MOST_WALKED = 50_000
_MOST_LISTED = 24  # entries, and flaws
_LONGEST_TEXT = 200


class Looker:
    """How the values are got at. On the main thread, nothing needs care."""

    def care(self) -> AbstractContextManager[Any]:
        """Around our own walk over a model."""
        return nullcontext()

    def guard(self) -> AbstractContextManager[None]:
        """Around what may run the user's code."""
        return nullcontext()

    def summarise(self, values: Sequence[Any], statistics: bool = False) -> list[Summary]:
        return summary.summarise(values, statistics)


def show(expression: str) -> Look:
    try:
        with evaluate(expression) as value:
            return look_at(value, Looker())
    except (Exception, SystemExit) as error:
        return failed(error)


def look_at(value: Any, looker: Looker) -> Look:
    with looker.care():
        found = holdings.entries_of(value)
    if found is not None:
        return _of_model(value, found, looker)
    try:
        with looker.guard():
            first, *inside = entries.walk(value, "", most=_MOST_WALKED)
    except entries.TooManyEntries:
        note = f"It has more than {_MOST_WALKED:,} entries, or is nested too deep. Show a part."
        return Look(summary.describe(value)[0], notes=(note,))
    if first.role == "container":
        return _of_container(value, inside, looker)
    (own,) = _in_full([first], looker)
    return Look(own, piece=_piece(value) if is_sharded(value) else None)


def _in_full(found: Sequence[ValueEntry], looker: Looker) -> list[Summary]:
    """With statistics, and the repr of what has no other summary."""
    values = [each.value for each in found]
    return [
        own._replace(text=_repr(value, looker)) if own.unread == OPAQUE and not own.dtype else own
        for value, own in zip(values, looker.summarise(values, statistics=True), strict=True)
    ]


def _of_model(value: Any, found: list[ValueEntry], looker: Looker) -> Look:
    summaries = looker.summarise([each.value for each in found])
    compared = "state" if isinstance(value, torch.optim.Optimizer) else "parameter"
    own = _total(value, summaries)
    digest = _digest([p for p in zip(found, summaries, strict=True) if p[0].role == compared])
    held = holdings.tally(value, found, summaries)
    note = "No optimizer of it was found among the variables, so there is no state."
    notes = (note,) * ("state" not in held.nbytes and bool(held.parameters))
    flaws = _flaws(found, summaries)
    return Look(own._replace(checksum=digest), holdings=held, flaws=flaws, notes=notes)


def _of_container(value: Any, inside: list[ValueEntry], looker: Looker) -> Look:
    leaves = [each for each in inside if each.role != "container"]
    first, rest = leaves[:_MOST_LISTED], leaves[_MOST_LISTED:]
    listed = _in_full(first, looker)
    summaries = [*listed, *looker.summarise([each.value for each in rest])]
    own, flaws = _total(value, summaries), _flaws(leaves, summaries)
    containers = [(e, summary.describe(e.value)[0]) for e in inside if e.role == "container"]
    own = own._replace(checksum=_digest([*zip(leaves, summaries, strict=True), *containers]))
    notes = [f"It holds {len(leaves):,} entries. The first {len(first)} are listed."] * bool(rest)
    if opaque := [e.path for e, s in zip(leaves, summaries, strict=True) if s.unread == OPAQUE]:
        notes.append(f"{opaque[0][:80]} cannot be compared by value. It is folded by its text.")
    if not rest and not any(each.dtype or each.unread for each in listed):
        text = _repr(value, looker)
        if len(text) < _LONGEST_TEXT and " at 0x" not in text:
            return Look(own._replace(text=text), flaws=flaws)
    paths = (each.path[:_LONGEST_TEXT] for each in first)
    return Look(own, entries=tuple(zip(paths, listed, strict=True)), flaws=flaws, notes=(*notes,))


def _total(value: Any, summaries: Sequence[Summary]) -> Summary:
    arrays = [each for each in summaries if each.dtype]
    return summary.describe(value)[0]._replace(
        nbytes=sum(each.nbytes for each in summaries),
        nans=sum(each.nans for each in summaries),
        infinities=sum(each.infinities for each in summaries),
        unread=arrays[0].unread if arrays and all(each.unread for each in arrays) else "",
    )


def _digest(pairs: Sequence[tuple[ValueEntry, Summary]]) -> int | None:
    """A dict's order does not count, nor the number of a GPU. None if a tensor was not read."""
    if any(own.dtype and own.unread for _, own in pairs):
        return None
    keys = ((e.path, s.type, s.text, s.local_shape, s.dtype, s.checksum) for e, s in pairs)
    return checksums.of_text("\n".join(sorted(map(repr, keys))))


def _flaws(found: Sequence[ValueEntry], summaries: Sequence[Summary]) -> tuple[Flaw, ...]:
    paths = [each.path.lstrip(".")[:_LONGEST_TEXT] for each in found]
    nans = fold_names(path for path, each in zip(paths, summaries, strict=True) if each.nans)
    others = fold_names(path for path, e in zip(paths, summaries, strict=True) if e.infinities)
    return (
        *(Flaw(each, True, False) for each in nans[:_MOST_LISTED]),
        *(Flaw(each, False, True) for each in others[:_MOST_LISTED]),
    )


def _repr(value: Any, looker: Looker) -> str:
    try:
        with looker.guard():
            text = str.__str__(repr(value))
    except Exception as error:
        return f"<its repr raised {type(error).__name__}>"
    return text if len(text) <= _LONGEST_TEXT else f"{text[: _LONGEST_TEXT - 1]}…"


def _piece(tensor: Any) -> ShardPlace:
    names = tuple(map(str, tensor.device_mesh.mesh_dim_names or ()))
    if tensor.device_mesh.get_coordinate() is None:
        return ShardPlace(names, None, "not in the mesh")
    if (box := tiles.box_of(_without_partial(tensor))) is None:
        return ShardPlace(names, None, "strided")
    own = summary.describe(tensor)[0].local_shape or ()
    spans = tuple((at, at + size) for at, size in zip(box.offsets, box.sizes, strict=True))
    if tuple(box.sizes) != own and not (0 in own and 0 in box.sizes):
        return ShardPlace(names, None, f"should have shape {tuple(box.sizes)}")
    return ShardPlace(names, spans)


def _without_partial(tensor: Any) -> Any:
    """A term has the place that a replica would have, but torch names only the latter's."""
    from torch.distributed.tensor import DTensor, Replicate

    if not any(each.is_partial() for each in tensor.placements):
        return tensor
    placements = [Replicate() if each.is_partial() else each for each in tensor.placements]
    empty, mesh = torch.empty(tensor.shape, device="meta"), tensor.device_mesh
    return DTensor.from_local(empty, mesh, placements, shape=tensor.shape, stride=tensor.stride())
