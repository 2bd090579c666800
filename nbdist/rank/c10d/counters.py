"""Keeps a book for each process group, and counts there what this rank has begun on gloo.

Collectives are counted by torch, in C++, so DDP's are too and they cost nothing. Thin wrappers
add what torch does not keep: sends and receives.
"""

from __future__ import annotations

import os
import weakref
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial, update_wrapper
from types import FrameType
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed import ProcessGroup, Work
from torch.utils.weak import WeakIdKeyDictionary

from nbdist.errors import Error
from nbdist.protocol.hang_state import CommOp
from nbdist.rank.c10d import torch_private

ANY_PEER = -1
_WATCHED = {"gloo": "gloo", "nccl": "nccl", "nccl2": "nccl"}


class Route(NamedTuple):
    on_cpu: bool
    verb: str
    peer: int  # its rank in the group


@dataclass(eq=False)
class GroupCounters:
    """The counts of one group."""

    key: str  # the same on every member, and never used for another group
    name: str
    members: tuple[int, ...]
    recorder_floor: int  # entries up to this one belong to earlier groups of this name
    posted: defaultdict[tuple[bool, str, int], int]  # sends and receives, by Route
    uncounted: int = 0  # gloo's operations that are neither collectives nor in `posted`
    last_monitored: int = 0  # gloo's count after the latest monitored_barrier
    nccl: Any = None  # the backend, once it has been used
    pairs: dict[tuple[int, int], Any] = field(default_factory=dict)  # NCCL backends of our own


# A send or receive: its book, its Route, its place on that route, and its tensor's shape and dtype.
Post = tuple[GroupCounters, tuple[bool, str, int], int, Any, Any]


class _Transfer(weakref.ref[Work]):
    """Refers to the Work of some sends and receives, and leaves the table when that dies."""

    posts: list[Post]
    cancelled = False


@dataclass(frozen=True)
class PendingGroup:
    operation: CommOp
    store: dist.Store


books: weakref.WeakKeyDictionary[ProcessGroup, GroupCounters] = weakref.WeakKeyDictionary()
making: dict[int, PendingGroup] = {}  # by thread
made: Counter[str] = Counter()
closed: dict[str, int] = {}  # the final counts of groups destroyed in this cell
ddp_models: weakref.WeakSet[Any] = weakref.WeakSet()  # wherever the user keeps them
replicated: Any = WeakIdKeyDictionary()  # each DDP parameter's members; it outlives the wrapper
unawaited: set[tuple[GroupCounters, tuple[bool, str, int], int]] = set()  # of this cell's posts
has_cut = False  # the connections, since the groups were made
failed_waits = 0

_keeping = False
_kept: list[Work | None] = []
_generation = 0
_store_port = ""
_transfers: dict[int, _Transfer] = {}  # by the id of each Work that is still alive
_floors: dict[str, int] = {}


def install() -> None:
    """Wrap torch's functions, once in a process."""
    group: Any = ProcessGroup
    work: Any = Work
    if hasattr(work.wait, "__wrapped__"):
        return
    group.send = wrapping(group.send, _posting("send"))
    group.recv = wrapping(group.recv, _posting("recv"))
    group.recv_anysource = wrapping(group.recv_anysource, _posting("recv", any_peer=True))
    group.monitored_barrier = wrapping(group.monitored_barrier, _monitored_barrier)
    group.shutdown = wrapping(group.shutdown, _shutdown)
    work.wait = wrapping(work.wait, _wait)
    torch_private.on_new_ddp_model(_note_ddp_model)


def begin_generation(number: int) -> None:
    global _generation, _store_port
    _generation, _store_port = number, os.environ["MASTER_PORT"]


def reset() -> None:
    """Start from nothing, as the groups that are about to be made will."""
    global failed_waits, has_cut, _keeping
    failed_waits, has_cut, _keeping = 0, False, False
    for transfer in list(_transfers.values()):
        transfer.cancelled = True
    for table in (books, made, closed, _floors):
        table.clear()
    _floors[""] = _recorder_floor()


