"""Finds the waits that no verdict can rest on, so that the live line can tell of them."""

import dis
from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import CodeType, FrameType, FunctionType

import torch.distributed as dist

from nbdist.protocol.hang_state import CommOp, Launch, UnjudgedWait
from nbdist.rank import call_stack
from nbdist.rank.c10d import counters, hooks, nccl_queue, stores, torch_private
from nbdist.rank.hangs import gloo_watch, stacks
from nbdist.rank.hangs.thread_analysis import ThreadInfo
from nbdist.rank.native import memory, symbols

_POLLS = {"is_completed", "done"}
_ON_STORE = "it waits on a store, where anyone may yet answer"


def find(
    main: ThreadInfo,
    threads: Sequence[ThreadInfo],
    others: Sequence[ThreadInfo],
    queue: Sequence[Launch],
) -> Iterator[UnjudgedWait]:
    """Of these `threads`, none of which is known to hold the cell up."""
    for thread in threads:
        found = _on_store(thread, main) or _blocked(thread, main, others, queue)
        if found := found or _polling(thread, main, others, queue):
            yield found


def when_unwatchable(
    main: ThreadInfo, others: Sequence[ThreadInfo], why: str
) -> Iterator[UnjudgedWait]:
    """By the stacks alone."""
    for thread in (main, *others):
        if found := _on_store(thread, main):
            yield found
        elif call := _call(thread):
            yield UnjudgedWait(call, _where(thread, main), why, mark=_mark(thread))


def _on_store(thread: ThreadInfo, main: ThreadInfo) -> UnjudgedWait | None:
    """Not on the way to a group or a communicator, where the peers are known."""
    is_known = thread.ident in counters.pending_groups or thread.ident in nccl_queue.host_waits
    if is_known or not (found := stores.waits_in(thread.ident)):
        return None
    call = stacks.c10d_call(thread.frames) or found[0] or "a store"
    return UnjudgedWait(call, _where(thread, main), _ON_STORE, mark=found[1])


def _blocked(
    thread: ThreadInfo, main: ThreadInfo, others: Sequence[ThreadInfo], queue: Sequence[Launch]
) -> UnjudgedWait | None:
    is_timed = hooks.awaited_by(thread.ident, thread.frames[-1]) == "with timeout"
    is_unseen = bool(memory.closed) and _may_wait_in_cxx(thread)
    call, on_host = _call(thread), nccl_queue.host_waits.get(thread.ident)
    if not (call or is_timed or is_unseen or on_host):
        return None
    operations = [*gloo_watch.awaited_by(thread, others), *(on_host.peers if on_host else ())]
    if pending := counters.pending_groups.get(thread.ident):
        operations = [pending.operation]
    elif not operations and (is_timed or on_host or is_unseen):
        operations = _open(others, queue, with_transfers=is_timed)
    if not (call or is_timed or operations):
        return None

    if is_timed:
        why = "the wait has a timeout of its own, and the cell may go on after it"
    elif thread is not main:
        why = f"it is thread {thread.name} that waits, and the cell may go on without it"
    elif is_unseen and not on_host:
        why = f"it waits inside torch's C++ code, which nbdist leaves alone here ({memory.closed})"
    elif names := _unwatched_backends(stacks.group_in_use(thread.frames) or dist.group.WORLD):
        why = f"nbdist cannot watch the backend {' or '.join(names)}"
    else:
        why = "nbdist cannot tell what this call waits for"
    if call in ("", "wait") and operations:
        call = _name(operations)
    # A number tells one operation from the next, also on a thread that spins.
    mark = 0 if operations and all(each.number for each in operations) else _mark(thread)
    return UnjudgedWait(call or "wait", _where(thread, main), why, tuple(operations), mark)


def _unwatched_backends(group: object) -> list[str]:
    if not isinstance(group, dist.ProcessGroup) or group not in torch_private.groups():
        return []
    if counters.watched_backends(group):
        return counters.unwatched_backends(group)
    return [str(dist.get_backend(group))]  # one that is written in Python has no backend objects


