"""What tells apart two values that print alike. It travels in their display's metadata."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from nbdist.text.ranges import name_ranks
from nbdist.text.table import group_by

KEY = "nbdist/fingerprint"
_MOST_REPEATS = 8  # of one text, which may be a large model's


class Fingerprint(NamedTuple):
    shared: tuple[tuple[int, int], ...] = ()  # for each set of replicas: a number, and a checksum
    shards: int = 0  # a checksum of those whose values the text shows
    has_nan: bool = False
    too_large: bool = False


TOO_LARGE = Fingerprint(too_large=True)


def from_json(value: Any) -> Fingerprint:
    """An empty one if there is none, or a cell has put something else under its key."""
    try:
        shared, shards, has_nan, too_large = value
        pairs = tuple((int(number), int(checksum)) for number, checksum in shared)
        return Fingerprint(pairs, int(shards), bool(has_nan), bool(too_large))
    except (TypeError, ValueError, OverflowError):
        return Fingerprint()


def camps(by_rank: Mapping[int, Fingerprint]) -> tuple[list[list[int]], str]:
    """The ranks that can be folded together, and a line about them if one is due."""
    checksums = defaultdict(set)
    for each in by_rank.values():
        for number, checksum in each.shared:
            checksums[number].add(checksum)
    split = {number for number, found in checksums.items() if len(found) > 1}

    def camp(rank: int) -> object:
        return by_rank[rank].shards, *(each for each in by_rank[rank].shared if each[0] in split)

    line = ""
    if split:
        nans = [rank for rank, each in by_rank.items() if each.has_nan]
        some = f", with NaN on {name_ranks(nans)}" if nans else ""
        line = f"The values print alike but differ{some}. %nbdist diff says where."
    elif any(each.too_large for each in by_rank.values()):
        line = "The values print alike, and were too large to be compared."
    found = list(group_by(by_rank, camp).values())
    if split and len(found) > _MOST_REPEATS:
        line += f" {_MOST_REPEATS} of {len(found):,} are shown."
        usual = max(found, key=len)
        found.sort(key=lambda ranks: (ranks is not usual, not by_rank[ranks[0]].has_nan))
        found = sorted(found[:_MOST_REPEATS])
    return found, line
