"""Puts verdicts and stacks into words. Pure."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from nbdist.head.hangs.gpu_queues import States, differs, is_absent, rival
from nbdist.head.hangs.verdict import FINISHED, Stuck, Verdict, waits_of
from nbdist.protocol.hang_state import CommOp, Frame, Launch, Phase, RankState
from nbdist.text.frames import fold_libraries
from nbdist.text.ranges import label, name_ranks

Key = TypeVar("Key", bound=Hashable)

MAY_BE_DAMAGED = "A tensor that was being reduced or received may be partly overwritten."
_MOST_SENTENCES = 8
_LIBRARY_FRAMES = 4
_CHECK_HINT = "%%distributed --check compares shapes and dtypes before each collective."


def describe_verdict(verdict: Verdict) -> str:
    states = verdict.states
    has_overflowed = any(state.overflowed for state in states.values())
    text = _describe_overflow(states) if has_overflowed else _describe_stuck(verdict)
    return "\n".join(filter(None, [describe_pending_errors(states), text]))


def describe_pending_errors(states: States) -> str:
    errors = ((rank, state.pending_error) for rank, state in sorted(states.items()))
    sentences = []
    for error, ranks in fold((rank, error) for rank, error in errors if error).items():
        raised = f"raised {error.name}{aside(error.where)}"
        if error.thread:
            sentences.append(f"On {name_ranks(ranks)}, thread {error.thread} {raised}.")
        else:
            has = agree(ranks, "has", "have")
            sentences.append(f"{subject(ranks)} {raised}, and {has} not finished handling it.")
    return bounded(sentences)


def _describe_stuck(verdict: Verdict) -> str:
    states = verdict.states
    # Those that wait for a rank that has left come first: the rest follows from them.
    ordered = sorted(
        verdict.stuck,
        key=lambda stuck: (states[stuck.culprits[0]].phase not in FINISHED, stuck.rank),
    )
    by_rank = {stuck.rank: stuck for stuck in ordered}
    alike = fold(
        (each.rank, (_only_began(each, states), _predicate(each, states, by_rank)))
        for each in ordered
    )
    sentences = [
        f"{subject(ranks)} {'began' if began else agree(ranks, 'waits in', 'wait in')} {rest}."
        for (began, rest), ranks in alike.items()
    ]
    return bounded(sentences)


def describe_damage(verdict: Verdict) -> str:
    """Reductions work in place, and those that were stuck had got part of the way."""
    on_gloo = (each for each in verdict.stuck if each.operation.over_sockets)
    stuck = (each for each in on_gloo if "reduce" in each.operation.name)
    names = sorted({each.operation.name for each in stuck if not verdict.states[each.rank].during})
    if not names:
        return "" if verdict.stuck else MAY_BE_DAMAGED
    the = "The" if any(each.launch for each in verdict.stuck) else "Only the"
    return f"{the} tensor given to {' or '.join(names)} may be partly reduced: compute it again."


def describe_nccl_errors(errors: Mapping[int, str]) -> str:
    alike = fold(sorted(errors.items()))
    return bounded([f"NCCL gave up on {name_ranks(ranks)}: {why}." for why, ranks in alike.items()])


def describe_left_open(states: States) -> str:
    """Transfers that the user may yet complete, and that hold a kernel on the GPU until then."""
    unmatched = fold(
        (rank, (_launch_call(state, launch, operation), peer))
        for rank, state in states.items()
        for launch in state.queue
        for operation in launch.operations
        for peer in operation.members[1:]
        if launch.detached and operation.pairwise and is_absent(states[peer], operation)
    )
    return bounded(
        [
            f"{subject(ranks)} left {call} open on the GPU. Until rank {peer} matches it, "
            "torch.cuda.synchronize() waits for it there, and so may later calls on its group. "
            "%nbdist heal cancels it."
            for (call, peer), ranks in unmatched.items()
        ]
    )


def describe_stacks(stacks: Mapping[int, Mapping[str, Sequence[Frame]] | None]) -> str:
    """Each distinct set of a rank's stacks once. None stands for a rank that did not answer."""
    blocks = fold((rank, _threads_text(stacks[rank])) for rank in sorted(stacks))
    return "\n".join(f"{label(ranks)} {text}" for text, ranks in blocks.items())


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


def _only_began(stuck: Stuck, states: States) -> bool:
    if stuck.launch:
        return stuck.launch.detached and stuck.launch.number not in states[stuck.rank].held_by
    return states[stuck.rank].phase in FINISHED


def _stuck_call(stuck: Stuck, states: States) -> str:
    state = states[stuck.rank]
    if stuck.launch:
        return _launch_call(state, stuck.launch, stuck.operation)
    return (
        stuck.operation.name if state.phase in FINISHED else describe_call(state, stuck.operation)
    )


