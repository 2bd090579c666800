"""Takes variables apart into an image, and the storages that it refers to."""

from __future__ import annotations

import sys
import types
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from nbdist.protocol.recovery import GroupPlan
from nbdist.rank.c10d import new_groups, torch_private
from nbdist.rank.image import cells, python_objects, revive
from nbdist.rank.image.image import Bundle, Entry, Image
from nbdist.rank.image.taker import AloneTaker, Rules, ShortcutTaker, Taker
from nbdist.text.table import connected
from nbdist.transfer import storages
from nbdist.transfer.cell_objects import Deferred


@dataclass
class Captured:
    image: Image
    storages: list[Any]  # the live ones, by block
    held: list[Any]  # what cannot leave this process


def capture(values: Mapping[str, Any], rules: Rules, origins: Mapping[str, str]) -> Captured:
    """It copies no tensor, and takes no memory on a GPU."""
    alone, left_out = _take_each(values, rules)
    staying = set(_staying(alone, map(values.get, left_out)))
    if (completions := _completions(alone)) or staying:
        rules = replace(rules, staying=staying, completions=completions)
        alone, more = _take_each({name: values[name] for name in alone}, rules)
        left_out |= more
    table, held = storages.StorageTable(), list[Any]()
    entries, bundles = {}, list[Bundle]()
    order = sorted(alone, key=lambda name: _precedence(name, values[name], alone[name]))
    for names in connected({name: (*alone[name].met, id(values[name])) for name in order}):
        taker: Taker = alone[names[0]]
        added: dict[str, list[int]] = {}
        if len(names) == 1 and not taker.holes:
            added[names[0]] = [table.place(*each) for each in alone[names[0]].placed()]
        else:
            taker = Taker(table, rules, held)
            for name in names:
                before, taker.careful = len(taker.spans), bool(alone[name].holes)
                taker.add(values[name])
                added[name] = taker.spans[before:]
        for name in names:
            # An object may make new tensors each time that it is pickled.
            shared = (table.find(*each) for each in alone[name].placed())
            spans = tuple(sorted({*added[name], *(each for each in shared if each is not None)}))
            entries[name] = _entry(alone[name], len(bundles), spans, origins.get(name, ""))
        every = tuple(span for name in names for span in added[name])
        bundles.append(Bundle(tuple(names), taker.file.getvalue(), every))
    takers = alone.values()
    files = {file for each in takers for file in each.code_files}
    image = Image(
        variables={name: entries[name] for name in values if name in entries},
        bundles=bundles,
        spans=table.spans,
        blocks=list(map(_block_of, table.storages)),
        groups=_plans([group for each in takers for group in each.process_groups.values()]),
        left_out=left_out,
        cells=cells.sources_of(files | {entry.origin for entry in entries.values()}),
        imports=cells.imports(),
        path=cells.users_path(),
        order=tuple(order),
        hook_ids=torch_private.hook_ids(),
    )
    return Captured(image, table.storages, held)


def _take_each(
    values: Mapping[str, Any], rules: Rules
) -> tuple[dict[str, AloneTaker], dict[str, str]]:
    alone, left_out, large = {}, {}, dict[int, AloneTaker]()

    def take(value: Any, careful: bool) -> AloneTaker:
        taker = ShortcutTaker(rules, careful, large) if large else AloneTaker(rules, careful)
        taker.take(value)
        return taker

    for name, value in values.items():
        try:
            if (taker := take(value, careful=False)).holes:
                taker = take(value, careful=True)
        except MemoryError:
            raise
        except Exception as error:
            reason = str(error).partition("\n")[0][:200].rstrip(".")
            left_out[name] = f"{python_objects.describe(value)}: {reason}"
        else:
            if id(value) in taker.holes:
                left_out[name] = taker.holes[id(value)]
            else:
                alone[name] = taker
                if taker.is_large:
                    large.setdefault(id(value), taker)
    return alone, left_out


def _staying(alone: Mapping[str, AloneTaker], left_out: Iterable[Any]) -> Iterator[int]:
    """The parameters that something holds which cannot be kept. A copy would not be trained."""
    for value in (*left_out, *(each for one in alone.values() for each in one.held)):
        kind = type(value)
        if kind.__name__ == "AccumulateGrad":
            yield id(value.variable)
        elif issubclass(kind, torch.nn.Module) and not _is_dead_wrapper(value):
            yield from map(id, value.parameters())
    for one in alone.values():
        yield from (k for k, e in one.parameters.items() if torch_private.steps_in_backward(e))


def _is_dead_wrapper(module: Any) -> bool:
    is_ddp = issubclass(type(module), DistributedDataParallel)
    return is_ddp and vars(module).get("process_group") not in torch_private.groups()


def _completions(alone: Mapping[str, AloneTaker]) -> dict[int, list[Deferred]]:
    """For the tables that a module of the user's holds too, and those of parameters' ids."""
    completions = defaultdict(list)
    objects = {key: value for one in alone.values() for key, value in one.met.items()}
    for module, name, table in python_objects.users_module_tables():
        if id(table) in objects:
            completions[id(table)].append(
                Deferred(revive.set_in_module, sys.modules[module], {name: table})
            )
    parameters = {key: each for one in alone.values() for key, each in one.parameters.items()}
    for table in objects.values() if parameters else ():
        first = next(iter(table), None) if type(table) in (dict, defaultdict, list, set) else None
        if type(first) is int and first in parameters:
            named = {
                key: parameters[key] for key in table if type(key) is int and key in parameters
            }
            completions[id(table)].append(Deferred(revive.renew_ids, table, named))
    return completions


def _precedence(name: str, value: Any, taker: AloneTaker) -> tuple[Any, ...]:
    """Those come first that can be rebuilt in the most places, and that others' code may use."""
    is_definition = issubclass(type(value), type | types.FunctionType)
    needs = bool(taker.holes), taker.is_tied, bool(taker.code_files), not is_definition
    return *needs, taker.size, name


def _entry(taker: AloneTaker, bundle: int, spans: tuple[int, ...], origin: str) -> Entry:
    return Entry(
        bundle=bundle,
        spans=spans,
        groups=tuple(taker.process_groups),
        is_tied=taker.is_tied,
        has_code=bool(taker.code_files),
        digest=taker.digest,
        holes=tuple(dict.fromkeys(taker.holes.values())),
        origin=origin,
    )


def _block_of(storage: Any) -> storages.StorageBlock:
    block = storages.block_of(storage)
    is_pinned = block.device == "cpu" and torch.cuda.is_initialized() and storage.is_pinned()
    return block._replace(pinned=bool(is_pinned))


def _plans(groups: Sequence[dist.ProcessGroup]) -> tuple[GroupPlan, ...]:
    """The default group comes too, since no other can be made without it."""
    every = {dist.group.WORLD, *groups} if groups else ()
    return tuple(sorted(map(new_groups.plan_of, every)))