def _call(thread: ThreadInfo) -> str:
    """The function of torch.distributed that a thread sleeps in."""
    is_waiting = hooks.awaited_by(thread.ident, thread.frames[-1]) or symbols.awaited_by(thread.tid)
    call = stacks.c10d_call(thread.frames) or ("wait" if is_waiting else "")
    if not call and "/torch/distributed/" in call_stack.called_from(reversed(thread.frames)):
        call = stacks.entry_point(thread.frames)
    return call if call and memory.is_asleep(thread.tid) else ""


def _may_wait_in_cxx(thread: ThreadInfo) -> bool:
    """A lock of Python's looks the same to Linux, but has a frame of `threading` or `queue`."""
    top = thread.frames[-1].f_code.co_filename
    is_pythons = top.endswith(("/threading.py", "/queue.py"))
    return not is_pythons and memory.system_call(thread.tid)[0] == "futex"


def _polling(
    thread: ThreadInfo, main: ThreadInfo, others: Sequence[ThreadInfo], queue: Sequence[Launch]
) -> UnjudgedWait | None:
    """A loop of the user's that asks whether an operation has finished, or a key has been set."""
    for frame in filter(call_stack.is_users, reversed(thread.shown_frames)):
        if not (names := _names_in_loop(frame.f_code, frame.f_lasti)):
            continue
        values = list(_values(frame, names))
        names = names.union(
            *(each.__code__.co_names for each in values if type(each) is FunctionType)
        )
        where = _where(thread, main)
        if "check" in names and any(issubclass(type(each), dist.Store) for each in values):
            return UnjudgedWait("a loop that polls a store", where, _ON_STORE)
        if names & _POLLS and (operations := _open(others, queue, with_transfers=True)):
            call, why = (
                f"a loop that polls {_name(operations)}",
                "such a loop may give up and go on",
            )
            return UnjudgedWait(call, where, why, tuple(operations), _transfers_begun())
        break
    return None


def _values(frame: FrameType, names: frozenset[str]) -> Iterator[object]:
    # A cell's locals are its globals. Reading a function's would keep them alive for longer.
    wanted = "check" in names and frame.f_code.co_name != "<module>"
    for scope in (frame.f_globals, frame.f_locals if wanted else {}):
        yield from (scope.get(name) for name in names)


@lru_cache(maxsize=256)
def _names_in_loop(code: CodeType, offset: int) -> frozenset[str]:
    """Those that the innermost loop around an instruction uses, with its condition."""
    instructions = list(dis.get_instructions(code))
    jumps = (each for each in instructions if each.opcode in (*dis.hasjrel, *dis.hasjabs))
    loops = [range(each.argval, each.offset + 1) for each in jumps if each.argval <= each.offset]
    # Each `await` is a tiny loop, and `await asyncio.sleep` is how a coroutine polls.
    loops = [each for each in loops if offset in each and len(each) > 8]
    inside = (each.argval for each in instructions if loops and each.offset in min(loops, key=len))
    names: set[str] = set()
    for each in inside:
        names.update(each.co_names if isinstance(each, CodeType) else [each] * (type(each) is str))
    return frozenset(names)


def _open(
    others: Sequence[ThreadInfo], queue: Sequence[Launch], with_transfers: bool
) -> list[CommOp]:
    """Of a send or receive, gloo tells only that nobody has waited for it."""
    on_gpu = [operation for launch in queue if launch.started for operation in launch.operations]
    return [*gloo_watch.unfinished(others), *on_gpu] or gloo_watch.unawaited() * with_transfers


def _name(operations: Sequence[CommOp]) -> str:
    return " or ".join(sorted({each.name for each in operations}))


def _where(thread: ThreadInfo, main: ThreadInfo) -> str:
    """A thread with no frame of the user's gets the line at which the cell waits for threads."""
    where = stacks.place(thread.shown_frames)
    if not where and main.frames[-1].f_code.co_filename.endswith(
        ("/threading.py", "/selectors.py")
    ):
        where = stacks.place(main.shown_frames)
    return (where + stacks.library_call(thread.frames)[1]).removeprefix(", ")


def _mark(thread: ThreadInfo) -> int:
    """Differs from one wait of a loop to the next. A thread that naps has no such sign."""
    is_blocked = memory.system_call(thread.tid)[0] in ("futex", "poll")
    return memory.cpu_time(thread.tid) if is_blocked else _transfers_begun()


def _transfers_begun() -> int:
    return sum(sum(list(each.transfers.values())) for each in list(counters.by_group.values()))
