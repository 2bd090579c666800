"""Finds the places that cannot be filled without overwriting another's values.

After `self.batch = self.batches[i]`, two places lead to one dict here, and perhaps not in the save.
"""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from nbdist.rank.saves import contents, holders

_DEEPEST, _FEW = 3, 8


def buried(walked: Mapping[str, Any], among: Iterable[str]) -> dict[object, str]:
    """By identity, the tensors and containers in data too large for a walk, each with that data."""
    found: dict[object, str] = {}
    for place in among:
        value = walked[place]
        if not contents.is_builtin(value) and contents.has_more(place, value, walked):
            seen = {id(e) for step, e in contents.inside(value).items() if place + step in walked}
            level = [each for each in _items(value) if id(each) not in seen]
            for _ in range(_DEEPEST):
                found |= dict.fromkeys(filter(None, map(contents.identity, level)), place)
                level = [item for each in level for item in _items(each)]
    return found


def _items(value: Any) -> Iterable[Any]:
    """None of a list of numbers or words, since a dataset has those by the million."""
    items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else ()
    if type(value) is not dict and len(items) > _FEW and contents.is_atom(value[0]):
        return ()
    return [each for each in items if not contents.is_atom(each)]


def clashes(saved: Mapping[str, object], unseen: Mapping[object, str]) -> dict[str, str]:
    """`saved` tells the places' saved values apart. Gives for each that clashes, why."""
    by_target, found = defaultdict[object, dict[object, list[str]]](dict), {}
    for place, value in saved.items():
        for owner, step in _targets(place):
            by_target[owner, step].setdefault(value, []).append(place)
            if owner in unseen:
                found[place] = f"it is a part of {unseen[owner]} here"
    for first, *others in (each.values() for each in by_target.values()):
        for places in others:
            reason = f"{first[0]} and {places[0]} are one here, and were two there"
            found |= dict.fromkeys((*first, *places), reason)
    return found


def _targets(place: str) -> Iterator[tuple[int, str]]:
    """What setting it would change: a container as a whole, and an entry of its owner."""
    if hasattr(type(value := holders.look_up(place)), "clear"):
        yield id(value), ""
    node: Any = ast.parse(place, mode="eval").body
    whole = ast.unparse(node)
    while not isinstance(node, ast.Name):
        owner = holders.look_up(above := ast.unparse(node := node.value))
        if owner is not None and not isinstance(owner, tuple):
            yield id(owner), whole[len(above) :]
            return
