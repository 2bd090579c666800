"""Runs the reference and then the parallel model, and has the ranks agree on what they found."""

from __future__ import annotations

import contextlib
import copy
import hashlib
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.nn import Module

from nbdist.errors import OptionError
from nbdist.rank.c10d import torch_private
from nbdist.rank.compare import findings, gaps, report
from nbdist.rank.compare.checker import Checker
from nbdist.rank.compare.findings import Account, ModuleCall, Role, Spot
from nbdist.rank.compare.gaps import Allowance
from nbdist.rank.compare.parameters import Parameters
from nbdist.rank.compare.untouched import untouched
from nbdist.rank.compare.watch import ModuleWatch, tensors_by_path
from nbdist.rank.image import ambient
from nbdist.rank.recovery import live
from nbdist.rank.summaries.kinds import is_sharded

T = TypeVar("T")
Inputs = tuple[tuple[Any, ...], dict[str, Any]]

_ROOT = ModuleCall("", 0)
_CONVOLUTIONS = (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d, torch.nn.RNNBase)


def compare(
    parallel: Module,
    reference: Module,
    inputs: Inputs,
    tolerance: Allowance,
    backward: bool,
    group: Any,
) -> report.ModelComparison:
    _check_models(parallel, reference, group)
    account = Account(dist.get_rank() if dist.is_initialized() else 0)
    ranks = dist.get_world_size(group) if dist.is_initialized() else 1
    if _uses_tf32(parallel) or _uses_tf32(reference):
        tolerance.meet(torch.float16)  # which has as many significant bits
    with torch.inference_mode(False), torch.set_grad_enabled(backward), _eager():
        whole = _copied(inputs, lambda each: _for_reference(each, parallel, reference))
        account.inputs = tuple(gaps.sketch(each) for _, each in tensors_by_path(whole))
        for calm in (False, True):
            checker = Checker(tolerance, account, ranks)
            with untouched(reference):
                is_random = _run_reference(reference, whole, checker, calm)
                gradients = {id(each): each.grad for each in reference.parameters()}
            is_coupled = any(isinstance(e, torch.nn.SyncBatchNorm) for e in parallel.modules())
            if calm or not any(_gather(is_random or (is_coupled and parallel.training), group)):
                break
            account.note("Both ran in eval mode, since dropout or SyncBatchNorm would part them")
        with untouched(parallel):
            parameters = Parameters(parallel, reference, checker)
            parameters.check_values()
            is_whole = _run_parallel(parallel, inputs, checker, calm)
            if backward and all(_gather(is_whole, group)):
                checker.check_missing_gradients()
                parameters.check_gradients(gradients, group)
            elif backward:
                account.note(
                    "No gradient was compared, since the model's output gives none that can be"
                )
    _sum_up(checker)
    if account.first and parallel.training != reference.training and not calm:
        account.note("One model is in training mode, and the other in eval mode")
    return report.conclude(_gather(account, group))


def _check_models(parallel: Any, reference: Any, group: Any) -> None:
    for name, model in (("parallel", parallel), ("reference", reference)):
        if not isinstance(model, Module):
            raise OptionError(
                f"compare takes two torch.nn.Modules, but the {name} one is of type "
                f"{type(model).__name__}.\nWrite nbdist.compare(parallel, reference, *inputs)."
            )
        if any(e.is_meta or torch.nn.parameter.is_lazy(e) for e in model.parameters()):
            raise OptionError(
                f"The {name} model has parameters with no values yet.\nInitialise or load it first."
            )
    wrappers = live.classes(live.FSDP1, live.FSDP2, torch.nn.parallel.DistributedDataParallel)
    is_wrapped = any(isinstance(each, wrappers) for each in reference.modules())
    if is_wrapped or any(map(is_sharded, reference.parameters())):
        raise OptionError(
            "The reference, which comes second, must be a plain model, but this one is parallel.\n"
            "Make it with copy.deepcopy before you shard or wrap the model."
        )
    if dist.is_initialized() and dist.get_rank(group) < 0:
        raise OptionError("This rank is not in the group.\nCall compare on the group's ranks only.")
    shapes = [(name, tuple(each.shape)) for name, each in reference.named_parameters()]
    layout = shapes, [each.requires_grad for each in reference.parameters()]
    if len(set(_gather(hashlib.sha256(repr(layout).encode()).digest(), group))) > 1:
        raise OptionError(
            "The ranks' references are not the same model, as with the stages of a pipeline.\n"
            "Pass group= with the ranks that share one."
        )


def _gather(value: T, group: Any) -> list[T]:
    values = [value] * (dist.get_world_size(group) if dist.is_initialized() else 1)
    if len(values) > 1:
        dist.all_gather_object(values, value, group)
    return values


def _uses_tf32(model: Module) -> bool:
    convolves = any(isinstance(each, _CONVOLUTIONS) for each in model.modules())
    backends: Any = torch.backends
    used = [backends.cuda.matmul, *[backends.cudnn.conv] * convolves]
    on_gpu = any(each.is_cuda and each.dtype == torch.float32 for each in model.parameters())
    return on_gpu and any(each.fp32_precision == "tf32" for each in used)


