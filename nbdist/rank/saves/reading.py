"""A rank's steps in a load. All is read and checked before the last one changes any variable."""

from __future__ import annotations

import gc
import json
import pickle
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from nbdist.identity import context
from nbdist.protocol.saves import FillOutcome, Presence, ReadPart
from nbdist.rank.image import ambient
from nbdist.rank.image.image import Image
from nbdist.rank.image.rebuild import Rebuilt
from nbdist.rank.recovery import namespace
from nbdist.rank.saves import blocks, contents, holders, steps
from nbdist.rank.saves.filling import Filler
from nbdist.rank.saves.holders import Holdership
from nbdist.rank.saves.records import RecordReader
from nbdist.rank.shell import import_path, interpreter
from nbdist.rank.summaries.kinds import is_sharded
from nbdist.saves.files import SaveFiles
from nbdist.saves.keys import KeyTable, Record
from nbdist.saves.manifest import Holder
from nbdist.transfer import cell_objects, storages


@dataclass
class _Loading:
    files: SaveFiles
    world_size: int  # of the save
    reader: RecordReader
    part: dict[str, Any] = field(default_factory=dict)
    image: Image | None = None
    names: list[str] = field(default_factory=list)  # of what has been read, to be rebuilt
    storages: dict[int, Any] = field(default_factory=dict)
    filler: Filler | None = None
    rebuilt: Rebuilt = field(default_factory=Rebuilt)

    @property
    def own_rank(self) -> int | None:
        """The saved rank that this one stands for, if the ranks are as many."""
        return context().rank if context().world_size == self.world_size else None

    def read_part(self, rank: int) -> dict[str, Any]:
        part: dict[str, Any] = pickle.loads(self.files.read(self.files.objects(rank)))
        self.reader.records |= {digest: Record(*e) for digest, e in part["records"].items()}
        return part


_loading: _Loading | None = None


def survey(names: Collection[str], saved: Mapping[str, Holder], path: Sequence[str]) -> Presence:
    import_path.extend(path)
    every = interpreter.current().user_ns
    there = {name for name in names if name in every}
    found = _live(saved)
    return Presence(
        platform=steps.platform(),
        names=frozenset(there),
        classes=frozenset(name for name in there if _is_class_from_a_cell(every[name])),
        holders=frozenset(found),
        anchors=Holdership(found).anchors(),
    )


def _is_class_from_a_cell(value: object) -> bool:
    return issubclass(type(value), type) and value.__module__ == "__main__"


def _live(saved: Mapping[str, Holder]) -> dict[str, Any]:
    found = {expression: holders.look_up(expression) for expression in saved}
    return {e: value for e, value in found.items() if holders.kind_of(value) == saved[e].kind}


@steps.step
def read(
    files: SaveFiles, world_size: int, names: Sequence[str], first_ranks: Collection[str]
) -> ReadPart:
    """The storages of the variables that are to be rebuilt."""
    global _loading
    loading = _loading = _Loading(files, world_size, RecordReader(files))
    loading.part = loading.read_part(loading.own_rank or 0)
    shared = json.loads(files.read(files.shared))
    loading.reader.records |= {digest: Record(*each) for digest, each in shared.items()}
    try:
        image: Image = pickle.loads(loading.part["image"])
    except Exception as error:
        return ReadPart((), dict.fromkeys(names, f"its pickle cannot be read here: {error!r}"))
    loading.image, failed = image, {}
    names = [each for each in names if not (context().rank and each in first_ranks)]
    for name in (each for each in names if each in image.variables):
        devices = {image.blocks[each].device for each in image.blocks_for([name])}
        if lacking := sorted(each for each in devices if not _has_device(each)):
            failed[name] = f"it was on {lacking[0]}, which this rank does not have"
        else:
            loading.names.append(name)
    for number in image.blocks_for(loading.names):
        loading.storages[number] = storages.new_storage(image.blocks[number])
        blocks.want(loading.reader, loading.storages[number], loading.part["patches"][number])
    loading.reader.read()
    needs_groups = any(image.variables[name].is_tied for name in loading.names)
    return ReadPart(image.groups if needs_groups else (), failed)


def _has_device(name: str) -> bool:
    if name in ("cpu", storages.OWN_GPU):
        return True
    return name.startswith("cuda") and torch.device(name).index < torch.cuda.device_count()


