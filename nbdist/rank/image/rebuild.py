"""Puts variables together again, from an image and its storages. It needs no collective."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from nbdist.rank.image import cells, revive
from nbdist.rank.image.image import Bundle, Image
from nbdist.transfer.storages import SpanUnpickler, view_of


@dataclass
class Rebuilt:
    values: dict[str, Any] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)  # by name, why
    origins: dict[str, str] = field(default_factory=dict)


def rebuild(
    image: Image, storages: Mapping[int, Any], names: Collection[str], held: Sequence[Any] | None
) -> Rebuilt:
    """The storages have their data already. `held` is only in the process that made the image."""
    cells.prepare(image.path, image.imports)
    files, rebuilt = cells.adopt(image.cells), Rebuilt()
    if held is None:
        holes = {name: image.variables[name].holes for name in names}
        rebuilt.failed = {name: f"it held {' and '.join(e)}" for name, e in holes.items() if e}
    wanted = set(names) - rebuilt.failed.keys()

    def tensor(bundle: Bundle, number: int) -> Any:
        span = image.spans[bundle.spans[number]]
        return view_of(storages[span.block], span)

    values = {}
    for bundle, some in image.needed_for(wanted):
        unpickler = SpanUnpickler(bundle.stream, partial(tensor, bundle))
        unpickler.stand_ins[revive.code] = lambda data: cells.renamed(files, revive.code(data))
        unpickler.stand_ins[revive.held] = (held or ()).__getitem__
        for at, name in enumerate(some):
            try:
                values[name] = read_value(unpickler)
            except (MemoryError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                reason = f"{type(error).__name__}: {error}".partition("\n")[0][:300].rstrip(".")
                # A new optimizer beside an old model would train nothing.
                spans = {span for each in some[at:] for span in image.variables[each].spans}
                joined = [e for e in some[:at] if spans.intersection(image.variables[e].spans)]
                sharing = f"it shares objects with {name}: {reason}"
                failed = dict.fromkeys((*joined, *some[at:]), sharing)
                failed[name] = reason
                rebuilt.failed |= {each: why for each, why in failed.items() if each in wanted}
                break
    for name, entry in image.variables.items():
        if name in wanted and name not in rebuilt.failed:
            rebuilt.values[name] = values[name]
            rebuilt.origins[name] = files.get(entry.origin, "")
    return rebuilt


def read_value(unpickler: SpanUnpickler) -> Any:
    """One that `LivePickler.add` has written."""
    value, _ = unpickler.load(), unpickler.load()
    return value
