"""A rank's steps in a save: it offers what it has, and then writes its share."""

from __future__ import annotations

import os
import pickle
import types
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import torch

from nbdist.identity import context
from nbdist.protocol.saves import SaveOffer, WrittenTensors
from nbdist.rank.image import ambient
from nbdist.rank.image.image import Image
from nbdist.rank.incompatible import TorchIncompatible
from nbdist.rank.recovery import namespace
from nbdist.rank.saves import contents, holders, metadata, progress, records, states, steps, tiles
from nbdist.rank.saves.blocks import Patch, Patchwork
from nbdist.rank.saves.holders import Holdership
from nbdist.rank.saves.records import RecordPool
from nbdist.rank.saves.states import PickledValue
from nbdist.rank.saves.tiles import Tiled, Unkeyable
from nbdist.rank.summaries import checksums
from nbdist.saves.files import SaveError, SaveFiles, cannot_write, checksum, read_seal
from nbdist.saves.keys import Chunk, KeyEntry, KeyTable
from nbdist.saves.manifest import DEFINITION, LEFTOVER, Holder, SavedVariable
from nbdist.text.table import connected
from nbdist.transfer import cell_objects, storages

_DEFINITIONS = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)
_LONGEST_QUOTE = 60
_MOST_ITEMS = 2**16  # of a list or a dict that gets a key
_MOST_NAMED = 6
_SAMPLE = 1024  # bytes


@dataclass
class _Offered:
    pool: RecordPool
    part: dict[str, object]  # what the rank's own file will have


_offered: _Offered | None = None


