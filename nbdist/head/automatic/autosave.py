"""--autosave: when a save is due, making it, and saying how it went."""

import asyncio
import contextlib
import time

from nbdist.errors import Error, Interrupted
from nbdist.head.automatic import writing
from nbdist.head.automatic.margin import margin
from nbdist.head.backups import load_command
from nbdist.head.head import Head
from nbdist.head.nodes.agents import AgentHandle
from nbdist.head.operation import Operation
from nbdist.head.saves import saving
from nbdist.head.state import HeadState
from nbdist.head.waiting import outcomes_of, wait_for_ranks
from nbdist.node.api import on_agent
from nbdist.protocol.status import Note
from nbdist.rank.api import on_rank
from nbdist.text import units

_TICK_S = 0.25
_PAUSE_S = 2.0  # between cells, before it is worth a save or an estimate
_MEASURE_S, _ESTIMATE_S = 5.0, 120.0
_ANSWER_S = 10.0
_RETRY_S = 5.0
_FRESH_S = 10.0  # a thread or cluster.client may change variables without a cell
_STOPPING_S, _FAREWELL_S = 60.0, 2.0


async def save_when_due(head: Head) -> None:
    """For ever."""
    vigil = head.vigil
    while True:
        await vigil.roused.wait()
        vigil.roused.clear()
        async with head.turn_of(head.new_operation(unattended=True)):
            if said := await save_if_due(head):
                head.keep_for_next_cell(Note(said, warning=True))


async def save_if_due(head: Head, shown: Operation | None = None) -> str:
    """Within a turn. Gives what there is to say."""
    vigil, said = head.vigil, ""
    if not vigil.due:
        return ""
    try:
        if head.has_ranks and not vigil.release and not await _is_saved(head):
            said = await _save(head, shown)
    finally:
        vigil.due, vigil.by_signal, vigil.tried_at = "", False, time.monotonic()
    if not (said and vigil.failed):  # or else the ranks are worth keeping for as long as they last
        await asyncio.gather(*(_let_go(head, node) for node in head.nodes.agents.linked.values()))
    return said


async def _is_saved(head: Head) -> bool:
    vigil = head.vigil
    if vigil.changed or time.monotonic() - vigil.saved_at > _FRESH_S:
        return False
    found = await writing.look(vigil.folder)
    return bool(found and found.saved_at == vigil.ancestor)


async def _let_go(head: Head, node: AgentHandle) -> None:
    """Its end is awaited, so that the next cell or restart does not begin on it."""
    deadline = time.monotonic() + _ANSWER_S
    with contextlib.suppress(Error, asyncio.TimeoutError):
        leaves = await asyncio.wait_for(
            head.nodes.call(node, on_agent.leave_if_terminated), _ANSWER_S
        )
        while leaves and not node.gone and time.monotonic() < deadline:
            await asyncio.sleep(0.02)


async def _save(head: Head, shown: Operation | None) -> str:
    vigil, said_before = head.vigil, head.vigil.outcome
    try:
        if not (report := await writing.write(head, shown)):
            return ""
        then = f"On new ranks, {load_command(vigil.folder)} brings them back."
        said, failed = (
            f"{vigil.due}, so --autosave has saved the variables. {then}\n{report}",
            False,
        )
    except (Error, Interrupted) as error:
        fix = "While the ranks last, %nbdist save DIR tries again."
        said, failed = f"{vigil.due}, but --autosave could not save. {fix}\n{error}", True
    head.news = [note for note in head.news if note.text != said_before]
    vigil.outcome, vigil.failed = said, failed
    vigil.cause = "" if failed else vigil.due
    writing.leave_word(head)
    return said


async def before_the_end(head: Head) -> None:
    """In a job that ends, the kernel goes first. The head stays for the save that is asked for."""
    vigil, began = head.vigil, time.monotonic()
    if not (vigil.by_signal and head.has_ranks):
        return
    while vigil.due and (vigil.is_saving or time.monotonic() - began < _STOPPING_S):
        await asyncio.sleep(0.02)
    until = time.monotonic() + _FAREWELL_S
    while head.operations and head.ownership.is_driven and time.monotonic() < until:
        await asyncio.sleep(0.02)


async def watch_time_limit(head: Head) -> None:
    """For ever."""
    vigil = head.vigil
    running: Operation | None = None
    can_be_saved = False
    while True:
        await asyncio.sleep(_TICK_S)
        if not (nearest := await _nearest_limit(head)):
            vigil.saves_at = None
            continue
        left, job = nearest
        ample, tight = margin(vigil.size, len(head.nodes.machines), vigil.rate, vigil.pace)
        vigil.saves_at = ample
        if vigil.stoppable is not running:
            running, can_be_saved = vigil.stoppable, left > tight
            if running and vigil.saved_ahead and not can_be_saved:
                running.note("Too little time is left to be sure of a save after this cell.", True)
        if left > ample:
            vigil.saved_ahead = False  # the limit may have been raised
            continue
        is_last_call = can_be_saved and left <= tight and running is not vigil.stopped
        is_owed = vigil.failed and time.monotonic() - vigil.tried_at > _RETRY_S
        has_more = is_owed or (vigil.changed and vigil.used_at > vigil.tried_at)
        if not vigil.saved_ahead or (is_last_call if running else _is_resting(head) and has_more):
            vigil.saved_ahead = True
            vigil.ask_for_save(f"Slurm job {job} was {units.age(left)} from its time limit")
            while vigil.due:
                await asyncio.sleep(_TICK_S)


def _is_resting(head: Head) -> bool:
    return not head.running and time.monotonic() - head.vigil.used_at > _PAUSE_S


async def _nearest_limit(head: Head) -> tuple[float, str] | None:
    jobs = await head.nodes.launcher.jobs() if head.nodes.launcher and head.has_ranks else ()
    return min(((j.seconds_left, j.id) for j in jobs if j.seconds_left is not None), default=None)


async def measure(head: Head) -> None:
    """For ever. Only idle ranks can tell a save's size, so a cell's own growth is added to that."""
    vigil = head.vigil
    exact = rough_then = 0
    next_estimate = estimated_for = 0.0
    while True:
        await asyncio.sleep(_MEASURE_S)
        if head.state is not HeadState.READY or vigil.saves_at is None or vigil.is_saving:
            continue
        ranks, running = head.ranks.all, vigil.stoppable
        sizes = head.ranks.ask(ranks, on_rank.belongings.rough_size, len(ranks))
        if await wait_for_ranks(sizes, _ANSWER_S, None):
            continue
        rough, now = sum(outcomes_of(sizes).values()), time.monotonic()
        if running and running is vigil.stoppable:
            counts = head.ranks.ask(ranks, on_rank.recovery.step_stop.count, running.cell)
            await wait_for_ranks(counts, _ANSWER_S, None)
            vigil.pace = max((each.pace for each in outcomes_of(counts).values()), default=0.0)
        elif _is_resting(head) and estimated_for != vigil.used_at and now >= next_estimate:
            next_estimate, estimated_for = now + _ESTIMATE_S, vigil.used_at
            if (size := await saving.estimate(head)) is not None:
                exact, rough_then = size, rough
        vigil.size = exact + max(0, rough - rough_then)