def recorder_floor() -> int:
    """The flight recorder's number for the last backend from before the latest heal."""
    return _floors.get("", -1)


def book_of(group: ProcessGroup) -> GroupCounters:
    if (book := books.get(group)) is None:
        try:
            name, members = str(group.group_name), torch_private.members(group)
        except (KeyError, RuntimeError, AttributeError):  # made by hand: not in torch's tables
            name, members = "", ()
        key = _key(name, members)
        floor = _floors.get(key, recorder_floor())
        book = GroupCounters(f"{key}#{made[key]}", name, members, floor, defaultdict(int))
        books[group] = book
    return book


def watched_backends(group: ProcessGroup) -> dict[str, Any]:
    """A group's backends that can be watched, by name."""
    found = torch_private.backends(group).values()
    named = {torch_private.backend_name(backend): backend for backend in found}
    return {_WATCHED[name]: backend for name, backend in named.items() if name in _WATCHED}


def nccl_backends(group: ProcessGroup) -> list[Any]:
    own = watched_backends(group).get("nccl")
    return [own, *book_of(group).pairs.values()] if own else []


def unwatched_backends(group: ProcessGroup) -> list[str]:
    names = map(torch_private.backend_name, torch_private.backends(group).values())
    return sorted(set(names) - _WATCHED.keys())


def collectives_begun(groups: Iterable[ProcessGroup]) -> dict[str, int]:
    """By channel."""
    counts = {}
    for group in groups:
        book = book_of(group)
        if backend := watched_backends(group).get("gloo"):
            posted = sum(count for key, count in list(book.posted.items()) if key[0])
            count = torch_private.operations_begun(backend) - book.uncounted - posted
            counts[f"{book.key}/gloo"] = count
    return counts


def posts_awaited_in(frame: FrameType) -> list[Post] | None:
    """The sends and receives that a thread with this top frame is held in.

    Empty if it waits for a collective, and None if it is in none of our wrappers.
    """
    if frame.f_code.co_filename != __file__:
        return None
    names = frame.f_locals
    if frame.f_code.co_name == "wait":
        return transfer.posts if (transfer := names.get("transfer")) else []
    return [names["entry"]] if "entry" in names and names["route"][0] else None


def has_own_deadline(frame: FrameType) -> bool:
    """Whether the user gave this wait a timeout, and so may mean to go on without an answer."""
    if frame.f_code.co_filename != __file__:
        return False
    names = frame.f_locals
    if frame.f_code.co_name == "monitored_barrier":
        return bool(names["args"]) and names["args"][0] < dist.default_pg_timeout
    return frame.f_code.co_name == "wait" and any((*names["args"], *names["kwargs"].values()))


def keep_transfers() -> None:
    """Let no Work of a send or receive be destroyed: those open now, and any until the next reset.

    Its thread may not have got as far as recording the very one that has just gone wrong.
    """
    global _keeping
    _keeping = True
    _kept.extend(transfer() for transfer in list(_transfers.values()))


def cancel_at_heal(work: Work) -> None:
    """Have a wait for this send or receive raise once the groups have been rebuilt."""
    _remember(work, [])


def is_cancelled(work: object) -> bool:
    return id(work) in _transfers and _transfers[id(work)].cancelled


def count_group(name: str, members: tuple[int, ...]) -> CommOp:
    """Just before a group is made."""
    key = _key(name, members)
    made[key] += 1
    _floors[key] = _recorder_floor()
    return CommOp("new_group", members, key, made[key])


def fresh_prefix(store: dist.Store, default_group: CommOp) -> dist.Store:
    """torchrun's store is new for each script. Ours still has the last group's addresses."""
    inner = innermost(store)
    if isinstance(inner, dist.TCPStore) and str(inner.port) == _store_port:
        return dist.PrefixStore(f"{_generation}.{default_group.number}", store)
    return store