def _eager() -> contextlib.AbstractContextManager[Any]:
    """Compiled code would skip the hooks, or be compiled anew for them."""
    may_be_compiled = live.classes(torch_private.COMPILED)  # else the switch would import much
    return torch.compiler.set_stance("force_eager") if may_be_compiled else contextlib.nullcontext()


def _copied(inputs: Inputs, convert: Callable[[Any], torch.Tensor] = torch.clone) -> Inputs:
    """A model may change its inputs, and the backward pass must not reach the user's tensors."""
    copies = {
        id(each): convert(each.detach()).requires_grad_(each.requires_grad)
        for _, each in tensors_by_path(inputs)
    }
    given = (*inputs[0], *inputs[1].values())
    kept = {id(e): e for e in given if isinstance(e, dist.ProcessGroup | dist.DeviceMesh)}
    # A leaf that needs a gradient cannot be changed in place.
    return copy.deepcopy(inputs, kept | {key: each.clone() for key, each in copies.items()})


def _for_reference(tensor: Any, parallel: Module, reference: Module) -> torch.Tensor:
    whole: torch.Tensor = tensor.full_tensor().clone() if is_sharded(tensor) else tensor.clone()
    ours, theirs = (next(each.parameters(), whole) for each in (parallel, reference))
    if whole.dtype == ours.dtype and whole.is_floating_point() and theirs.is_floating_point():
        whole = whole.to(theirs.dtype)
    return whole if ours.device == theirs.device else whole.to(theirs.device)


def _forward(model: Module, inputs: Inputs, watch: ModuleWatch, calm: bool) -> Any:
    for layer in model.modules() if calm else ():
        # cuDNN has no backward pass for an RNN in eval mode.
        layer.training = isinstance(layer, torch.nn.RNNBase) and not layer.dropout
    args, kwargs = _copied(inputs)
    with watch.forward_of(model):
        return model(*args, **kwargs)


def _run_reference(model: Module, inputs: Inputs, checker: Checker, calm: bool) -> bool:
    """Gives whether it drew random numbers."""
    before = ambient.read()
    output = _forward(model, inputs, checker.reference, calm)
    is_random = ambient.read() != before
    _backward((each, _direction(each.shape)) for _, each in tensors_by_path(output))
    return is_random


def _run_parallel(model: Module, inputs: Inputs, checker: Checker, calm: bool) -> bool:
    """Gives whether its backward pass began as the reference's. DDP and FSDP need one anyway."""
    output = _forward(model, inputs, checker.parallel, calm)
    found = {each.place: each for each in checker.findings}
    pairs, is_whole = [], True
    for path, tensor in tensors_by_path(output):
        place = Spot(_ROOT, Role.OUTPUT, path)
        if tensor.requires_grad:
            whole = tensor.full_tensor() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]
            if slices := checker.matched.get(place):
                direction = _direction(found[place].shapes[1])[gaps.box(slices[0][0])]
            else:
                direction = _direction(whole.shape)
                is_whole &= place in found and found[place].shapes[1] == whole.shape
            pairs.append((whole, direction))
    _backward(pairs)
    # An output that has lost its graph departs, unless the whole model is frozen.
    is_due = any(each[:2] == (_ROOT, Role.OUTPUT_GRADIENT) for each in checker.expected)
    return is_whole if pairs else is_due and any(e.requires_grad for e in model.parameters())


def _direction(shape: tuple[int, ...]) -> torch.Tensor:
    """The gradient of an output. That of a sum would vanish behind a softmax or a norm."""
    generator = torch.Generator().manual_seed(0)
    direction = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
    return direction.div(max(direction.numel(), 1) ** 0.25)  # it and its sums must fit float16


def _backward(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
    terms = [(e * direction.to(e.device)).sum().real for e, direction in pairs if e.requires_grad]
    if terms:
        torch.autograd.backward(terms)


def _sum_up(checker: Checker) -> None:
    account = checker.account
    account.first, mended = findings.first_departure(checker.findings, checker.spans)
    agreeing = [each.place for each in checker.findings if each.agrees]
    outputs = {each.call.module for each in agreeing if each.role is Role.OUTPUT}
    gradients = sum(each.role is Role.GRADIENT for each in agreeing)
    root = [e for e in checker.findings if e.place[:2] == (_ROOT, Role.OUTPUT)]
    lacking = [each for each in checker.expected if each[:2] == (_ROOT, Role.OUTPUT)]
    is_known = all(each.agrees for each in root) and "" in outputs and not lacking
    account.compared = len(outputs) * is_known, gradients
    if names := [each.place.call.module for each in mended if each.place.role is Role.OUTPUT]:
        account.note("Passed over, since a module around each agrees, as with partial sums", *names)
    unseen = (each.call for each in checker.expected if each.role is Role.OUTPUT)
    if names := [report.name_of(each) for each in unseen]:
        account.note("Not compared, because only the reference has this output", *names)
