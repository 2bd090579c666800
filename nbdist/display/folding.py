"""Lays the ranks' outputs over each other, so that what they share is shown once."""

from __future__ import annotations

import bisect
import json
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nbdist.messages import Display
from nbdist.transcript import Line, Output

_NEARBY = 4  # a line's nth occurrence is matched only with occurrences this close to n


class Gap(NamedTuple):
    """Lines that were left out of a flood."""

    lines: int


Item = Line | Display | Gap


@dataclass
class Folded:
    item: Item
    ranks: list[int]


def items_of(output: Output) -> list[Item]:
    gap = [Gap(output.left_out)] if output.left_out else []
    return [*output.head, *gap, *output.tail, *output.unfinished]


def fold(by_rank: Mapping[int, Sequence[Item]]) -> list[Folded]:
    """Keeps each rank's own order. Between shared items, lower ranks come first."""
    alike: dict[tuple[Hashable, ...], list[int]] = defaultdict(list)
    for rank in sorted(by_rank):
        alike[tuple(map(_key, by_rank[rank]))].append(rank)
    merged: list[tuple[Hashable, Folded]] = []
    for keys, ranks in alike.items():
        own = [
            (key, Folded(item, list(ranks)))
            for key, item in zip(keys, by_rank[ranks[0]], strict=True)
        ]
        woven = []
        old = new = 0
        for old_match, new_match in _matches([key for key, _ in merged], keys):
            merged[old_match][1].ranks += ranks
            woven += [*merged[old:old_match], *own[new:new_match], merged[old_match]]
            old, new = old_match + 1, new_match + 1
        merged = [*woven, *merged[old:], *own[new:]]
    return [folded for _, folded in merged]


def _key(item: Item) -> Hashable:
    if isinstance(item, Display):
        return json.dumps([item.data, item.metadata], sort_keys=True)
    return item


def _matches(old: Sequence[Hashable], new: Sequence[Hashable]) -> list[tuple[int, int]]:
    """A long common subsequence, as pairs of positions, in n log n time (Hunt and Szymanski)."""
    positions = defaultdict(list)
    for position, key in enumerate(old):
        positions[key].append(position)
    seen: Counter[Hashable] = Counter()
    ends: list[int] = []  # the lowest old position at which a match of each length ends
    chains: list[tuple] = [()]  # type: ignore[type-arg]
    for new_position, key in enumerate(new):
        nth = seen[key]
        seen[key] += 1
        for position in reversed(positions[key][max(0, nth - _NEARBY) : nth + _NEARBY + 1]):
            length = bisect.bisect_left(ends, position)
            if ends[length : length + 1] != [position]:
                ends[length : length + 1] = [position]
                chains[length + 1 : length + 2] = [(position, new_position, chains[length])]
    pairs = []
    chain = chains[-1]
    while chain:
        pairs.append((chain[0], chain[1]))
        chain = chain[2]
    return pairs[::-1]
