"""Puts verdicts, waits, stacks and heals into words. Pure."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from nbdist.head.verdict import BLOCKED, FINISHED, States, Stuck, Verdict, awaited, rival
from nbdist.ranges import label, name_ranks
from nbdist.waits import Exchange, Frame, Phase, RankState

Key = TypeVar("Key", bound=Hashable)

MAY_BE_DAMAGED = "A tensor that was being reduced or received may be partly overwritten."

_MOST_SENTENCES = 8
_LIBRARY_FRAMES = 4
_CHECK_HINT = "%%distributed --check compares shapes and dtypes before each collective."


def describe_verdict(verdict: Verdict) -> str:
    states = verdict.states
    if any(state.overflowed for state in states.values()):
        return _describe_overflow(states)
    # Those that wait for a rank that has left come first: the rest follows from them.
    ordered = sorted(
        verdict.stuck,
        key=lambda stuck: (states[stuck.culprits[0]].phase not in FINISHED, stuck.rank),
    )
    alike = fold((stuck.rank, _predicate(stuck, states)) for stuck in ordered)
    sentences = []
    for rest, ranks in alike.items():
        if states[ranks[0]].phase in FINISHED:
            sentences.append(f"{subject(ranks)} began {rest}.")
        else:
            sentences.append(f"{subject(ranks)} {agree(ranks, 'waits', 'wait')} in {rest}.")
    return _bounded(sentences)


def describe_damage(verdict: Verdict) -> str:
    """Reductions work in place, and those that were stuck had got part of the way."""
    stuck = (each for each in verdict.stuck if "reduce" in each.operation.name)
    names = sorted({each.operation.name for each in stuck if not verdict.states[each.rank].during})
    if not names:
        return "" if verdict.stuck else MAY_BE_DAMAGED
    return f"Only the tensor given to {' or '.join(names)} may be partly reduced: compute it again."


def describe_waits(states: States, seconds: Mapping[int, float]) -> str:
    """Who waits for whom, for the ranks in `seconds`. Empty if nobody does."""
    waits = [
        (rank, (_call(states[rank]), peers))
        for rank in sorted(seconds)
        if (peers := awaited(states[rank], states))
    ]
    sentences = []
    for (call, peers), ranks in fold(waits).items():
        doing = fold((peer, _doing(states.get(peer, RankState(peer)))) for peer in peers)
        whom = " and ".join(name_ranks(some) + _aside(what) for what, some in doing.items())
        waited = max(seconds[rank] for rank in ranks)
        sentences.append(
            f"{subject(ranks)} {agree(ranks, 'has', 'have')} waited {waited:.0f} s "
            f"in {call} for {whom}."
        )
    return _bounded(sentences)


def describe_stacks(stacks: Mapping[int, Sequence[Frame] | None]) -> str:
    """Each distinct stack once. None stands for a rank that did not answer."""
    blocks = fold((rank, _stack_text(stacks[rank])) for rank in sorted(stacks))
    return "\n".join(f"{label(ranks)} {text}" for text, ranks in blocks.items())


def describe_deaf(ranks: Sequence[int]) -> str:
    return (
        f"{subject(ranks)} {agree(ranks, 'has', 'have')} not stopped: a loop in C ignores the "
        "interrupt, and so does code that catches KeyboardInterrupt.\nWait, or interrupt again to "
        f"replace {name_ranks(ranks)} and lose {agree(ranks, 'its', 'their')} variables."
    )


def describe_heal(empty: Sequence[int], survivors: Sequence[int], stale: str) -> str:
    rebuilt = "The process groups were rebuilt."
    if stale:
        rebuilt = (
            f"The process groups could not be rebuilt in place: {stale}.\nMake your subgroups, "
            "device meshes and DDP or FSDP wrappers again."
        )
    if not empty:
        return f"{rebuilt} Your variables are intact."
    replaced = (
        f"{subject(empty)} {agree(empty, 'was replaced and is', 'were replaced and are')} empty."
    )
    if not survivors:
        return f"{replaced} {rebuilt}"
    source = survivors[0]
    return (
        f"{replaced} {subject(survivors)} kept {agree(survivors, 'its', 'their')} variables. "
        f"{rebuilt}\nTo copy the variables of rank {source} into {name_ranks(empty)}:\n"
        f"  %nbdist refill --rank {source}"
    )


def fold(pairs: Iterable[tuple[int, Key]]) -> dict[Key, list[int]]:
    """The ranks for each distinct value, in the order of first appearance."""
    ranks: dict[Key, list[int]] = defaultdict(list)
    for rank, key in pairs:
        ranks[key].append(rank)
    return dict(ranks)


def subject(ranks: Iterable[int]) -> str:
    return name_ranks(ranks).capitalize()


def agree(ranks: Sequence[int], one: str, many: str) -> str:
    return one if len(ranks) == 1 else many


def _predicate(stuck: Stuck, states: States) -> str:
    operation, state = stuck.operation, states[stuck.rank]
    call = operation.name if state.phase in FINISHED else _call(state, operation)
    culprits = stuck.culprits
    if culprits == (stuck.rank,):
        return f"{call} for itself"
    reasons = fold((rank, _reason(operation, state, states[rank])) for rank in culprits)
    clauses = []
    for (one, many), ranks in reasons.items():
        who = agree(ranks, "it", "they") if len(reasons) == 1 else name_ranks(ranks)
        clauses.append(f"{who} {agree(ranks, one, many)}")
    because = "; ".join(clauses)
    if operation.pairwise:
        return f"{call}, which {name_ranks(culprits)} will never match: {because}"
    return f"{call}, which {name_ranks(culprits)} will never join: {because}"


def _reason(operation: Exchange, waiter: RankState, state: RankState) -> tuple[str, str]:
    """Why a rank will not join, worded for one rank and for several."""
    other = None if operation.pairwise else rival(operation, state)
    if state.phase is Phase.RAISED:
        text = f"raised {state.error}{_aside(state.where)}"
    elif state.phase is Phase.EXCLUDED:
        return "is left out by --ranks", "are left out by --ranks"
    elif other and other.name == operation.name and other.tensors != operation.tensors:
        text = f"passed {other.tensors}, not {operation.tensors}"
    elif other and other.name == operation.name and state.where == waiter.where:
        text = "passed other arguments, such as another root"
    elif state.phase in BLOCKED:
        return f"waits in {_call(state)}", f"wait in {_call(state)}"
    elif other:
        text = f"called {other.name} in its place"
    else:
        text = "finished the cell"
    return text, text


def _describe_overflow(states: States) -> str:
    full = [rank for rank, state in states.items() if state.overflowed]
    lines = [
        f"The ranks' tensors differ in size: {name_ranks(full)} "
        f"{agree(full, 'was sent more than its', 'were sent more than their')} tensor holds."
    ]
    witness = states[full[0]]
    operation = next(iter(witness.waits or witness.latest), None)
    if operation is None:
        return f"{lines[0]}\n{_CHECK_HINT}"
    passed = []
    for rank in operation.members:
        state = states.get(rank, RankState(rank))
        theirs = operation if state is witness else rival(operation, state)
        if theirs:
            call = _call(state) if theirs in state.waits else theirs.name
            passed.append((rank, f"passed {theirs.tensors} to {call}."))
    lines += [f"{subject(ranks)} {what}" for what, ranks in fold(passed).items()]
    return _bounded(lines if operation.pairwise else [*lines, _CHECK_HINT])


def _call(state: RankState, operation: Exchange | None = None) -> str:
    name = (operation or state.waits[0]).name
    return (state.call or name) + _aside(state.where + state.during)


def _doing(state: RankState) -> str:
    if state.phase in FINISHED and state.threads:
        return f"its thread {state.threads[0]} is still running"
    return state.where


def _aside(text: str) -> str:
    return f" ({text})" if text else ""


def _bounded(sentences: Sequence[str]) -> str:
    more = len(sentences) - _MOST_SENTENCES
    return "\n".join([*sentences[:_MOST_SENTENCES], *([f"… and {more} more."] * (more > 0))])


def _stack_text(stack: Sequence[Frame] | None) -> str:
    if stack is None:
        return "no answer: stopped, or in C code that holds the GIL"
    if not stack:
        return "idle"
    lines = ["at"]
    for frame in stack:
        if frame.users:
            lines.append(f"  {_place(frame)}")
            lines += [f"    {frame.code}"] * bool(frame.code)
    last_of_users = max((i for i, frame in enumerate(stack) if frame.users), default=-1)
    inside = stack[last_of_users + 1 :]
    if len(inside) > _LIBRARY_FRAMES:
        lines.append(f"  inside {len(inside) - _LIBRARY_FRAMES} library frames, then")
    lines += [f"  inside {_place(frame)}" for frame in inside[-_LIBRARY_FRAMES:]]
    return "\n".join(lines)


def _place(frame: Frame) -> str:
    function = "" if frame.function == "<module>" else f", in {frame.function}"
    return f"{frame.file}, line {frame.line}{function}"
