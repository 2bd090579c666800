"""Times each collective on a fresh group."""

from __future__ import annotations

import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any

from nbdist.errors import OptionError
from nbdist.head.head import Head
from nbdist.head.operation import Operation
from nbdist.head.timings.preflight import examine
from nbdist.head.timings.steps import Budget, run_step
from nbdist.options.cell import check_ranks
from nbdist.rank.api import on_rank
from nbdist.timings.links import crowded
from nbdist.timings.options import CollectiveOptions
from nbdist.timings.sweeps.results import CollectivesResult
from nbdist.timings.sweeps.rows import CollectiveRow, bus_factor, percentile

_SIZES = (2**10, 2**15, 2**20)
_SIZES_ON_GPUS = (*_SIZES, 2**25)
_BUFFERS = 6  # the pattern, the input, the output, what is expected, and gloo's own copies
_FLOAT = 4


async def run(head: Head, operation: Operation, options: CollectiveOptions) -> CollectivesResult:
    env = await examine(head, operation, "collectives")
    backends = env.backends(options.backend, head.backend)
    members = tuple(sorted(options.ranks or range(len(env.locations))))
    check_ranks(members, len(env.locations), "--ranks")
    if len(members) < 2:
        raise OptionError("--ranks names one rank, and a collective needs two.\nAdd another.")
    asked = options.sizes or (_SIZES_ON_GPUS if env.has_fast_links else _SIZES)
    env.check_room([members], max(asked), _BUFFERS, backends)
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
            by_rank = await run_step(
                head,
                operation,
                members,
                backend,
                "",
                on_rank.timings.collective.measure,
                op,
                sizes,
                seconds,
            )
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
