"""Times pairs of ranks in turn, again if they seem slow, and each collective on a fresh group."""

import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from nbdist.errors import OptionError
from nbdist.head.head import Head
from nbdist.head.operation import Operation
from nbdist.head.timings.steps import BenchmarkEnv, Budget, examine, new_step, run_step
from nbdist.options.cell import check_ranks
from nbdist.rank.api import on_rank
from nbdist.timings.links import Pair, crowded, link_between, share_a_core
from nbdist.timings.options import CollectiveOptions, P2POptions
from nbdist.timings.sweeps import sampling, suspects
from nbdist.timings.sweeps.measurements import (
    CollectiveRow,
    PairRow,
    SlowLink,
    bus_factor,
    percentile,
)
from nbdist.timings.sweeps.p2p_report import OSU_WINDOW
from nbdist.timings.sweeps.results import CollectivesResult, P2PResult

_P2P_SIZES = (8, 2**15, 2**20)
_SIZES_FOR_FEW_PAIRS = (8, 2**10, 2**15, 2**18, 2**20, 2**22)
_SIZE_FOR_GPUS = 2**25  # below this, NVLink is far from full
_FEW_PAIRS = 12
_PAIRS_PER_SECOND = 9  # of the budget: 9 ranks are timed in full by default
_MOST_SECONDS_PER_PAIR = 2.0  # by default; more would only keep the user of two ranks waiting
_WINDOW_BYTES, _FAST_WINDOW_BYTES = 2**22, 2**30
_RETRIAL_S = 0.03
_RETRIAL_SHARE = 0.2  # beyond the budget, for suspects after the worst few
_P2P_BUFFERS = 3  # one each way, and room to compare them

_COLLECTIVE_SIZES = (2**10, 2**15, 2**20)
_COLLECTIVE_BUFFERS = 6  # the pattern, input, output, what is expected, and gloo's own copies
_FLOAT = 4


async def p2p(head: Head, operation: Operation, options: P2POptions) -> P2PResult:
    env = await examine(head, operation, "p2p")
    backends = env.backends(options.backend, head.backend)
    ranks = len(env.locations)
    if options.pairs:
        pairs = sampling.named_pairs(options.pairs, ranks)
    else:
        most = max(_FEW_PAIRS, int(options.seconds * _PAIRS_PER_SECOND))
        pairs = sampling.sample(env.locations, backends, most)
    usual = _SIZES_FOR_FEW_PAIRS if len(pairs) <= _FEW_PAIRS else _P2P_SIZES
    sizes = options.sizes or (*usual, *[_SIZE_FOR_GPUS] * env.has_fast_links)
    env.check_room(pairs, max(sizes), _P2P_BUFFERS, backends)

    began = time.monotonic()
    timer = _PairTimer(head, operation, env, options)
    await timer.sweep(pairs, backends, sizes)
    slow, unsettled = await timer.retry_suspects()
    return P2PResult(
        rows=tuple(sorted(timer.rows.values(), key=lambda row: backends.index(row.backend))),
        seconds=time.monotonic() - began,
        sampled=not options.pairs and len(pairs) < ranks * (ranks - 1),
        slow_links=tuple(slow),
        unsettled=unsettled,
        **env.described(),
    )


