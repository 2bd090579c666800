"""Puts saves and loads into words. Pure."""

from collections.abc import Collection, Iterator, Mapping

from nbdist.head.hangs.messages import fold
from nbdist.head.saves.routes import KEPT, TIED, Routing
from nbdist.saves.manifest import DEFINITION, LEFTOVER, SaveManifest

_MOST_DEFINITIONS = 5  # that are named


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
    holed = {name for name in fillable if manifest.variables[name].holes}
    if lost := {name: why for name, why in manifest.left_out.items() if name not in holed}:
        yield f"Left out: {with_reasons(lost)}."
    if partly := {name: why for name, why in manifest.left_out.items() if name in holed}:
        yield f"To be built again before a load, which fills its models: {with_reasons(partly)}."
    if unkeyed := {name: e.obstacle for name, e in manifest.holders.items() if e.obstacle}:
        yield f"Only for as many ranks and this torch: {with_reasons(unkeyed)}."


def describe_load(
    manifest: SaveManifest,
    routing: Routing,
    existing: Collection[str],
    unfilled: Mapping[str, str],
    notes: Mapping[str, str],
) -> Iterator[str]:
    """For one that has not rebuilt everything. `existing` are the variables that the ranks had."""
    filled = [each for each in routing.filled if each not in unfilled]
    if filled:
        yield f"Filled in place: {in_full(filled)}."
    if noted := {name: notes[name] for name in filled if name in notes}:
        yield f"Note: {with_reasons(noted)}."
    brought = [each for each in routing.rebuilt if manifest.variables[each].role != DEFINITION]
    if len(routing.rebuilt) - len(brought) > _MOST_DEFINITIONS:
        brought.append(f"{len(routing.rebuilt) - len(brought)} imports, functions and classes")
    else:
        brought = routing.rebuilt
    if brought:
        yield f"Brought back: {in_full(brought)}."
    if unfilled:
        yield f"Not filled, and so not as saved: {with_reasons(unfilled)}."
    missing, kept, left_out = dict[str, str](), list[str](), dict[str, str]()
    for name, why in routing.others.items():
        saved = manifest.variables[name]
        own = [e for e, each in manifest.holders.items() if each.variable == name]
        absent = [each for each in own if each not in routing.filled]
        if saved.role == LEFTOVER and name not in routing.filled:  # not worth running a cell for
            left_out[name] = why
            continue
        missing |= dict.fromkeys(absent, saved.cell)
        if name in own:
            continue
        if name not in existing and (saved.has_models or saved.is_tied):
            missing |= {} if own else {name: saved.cell}
        elif own:
            left_out[f"the rest of {name}"] = why
        elif why in (KEPT, TIED) and name in existing:
            kept.append(name)
        else:
            left_out[name] = why
    if kept:
        yield f"Kept as they are here: {in_full(kept)}."
    if left_out:
        yield f"Left out: {with_reasons(left_out)}."
    for cell, numbers in fold(enumerate(missing.values())).items():
        names = in_full([list(missing)[each] for each in numbers])
        how = (
            f", which {cell} built. Run that cell and any that it needs" if cell else ". Build that"
        )
        yield f"Missing: {names}{how}, and load again."
