"""Folds names that differ only in their numbers, as in `layers.0-299.attn.weight`."""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from nbdist.text.ranges import format_ranges
from nbdist.text.table import group_by

MOST_UNFOLDED = 32  # a model's parameters that are listed one by one

_INDEX = re.compile(r"\b(0|[1-9][0-9]{0,8})\b")
_ANY_NUMBER = re.compile(r"(?<![0-9])(0|[1-9][0-9]{0,8})(?![0-9])")  # as in block_7
_MOST_PATTERNS = 40
_MOST_RUNS = 8


class Names(NamedTuple):
    """Every name that has these words, and between them one number of each set."""

    words: tuple[str, ...]
    numbers: tuple[tuple[int, ...], ...] = ()

    def __str__(self) -> str:
        return self._join(map(brief_ranges, self.numbers))

    @property
    def size(self) -> int:
        return math.prod(map(len, self.numbers))

    @property
    def first(self) -> str:
        return self._join(each[0] for each in self.numbers)

    def overlaps(self, other: "Names") -> bool:
        """Of two with the same words."""
        return all(set(a).intersection(b) for a, b in zip(self.numbers, other.numbers, strict=True))

    def _join(self, numbers: Iterable[object]) -> str:
        return "".join(f"{a}{b}" for a, b in zip(self.words, (*numbers, ""), strict=True))


def fold_names(names: Iterable[str]) -> list[Names]:
    """`w1` and `w3` stay apart. Numbers inside words fold only where that gains much."""
    listed = list(names)
    by_index, by_any = ([number.split(name) for name in listed] for number in (_INDEX, _ANY_NUMBER))
    many, few = (len({tuple(each[::2]) for each in split}) for split in (by_index, by_any))
    parts = by_any if many >= 3 * few or many > _MOST_PATTERNS else by_index
    return merge(Names(tuple(e[::2]), tuple((int(n),) for n in e[1::2])) for e in parts)


def merge(several: Iterable[Names]) -> list[Names]:
    """Joins those that differ in one set alone, so no name is made up."""
    merged = []
    for words, alike in group_by(dict.fromkeys(several), lambda each: each.words).items():
        rows = [each.numbers for each in alike]
        for at in reversed(range(len(words) - 1)):
            joined: dict[tuple[tuple[int, ...], ...], set[int]] = {}
            for row in rows:
                joined.setdefault((*row[:at], *row[at + 1 :]), set()).update(row[at])
            rows = [(*rest[:at], tuple(sorted(own)), *rest[at:]) for rest, own in joined.items()]
        merged += [Names(words, row) for row in rows]
    return merged


def brief_ranges(numbers: Iterable[int]) -> str:
    """As `format_ranges`, but a long list is shortened, and says how long it is."""
    distinct = set(numbers)
    runs = format_ranges(distinct).split(",")
    if len(runs) <= _MOST_RUNS:
        return ",".join(runs)
    return f"{','.join(runs[:3])},…,{runs[-1]}({len(distinct)})"


def brief_ranks(ranks: Iterable[int]) -> str:
    distinct = set(ranks)
    return f"rank{'s' * (len(distinct) > 1)} {brief_ranges(distinct).replace('(', ' (')}"