@dataclass
class _PairTimer:
    head: Head
    operation: Operation
    env: BenchmarkEnv
    options: P2POptions
    rows: dict[tuple[str, int, int, int], PairRow] = field(default_factory=dict)

    async def sweep(
        self, pairs: Sequence[Pair], backends: Sequence[str], sizes: Sequence[int]
    ) -> None:
        # Backends take turns, so that a change in the machine's load falls on all alike.
        visits = [(backend, src, dst) for src, dst in pairs for backend in backends]
        budgets = {backend: Budget(self.options.seconds, len(pairs)) for backend in backends}
        most = self.options.budget or _MOST_SECONDS_PER_PAIR
        for done, (backend, src, dst) in enumerate(visits):
            self.operation.say(f"Timing {src} → {dst} over {backend}: {done + 1} of {len(visits)}")
            with budgets[backend].share(most) as seconds:
                measured = await self._visit(backend, src, dst, sizes, seconds=seconds)
            ends = self.env.locations[src], self.env.locations[dst]
            link, shared = link_between(*ends, backend), share_a_core(*ends)
            for fields in measured:
                row = PairRow(backend, src, dst, link=link, shared_core=shared, **fields)
                self.rows[row.key] = row

    async def retry_suspects(self) -> tuple[list[SlowLink], int]:
        """The links that stay slow, and how many suspects there was no time for."""
        deadline = time.monotonic() + self.options.seconds * _RETRIAL_SHARE
        slow: list[SlowLink] = []
        unsettled = set()
        for tried, suspect in enumerate(suspects.find(list(self.rows.values()))):
            pair = suspect.row.key[:3]
            if any((each.backend, each.src, each.dst) == pair for each in slow):
                continue
            if tried >= 4 and time.monotonic() > deadline:
                unsettled.add(pair)
            elif found := await self._retry(suspect):
                slow.append(found)
        return slow, len(unsettled)

    async def _retry(self, suspect: suspects.SuspectLink) -> SlowLink | None:
        row, measure = suspect.row, suspect.measure
        self.operation.say(f"Timing {row.src} → {row.dst} again, as it seemed slow")
        own: list[PairRow] = []
        typical: list[PairRow] = []
        for _ in range(suspects.RETRIALS):
            own.append(await self._again(row, measure))
            self.rows[row.key] = min(own, key=lambda each: suspects.cost(each, measure))
            if not suspects.still_slow(suspect, own, typical):
                return None
            typical.append(await self._again(suspect.typical, measure))
        if not suspects.still_slow(suspect, own, typical):
            return None
        value = getattr(self.rows[row.key], measure)
        usual = statistics.median(getattr(each, measure) for each in typical)
        return SlowLink(row.backend, row.src, row.dst, row.link, row.bytes, measure, value, usual)

    async def _again(self, row: PairRow, measure: str) -> PairRow:
        [fields] = await self._visit(*row.key[:3], [row.bytes], seconds=_RETRIAL_S, only=measure)
        first_time = ("fresh", "connect_s", "warmup_s")
        steady = {name: value for name, value in fields.items() if name not in first_time}
        return replace(self.rows[row.key], remeasured=True, **steady)

    async def _visit(
        self, backend: str, src: int, dst: int, sizes: Sequence[int], seconds: float, only: str = ""
    ) -> list[dict[str, Any]]:
        fast = backend == "nccl" and self.env.has_fast_links
        in_flight = _FAST_WINDOW_BYTES if fast else _WINDOW_BYTES
        windows = {size: self.options.window or _window(in_flight, size) for size in sizes}
        spec, measure = new_step(self.head, (src, dst), backend), on_rank.timings.pair.measure
        by_rank = await run_step(self.head, self.operation, spec, measure, windows, seconds, only)
        return by_rank[0]


def _window(in_flight: int, size: int) -> int:
    return max(2, min(OSU_WINDOW, in_flight // size))


async def collectives(
    head: Head, operation: Operation, options: CollectiveOptions
) -> CollectivesResult:
    env = await examine(head, operation, "collectives")
    backends = env.backends(options.backend, head.backend)
    members = tuple(sorted(options.ranks or range(len(env.locations))))
    check_ranks(members, len(env.locations), "--ranks")
    if len(members) < 2:
        raise OptionError("--ranks names one rank, and a collective needs two.\nAdd another.")
    asked = options.sizes or (*_COLLECTIVE_SIZES, *[_SIZE_FOR_GPUS] * env.has_fast_links)
    env.check_room([members], max(asked), _COLLECTIVE_BUFFERS, backends)
    # Every operation gets the same sizes, each of which splits evenly among the ranks.
    unit = _FLOAT * len(members)
    sizes = sorted({max(unit, size // unit * unit) for size in asked})

    began = time.monotonic()
    visits = [(backend, op) for op in options.ops for backend in backends]
    budgets = {backend: Budget(options.seconds, len(options.ops)) for backend in backends}
    rows = []
    for done, (backend, op) in enumerate(visits):
        operation.say(f"Timing {op} over {backend}: {done + 1} of {len(visits)}")
        with budgets[backend].share() as seconds:
            spec, measure = new_step(head, members, backend), on_rank.timings.collective.measure
            by_rank = await run_step(head, operation, spec, measure, op, sizes, seconds)
        measured = [each for each in by_rank if not isinstance(each, str)]
        for place, size in enumerate(sizes):
            if isinstance(by_rank[0], str):
                rows.append(CollectiveRow(backend, op, len(members), size, unsupported=by_rank[0]))
            else:
                rows.append(_row(backend, op, size, place == 0, [each[place] for each in measured]))
    return CollectivesResult(
        rows=tuple(sorted(rows, key=lambda row: backends.index(row.backend))),
        seconds=time.monotonic() - began,
        members=members,
        crowded=tuple(crowded([env.locations[rank] for rank in members])),
        rounded=bool(options.sizes) and sizes != list(asked),
        **env.described(),
    )


def _row(
    backend: str, op: str, size: int, fresh: bool, by_rank: Sequence[Mapping[str, Any]]
) -> CollectiveRow:
    # A call has ended when its last rank has: a broadcast's root is done long before.
    rounds = [max(each) for each in zip(*(rank["samples"] for rank in by_rank), strict=True)]
    median = statistics.median(rounds)
    algbw = size / median / 1e9
    return CollectiveRow(
        backend=backend,
        op=op,
        ranks=len(by_rank),
        bytes=size,
        fresh=fresh,
        warmup_s=max(rank["first"] for rank in by_rank),
        median_s=median,
        p99_s=percentile(rounds, 0.99),
        rounds=len(rounds),
        algbw_gb_per_s=algbw,
        busbw_gb_per_s=algbw * bus_factor(op, len(by_rank)),
    )
