"""Takes fingerprints of a rank's models and optimizers, and measures how far two ranks' differ."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from nbdist.errors import ClusterError
from nbdist.protocol.replicas import Holdings, Part
from nbdist.rank.recovery import history, torn
from nbdist.rank.recovery.variables import named_models
from nbdist.rank.summaries import blocks, checksums, sharing, summary
from nbdist.rank.summaries.kinds import inner, is_zero, parameters_of
from nbdist.rank.summaries.sharing import Share

_given_up = threading.Event()


class Piece(NamedTuple):
    """What a Part is the fingerprint of."""

    label: str
    share: Share
    tensors: Mapping[str, torch.Tensor]  # each by its own label
    model: str = ""
    layout: str = ""
    settings: object = None
    is_buffer: bool = False


class Models:
    """The rank's models as they are now, and any others in `also`."""

    def __init__(self, also: Mapping[str, Any] | None = None) -> None:
        self.named = named_models((GradScaler,))
        self.scalers = {n: each for n, each in self.named.items() if isinstance(each, GradScaler)}
        self.named = {n: each for n, each in self.named.items() if n not in self.scalers}
        for name, value in (also or {}).items():
            is_known = any(value is each for each in self.named.values())
            if isinstance(value, torch.nn.Module | Optimizer) and not is_known:
                self.named[name] = value
        modules = [each for each in self.named.values() if isinstance(each, torch.nn.Module)]
        _reshard(modules)
        self.models = history.find_models(self.named)
        self.shares = sharing.Shares(modules)
        self.owners = {id(p): name for name, each in self.models.items() for p in each.parameters}

    def pieces(self, value: Any) -> list[Piece]:
        if isinstance(value, torch.nn.Module):
            return list(self._of_module(value))
        if isinstance(value, Optimizer):
            return list(self._of_optimizer(value))
        if isinstance(value, LRScheduler):
            settings = getattr(value, "last_epoch", None), _rates(value.optimizer)
            return [self._whole("the schedule", parameters_of(value), settings)]
        trained = (each.parameters for each in self.models.values() if each.optimizers)
        return [self._whole("the scale's state", next(trained, []), value.state_dict())]

    def _whole(self, label: str, parameters: Sequence[torch.Tensor], settings: object) -> Piece:
        """What is the same on every rank that trains these, even if they are sharded."""
        spread = self.shares.of(parameters[0]).spread if parameters else ()
        owner = self.owners.get(id(parameters[0]), "") if parameters else ""
        return Piece(label, Share(spread, spread), {}, owner, "", settings)

    def _of_module(self, module: torch.nn.Module) -> Iterator[Piece]:
        pieces = [self.piece(label, p, {label: p}) for label, p in module.named_parameters()]
        yield from pieces
        # A buffer goes wherever all the parameters around it go.
        shares = {each.share for each in pieces if each.share.members}
        spread = set.intersection(*(set(each.members) for each in shares)) if shares else set()
        share = Share(tuple(sorted(spread)), tuple(sorted(spread)))
        ignored = sharing.ignored_by_ddp(module)
        for label, buffer in module.named_buffers():
            own = self.shares.of(buffer)
            if id(buffer) in ignored:
                own = sharing.alone()
            model, layout = pieces[0].model if pieces else "", _layout(buffer)
            yield Piece(
                label, own if own.members else share, {label: buffer}, model, layout, None, True
            )

    def _of_optimizer(self, optimizer: Optimizer) -> Iterator[Piece]:
        state = inner(optimizer).state
        rates = zip(optimizer.param_groups, _rates(optimizer), strict=True)
        # Across shards, only a sync of the scheduler can mend the rate.
        schedulers = (each for each in self.named.values() if isinstance(each, LRScheduler))
        shares = map(self.shares.of, parameters_of(optimizer))
        is_sharded = any(each.members != each.spread for each in shares)
        skips_rate = is_sharded and any(each.optimizer is optimizer for each in schedulers)
        parameters = ((each, rate) for group, rate in rates for each in group["params"])
        for index, (parameter, rate) in enumerate(parameters):
            label = f"parameter {index}"
            entries = sorted(state.get(parameter, {}).items(), key=lambda each: str(each[0]))
            tensors = {f"{key} of {label}": each for key, each in entries if torch.is_tensor(each)}
            owner = self.models.get(self.owners.get(id(parameter), ""))
            if owner and owner.value is optimizer:
                tensors = {label: parameter, **tensors}
            piece = self.piece(label, parameter, tensors)._replace(settings=skips_rate or rate)
            if is_zero(optimizer):
                piece = piece._replace(share=sharing.of_zero(optimizer))
            yield piece

    def piece(self, label: str, parameter: torch.Tensor, tensors: Mapping[str, Any]) -> Piece:
        owner = self.owners.get(id(parameter), "")
        return Piece(label, self.shares.of(parameter), tensors, owner, _layout(parameter))


def _reshard(modules: Sequence[torch.nn.Module]) -> None:
    """After a forward pass, FSDP2 can leave gathered copies in place of the parameters."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    for layer in (layer for module in modules if fsdp for layer in module.modules()):
        if fsdp and isinstance(layer, fsdp.FSDPModule):
            layer.reshard()


def _rates(optimizer: Optimizer) -> list[float]:
    return [float(group.get("lr") or 0) for group in optimizer.param_groups]


def _layout(tensor: torch.Tensor) -> str:
    if torch.nn.parameter.is_lazy(tensor):
        return "lazy"
    return f"{tensor.dtype}{list(checksums.local(tensor).shape)}"


def survey() -> Holdings:
    _given_up.clear()
    found = Models()
    parts = {}
    for name, value in (found.named | found.scalers).items():
        if name in found.models or not isinstance(value, torch.nn.Module):
            parts[name] = tuple(map(_unless_given_up, found.pieces(value)))
    marked = frozenset(name for name, each in found.models.items() if torn.is_marked(each.value))
    return Holdings(parts, history.histories_of(found.models, found.named), marked)


def give_up() -> None:
    """On the side thread: end the survey that is under way."""
    _given_up.set()


def _unless_given_up(piece: Piece) -> Part:
    if _given_up.is_set():
        raise ClusterError("It was interrupted.")
    return fingerprint(piece)


def fingerprint(piece: Piece) -> Part:
    found = summary.summarise(piece.tensors.values(), checksum=not piece.is_buffer)
    nans, infinities = sum(each.nans for each in found), sum(each.infinities for each in found)
    part = Part(piece.label, piece.model, *piece.share, piece.layout, None, nans)
    if piece.is_buffer:  # a mask may hold infinities by design
        return part
    checksum = checksums.of_text(repr((piece.settings, [each.checksum for each in found])))
    return part._replace(checksum=checksum, infinities=infinities)


def hold(name: str, labels: Sequence[str]) -> dict[str, str]:
    """The tensors of these parts, for the head to measure. Gives their layouts."""
    found = Models()
    pieces = found.pieces((found.named | found.scalers)[name])
    held = {k: e for piece in pieces if piece.label in labels for k, e in piece.tensors.items()}
    blocks.hold(held)
    return {label: _layout(each) for label, each in held.items()}
