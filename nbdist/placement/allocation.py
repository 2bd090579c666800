"""Two pieces of arithmetic: allocating from pools that overlap, and cutting a row evenly."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from itertools import accumulate, pairwise

Costs = Mapping[int, int]  # pool -> what one item from it costs; other pools are out of reach


def allocate(
    stock: Sequence[int], costs: Sequence[Costs], limits: Sequence[int], held: Sequence[int]
) -> list[list[int]]:
    """How many items each taker gets from each pool: as equal as can be, then as cheap.

    Takers draw one item in turn, up to their limit. Within a turn, those who `held` least come
    first. One whose cheap pools are empty may take another's item if that one can draw elsewhere,
    so the order of takers starves nobody (successive shortest paths).
    """
    left = list(stock)
    taken = [[0] * len(stock) for _ in costs]
    drawing = [taker for taker, reach in enumerate(costs) if reach]

    def urgency(taker: int) -> tuple[int, float]:
        open_costs = (cost for pool, cost in costs[taker].items() if left[pool])
        return held[taker], min(open_costs, default=float("inf"))

    turn = 0
    while drawing and any(left):
        waiting = [taker for taker in drawing if turn < limits[taker]]
        drawing = []
        while waiting and any(left):
            # Order matters only in the last turn, when some will go without.
            last_turn = sum(left) < len(waiting)
            taker = min(waiting, key=urgency) if last_turn else waiting[0]
            waiting.remove(taker)
            if _draw(taker, left, taken, costs):
                drawing.append(taker)
        turn += 1
    return taken


def _draw(taker: int, left: list[int], taken: list[list[int]], costs: Sequence[Costs]) -> bool:
    """Give the taker one more item by the cheapest chain of swaps, if there is one."""
    price = dict(costs[taker])
    swap: dict[int, tuple[int, int]] = {}  # pool -> who moves into it, and out of which pool
    cheapest = min(price, key=price.__getitem__)
    changed = [] if left[cheapest] else list(price)
    for source in changed:  # grows as prices fall
        for other, reach in enumerate(costs):
            if taken[other][source]:
                for pool, cost in reach.items():
                    offer = price[source] - reach[source] + cost
                    if pool not in price or offer < price[pool]:
                        price[pool], swap[pool] = offer, (other, source)
                        changed.append(pool)
    stocked = [pool for pool in price if left[pool]]
    if not stocked:
        return False
    pool = min(stocked, key=price.__getitem__)
    left[pool] -= 1
    while pool in swap:
        other, source = swap[pool]
        taken[other][pool] += 1
        taken[other][source] -= 1
        pool = source
    taken[taker][pool] += 1
    return True


def cut(homes: Sequence[tuple[Hashable, Hashable]], pieces: int) -> list[int]:
    """The sizes of consecutive pieces of a row of cores, given each core's (NUMA node, cache).

    Sizes differ by one at most. The longer pieces go where the fewest pieces then cross from one
    node or cache into another.
    """
    size, longer = divmod(len(homes), pieces)
    steps = (len(homes) if a[0] != b[0] else int(a != b) for a, b in pairwise(homes))
    crossed = [0, *accumulate(steps)]
    best: dict[int, tuple[int, list[int]]] = {0: (0, [])}  # longer pieces so far -> cost, sizes
    for piece in range(pieces):
        after: dict[int, tuple[int, list[int]]] = {}
        for used, (cost, sizes) in sorted(best.items(), reverse=True):
            start = piece * size + used
            for extra in (0, 1):
                if 0 <= longer - used - extra < pieces - piece:
                    length = size + extra
                    total = cost + (crossed[start + length - 1] - crossed[start] if length else 0)
                    if used + extra not in after or total < after[used + extra][0]:
                        after[used + extra] = total, [*sizes, length]
        best = after
    return best[longer][1]