def measure() -> tuple[dict[str, int], int]:
    """The bytes of this rank's storages, by a sample of each that replicas share; and the rest."""
    captured, sizes = namespace.capture(), Counter[str]()
    for storage in captured.storages:
        values = storages.as_tensor(storage)
        sample = checksums.to_bytes(values[:: len(values) // _SAMPLE | 1]) if len(values) else b""
        sizes[checksum(sample)] += len(values)
    return sizes, sum(len(each.stream) for each in captured.image.bundles)


@steps.step
def offer(names: Sequence[str]) -> SaveOffer:
    """It copies nothing: the variables stay as they are until `write` has run."""
    global _offered
    state = ambient.read()
    try:
        captured, pool = namespace.capture(names), RecordPool()
        image, patchwork, found = captured.image, Patchwork(pool), Holdership()
        progress.begin(sum(each.size for each in image.blocks))
        held, keys = _keys(image, found, patchwork, pool)
        patches = list(map(patchwork.cover, captured.storages))
    finally:
        ambient.restore(state)  # an object may draw numbers as it is pickled
    # The image is apart, so that a version which cannot read it can still fill models.
    part = {"image": pickle.dumps(image, 5), "patches": patches, "ambient": state}
    _offered = _Offered(pool, {**part, "pushed": cell_objects.pushed_names()})
    return SaveOffer(
        platform=steps.platform(),
        variables=_variables(image, found, {e.place for e in keys.values() if e.place}),
        fingerprints=_fingerprints(image, patches),
        holders=held,
        keys=keys,
        records={digest: records.size_of(each) for digest, each in pool.contents.items()},
        left_out=image.left_out,
    )


def _keys(
    image: Image, found: Holdership, patchwork: Patchwork, pool: RecordPool
) -> tuple[dict[str, Holder], dict[str, KeyEntry]]:
    def entry(holder: str, value: Tiled | PickledValue) -> KeyEntry:
        if isinstance(value, PickledValue):
            chunk = Chunk((), (), pool.add(value.content))
            return KeyEntry(holder, value.dtype, (), (chunk,), value.rule)
        parts = (part for tile in value.tiles for part in tiles.split(tile))
        chunks = tuple(Chunk(at, tuple(e.shape), patchwork.add_keyed(e)) for at, e in parts)
        return KeyEntry(holder, tiles.dtype_name(value.dtype), value.shape, chunks, value.rule)

    def is_linked(tensor: torch.Tensor) -> bool:
        return contents.identity(tensor) in found.storages

    held, keys = {}, dict[str, KeyEntry]()
    for expression, value in found.all.items():
        if (name := holders.variable_of(expression)) not in image.variables:
            continue
        kind, key = holders.kind_of(value), holders.key_of(expression)
        over = tuple(found.models_under(value)) if kind == "optimizer" else ()
        held[expression] = Holder(kind, name, states.class_of(value), over)
        try:
            own = {key + part: each for part, each in states.of_holder(found, expression, over)}
            if taken := own.keys() & keys.keys():
                raise Unkeyable(f"its key {min(taken)} is another's too")
        except Exception as error:  # a `state_dict` of the user's must not cost the whole save
            reason = str(error) if isinstance(error, Unkeyable) else repr(error)
            held[expression] = replace(held[expression], obstacle=reason)
        else:
            linked = kind == "tensor" and is_linked(value)
            keys |= {k: entry(expression, e)._replace(is_linked=linked) for k, e in own.items()}
    # For scripts, and for a variable that must stay the object that it is.
    for place, value in found.contents.items():
        if (
            holders.variable_of(place) in image.variables
            and (key := holders.key_of(place)) not in keys
        ):
            with suppress(Unkeyable):
                if contents.is_tensor(value):
                    keys[key] = entry("", tiles.of_tensor(value))._replace(
                        place=place, is_linked=is_linked(value)
                    )
                elif contents.is_plain(value, _MOST_ITEMS):
                    keys[key] = entry("", states.pickled(value))._replace(place=place)
    return held, keys


def _variables(image: Image, found: Holdership, keyed: set[str]) -> dict[str, SavedVariable]:
    unkeyed = _unkeyed(found, keyed)
    with_models, parts = set().union(*found.variables_by_holder().values()), found.parts()
    blocks = {n: [image.spans[e].block for e in its.spans] for n, its in image.variables.items()}
    families = {name: names for names in connected(blocks) for name in names}
    return {
        name: SavedVariable(
            family=min(families[name]),
            has_models=name in with_models,
            is_tied=entry.is_tied,
            has_code=entry.has_code,
            is_everywhere=True,
            is_equal=True,
            is_first_ranks=False,
            holes=entry.holes,
            cell=_quote(entry.origin, image.cells.get(entry.origin, "")),
            role=LEFTOVER if name in parts else _role(holders.look_up(name)),
            unkeyed=unkeyed[name],
        )
        for name, entry in image.variables.items()
    }


def _unkeyed(found: Holdership, keyed: set[str]) -> dict[str, list[str]]:
    places = defaultdict[str, list[str]](list)
    for place, value in found.contents.items():
        if place in keyed or place.rpartition("[")[0] in keyed:
            keyed.add(place)
        elif contents.has_more(place, value, found.contents):
            places[holders.variable_of(place)].append(place)
    for name, its in places.items():
        its[_MOST_NAMED:] = [f"more of {name}"] * (len(its) > _MOST_NAMED)
    return places


def _role(value: object) -> str:
    if contents.is_tensor(value) and not holders.kind_of(value):
        return LEFTOVER
    return DEFINITION if issubclass(type(value), _DEFINITIONS) else ""


def _quote(file: str, source: str) -> str:
    line = next(filter(None, map(str.strip, source.splitlines())), "")
    line = line if len(line) <= _LONGEST_QUOTE else f"{line[: _LONGEST_QUOTE - 1]}…"
    return f"{file.strip('<>').partition('.')[0]} (`{line}`)" if line else ""


def _fingerprints(image: Image, patches: list[list[Patch]]) -> dict[str, str]:
    of_blocks = [checksum(repr(each).encode()) for each in patches]

    def of_data(spans: Sequence[int]) -> bytes:
        return "".join(of_blocks[image.spans[each].block] for each in spans).encode()

    return {name: checksum(e.digest + of_data(e.spans)) for name, e in image.variables.items()}


@steps.step
def write(files: SaveFiles, writers: Mapping[str, int]) -> WrittenTensors:
    """`writers` has the one rank that writes each record that several have."""
    assert _offered
    rank, pooled = context().rank, _offered.pool.contents
    with _explaining(files):
        own = {digest: e for digest, e in pooled.items() if writers.get(digest, rank) == rank}
        if earlier := read_seal(files.folder):
            records.drop_from_cache(
                files.folder / SaveFiles(files.folder, earlier[1]).tensors(rank)
            )
        written = records.write(files, rank, own)
        part = {**_offered.part, "records": {key: tuple(e) for key, e in written.items()}}
        listed = {
            files.tensors(rank): (sum(each.length for each in written.values()), ""),
            files.objects(rank): files.write(files.objects(rank), pickle.dumps(part, 5)),
        }
    return WrittenTensors(written, listed)


@steps.step
def describe(files: SaveFiles) -> None:
    """Rank 0 writes torch's part of `.metadata`, since the head has no torch."""
    if context().rank:
        return
    steps.sees(files.folder / files.keys)
    try:
        content = metadata.pickled(files, KeyTable.from_json(files.read(files.keys)))
    except TorchIncompatible as error:
        raise SaveError(f"The checkpoint cannot be written: {error}.") from None
    with _explaining(files), open(files.folder / files.draft, "r+b") as draft:
        draft.write(content)
        draft.flush()
        os.fsync(draft.fileno())


def forget() -> None:
    global _offered
    _offered = None


@contextmanager
def _explaining(files: SaveFiles) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise cannot_write(files.folder, error) from None
