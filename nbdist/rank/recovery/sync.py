"""Makes replicas equal to one rank's, in place, so that whatever holds them keeps working."""

from __future__ import annotations

import math
import pickle
import sys
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from nbdist.errors import ClusterError
from nbdist.identity import context
from nbdist.protocol.replicas import PICKLED, Part, Routes
from nbdist.rank.c10d import torch_private
from nbdist.rank.image.pickler import LivePickler
from nbdist.rank.recovery import history, refill
from nbdist.rank.recovery.links import Link
from nbdist.rank.recovery.replicas import Models, Piece, fingerprint
from nbdist.rank.shell import interpreter
from nbdist.rank.summaries import checksums, summary
from nbdist.rank.summaries.kinds import is_sharded, is_zero, parameters_of


class _Blank(NamedTuple):
    """Stands for a tensor of an optimizer's state, whose values follow."""

    shape: torch.Size
    dtype: torch.dtype
    sharded: bool


@torch_private.needed_for("sync")
def describe(names: Sequence[str], source: int) -> dict[str, tuple[Part, ...]]:
    """The fingerprints of those that this rank has. The source must have them all."""
    if not dist.is_initialized():
        raise ClusterError("sync needs a process group, and there is none.")
    values = _look_up(names, must=context().rank == source)
    found = Models(values)
    return {name: _parts(name, value, found) for name, value in values.items()}


def _look_up(names: Sequence[str], must: bool) -> dict[str, Any]:
    values = {}
    for name in names:
        try:
            values[name] = eval(name, interpreter.current().user_ns)
        except (NameError, AttributeError, LookupError, TypeError) as error:
            if must:
                raise ClusterError(f"Cannot sync {name}: {error}.") from None
    return values


def _parts(name: str, value: Any, found: Models) -> tuple[Part, ...]:
    if isinstance(value, torch.nn.Module | Optimizer | LRScheduler | GradScaler):
        return tuple(map(fingerprint, found.pieces(value)))
    if isinstance(value, torch.Tensor):
        return (fingerprint(found.piece("", value, {"": value})),)
    layout = PICKLED
    if hasattr(value, "load_state_dict"):
        value, layout = value.state_dict(), "state"
    elif not name.isidentifier():
        raise ClusterError(f"{name} cannot be changed in place.\nGive it a plain name first.")
    check, everyone = refill.CopyCheck().of(value), tuple(range(context().world_size))
    if (refusal := check.refusal_among(found)) == refill.SHARDED:
        refusal = "it is sharded, so each rank's part is its own"
    elif any(members != everyone for members in check.groups):
        refusal = "it holds a process group of only some ranks. Name the model or optimizer in it"
    if refusal:
        raise ClusterError(f"Cannot sync {name}: {refusal}.")
    (contents := _Contents()).dump(value)
    checksum = zlib.crc32(repr((contents.checksum, checksums.checksum(contents.tensors))).encode())
    members = check.members() or ()
    return (Part("", "", members, members, layout, checksum, *contents.count_nonfinite()),)


def count_nonfinite(names: Sequence[str]) -> dict[str, int]:
    """In each of these variables that the rank has."""
    counts = {}
    for name, value in _look_up(names, must=False).items():
        with suppress(Exception):  # what it has met so far still counts
            (contents := _Contents()).dump(value)
        counts[name] = sum(contents.count_nonfinite())
    return counts


class _Contents(LivePickler):
    """Finds the numbers anywhere in a value."""

    def __init__(self) -> None:
        super().__init__(self)
        self.checksum = 0
        self.tensors: list[torch.Tensor] = []
        self._nans = self._infinities = 0

    def write(self, data: Any) -> None:
        self.checksum = zlib.crc32(
            data.raw() if type(data) is pickle.PickleBuffer else data, self.checksum
        )

    def persistent_id(self, value: Any) -> int | None:
        kind, numpy = type(value), sys.modules.get("numpy")
        if issubclass(kind, torch.Tensor):
            self.tensors.append(value)
            return 0
        if issubclass(kind, float):
            self._nans += math.isnan(value)
            self._infinities += math.isinf(value)
        elif numpy and issubclass(kind, numpy.ndarray | numpy.generic) and value.dtype.kind in "fc":
            self._nans += int(numpy.isnan(value).sum())
            self._infinities += int(numpy.isinf(value).sum())
        return None

    def count_nonfinite(self) -> tuple[int, int]:
        distinct = {id(each): each for each in self.tensors}.values()
        nans, infinities = summary.count_nonfinite(distinct)
        return nans + self._nans, infinities + self._infinities


