"""`%nbdist load`: the ranks read and check all that they need, and only then take it over."""

import asyncio
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from nbdist.errors import Error, Interrupted
from nbdist.head.cell import call_all
from nbdist.head.head import Head
from nbdist.head.operation import Operation
from nbdist.head.recovery import settling
from nbdist.head.recovery.drift import listed
from nbdist.head.saves import merging, reports, routes, steps
from nbdist.head.saves.routes import Routing
from nbdist.head.snapshots import steps as restoring
from nbdist.head.snapshots.messages import with_line
from nbdist.protocol.rpc import bind
from nbdist.protocol.saves import FillOutcome, Presence
from nbdist.rank.api import on_rank
from nbdist.saves import folders
from nbdist.saves.files import SaveError, SaveFiles
from nbdist.saves.manifest import DEFINITION, SaveManifest
from nbdist.text import units
from nbdist.text.ranges import name_ranks


@dataclass(frozen=True)
class Loaded:
    report: str
    exact: bool  # everything came back as it was


@dataclass(frozen=True)
class _Readied:
    ranks: Mapping[int, Presence]
    routing: Routing
    failed: Mapping[str, str]  # variables that could not be rebuilt
    unfilled: Mapping[str, str]  # holders that exist, and cannot be filled
    notes: Mapping[str, str]
    changed: Mapping[str, str]
    partly: Collection[str]  # variables whose tensors and plain values are filled


async def load(
    head: Head, operation: Operation, folder: str, names: Sequence[str], import_path: Sequence[str]
) -> str:
    return (await read(head, operation, folder, names, import_path)).report


async def read(
    head: Head,
    operation: Operation,
    folder: str,
    names: Sequence[str] = (),
    import_path: Sequence[str] = (),
) -> Loaded:
    began, interrupts, healed = time.monotonic(), operation.interrupts, ""
    try:
        files, manifest = await asyncio.to_thread(folders.open_save, Path(folder))
        _check_names(manifest, folder, names)
        healed = await restoring.before_restore(head, operation)
        ready = await _get_ready(head, operation, files, manifest, names, import_path)
        if operation.interrupts > interrupts:
            raise Interrupted("Interrupted.")
    except (Error, Interrupted) as error:
        head.ranks.call((e for e in head.ranks.all if e.in_reach), on_rank.saves.reading.forget)
        said = "\n".join(filter(None, [healed, "Nothing was loaded, and no variable has changed."]))
        raise with_line(error, said) from None
    finally:
        operation.say("")
    difference, routing = routes.difference(manifest, ready.ranks), ready.routing
    # A save of a few values is no moment of training to go back to.
    is_moment = not names and (not manifest.is_named or bool(manifest.models))
    with_ambient = is_moment and not difference
    committing = bind(on_rank.saves.reading.commit, list(ready.unfilled), with_ambient)
    outcomes = await restoring.commit(head, operation, committing)
    if broken := merging.merge_reasons({rank: each.left_out for rank, each in outcomes.items()}):
        raise SaveError(
            f"The save was loaded, but for {reports.with_reasons(broken)}, which may be half "
            "filled.\nMend or delete that, and load again."
        )
    exact = not (difference or routing.others)
    lost = _lost_again(manifest, routing, ready.ranks)
    for number in {number for name in manifest.models & lost.keys() for number in lost[name]}:
        head.ranks.all[number].replaced = True  # for a refill, and for the next save
    await settling.review_torn(head, operation)
    await restoring.after_restore(
        head, operation, manifest.cells, whole=not (names or routing.others or lost)
    )
    head.backups.note_save(folder, manifest)

    age = units.age(max(0, time.time() - manifest.saved_at))
    what = f"the save of {age} ago from {folder} in {units.duration(time.monotonic() - began)}"
    if exact:
        count = units.count(len(routing.rebuilt), "variable")
        lines = [f"Loaded {what}: {count}{', and the random states' * with_ambient}."]
    else:
        why = f" Not all of it can be rebuilt: {difference}." if difference else ""
        existing = frozenset().union(*(each.names for each in ready.ranks.values()))
        lines = [f"Loaded {what}.{why}"]
        lines += reports.describe_brought(manifest, routing, ready.unfilled, ready.partly)
        if ready.changed and difference:
            changes = ", ".join(f"{name} {change}" for name, change in ready.changed.items())
            lines.append(f"Changed: {changes}. Set again what depends on the number of ranks.")
        lines += reports.describe_rest(manifest, routing, existing, ready.partly, ready.failed)
        if is_moment and not with_ambient:
            lines.append("The random states were left out, so training will not go on bit for bit.")
    notes = {name: e for name, e in ready.notes.items() if name not in ready.unfilled}
    if notes := notes | merging.merge_reasons({rank: e.notes for rank, e in outcomes.items()}):
        lines.append(f"Note: {reports.with_reasons(notes)}.")
    lines += _describe_gaps(manifest, routing, names)
    lines += [reports.describe_lost(manifest)] * bool(lost)
    if routing.stale:
        lines.append(f"Make {reports.in_full(routing.stale)} again, for the model that was loaded.")
    report = "\n".join(filter(None, [healed, *lines]))
    return Loaded(report, exact)


