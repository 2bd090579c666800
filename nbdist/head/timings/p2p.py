"""Times pairs of ranks one after another, and takes a second look at any that seem slow."""

from __future__ import annotations

import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from nbdist.head.head import Head
from nbdist.head.operation import Operation
from nbdist.head.timings.preflight import BenchmarkEnv, examine
from nbdist.head.timings.steps import Budget, run_step
from nbdist.rank.api import on_rank
from nbdist.timings.links import link_between, share_a_core
from nbdist.timings.options import P2POptions
from nbdist.timings.sweeps import sampling, suspects
from nbdist.timings.sweeps.p2p_report import OSU_WINDOW
from nbdist.timings.sweeps.results import P2PResult
from nbdist.timings.sweeps.rows import PairRow, SlowLink
from nbdist.timings.sweeps.suspects import SuspectLink

_SIZES = (8, 2**15, 2**20)
_SIZES_FOR_FEW_PAIRS = (8, 2**10, 2**15, 2**18, 2**20, 2**22)
_SIZE_FOR_GPUS = 2**25  # below this, NVLink is far from full
_FEW_PAIRS = 12
_PAIRS_PER_SECOND = 9  # of the budget: 9 ranks are timed in full by default
_MOST_SECONDS_PER_PAIR = 2.0  # by default; more would only keep the user of two ranks waiting
_WINDOW_BYTES, _FAST_WINDOW_BYTES = 2**22, 2**30
_RETRIAL_S = 0.03
_RETRIAL_SHARE = 0.2  # beyond the budget, for suspects after the worst few
_BUFFERS = 3  # one each way, and room to compare them


async def run(head: Head, operation: Operation, options: P2POptions) -> P2PResult:
    env = await examine(head, operation, "p2p")
    backends = env.backends(options.backend, head.backend)
    ranks = len(env.locations)
    if options.pairs:
        pairs = sampling.named_pairs(options.pairs, ranks)
    else:
        most = max(_FEW_PAIRS, int(options.seconds * _PAIRS_PER_SECOND))
        pairs = sampling.sample(env.locations, backends, most)
    usual = _SIZES_FOR_FEW_PAIRS if len(pairs) <= _FEW_PAIRS else _SIZES
    sizes = options.sizes or (*usual, *[_SIZE_FOR_GPUS] * env.has_fast_links)
    env.check_room(pairs, max(sizes), _BUFFERS, backends)

    began = time.monotonic()
    timing = _PairTimer(head, operation, env, options)
    await timing.sweep(pairs, backends, sizes)
    slow, unsettled = await timing.retry_suspects(
        time.monotonic() + options.seconds * _RETRIAL_SHARE
    )
    return P2PResult(
        rows=tuple(sorted(timing.rows.values(), key=lambda row: backends.index(row.backend))),
        seconds=time.monotonic() - began,
        sampled=not options.pairs and len(pairs) < ranks * (ranks - 1),
        slow_links=tuple(slow),
        unsettled=unsettled,
        **env.described(),
    )


class _PairTimer:
    def __init__(
        self, head: Head, operation: Operation, env: BenchmarkEnv, options: P2POptions
    ) -> None:
        self.rows: dict[tuple[str, int, int, int], PairRow] = {}
        self._head = head
        self._operation = operation
        self._locations = env.locations
        self._fast = env.has_fast_links
        self._options = options

    async def sweep(
        self, pairs: Sequence[sampling.Pair], backends: Sequence[str], sizes: Sequence[int]
    ) -> None:
        # Backends take turns, so that a change in the machine's load falls on all alike.
        visits = [(backend, src, dst) for src, dst in pairs for backend in backends]
        budgets = {backend: Budget(self._options.seconds, len(pairs)) for backend in backends}
        most = self._options.budget or _MOST_SECONDS_PER_PAIR
        for done, (backend, src, dst) in enumerate(visits):
            self._operation.say(f"Timing {src} → {dst} over {backend}: {done + 1} of {len(visits)}")
            with budgets[backend].share(most) as seconds:
                measured = await self._visit(backend, src, dst, sizes, seconds=seconds)
            ends = self._locations[src], self._locations[dst]
            link, shared = link_between(*ends, backend), share_a_core(*ends)
            for fields in measured:
                row = PairRow(backend, src, dst, link=link, shared_core=shared, **fields)
                self.rows[row.key] = row

    async def retry_suspects(self, deadline: float) -> tuple[list[SlowLink], int]:
        """The links that stay slow, and how many suspects there was no time for."""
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

    async def _retry(self, suspect: SuspectLink) -> SlowLink | None:
        row, measure = suspect.row, suspect.measure
        self._operation.say(f"Timing {row.src} → {row.dst} again, as it seemed slow")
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
        in_flight = _FAST_WINDOW_BYTES if backend == "nccl" and self._fast else _WINDOW_BYTES
        windows = {size: self._options.window or _window(in_flight, size) for size in sizes}
        values = await run_step(
            self._head,
            self._operation,
            (src, dst),
            backend,
            "",
            on_rank.timings.pair.measure,
            windows,
            seconds,
            only,
        )
        return values[0]


def _window(in_flight: int, size: int) -> int:
    return max(2, min(OSU_WINDOW, in_flight // size))
