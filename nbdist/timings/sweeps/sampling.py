"""Chooses the pairs to time."""

import itertools
import random
from collections.abc import Sequence

from nbdist.options.cell import check_ranks
from nbdist.text.table import group_by
from nbdist.timings.links import Pair, RankLocation, link_between
from nbdist.timings.options import PairGroup


def named_pairs(groups: tuple[PairGroup, ...] | str, world_size: int) -> list[Pair]:
    if isinstance(groups, str):
        groups = ((tuple(range(world_size)),) * 2,)
    for sources, targets in groups:
        check_ranks((*sources, *targets), world_size, "--pairs")
    return sorted(
        {(a, b) for sources, targets in groups for a in sources for b in targets if a != b}
    )


def sample(locations: Sequence[RankLocation], backends: Sequence[str], most: int) -> list[Pair]:
    """Every pair if there are no more than `most`. Otherwise about that many, each both ways.

    Whatever `most` is, a sample has each node's network link and each kind of link in each node.
    """
    if len(locations) * (len(locations) - 1) <= most:
        return named_pairs("all", len(locations))
    chosen: set[Pair] = set()
    used: set[int] = set()

    def take(a: int, b: int) -> None:
        chosen.update([(a, b), (b, a)])
        used.update([a, b])

    # A ring gives each node two neighbours, which tells a slow node from a slow link.
    ring = list(group_by(locations, lambda location: location.node).values())
    for here, there in zip(ring, ring[1:] + ring[:1], strict=True):
        if here is not there:
            take(here[-1].rank, there[0].rank)
    for members in ring:
        kinds: dict[tuple[str, ...], list[Pair]] = {}
        for a, b in itertools.combinations(members, 2):
            kind = tuple(link_between(a, b, backend) for backend in backends)
            kinds.setdefault(kind, []).append((a.rank, b.rank))
        for pairs in kinds.values():
            take(*min(pairs, key=lambda pair: len(used.intersection(pair))))

    rng = random.Random(0)  # the same sample every time, so that runs can be compared
    unused = [location.rank for location in locations if location.rank not in used]
    rng.shuffle(unused)
    while len(chosen) + 2 <= most:
        first = unused.pop() if unused else rng.randrange(len(locations))
        second = unused.pop() if unused else rng.randrange(len(locations))
        if first != second:
            take(first, second)
    return sorted(chosen)
