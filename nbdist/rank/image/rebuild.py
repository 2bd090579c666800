"""Puts variables together again, from an image and its storages. It needs no collective."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from nbdist.rank.c10d import torch_private
from nbdist.rank.image import cells, revive
from nbdist.rank.image.image import Bundle, Image
from nbdist.transfer.storages import SpanUnpickler, view_of


@dataclass
class Rebuilt:
    values: dict[str, Any] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)  # by name, why
    origins: dict[str, str] = field(default_factory=dict)
    touched: list[tuple[Any, dict[str, Any]]] = field(default_factory=list)  # as they were before

    def undo(self) -> None:
        """If it is not taken over: put back the live classes and modules that it has changed."""
        while self.touched:
            _put_back(*self.touched.pop())

    def spare(self, staying: Collection[int]) -> None:
        """Put back only the objects with these ids, and the modules' names for them."""
        for owner, before in reversed(self.touched):
            if isinstance(owner, types.ModuleType):
                vars(owner).update({name: e for name, e in before.items() if id(e) in staying})
            elif id(owner) in staying:
                _put_back(owner, before)

    def noting(self, setter: Callable[[Any, Any], None], owner: Any, state: Any) -> None:
        self.touched.append((owner, dict(vars(owner))))
        setter(owner, state)


def _put_back(owner: Any, before: Mapping[str, Any]) -> None:
    for name in vars(owner).keys() - before.keys():
        with suppress(AttributeError, TypeError):
            delattr(owner, name)
    for name in (name for name in before if vars(owner).get(name) is not before[name]):
        with suppress(AttributeError, TypeError):
            setattr(owner, name, before[name])


def rebuild(
    image: Image, storages: Mapping[int, Any], names: Collection[str], held: Sequence[Any] | None
) -> Rebuilt:
    """The storages have their data already. `held` is only in the process that made the image."""
    cells.prepare(image.path, image.imports)
    torch_private.use_hook_ids(image.hook_ids)
    files, rebuilt = cells.adopt(image.cells), Rebuilt()
    if held is None:
        holes = {name: image.variables[name].holes for name in names}
        rebuilt.failed = {name: f"it held {' and '.join(e)}" for name, e in holes.items() if e}
    wanted = set(names) - rebuilt.failed.keys()

    def tensor(bundle: Bundle, number: int) -> Any:
        span = image.spans[bundle.spans[number]]
        return view_of(storages[span.block], span)

    readers = {}
    for bundle, some in image.needed_for(wanted):
        unpickler = SpanUnpickler(bundle.stream, partial(tensor, bundle))
        unpickler.stand_ins[revive.code] = lambda data: cells.renamed(files, revive.code(data))
        unpickler.stand_ins[revive.held] = (held or ()).__getitem__
        for setter in (revive.set_class, revive.set_in_module):
            unpickler.stand_ins[setter] = partial(rebuilt.noting, setter)
        readers.update(dict.fromkeys(some, (unpickler, some)))
    values, failed = _read_all(image, readers)
    rebuilt.failed |= {name: why for name, why in failed.items() if name in wanted}
    for name, entry in image.variables.items():
        if name in wanted and name not in failed:
            rebuilt.values[name] = values[name]
            rebuilt.origins[name] = files.get(entry.origin, "")
    return rebuilt


def _read_all(
    image: Image, readers: Mapping[str, tuple[SpanUnpickler, tuple[str, ...]]]
) -> tuple[dict[str, Any], dict[str, str]]:
    """Each is a global meanwhile, since a `__setstate__` from a cell may use those before it."""
    namespace = vars(sys.modules["__main__"])
    before = {name: namespace[name] for name in readers if name in namespace}
    values, failed = dict[str, Any](), dict[str, str]()
    try:
        for name in (each for each in image.order if each in readers and each not in failed):
            unpickler, bundled = readers[name]
            try:
                namespace[name] = values[name] = read_value(unpickler)
            except (MemoryError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                reason = f"{type(error).__name__}: {error}".partition("\n")[0][:300].rstrip(".")
                sharing = f"it shares objects with {name}: {reason}"
                failed |= dict.fromkeys(_failing_with(name, bundled, image), sharing)
                failed[name] = reason
    finally:
        for name in values.keys() - before.keys():
            namespace.pop(name, None)
        namespace.update(before)
    return values, failed


def _failing_with(name: str, bundled: Sequence[str], image: Image) -> list[str]:
    """The rest of its bundle, and what shares tensors: a new optimizer would train nothing."""
    at = bundled.index(name)
    spans = {span for each in bundled[at:] for span in image.variables[each].spans}
    earlier = (each for each in bundled[:at] if spans.intersection(image.variables[each].spans))
    return [*earlier, *bundled[at:]]


def read_value(unpickler: SpanUnpickler) -> Any:
    """One that `LivePickler.add` has written."""
    value = unpickler.load()
    while unpickler.load():
        pass
    return value
