"""Runs a cell under --trace or --profile, and puts the ranks' recordings on one clock."""

import asyncio
import dataclasses
from collections import defaultdict
from collections.abc import Sequence

from nbdist.errors import ClusterError
from nbdist.head import cell, mending
from nbdist.head.head import Head
from nbdist.head.operation import Operation
from nbdist.head.ranks import Rank
from nbdist.head.state import HeadState
from nbdist.head.timings.steps import new_step, run_step
from nbdist.head.waiting import first_error, outcomes_of, wait_for_ranks
from nbdist.options.cell import CellOptions
from nbdist.protocol.rpc import bind
from nbdist.protocol.run import Outcome, RunRequest
from nbdist.rank.api import on_rank
from nbdist.text.ranges import name_ranks
from nbdist.timings.links import NO_LINK
from nbdist.timings.tracing import breakdown
from nbdist.timings.tracing.recording import ClockReading, aligned
from nbdist.timings.tracing.trace import Trace

_COLLECT_SECONDS = 60.0
_SPANS_PER_RANK = 10_000
_SPANS_IN_ALL = 200_000
_SLICES_PER_RANK = 100_000
_SLICES_IN_ALL = 400_000
_NO_CLOCKS = (
    "The nodes' clocks could not be compared over gloo, so each rank's starts with its cell."
)


async def run(
    head: Head, operation: Operation, request: RunRequest, options: CellOptions
) -> dict[int, Outcome]:
    """As `cell.run`. The trace is kept for `latest`, also when the cell fails or is interrupted."""
    await mending.make_ready(head, operation)
    options.check_against(len(head.ranks.all))
    # One stays, for a background cell that has yet to show it.
    for number in list(head.traces)[:-1]:
        del head.traces[number]
    clocks = _Clocks()
    await clocks.compare(head, operation)
    most_spans = max(200, min(_SPANS_PER_RANK, _SPANS_IN_ALL // len(head.ranks.all)))
    # First, so that the time it takes to start is no part of the cell's.
    profiling = [bind(on_rank.timings.profiler.profiling)] * options.profile
    flag = "--profile" if options.profile else "--trace"
    hooks = (*request.hooks, *profiling, bind(on_rank.timings.tracer.tracing, most_spans, flag))
    ranks = [rank for rank in head.ranks.all if not options.ranks or rank.number in options.ranks]
    try:
        return await cell.run(head, operation, dataclasses.replace(request, hooks=hooks), options)
    finally:
        if head.state is HeadState.READY:  # else the ranks may still be in the cell
            await _collect(head, operation, clocks, ranks, options)
        elif options.profile:
            head.ranks.call(head.ranks.all, on_rank.timings.profiler.discard)
            operation.note("There is no profile, since ranks are out of reach.", warning=True)


async def latest(head: Head, operation: int | None = None) -> Trace | None:
    """The last trace. With `operation`, only if that one made it."""
    return head.traces.get(max(head.traces, default=0) if operation is None else operation)


class _Clocks:
    """Ranks on one node read one clock. Each other node's is compared with the first's."""

    def __init__(self) -> None:
        self.readings: dict[int, list[ClockReading]] = defaultdict(list)
        self.failure = ""

    async def compare(self, head: Head, operation: Operation) -> None:
        if operation.interrupts or self.failure or not all(rank.alive for rank in head.ranks.all):
            return
        reference, *others = {rank.node.rank: rank for rank in head.ranks.all}.values()
        try:
            for rank in others:
                operation.say("Comparing the nodes' clocks")
                spec = new_step(head, (rank.number, reference.number), "gloo", "cpu")
                reading, _ = await run_step(head, operation, spec, on_rank.timings.clocks.compare)
                self.readings[rank.node.rank].append(reading)
        except ClusterError as error:
            self.failure = str(error)
        finally:
            operation.say("")


async def _collect(
    head: Head, operation: Operation, clocks: _Clocks, ranks: Sequence[Rank], options: CellOptions
) -> None:
    """`ranks` were to run the cell. A heal may have replaced some."""
    if options.profile:
        operation.say("Reading the ranks' profiles")
        most_slices = min(_SLICES_PER_RANK, _SLICES_IN_ALL // len(ranks))
        answers = head.ranks.call(head.ranks.all, on_rank.timings.profiler.collect, most_slices)
    else:
        answers = head.ranks.call(head.ranks.all, on_rank.timings.tracer.collect)
    late = await wait_for_ranks(answers, _COLLECT_SECONDS, operation)
    operation.say("")
    if error := first_error({rank: each for rank, each in answers.items() if rank.alive}):
        operation.note(f"A rank's part of the trace could not be read: {error}", warning=True)
    if late:
        missing = name_ranks(rank.number for rank in late)
        operation.note(f"The trace lacks {missing}, whose part had not come.", warning=True)
    recorded = {rank: each for rank, each in outcomes_of(answers).items() if each}
    if not recorded:
        return
    await clocks.compare(head, operation)
    unread = len(clocks.readings) < len({rank.node.rank for rank in head.ranks.all}) - 1
    if unread:  # the ranks began the cell at about one time, which will have to do
        recordings = [aligned(each, (), each.began) for each in recorded.values()]
    else:
        moved = [
            aligned(each, clocks.readings.get(rank.node.rank, ()))
            for rank, each in recorded.items()
        ]
        zero = min(each.began for each in moved)
        recordings = [aligned(each, (), zero) for each in moved]
    errors = sorted(max(each.error for each in node) for node in clocks.readings.values())
    caveats = [_NO_CLOCKS] * unread
    caveats += [NO_LINK] * any(rank.placement.gpu_ranks > 1 for rank in head.ranks.all)
    trace = Trace(
        recordings,
        hosts={rank.number: rank.node.host for rank in recorded},
        clock_error_s=sum(errors[-2:]) if errors and not unread else None,
        caveat=" ".join(caveats),
        with_calls=options.trace,
    )
    if options.profile:
        lost = {rank.number: not rank.alive for rank in ranks if rank not in recorded}
        flags = {"--check": options.check, "--check-nan": options.check_nan}
        notes = [f"The figures include the work of {flag}." for flag, on in flags.items() if on]
        # It can take seconds, in which the head must go on answering.
        trace = await asyncio.to_thread(breakdown.with_profile, trace, lost, notes)
    head.traces[operation.number] = trace
