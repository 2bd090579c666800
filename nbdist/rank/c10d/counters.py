"""Each process group's counts and backends, and the rank's open transfers and DDP models.

gloo's collectives are counted by torch, in C++, so DDP's are too and they cost nothing. `hooks`
adds what torch does not keep: sends and receives.
"""

from __future__ import annotations

import weakref
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup, Work
from torch.utils.weak import WeakIdKeyDictionary

from nbdist.protocol.hang_state import CommOp
from nbdist.rank import environment
from nbdist.rank.c10d import torch_private
from nbdist.rank.incompatible import TorchIncompatible

ANY_PEER = -1
_WATCHED = {"gloo": "gloo", "nccl": "nccl", "nccl2": "nccl"}

Route = tuple[bool, str, int]  # whether on the CPU, send or recv, and the peer's rank in the group


@dataclass(eq=False)
class GroupCounters:
    key: str  # the same on every member, and never used for another group
    name: str
    members: tuple[int, ...]
    recorder_floor: int  # entries up to this one belong to earlier groups of this name
    transfers: defaultdict[Route, int]  # sends and receives
    uncounted: int = 0  # gloo's operations that are neither collectives nor in `transfers`
    last_monitored: int = 0  # gloo's count after the latest monitored_barrier
    nccl: Any = None  # the backend, once it has been used
    pairs: dict[tuple[int, int], Any] = field(default_factory=dict)  # NCCL backends of our own


@dataclass(eq=False, slots=True)
class P2PPost:
    """A send or receive that has been begun."""

    counts: GroupCounters
    route: Route
    shape: torch.Size
    dtype: torch.dtype


class _TrackedWork(weakref.ref[Work]):
    """Refers to the Work of a send or receive, and leaves the table when that dies."""

    post: P2PPost | None
    cancelled = False


@dataclass(frozen=True)
class PendingGroup:
    operation: CommOp
    store: dist.Store


by_group: weakref.WeakKeyDictionary[ProcessGroup, GroupCounters] = weakref.WeakKeyDictionary()
pending_groups: dict[int, PendingGroup] = {}  # by thread
groups_made: Counter[str] = Counter()
closed: dict[str, int] = {}  # the final counts of groups destroyed in this cell
ddp_models: weakref.WeakSet[Any] = weakref.WeakSet()  # wherever the user keeps them
replicated: Any = WeakIdKeyDictionary()  # each DDP parameter's members; it outlives the wrapper
tracked: dict[int, _TrackedWork] = {}  # by the id of each Work that is still alive
unawaited: set[P2PPost] = set()  # begun in this cell
disconnected = False  # by us, since the groups were made
failed_waits = 0

_keeping = False
_kept: list[Work | None] = []
_generation = 0
_floors: dict[str, int] = {}


def begin_generation(number: int) -> None:
    global _generation
    _generation = number


def reset() -> None:
    """Start from nothing, as the groups that are about to be made will."""
    global failed_waits, disconnected, _keeping
    failed_waits, disconnected, _keeping = 0, False, False
    for transfer in list(tracked.values()):
        transfer.cancelled = True
    for table in (by_group, groups_made, closed, _floors):
        table.clear()
    _floors[""] = _newest_recorder_id()


def recorder_floor() -> int:
    """The flight recorder's number for the last backend from before the latest heal."""
    return _floors.get("", -1)


def of(group: ProcessGroup) -> GroupCounters:
    if (counts := by_group.get(group)) is None:
        try:
            name, members = str(group.group_name), torch_private.members(group)
        except (KeyError, RuntimeError, TorchIncompatible):  # made by hand: not in torch's tables
            name, members = "", ()
        key = _key(name, members)
        floor = _floors.get(key, recorder_floor())
        counts = GroupCounters(f"{key}#{groups_made[key]}", name, members, floor, defaultdict(int))
        by_group[group] = counts
    return counts


def watched_backends(group: ProcessGroup) -> dict[str, Any]:
    """A group's backends that can be watched, by name."""
    found = torch_private.backends(group).values()
    named = {torch_private.backend_name(backend): backend for backend in found}
    return {_WATCHED[name]: backend for name, backend in named.items() if name in _WATCHED}


def unwatched_backends(group: ProcessGroup) -> list[str]:
    names = map(torch_private.backend_name, torch_private.backends(group).values())
    return sorted(set(names) - _WATCHED.keys())


def collectives_begun(groups: Iterable[ProcessGroup]) -> dict[str, int]:
    """By channel."""
    begun = {}
    for group in groups:
        counts = of(group)
        if backend := watched_backends(group).get("gloo"):
            on_gloo = sum(n for (on_cpu, *_), n in list(counts.transfers.items()) if on_cpu)
            count = torch_private.operations_begun(backend) - counts.uncounted - on_gloo
            begun[f"{counts.key}/gloo"] = count
    return begun


def keep_transfers() -> None:
    """Let no Work of a send or receive be destroyed: those open now, and any until the next reset.

    Its thread may not have got as far as recording the very one that has just gone wrong.
    """
    global _keeping
    _keeping = True
    _kept.extend(transfer() for transfer in list(tracked.values()))


def track(work: Work, post: P2PPost | None = None) -> None:
    """Have a wait for this send or receive raise once the groups have been rebuilt."""
    # The callback is C code: in a Python one, an interrupt would be swallowed.
    reference = tracked[id(work)] = _TrackedWork(work, partial(tracked.pop, id(work)))
    reference.post = post
    if _keeping:
        _kept.append(work)
    if post:
        unawaited.add(post)


def is_cancelled(work: object) -> bool:
    return id(work) in tracked and tracked[id(work)].cancelled


def count_group(name: str, members: tuple[int, ...]) -> CommOp:
    """Just before a group is made."""
    key = _key(name, members)
    groups_made[key] += 1
    _floors[key] = _newest_recorder_id()
    return CommOp("new_group", members, key, groups_made[key])


def fresh_prefix(store: dist.Store, default_group: CommOp) -> dist.Store:
    """torchrun's store is new for each script. Ours still has the last group's addresses."""
    inner = innermost(store)
    if isinstance(inner, dist.TCPStore) and inner.port == environment.store_address()[1]:
        return dist.PrefixStore(f"{_generation}.{default_group.number}", store)
    return store


def note_ddp_model(initialize: Any, model: Any, /, *args: Any, **kwargs: Any) -> None:
    """Around the set-up of each DDP model that is built or unpickled."""
    initialize(model, *args, **kwargs)
    ddp_models.add(model)
    members = of(model.process_group).members
    for name, parameter in model.module.named_parameters():
        if name not in model.parameters_to_ignore:
            replicated[parameter] = members


def innermost(store: dist.Store) -> dist.Store:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def _key(name: str, members: tuple[int, ...]) -> str:
    return f"{name}:{zlib.crc32(repr(members).encode()):x}"


def _newest_recorder_id() -> int:
    with suppress(TorchIncompatible):
        return max(map(int, torch_private.recorder_status()), default=-1)
    return -1