def _note_ddp_model(model: Any) -> None:
    ddp_models.add(model)
    members = book_of(model.process_group).members
    for name, parameter in model.module.named_parameters():
        if name not in model.parameters_to_ignore:
            replicated[parameter] = members


def _remember(work: Work, posts: list[Post]) -> None:
    # The callback is C code: in a Python one, an interrupt would be swallowed.
    transfer = _transfers[id(work)] = _Transfer(work, partial(_transfers.pop, id(work)))
    transfer.posts = posts
    if _keeping:
        _kept.append(work)
    for post in posts:
        unawaited.add(post[:3])


def wrapping(original: Any, wrap: Callable[[Any], Callable[..., Any]]) -> Callable[..., Any]:
    wrapper = wrap(original)
    with suppress(*torch_private.CHANGED):
        torch_private.hide_from_compiler(wrapper.__code__)
    return update_wrapper(wrapper, original)


def _posting(verb: str, any_peer: bool = False) -> Callable[[Any], Callable[..., Any]]:
    def wrap(original: Any) -> Callable[..., Any]:
        def post(group: ProcessGroup, tensors: Any, *args: Any, **kwargs: Any) -> Any:
            book = book_of(group)
            peer: Any = args[0] if args else kwargs.get("dstRank", kwargs.get("srcRank"))
            tensor = tensors[0]
            route = (tensor.is_cpu, verb, ANY_PEER if any_peer else peer)
            book.posted[route] = number = book.posted[route] + 1
            entry = (book, route, number, tensor.shape, tensor.dtype)
            try:
                work = original(group, tensors, *args, **kwargs)
            except Exception:
                book.posted[route] -= 1
                raise
            if work is not None and tensor.is_cpu:
                _remember(work, [entry])
            return work

        # By this name pybind11 tells a subclass's call of its base from a call of an override.
        post.__code__ = post.__code__.replace(co_name=original.__name__)
        return post

    return wrap


def _wait(original: Any) -> Callable[..., Any]:
    def wait(work: Work, *args: Any, **kwargs: Any) -> Any:
        global failed_waits
        transfer = _transfers.get(id(work))
        if transfer and transfer.cancelled:
            raise Error(
                "This send or receive was cancelled when the process groups were rebuilt.\n"
                "Begin it again on both ranks."
            )
        try:
            result = original(work, *args, **kwargs)
        except RuntimeError as error:
            failed_waits += "gloo/transport" in str(error) or "NCCL" in str(error)
            raise
        if transfer:
            unawaited.difference_update(post[:3] for post in transfer.posts)
        return result

    return wait


def _monitored_barrier(original: Any) -> Callable[..., Any]:
    def monitored_barrier(group: ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        global failed_waits
        try:
            book, backend = book_of(group), watched_backends(group)["gloo"]
            before = torch_private.operations_begun(backend)
        except (KeyError, *torch_private.CHANGED):
            return original(group, *args, **kwargs)
        try:
            return original(group, *args, **kwargs)
        except RuntimeError:
            failed_waits += 1
            raise
        finally:
            # It takes the place of two collectives, and is made of sends and receives.
            book.last_monitored = torch_private.operations_begun(backend)
            book.uncounted += book.last_monitored - before - 2

    return monitored_barrier


def _shutdown(original: Any) -> Callable[..., Any]:
    def shutdown(group: ProcessGroup) -> Any:
        with suppress(*torch_private.CHANGED):
            closed.update(collectives_begun([group]))  # a peer may still be finishing the last one
        pairs = books[group].pairs if group in books else {}
        while pairs:
            pairs.popitem()[1].shutdown()
        return original(group)

    return shutdown


def innermost(store: dist.Store) -> dist.Store:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def _key(name: str, members: tuple[int, ...]) -> str:
    return f"{name}:{zlib.crc32(repr(members).encode()):x}"


def _recorder_floor() -> int:
    with suppress(*torch_private.CHANGED):
        return max(map(int, torch_private.recorder_status()), default=-1)
    return -1
