"""The line under a running cell: who waits, where, for whom, and why that is no verdict."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from nbdist.head.hangs.gpu_queues import States
from nbdist.head.hangs.messages import (
    agree,
    aside,
    bounded,
    describe_call,
    describe_pending_errors,
    fold,
    subject,
)
from nbdist.head.hangs.verdict import FINISHED, awaited, waits_of
from nbdist.protocol.hang_state import CommOp, Phase, RankState
from nbdist.text.ranges import name_ranks

WORTH_SAYING_S = 1.0
_SILENCE_S = 3.0
_MOST_REASONS = 3
_MAY_FINISH = "it may yet finish, as data may be on its way"


@dataclass(frozen=True)
class _ShownWait:
    """Equal for as long as it is the same wait."""

    rank: int
    name: str
    operations: tuple[CommOp, ...]
    mark: object = None
    call: str = field(default="", compare=False)  # with its place
    why: str = field(default="", compare=False)  # if the wait itself rules a verdict out


class LiveLine:
    """It is told the time, and so is pure."""

    def __init__(self, now: float) -> None:
        self.waiting_in: dict[int, str] = {}  # by rank, the call in a word
        self._began = now
        self._heard: dict[int, tuple[RankState, float]] = {}
        self._since: dict[_ShownWait, float] = {}

    def hear(self, state: RankState, now: float) -> None:
        if state != RankState(state.rank):
            self._heard[state.rank] = state, now

    def update(self, states: States, now: float, unwatchable: str = "") -> str:
        """The text after a round of probes. Empty if nobody has waited for long."""
        for state in states.values():
            self.hear(state, now)
        last = {rank: self._heard.get(rank, (states[rank], self._began)) for rank in states}
        silent = {rank: now - at for rank, (_, at) in last.items() if now - at >= _SILENCE_S}
        # A rank that misses a few probes is shown as it last was.
        states = {rank: states[rank] if rank in silent else last[rank][0] for rank in states}
        waits = [wait for _, state in sorted(states.items()) for wait in _waits(state)]
        self._since = {wait: self._since.get(wait, now) for wait in waits}
        seconds = {w: now - at for w, at in self._since.items() if now - at >= WORTH_SAYING_S}
        self.waiting_in = {wait.rank: wait.name for wait in reversed(seconds) if wait.name}
        lines = [*_describe(seconds, states, unwatchable), *_describe_silence(silent)]
        errors = describe_pending_errors(states) if seconds else ""
        return "\n".join(filter(None, [bounded(lines), errors]))


def _waits(state: RankState) -> Iterator[_ShownWait]:
    operations, launch = waits_of(state)
    if operations:
        # The activity tells one recv of a loop from the next, which gloo does not number.
        mark = None if all(each.number for each in operations) else state.activity
        name = (launch or state).call or operations[0].name
        yield _ShownWait(state.rank, name, operations, mark, describe_call(state))
    for each in state.unjudged:
        call = each.call + aside(each.where)
        yield _ShownWait(state.rank, each.call, each.operations, each.mark, call, each.why)
    if not (operations or state.unjudged):
        for launch in (each for each in state.queue if each.started and not each.detached):
            where = ", ".join(filter(None, [launch.where + launch.during, "on the GPU"]))
            call = (launch.call or launch.operations[0].name) + aside(where)
            yield _ShownWait(state.rank, "", launch.operations, None, call)


def _describe(
    seconds: Mapping[_ShownWait, float], states: States, unwatchable: str
) -> Iterator[str]:
    alike: dict[tuple[str, tuple[int, ...], str], list[_ShownWait]] = {}
    for wait in seconds:
        peers = () if unwatchable else awaited(wait.rank, wait.operations, states)
        alike.setdefault((wait.call, peers, unwatchable or wait.why), []).append(wait)
    for (call, peers, why), waits in alike.items():
        ranks = sorted({wait.rank for wait in waits})
        doing = fold((peer, _doing(states.get(peer, RankState(peer)))) for peer in peers)
        whom = " and ".join(name_ranks(some) + aside(what) for what, some in doing.items())
        members = [rank for each in waits[0].operations for rank in each.members]
        yield (
            f"{subject(ranks)} {agree(ranks, 'has', 'have')} waited "
            f"{max(map(seconds.__getitem__, waits)):.0f} s in {call}{f' for {whom}' * bool(whom)}. "
            f"No verdict: {why or _why(ranks, list(peers or members), states)}."
        )


def _describe_silence(silent: Mapping[int, float]) -> Iterator[str]:
    if ranks := sorted(silent):
        yield (
            f"{subject(ranks)} {agree(ranks, 'has', 'have')} not answered for "
            f"{min(silent.values()):.0f} s: stopped, or in C code that holds the GIL. "
            "No verdict can rest on a rank that does not answer."
        )


def _doing(state: RankState) -> str:
    if state.phase is Phase.RAISED:
        return f"raised {state.error}" + f" at {state.where}" * bool(state.where)
    if state.phase in FINISHED and state.threads:
        return f"its thread {state.threads[0]} is still running"
    if state.phase in FINISHED and (state.queue or state.gpu_busy):
        return "its GPU is still busy"
    done = {Phase.ENDED: "finished the cell", Phase.EXCLUDED: "left out by --ranks"}
    return done.get(state.phase, state.where)


def _why(waiting: list[int], peers: list[int], states: States) -> str:
    """Follows the waits to the ranks that may yet end them."""
    found, todo = set(waiting), set(peers) - set(waiting)
    while todo:
        found |= todo
        following = (states[rank] for rank in todo if rank in states)
        todo = {r for s in following for r in awaited(s.rank, waits_of(s)[0], states)} - found
    hopes = {r: hope for r in sorted(found) if r in states and (hope := _hope(states[r]))}
    hopes = {rank: hope for rank, hope in hopes.items() if rank not in waiting} or hopes
    reasons = [
        agree(ranks, *hope).replace("{}", name_ranks(ranks))
        for hope, ranks in fold(hopes.items()).items()
    ]
    return "; ".join(reasons[:_MOST_REASONS]) or _MAY_FINISH


def _hope(state: RankState) -> tuple[str, str] | None:
    """Why a rank may yet act, worded for one rank and for several."""
    if state == RankState(state.rank):
        return "{} does not answer", "{} do not answer"
    if state.phase is Phase.RUNNING and state.unjudged:
        return "{} may yet end its own wait", "{} may yet end their own waits"
    if state.phase is Phase.RUNNING and any(e.started and not e.detached for e in state.queue):
        return "the host of {} may yet go on", "the hosts of {} may yet go on"
    if state.phase is Phase.RUNNING:
        return "{} is still running", "{} are still running"
    if state.threads and state.phase is not Phase.RAISED:
        text = f"thread {' or '.join(state.threads[:2])} on {{}} could still communicate"
        return text, text
    if any(not each.started for each in state.queue) and not waits_of(state)[0]:
        return "the GPU of {} is still busy", "the GPUs of {} are still busy"
    return None