def _check_names(manifest: SaveManifest, folder: str, names: Sequence[str]) -> None:
    if unknown := [name for name in names if name not in manifest.variables]:
        known = {name: manifest.left_out[name] for name in unknown if name in manifest.left_out}
        cause = f"It left out {reports.with_reasons(known)}. " if known else ""
        has = reports.in_full(manifest.variables) if manifest.variables else "none"
        raise SaveError(
            f"The save in {folder} has no variable {listed(unknown)}.\n{cause}It has {has}."
        )


def _lost_again(
    manifest: SaveManifest, routing: Routing, ranks: Collection[int]
) -> dict[str, Sequence[int]]:
    """The variables that come back, but not on these ranks, which had been replaced."""
    names = routing.rebuilt if len(ranks) == manifest.world_size else ()
    return {name: manifest.lost[name] for name in names if name in manifest.lost}


def _refuse_mixing(manifest: SaveManifest, routing: Routing, ranks: Mapping[int, Presence]) -> None:
    mixed = [
        name
        for name, numbers in _lost_again(manifest, routing, ranks).items()
        if manifest.variables[name].role != DEFINITION
        and any(name in ranks[each].names for each in numbers)
    ]
    if mixed:
        raise SaveError(
            f"The save lacks {listed(mixed)} of {name_ranks(manifest.emptied)}, which had been "
            "replaced, so a load would mix two states.\nLoad an earlier save, name the other "
            f"variables, or load into empty ranks. There, {reports.describe_lost(manifest)}"
        )


def _describe_gaps(manifest: SaveManifest, routing: Routing, names: Sequence[str]) -> list[str]:
    saved = manifest.variables
    if not names:
        never = {name: why for name, why in manifest.left_out.items() if name not in routing.others}
        return [f"The save had left out {reports.with_reasons(never)}."] if never else []
    optimizers = {
        e.variable for e in manifest.holders.values() if e.kind in ("optimizer", "scheduler")
    }
    lines = []
    for name in (each for each in routing.rebuilt if each in optimizers):
        models = (e.variable for e in manifest.holders.values() if e.kind == "model")
        its = [each for each in models if saved[each].family == saved[name].family]
        if its and set(its).isdisjoint(names):
            lines.append(f"{name} trains a copy of {its[0]} that has no name. Load them together.")
    return lines


async def _get_ready(
    head: Head,
    operation: Operation,
    files: SaveFiles,
    manifest: SaveManifest,
    names: Sequence[str],
    import_path: Sequence[str],
) -> _Readied:
    status, reading = f"Loading {files.folder}", on_rank.saves.reading
    wanted = list(names or manifest.variables)
    await steps.require_shared(head, operation, files.folder, files.manifest)
    surveying = bind(reading.survey, wanted, manifest.holders, import_path)
    ranks = await call_all(head, operation, surveying)
    routing = routes.plan_load(manifest, wanted, ranks, {})
    _refuse_mixing(manifest, routing, ranks)
    first_ranks = [name for name in wanted if manifest.variables[name].is_first_ranks]
    call = bind(reading.read, files, manifest.world_size, routing.rebuilt, first_ranks)
    parts = await steps.take(head, operation, status, call)
    await restoring.provide_groups(head, operation, {r: each.groups for r, each in parts.items()})
    broken = await steps.take(head, operation, status, bind(reading.rebuild))
    failed = merging.merge_reasons({rank: {**parts[rank].failed, **broken[rank]} for rank in parts})
    routing = routes.plan_load(manifest, wanted, ranks, failed)

    unfilled = {name: each.obstacle for name, each in routing.filled.items() if each.obstacle}
    fillable = {name: each for name, each in routing.filled.items() if name not in unfilled}
    staying = routes.with_contents_filled(manifest, routing)
    preparing = bind(reading.prepare, routing.rebuilt, fillable, staying, not names)
    outcomes = await steps.take(head, operation, status, preparing)
    unfilled |= merging.merge_reasons({rank: each.left_out for rank, each in outcomes.items()})
    if mismatches := _mismatches(outcomes, unfilled):
        raise SaveError(
            f"The save in {files.folder} does not fit {reports.with_reasons(mismatches)}.\n"
            "Build that as it was saved, delete it, or name the other variables to be loaded."
        )
    notes = merging.merge_reasons({rank: each.notes for rank, each in outcomes.items()})
    for name in fillable:
        if lacking := [rank for rank, each in ranks.items() if name not in each.holders]:
            notes[name] = "; ".join(
                filter(None, [notes.get(name), f"not on {name_ranks(lacking)}"])
            )
    partly = {name for each in outcomes.values() for name in each.partly}
    return _Readied(ranks, routing, failed, unfilled, notes, outcomes[0].changed, partly)


def _mismatches(outcomes: Mapping[int, FillOutcome], unfilled: Mapping[str, str]) -> dict[str, str]:
    """A key is one too many only if no rank has a use for it, as the stages of a pipeline show."""
    found = merging.merge_reasons({rank: each.mismatches for rank, each in outcomes.items()})
    unused: dict[str, frozenset[str]] = {}
    for name, keys in (pair for each in outcomes.values() for pair in each.unused.items()):
        unused[name] = unused.get(name, keys) & keys
    surplus = {name: keys for name, keys in unused.items() if keys and name not in unfilled}
    return {name: f"it has no place for {min(keys)}" for name, keys in surplus.items()} | found