@torch_private.needed_for("sync")
def sync(plan: Mapping[str, Routes], source: int) -> None:
    """Copy each part of each variable to the ranks that the head has chosen for it."""
    values = _look_up(list(plan), must=False)
    found = Models(values)
    for name, routes in plan.items():
        everyone = Link(source, sorted({rank for each in routes.values() for rank in each}))
        if not everyone.involves_me:
            continue
        value = values.get(name)
        by_targets = {targets: Link(source, targets) for targets in set(routes.values())}
        links = {
            label: by_targets[to] for label, to in routes.items() if by_targets[to].involves_me
        }
        if isinstance(value, Optimizer):
            _sync_optimizer(value, found.pieces(value), links, everyone)
        elif isinstance(value, torch.nn.Module):
            tensors = {piece.label: piece.tensors[piece.label] for piece in found.pieces(value)}
            for label, link in links.items():
                link.copy(checksums.local(tensors[label]))
            _sync_step_counts(value, found, everyone)
            value.zero_grad()  # the stopped step's gradients may be half reduced
        elif isinstance(value, torch.Tensor):
            everyone.copy(checksums.local(value))
        elif hasattr(value, "load_state_dict"):
            _sync_state(value, everyone)
        else:
            interpreter.current().user_ns[name] = everyone.carry(value)


def _sync_step_counts(module: torch.nn.Module, found: Models, link: Link) -> None:
    """An optimizer with no state never differs, and so is never synced itself."""
    ids = set(map(id, module.parameters()))
    optimizers = {
        name: each
        for name, each in found.named.items()
        if isinstance(each, Optimizer)
        and not is_zero(each)
        and ids & set(map(id, parameters_of(each)))
    }
    counts = {name: history.portable_steps(each) for name, each in optimizers.items()}
    for name, steps in link.carry(counts).items():
        if name in optimizers:
            history.adopt_steps(optimizers[name], steps)


def _sync_state(value: Any, link: Link) -> None:
    # A scheduler's state leaves out the rates that it has set.
    groups = value.optimizer.param_groups if isinstance(value, LRScheduler) else []
    state, rates = link.carry((value.state_dict(), [g["lr"] for g in groups]))
    if not link.sends:
        value.load_state_dict(state)
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = group["lr"].fill_(rate) if torch.is_tensor(group["lr"]) else rate


def _sync_optimizer(
    optimizer: Optimizer, pieces: Sequence[Piece], links: Mapping[str, Link], everyone: Link
) -> None:
    def outline(value: Any) -> Any:
        is_tensor = torch.is_tensor(value)
        return _Blank(value.shape, value.dtype, is_sharded(value)) if is_tensor else value

    # A rank that is a step behind may have no state yet, so the outline goes first.
    own = optimizer.state_dict()
    outlines = {i: {key: outline(v) for key, v in each.items()} for i, each in own["state"].items()}
    sent = {**own, "state": outlines}, history.portable_steps(optimizer)
    theirs, steps = everyone.carry(sent)
    state = dict(own["state"])
    for index, (piece, parameter) in enumerate(zip(pieces, parameters_of(optimizer), strict=True)):
        if (link := links.get(piece.label)) is None:
            continue
        if piece.label in piece.tensors:  # no module holds the parameter
            link.copy(checksums.local(parameter))
        entries = theirs["state"].get(index, {})
        if not link.sends:
            state[index] = {key: _fill(each, parameter) for key, each in entries.items()}
        for key, each in entries.items():
            if isinstance(each, _Blank):
                link.copy(checksums.local(state[index][key]))
    if not everyone.sends:
        optimizer.load_state_dict({**theirs, "state": {i: s for i, s in state.items() if s}})
        history.adopt_steps(optimizer, steps)


def _fill(value: Any, parameter: torch.Tensor) -> Any:
    if not isinstance(value, _Blank):
        return value
    if value.sharded:
        return torch.empty_like(parameter, dtype=value.dtype)
    return torch.empty(value.shape, dtype=value.dtype, device="cpu")
