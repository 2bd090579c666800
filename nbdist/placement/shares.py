"""Cuts a machine's allowed cores into one share for each GPU, or for each rank without one."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, islice, pairwise

from nbdist.placement.machine import NO_NODE, Cpus, Gpu, Machine

_NOT_LOCAL = 1 << 60  # dearer than any distance
_PER_DISTANCE = 1 << 24  # so that the firmware's distances outweigh the guess from ids

_Costs = Mapping[int, int]  # pool -> what one item from it costs; other pools are out of reach


@dataclass(frozen=True, order=True)
class _Core:
    """Sorts so that the cores of a NUMA node, and of a cache in it, lie side by side."""

    node: int
    cache: int
    cpus: Cpus  # its allowed threads


_Shares = list[list[_Core]]


def shares_for_cpu_ranks(machine: Machine, ranks: int) -> list[Cpus]:
    cores = _allowed_cores(machine)
    if ranks <= len(cores):
        return [_cpus(share) for share in _cut(cores, ranks)]
    return _split_threads([cores[rank % len(cores)] for rank in range(ranks)])


def shares_for_gpus(machine: Machine, by_rank: Sequence[Gpu], *, only_local: bool) -> list[Cpus]:
    """The CPUs of each rank. Those that share a GPU divide its cores."""
    chosen = list(dict.fromkeys(by_rank))
    whole = _shares_of(machine, chosen, only_local)
    if len(chosen) == len(by_rank):
        return whole
    pieces = {
        gpu: iter(shares_for_cpu_ranks(machine.narrowed(cpus), by_rank.count(gpu)))
        for gpu, cpus in zip(chosen, whole, strict=True)
    }
    return [next(pieces[gpu]) for gpu in by_rank]


def _shares_of(machine: Machine, chosen: Sequence[Gpu], only_local: bool) -> list[Cpus]:
    """The CPUs of each chosen GPU. Unless cores are short, they do not depend on the choice."""
    cores = _allowed_cores(machine)
    allowed = set(machine.allowed_cpus)
    # A cpuset that leaves a GPU no local core was not meant for that GPU.
    gpus = [gpu for gpu in machine.gpus if machine.local_cpus(gpu) & allowed]
    allocator = _Allocator(machine, gpus, cores)
    allocator.allocate_local(len(cores))
    if all(gpu in gpus and allocator.shares[gpus.index(gpu)] for gpu in chosen):
        if not only_local:
            allocator.allocate_rest([len(cores)] * len(gpus))
        return [_cpus(allocator.shares[gpus.index(gpu)]) for gpu in chosen]

    gpus = [gpu for gpu in machine.gpus if gpu in chosen or len(machine.gpus) <= len(cores)]
    if len(gpus) <= len(cores):
        shares = [_cpus(share) for share in _spread(machine, gpus, cores, only_local)]
    else:
        shares = _split_threads(_double_up(machine, gpus, cores))
    return [shares[gpus.index(gpu)] for gpu in chosen]


def _spread(machine: Machine, gpus: list[Gpu], cores: list[_Core], only_local: bool) -> _Shares:
    """Equal shares, each as local as it can be, where some GPU would otherwise have no core."""
    even = len(cores) // len(gpus)
    allocator = _Allocator(machine, gpus, cores)
    allocator.allocate_local(even)
    sizes = [len(share) for share in allocator.shares]
    if only_local and any(sizes):
        pairs = list(zip(allocator.near, sizes, strict=True))
        starved = {near for near, size in pairs if not size}
        level = max((size for near, size in pairs if near not in starved), default=even)
        limits = [max(0, level - size) if near in starved else 0 for near, size in pairs]
        allocator.allocate_rest(limits)
    else:
        allocator.allocate_rest([even - size for size in sizes])
        allocator.allocate_rest([1] * len(gpus))
    return allocator.shares


def _double_up(machine: Machine, gpus: list[Gpu], cores: list[_Core]) -> list[_Core]:
    """One core for each GPU, using every core once before any is used again."""
    placed: dict[Gpu, _Core] = {}
    while waiting := [gpu for gpu in gpus if gpu not in placed]:
        allocator = _Allocator(machine, waiting, cores)
        allocator.allocate_local(1)
        allocator.allocate_rest([1 - len(share) for share in allocator.shares])
        placed.update(
            (g, share[0]) for g, share in zip(waiting, allocator.shares, strict=True) if share
        )
    return [placed[gpu] for gpu in gpus]


def _split_threads(cores: list[_Core]) -> list[Cpus]:
    """Ranks on the same core get different threads of it, as far as those go."""
    shares = []
    for place, core in enumerate(cores):
        ways = min(cores.count(core), len(core.cpus))
        shares.append(core.cpus[cores[:place].count(core) % ways :: ways])
    return shares


class _Allocator:
    """Hands out each core at most once."""

    def __init__(self, machine: Machine, gpus: Sequence[Gpu], cores: Iterable[_Core]) -> None:
        self.near = [machine.local_cpus(gpu) for gpu in gpus]
        self.shares: _Shares = [[] for _ in gpus]
        # Cores of one node that are local to the same GPUs are interchangeable.
        pools: dict[tuple[int, tuple[bool, ...]], list[_Core]] = {}
        for core in cores:
            local = tuple(core.cpus[0] in near for near in self.near)
            pools.setdefault((core.node, local), []).append(core)
        self._pools = list(pools.values())
        self._groups: dict[tuple[frozenset[int], int], list[int]] = {}
        self._costs: list[dict[int, int]] = []
        for place, (gpu, near) in enumerate(zip(gpus, self.near, strict=True)):
            self._groups.setdefault((near, gpu.numa), []).append(place)
            homes = machine.nodes_of(near)
            # A neighbourhood may span several nodes; then the GPU's own is the best.
            self._costs.append(
                {
                    pool: _distance(machine, [gpu.numa], node)
                    if local[place]
                    else _NOT_LOCAL + _distance(machine, homes, node)
                    for pool, (node, local) in enumerate(pools)
                }
            )

    def allocate_local(self, limit: int) -> None:
        local = [
            {pool: cost for pool, cost in costs.items() if cost < _NOT_LOCAL}
            for costs in self._costs
        ]
        self._allocate(local, [limit] * len(local))

    def allocate_rest(self, limits: list[int]) -> None:
        """Equal parts of what is left, the nearest first."""
        self._allocate(self._costs, limits)

    def _allocate(self, costs: list[dict[int, int]], limits: list[int]) -> None:
        held = [len(share) for share in self.shares]
        taken = _allocate_evenly([len(pool) for pool in self._pools], costs, limits, held)
        # Neighbours draw together and then cut what they drew in order, so that each gets a run.
        for group in self._groups.values():
            drawn: list[_Core] = []
            for number, pool in enumerate(self._pools):
                count = sum(taken[place][number] for place in group)
                drawn += pool[:count]
                del pool[:count]
            drawn.sort()
            if len({(held[place], limits[place]) for place in group}) == 1:
                pieces = _cut(drawn, len(group))
            else:
                pieces = _slices(drawn, [sum(taken[place]) for place in group])
            for place, piece in zip(group, pieces, strict=True):
                self.shares[place] += piece


def _distance(machine: Machine, homes: Sequence[int], target: int) -> int:
    """How far a NUMA node is from the nearest of a GPU's own.

    Nodes of one socket have neighbouring ids, so ids stand in for unknown or equal distances.
    Squaring keeps every GPU close, rather than most of them closest.
    """
    ids = [node.id for node in machine.numa]
    known = target in ids and all(len(node.distances) == len(ids) for node in machine.numa)
    return min(
        (
            (node.distances[ids.index(target)] * _PER_DISTANCE if known else 0)
            + (node.id - target) ** 2
            for node in machine.numa
            if node.id in homes
        ),
        default=0,
    )


def _allowed_cores(machine: Machine) -> list[_Core]:
    allowed = set(machine.allowed_cpus)
    node = {cpu: node.id for node in machine.numa for cpu in node.cpus}
    cache = {cpu: cache[0] for cache in machine.l3 for cpu in cache}
    return sorted(
        _Core(
            max(node.get(cpu, NO_NODE) for cpu in core),
            max(cache.get(cpu, -1) for cpu in core),
            tuple(cpu for cpu in core if cpu in allowed),
        )
        for core in machine.cores_of(allowed)
    )


def _cut(cores: list[_Core], pieces: int) -> _Shares:
    """Even shares of sorted cores, with as many as can be found within one node and one cache."""
    size = max(1, len(cores) // pieces)
    rows = (cores, _leftovers_last(cores, size), _leftovers_last(cores, size + 1))
    cuts = [_slices(row, _piece_sizes(row, pieces)) for row in rows]
    return sorted(min(cuts, key=_straddlers), key=lambda share: (not share, share))


def _leftovers_last(cores: list[_Core], size: int) -> list[_Core]:
    """Each cache's whole shares first. Its odd cores then add up to a few shares that straddle."""
    whole: list[_Core] = []
    odd: list[_Core] = []
    for _, group in groupby(cores, key=lambda core: (core.node, core.cache)):
        cache = list(group)
        fits = len(cache) - len(cache) % size
        whole += cache[:fits]
        odd += cache[fits:]
    return whole + odd


def _straddlers(shares: _Shares) -> tuple[int, int]:
    """How many shares span NUMA nodes, and how many span caches."""
    nodes = sum(len({core.node for core in share}) > 1 for share in shares)
    return nodes, sum(len({core.cache for core in share}) > 1 for share in shares)


def _slices(cores: list[_Core], sizes: list[int]) -> _Shares:
    row = iter(cores)
    return [list(islice(row, size)) for size in sizes]


def _cpus(cores: Iterable[_Core]) -> Cpus:
    return tuple(sorted(cpu for core in cores for cpu in core.cpus))


def _allocate_evenly(
    stock: Sequence[int], costs: Sequence[_Costs], limits: Sequence[int], held: Sequence[int]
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


def _draw(taker: int, left: list[int], taken: list[list[int]], costs: Sequence[_Costs]) -> bool:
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


def _piece_sizes(row: Sequence[_Core], pieces: int) -> list[int]:
    """The sizes of consecutive pieces of a row of cores.

    Sizes differ by one at most. The longer pieces go where the fewest pieces then cross from one
    node or cache into another.
    """
    size, longer = divmod(len(row), pieces)
    steps = (len(row) if a.node != b.node else int(a.cache != b.cache) for a, b in pairwise(row))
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
