"""Puts saves and loads into words. Pure."""

from collections.abc import Collection, Iterator, Mapping

from nbdist.head.hangs.messages import fold
from nbdist.head.saves.routes import KEPT, TIED, Routing
from nbdist.saves.manifest import DEFINITION, LEFTOVER, SaveManifest
from nbdist.text.units import count

_MOST_NAMED = 12  # of the variables that have come back


def in_full(names: Collection[str]) -> str:
    *first, last = names
    return " and ".join(filter(None, [", ".join(first), last]))


def with_reasons(reasons: Mapping[str, str]) -> str:
    alike: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        alike.setdefault(reason, []).append(name)
    return "; ".join(f"{in_full(names)} ({reason})" for reason, names in alike.items())


def describe_unsaved(manifest: SaveManifest) -> Iterator[str]:
    fillable = {each.variable for each in manifest.holders.values() if not each.obstacle}
    barred = {each.variable for each in manifest.holders.values()} - fillable
    holed = {n for n, e in manifest.variables.items() if e.holes and e.has_models} - barred
    if lost := {name: why for name, why in manifest.left_out.items() if name not in holed}:
        yield f"Left out: {with_reasons(lost)}."
    if partly := {name: why for name, why in manifest.left_out.items() if name in holed}:
        yield f"To be built again before a load, which only fills it: {with_reasons(partly)}."
    if unkeyed := {name: e.obstacle for name, e in manifest.holders.items() if e.obstacle}:
        yield f"Only for as many ranks and this torch: {with_reasons(unkeyed)}."


def describe_lost(manifest: SaveManifest) -> str:
    """Empty unless ranks had been replaced before the save."""
    if not manifest.emptied:
        return ""
    refill = f"%nbdist refill --into {','.join(map(str, manifest.emptied))}"
    return f"{refill} hands out the other ranks' replicas. It cannot give back a shard."


def describe_brought(
    manifest: SaveManifest, routing: Routing, unfilled: Mapping[str, str], partly: Collection[str]
) -> Iterator[str]:
    """For a load that has not rebuilt everything."""
    if filled := [each for each in routing.filled if each not in unfilled]:
        yield f"Filled in place: {in_full(filled)}."
    if partly:
        yield f"Filled in place, but only its tensors and plain values: {in_full(sorted(partly))}."
    values = [each for each in routing.rebuilt if manifest.variables[each].role != DEFINITION]
    named = routing.rebuilt if len(routing.rebuilt) <= _MOST_NAMED else values[:_MOST_NAMED]
    more = [f"{len(routing.rebuilt) - len(named)} more"] * (len(named) < len(routing.rebuilt))
    if routing.rebuilt:
        brought = in_full(named + more) if named else count(len(routing.rebuilt), "variable")
        yield f"Brought back: {brought}."
    if unfilled:
        yield f"Not filled, and so not as saved: {with_reasons(unfilled)}."


def describe_rest(
    manifest: SaveManifest,
    routing: Routing,
    existing: Collection[str],
    partly: Collection[str],
    failed: Mapping[str, str],
) -> Iterator[str]:
    """`existing` are the variables that the ranks had."""
    missing, kept, left_out = dict[str, str](), list[str](), dict[str, str]()
    for name, why in routing.others.items():
        saved = manifest.variables[name]
        own = [e for e, each in manifest.holders.items() if each.variable == name]
        if saved.role == LEFTOVER and name not in routing.filled and name not in partly:
            left_out[name] = why  # it is not worth running a cell for
            continue
        missing |= {each: saved.cell for each in own if each not in routing.filled}
        if name in own or name in partly or (saved.role == DEFINITION and why == KEPT):
            continue
        if name not in existing and (saved.has_models or saved.is_tied):
            missing |= {} if own else {name: saved.cell}
        elif own:
            left_out[f"the rest of {name}"] = why
        elif why in (KEPT, TIED) and name in existing:
            kept.append(name)
        else:
            left_out[name] = why
    kept += (place for name in sorted(partly) for place in manifest.variables[name].unkeyed)
    if kept:
        yield f"Left as they are here, and so not as saved: {in_full(kept)}."
    if left_out:
        yield f"Left out: {with_reasons(left_out)}."
    if unsaid := {name: why for name, why in failed.items() if name not in left_out}:
        yield f"Could not be rebuilt: {with_reasons(unsaid)}."
    for cell, numbers in fold(enumerate(missing.values())).items():
        names = in_full([list(missing)[each] for each in numbers])
        how = (
            f", which {cell} built. Run that cell and any that it needs" if cell else ". Build that"
        )
        yield f"Missing: {names}{how}, and load again."
