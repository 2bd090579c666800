"""A rank's side of `diff`: which ranks should agree on each entry, and a checksum for each such
circle. The head asks for more only where those differ."""

from __future__ import annotations

import ast
import inspect
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from nbdist.identity import context
from nbdist.protocol.replicas import Members
from nbdist.rank.recovery import live, variables
from nbdist.rank.summaries import blocks, checksums, entries, summary
from nbdist.rank.summaries.entries import ValueEntry
from nbdist.rank.summaries.kinds import parameters_of
from nbdist.rank.summaries.replicas import address_of
from nbdist.rank.values.evaluate import evaluate
from nbdist.rank.values.failure import failed
from nbdist.values.look import Look
from nbdist.values.outline import Circle, Listed, Outline, Remarks, Stub, Tally
from nbdist.values.summary import LAZY, META, Summary

_STAGE = "torch.distributed.pipelining.PipelineStage"
_TURN = 2**25  # bytes that one replica searches for NaNs. All search the first.
_LONGEST_NAME = 40
_BATCH_NORMS = torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.BatchNorm3d

_found: list[ValueEntry] = []
_listings: dict[Circle, dict[str, Listed]] = {}


def outline(expression: str, asked: Members | None) -> Outline | Look:
    """Or the error. It keeps the entries until `release`, so the expression runs only once."""
    try:
        with evaluate(expression) as value:
            models = variables.named_models().values()
            found = entries.walk(_listed(value, expression), _name(expression), models)
            staged = list(_stages(found))
            values = (each.value for each in found)
            summaries = summary.summarise(values, searched=_turns(found, staged, asked))
            passing = _passing(found, models)
    except (Exception, SystemExit) as error:
        return failed(error)
    for i in passing:
        summaries[i] = summaries[i]._replace(checksum=None)
    blocks.hold({each.key or each.path: each.value for each in found})
    _listings.clear()
    _listings.update(_by_circle(found, summaries, staged))
    _found[:] = found
    return Outline(
        {circle: _tally(listing) for circle, listing in _listings.items()},
        summaries[0],
        nans=_remarks(summaries, lambda each: each.nans),
        unread=_remarks(summaries, lambda each: each.unread not in ("", META, LAZY)),
        empty=_remarks(summaries, lambda each: each.unread in (META, LAZY)),
        partial=_remarks(summaries, lambda each: any("Partial" in one for one in each.placements)),
        has_dtensors=any(each.placements for each in summaries),
        passing=Remarks(found[passing[0]].path, len(passing)) if passing else Remarks(),
    )


def nans() -> Remarks:
    """In all entries, once some rank has found one."""
    summaries = summary.summarise((each.value for each in _found), checksum=False)
    return _remarks(summaries, lambda each: each.nans)


def listing(circle: Circle) -> dict[str, Stub]:
    every = _listings.get(circle, {}).items()
    return {
        key: (e.position, e.path, e.summary.nbytes, checksums.of_text(repr(e.compared)))
        for key, e in every
    }


def details(circle: Circle, keys: Sequence[str]) -> dict[str, Listed]:
    own = _listings.get(circle, {})
    return {key: own[key] for key in keys if key in own}


def release() -> None:
    _found.clear()
    _listings.clear()
    blocks.hold({})


def _turns(
    found: Sequence[ValueEntry], staged: Sequence[tuple[int, ...]], asked: Members | None
) -> Callable[[int, int], bool]:
    """Replicas with one checksum have the same NaNs, so they take turns to search a large value."""
    everyone = range(context().world_size)
    sharers: dict[int, list[int]] = {}
    sizes: Counter[int] = Counter()

    def is_mine(i: int, nbytes: int) -> bool:
        if (key := id(members := found[i].share.members)) not in sharers:
            sharers[key] = sorted({*(members or everyone)} & {*(asked or everyone)})
        sizes[key] += nbytes
        turn, ranks = sizes[key] // _TURN, sharers[key]
        return bool(not turn or staged[i] or ranks[turn % len(ranks)] == context().rank)

    return is_mine