@steps.step
def rebuild() -> dict[str, str]:
    """Gives those that have failed, and why."""
    assert _loading
    if not (_loading.image and _loading.names):
        return {}
    state, origins = ambient.read(), interpreter.current().origins
    before = dict(origins)
    try:
        rebuilt = namespace.rebuild(_loading.image, _loading.storages, _loading.names)
    finally:
        ambient.restore(state)
        origins.clear()
        origins.update(before)
    _loading.rebuilt, _loading.storages = rebuilt, {}
    return rebuilt.failed


@steps.step
def prepare(
    rebuilt: Collection[str],
    filled: Mapping[str, Holder],
    staying: Collection[str],
    check_all: bool,
) -> FillOutcome:
    """Reads what is to be filled in. With `check_all`, its share of what no rank needs too."""
    assert _loading
    loading, outcome, every = _loading, FillOutcome(), interpreter.current().user_ns
    values = loading.rebuilt.values
    if unwanted := values.keys() - set(rebuilt):
        for name in unwanted:
            del values[name]
        gc.collect()
    if loading.rebuilt.touched:
        loading.rebuilt.spare(_staying_objects(values))
    found, staying = _live(filled), {name for name in staying if name in every}
    if found or staying:
        table = KeyTable.from_json(loading.files.read(loading.files.keys))
        loading.reader.records |= table.records
        held = Holdership(found)
        loading.filler = Filler(table, loading.own_rank, loading.reader, held, values, staying)
        outcome = loading.filler.prepare({each: filled[each] for each in found})
    afterwards = every | values
    for name, value in values.items():
        outcome.changed.update(contents.changes(name, every.get(name), value))
        if note := _surprise(value, every.get(name), afterwards):
            outcome.notes[name] = note
    for rank in range(loading.world_size) if check_all else ():
        if rank * context().world_size // loading.world_size == context().rank:
            part = loading.part if rank == (loading.own_rank or 0) else loading.read_part(rank)
            loading.reader.check(part["records"])
    return outcome


def _staying_objects(replaced: Collection[str]) -> set[int]:
    """The ids of what the other variables hold, but for the very objects that are loaded."""
    users = namespace.users()
    walks = (contents.walk(name, each) for name, each in users.items() if name not in replaced)
    held = {id(each) for walk in walks for _, each in walk}
    return held - {id(users[name]) for name in replaced if name in users}


def _surprise(value: Any, before: Any, variables: Mapping[str, Any]) -> str:
    """How a rebuilt value is not what the cells that have run since would make one expect."""
    is_model = holders.kind_of(value) == "model"
    if is_model and holders.kind_of(before) == "model" and _layout(before) != _layout(value):
        return (
            "it has the saved layout now. To fill another, build that again, and load the model "
            "and then the optimizer by name"
        )
    for kind in {
        base for e in (value.modules() if is_model else [value]) for base in type(e).__mro__
    }:
        if kind.__module__ == "__main__" and variables.get(kind.__qualname__, kind) is not kind:
            return f"it has the saved class {kind.__name__}, and not the one that has that name now"
    return ""


def _layout(model: Any) -> set[object]:
    sharded: Iterable[Any] = filter(is_sharded, model.parameters())
    return {(tuple(each.device_mesh.shape), each.placements) for each in sharded}


def commit(left_out: Collection[str], with_ambient: bool) -> FillOutcome:
    """`left_out` has the holders that some rank cannot fill. See `Filler.commit`."""
    assert _loading
    shell, values = interpreter.current(), _loading.rebuilt.values
    outcome = _loading.filler.commit(left_out) if _loading.filler else FillOutcome()
    replaced = (shell.user_ns[name] for name in values if name in shell.user_ns)
    had_models = any(map(holders.kind_of, replaced))
    namespace.assign(values)
    cell_objects.assign({name: values[name] for name in _loading.part["pushed"] if name in values})
    shell.origins.update({name: _loading.rebuilt.origins[name] for name in values})
    if with_ambient:
        ambient.restore(_loading.part["ambient"])
    _loading.rebuilt.touched.clear()
    forget()
    if had_models:
        gc.collect()  # they hold their gradients and buffers in cycles
    return outcome


def forget() -> None:
    global _loading
    loading, _loading = _loading, None
    if loading:
        loading.rebuilt.undo()