def _predicate(stuck: Stuck, states: States, by_rank: Mapping[int, Stuck]) -> str:
    operation, culprits, call = stuck.operation, stuck.culprits, _stuck_call(stuck, states)
    if culprits == (stuck.rank,):
        return f"{call} for itself"
    reasons = fold((rank, _reason(stuck, states, rank, by_rank.get(rank))) for rank in culprits)
    clauses = []
    for (one, many), ranks in reasons.items():
        who = agree(ranks, "it", "they") if len(reasons) == 1 else name_ranks(ranks)
        clauses.append(f"{who} {agree(ranks, one, many)}")
    because = "; ".join(clauses)
    if operation.pairwise:
        return f"{call}, which {name_ranks(culprits)} will never match: {because}"
    return f"{call}, which {name_ranks(culprits)} will never join: {because}"


def _reason(stuck: Stuck, states: States, rank: int, its: Stuck | None) -> tuple[str, str]:
    """Why a rank will not join, worded for one rank and for several."""
    operation, state = stuck.operation, states[rank]
    other = rival(operation, state) if operation.number else None
    alike = other if other and (other.name == operation.name or operation.pairwise) else None
    clashes = differs(stuck.rank, operation, state)
    # On NCCL a rank may have begun it, and its GPU be held up before it.
    has_begun = stuck.launch and not is_absent(state, operation)
    if state.phase is Phase.RAISED and not has_begun:
        text = f"raised {state.error}{aside(state.where)}"
        text += f" after {state.after}" * bool(state.after)
    elif state.phase is Phase.EXCLUDED and not has_begun:
        return "is left out by --ranks", "are left out by --ranks"
    elif alike and clashes and alike.splits:
        text = "passed split sizes that do not fit"
    elif alike and alike.tensors != operation.tensors and (clashes or not stuck.launch):
        text = f"passed {alike.tensors}, not {operation.tensors}"
    elif alike and (clashes if stuck.launch else state.where == states[stuck.rank].where):
        text = "passed other arguments, such as another root"
    elif its and its.launch and (has_begun or state.phase not in FINISHED):
        return f"waits in {_stuck_call(its, states)}", f"wait in {_stuck_call(its, states)}"
    elif state.phase is Phase.WAITING and waits_of(state)[0]:
        return f"waits in {describe_call(state)}", f"wait in {describe_call(state)}"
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
    first_full = states[full[0]]
    candidates = first_full.waits or first_full.latest
    # An earlier collective, such as one of DDP's buckets, may be open too.
    unequal = [
        each
        for each in candidates
        if each.channel
        and any((rival(each, state) or each).tensors != each.tensors for state in states.values())
    ]
    operation = next(iter(unequal or candidates), None)
    if operation is None:
        return f"{lines[0]}\n{_CHECK_HINT}"
    passed = []
    for rank in operation.members:
        state = states.get(rank, RankState(rank))
        theirs = operation if state is first_full else rival(operation, state)
        if theirs:
            call = describe_call(state) if theirs in state.waits else theirs.name
            passed.append((rank, f"passed {theirs.tensors} to {call}."))
    lines += [f"{subject(ranks)} {what}" for what, ranks in fold(passed).items()]
    return bounded(lines if operation.pairwise else [*lines, _CHECK_HINT])


def describe_call(state: RankState, operation: CommOp | None = None) -> str:
    waits, launch = waits_of(state)
    if launch:
        return _launch_call(state, launch, waits[0])
    return (state.call or (operation or waits[0]).name) + aside(state.where + state.during)


def _launch_call(state: RankState, launch: Launch, operation: CommOp) -> str:
    # A pool's thread may have no line of the user's, but the cell that it holds up has.
    where = launch.where or state.where * (launch.number in state.held_by)
    return (launch.call or operation.name) + aside((where + launch.during).removeprefix(", "))


def aside(text: str) -> str:
    return f" ({text})" if text else ""


def bounded(sentences: Sequence[str]) -> str:
    more = len(sentences) - _MOST_SENTENCES
    return "\n".join([*sentences[:_MOST_SENTENCES], *([f"… and {more} more."] * (more > 0))])


def _threads_text(stacks: Mapping[str, Sequence[Frame]] | None) -> str:
    if stacks is None:
        return "no answer: stopped, or in C code that holds the GIL"
    others = [f"and its thread {name} {_stack_text(each)}" for name, each in stacks.items() if name]
    main = _stack_text(stacks[""]) if stacks[""] else "in no cell," if others else "idle"
    return "\n".join([main, *others[:_MOST_SENTENCES]])


def _stack_text(stack: Sequence[Frame]) -> str:
    lines = ["at"]
    for each in fold_libraries(stack, lambda frame: frame.users, _LIBRARY_FRAMES):
        if isinstance(each, str):
            lines.append(each)
        elif each.users:
            lines += [f"  {_place(each)}", *[f"    {each.code}"] * bool(each.code)]
        else:
            lines.append(f"  inside {_place(each)}")
    return "\n".join(lines)


def _place(frame: Frame) -> str:
    function = "" if frame.function == "<module>" else f", in {frame.function}"
    return f"{frame.file}, line {frame.line}{function}"