def _passing(found: Sequence[ValueEntry], models: Iterable[Any]) -> list[int]:
    """The positions of the running statistics that each rank has just taken from its own batch.

    DDP overwrites them before it uses them. One that is asked for by itself is compared.
    """
    every = (*models, *(each.value for each in found))
    layers = (e for one in every if issubclass(type(one), torch.nn.Module) for e in one.modules())
    addresses = {
        statistic.data_ptr()
        for wrapper in dict.fromkeys(e for e in layers if isinstance(e, DistributedDataParallel))
        if wrapper.will_sync_module_buffers()
        for layer in wrapper.modules()
        if isinstance(layer, _BATCH_NORMS) and layer.num_batches_tracked
        for statistic in (layer.running_mean, layer.running_var)
        if statistic is not None
    }
    named = (i for i, each in enumerate(found) if i and addresses and "running_" in each.path)
    return [i for i in named if address_of(found[i].value) in addresses]


def _remarks(summaries: Sequence[Summary], is_wanted: Callable[[Summary], object]) -> Remarks:
    pairs = zip(_found, summaries, strict=True)
    paths = [entry.path for entry, each in pairs if entry.role != "container" and is_wanted(each)]
    return Remarks(paths[0], len(paths)) if paths else Remarks()


def _name(expression: str) -> str:
    """For the start of each path."""
    if len(expression) > _LONGEST_NAME or "\n" in expression:
        return "value"
    node = ast.parse(expression, mode="eval").body
    is_whole = isinstance(node, ast.Name | ast.Attribute | ast.Subscript | ast.Call)
    return expression if is_whole or expression[0] + expression[-1] in "[]{}" else f"({expression})"


def _listed(value: Any, expression: str) -> Any:
    """A generator such as `model.parameters()`. One that a variable holds must not be used up."""
    is_made = isinstance(ast.parse(expression, mode="eval").body, ast.Call | ast.GeneratorExp)
    if is_made and inspect.isgenerator(value) and inspect.getgeneratorstate(value) == "GEN_CREATED":
        return list(itertools.islice(value, entries.MOST))
    return value


def _by_circle(
    found: Sequence[ValueEntry], summaries: Sequence[Summary], staged: Sequence[tuple[int, ...]]
) -> dict[Circle, dict[str, Listed]]:
    everyone = tuple(range(context().world_size))
    # By identity, since a tuple of a thousand ranks is slow to hash.
    numbered: dict[tuple[int, tuple[int, ...]], dict[str, Listed]] = {}
    listings: dict[Circle, dict[str, Listed]] = defaultdict(dict)

    def put(ranks: tuple[int, ...], each: Summary) -> None:
        entry, stages = found[position], staged[position]
        if (place := (id(ranks), stages)) not in numbered:
            numbered[place] = listings[Circle(ranks or everyone, stages)]
        numbered[place][entry.key or entry.path] = Listed(position, entry.path, entry.role, each)

    for position, (entry, own) in enumerate(zip(found, summaries, strict=True)):
        members, spread = entry.share
        if entry.role == "container" and issubclass(type(entry.value), dict):
            own = own._replace(text="")  # the key that is missing says more than the length
        if not position and spread:
            put(everyone, Summary(own.type))
        if own.placements and context().rank in spread:
            put(spread, Summary(own.type, "", own.shape, own.dtype, own.placements, own.mesh))
        elif entry.whole and entry.role == "parameter":
            put(spread, Summary(own.type, "", entry.whole, own.dtype))
        put(members, own)
    return listings


def _tally(listing: dict[str, Listed]) -> Tally:
    text = repr(sorted((key, *each.compared) for key, each in listing.items()))
    read = (each for each in listing.values() if each.summary.checksum is not None)
    is_missing = ("gradient", "NoneType")
    return Tally(checksums.of_text(text), sum((e.role, e.summary.type) != is_missing for e in read))


def _stages(found: Sequence[ValueEntry]) -> Iterator[tuple[int, ...]]:
    """For each entry, the pipeline stages that it belongs to. Other stages hold other layers."""
    kinds = torch.nn.Module, torch.optim.Optimizer, torch.nn.Parameter
    numbers: dict[int, int] = {}
    if live.classes(_STAGE) and any(issubclass(type(each.value), kinds) for each in found):
        with live.looking():
            for stage in (*live.instances(_STAGE), *live.stages()):
                parts = (*stage.submod.modules(), *stage.submod.parameters())
                numbers.update(dict.fromkeys(map(id, parts), stage.stage_index))
    within, stages = "", tuple[int, ...]()
    for each in found:
        if not (stages and each.path.startswith(f"{within}.")):
            within, stages = each.path, ()
            if numbers and issubclass(type(value := each.value), kinds):
                parts = value, *(() if torch.is_tensor(value) else parameters_of(value))
                stages = tuple(sorted({numbers[id(e)] for e in parts if id(e) in numbers}))
        yield stages
