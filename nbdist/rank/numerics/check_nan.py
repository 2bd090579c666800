"""--check-nan: fails the cell when a NaN or an infinity gets out of the code that made it.

That is when it passes between modules, or reaches a loss, a gradient, a collective or `item`.
`origins` has seen every operator until then, and knows which one it was.
"""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from nbdist.rank import call_stack
from nbdist.rank.c10d import hooks, torch_private
from nbdist.rank.c10d.hooks import OperatorCall, Proceed
from nbdist.rank.c10d.operators import tensors_in
from nbdist.rank.numerics import collectives, findings
from nbdist.rank.numerics.findings import NaNOrInfinity
from nbdist.rank.numerics.origins import Cause, Origins, Taint, arrays
from nbdist.rank.numerics.sites import Sites
from nbdist.rank.shell import interpreter


@contextmanager
def checking() -> Iterator[None]:
    """The hook for one cell."""
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    events: Any = interpreter.current().events
    with ExitStack() as undo:
        with torch_private.needed_for("--check-nan"):
            check, add = _NanCheck(), undo.enter_context
            undo.callback(check.close)
            add(torch.compiler.set_stance("force_eager"))  # a fused kernel shows no operator
            warnings.filterwarnings(
                "ignore", r"Using `torch.compile\(module\)` when there are glob"
            )
            add(register_module_forward_pre_hook(check.before_module))
            add(register_module_forward_hook(check.after_module, always_call=True))
            add(register_optimizer_step_pre_hook(check.before_step))
            add(hooks.wrap(interpreter.current(), "fingerprint", check.unwatched))
            add(hooks.subscribe(collectives.SENDING, check.around_collective))
            owner, name, alias = torch_private.RUN_BACKWARD
            add(hooks.wrap(owner, name, check.around_backward, alias))
            for scaler in (torch.amp.GradScaler, ShardedGradScaler):
                for name in ("scale", "unscale_", "update"):
                    add(hooks.wrap(scaler, name, partial(check.around_scaler, name)))
            events.register("post_run_cell", check.after_cell)
            undo.callback(events.unregister, "post_run_cell", check.after_cell)
            add(torch_private.around_operators(check.around_operator))
        yield


class _NanCheck:
    def __init__(self) -> None:
        self._sites = Sites()
        self._origins = Origins(self._sites)
        self._finding: NaNOrInfinity | None = None
        self._last_hooks: dict[int, RemovableHandle] = {}  # by module, while it runs
        self._process: int | None = os.getpid()  # a DataLoader's workers inherit the hooks
        self._thread = threading.get_ident()

    def close(self) -> None:
        """A future's callback may keep the hook on operators beyond the cell."""
        self._process = self._finding = None
        for hook in self._last_hooks.values():
            hook.remove()

    def unwatched(self, run: Callable[..., Any], *args: Any) -> Any:
        """Our own sums over a cell's value may overflow."""
        process, self._process = self._process, None
        try:
            return run(*args)
        finally:
            self._process = process

    def around_operator(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._is_watching():
            return operator(*args, **kwargs)
        self._sites.note_operator()
        if "c10d" in operator.namespace:  # its results are not there yet
            return operator(*args, **kwargs)
        if operator.__name__.startswith(torch_private.ITEM):
            self._check_noted(args, "a number that was read")
        return self._origins.run(operator, args, kwargs)

    def before_module(self, module: Module, args: Any) -> None:
        if not self._is_watching():
            return
        self._sites.enter(module)
        self._check_noted(args, "the input of {module}")
        # A module's own hooks run after the global ones, and are a part of it.
        if torch_private.has_forward_hooks(module) and id(module) not in self._last_hooks:
            hook = module.register_forward_hook(self._after_own_hooks, always_call=True)
            self._last_hooks[id(module)] = hook

    def after_module(self, module: Module, _: Any, output: Any) -> None:
        if self._is_watching():
            try:
                self._check(output, "the output of {module}", lambda taint: not taint.is_mask)
            finally:
                if id(module) not in self._last_hooks:
                    self._sites.leave(module)

    def _after_own_hooks(self, module: Module, args: Any, output: Any) -> None:
        if self._is_watching() and (hook := self._last_hooks.pop(id(module), None)):
            hook.remove()
        self.after_module(module, args, output)

    def around_backward(
        self, run: Callable[..., Any], roots: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not self._is_watching():
            return run(roots, *args, **kwargs)
        self._check_loss(roots)
        with self._sites.backward_pass(), ExitStack() as undo:
            if self._origins.is_scaled:
                return run(roots, *args, **kwargs)
            # These run before a gradient is added to its parameter's, and so before DDP sees it.
            for leaf in _leaves(roots):
                hook = partial(self._check, where="a gradient", parameter=leaf.variable)
                undo.enter_context(leaf.register_prehook(hook))
            gradients = run(roots, *args, **kwargs)
        self._check(gradients, "a gradient")
        return gradients

    def before_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        """Clipping by hand may spoil a gradient after the backward pass."""
        if any(map(callable, (*args, *kwargs.values()))):  # a closure, which makes new gradients
            return
        # A scaler gives a fused optimizer its overflow, and `found_inf` to skip it by.
        if self._is_watching() and not (self._origins.is_scaled or hasattr(optimizer, "found_inf")):
            for each in (each for group in optimizer.param_groups for each in group["params"]):
                then = " The optimizer's step was not started."
                self._check(each.grad, "a gradient", lambda e: not e.origin.is_scaled, each, then)

    def around_scaler(
        self, name: str, run: Callable[..., Any], scaler: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not (scaler.is_enabled() and self._is_watching()):
            return run(scaler, *args, **kwargs)
        if name == "scale":
            self._check_loss([args, kwargs])
            if not self._origins.has_scaler:  # later, one with no origin passes for an overflow
                with torch_private.unobserved():
                    for each in arrays(list(tensors_in(findings.variables(), depth=1))):
                        self._origins.taint_of(each)
        self._origins.is_scaled = self._origins.in_scaler = self._origins.has_scaler = True
        try:
            return run(scaler, *args, **kwargs)
        finally:
            self._origins.is_scaled, self._origins.in_scaler = name != "update", False

    def around_collective(self, call: OperatorCall, proceed: Proceed) -> Any:
        if self._is_watching():
            where, is_error = f"the input of {call.name}", partial(collectives.is_error, call)
            self._check(collectives.sent_by(call), where, is_error, then=" That was not started.")
        return proceed()

    def after_cell(self, result: Any) -> None:
        """The cell fails with the finding, even if it has caught it or has raised another error."""
        if result is None or isinstance(result.error_in_exec, KeyboardInterrupt):
            return
        with suppress(NaNOrInfinity):
            if result.success:
                self._check_variables()
        result.error_in_exec = self._finding or result.error_in_exec

    def _check_variables(self) -> None:
        has_computed = self._origins.any_noted(Cause.COMPUTED)
        for name, value in findings.variables().items():
            where = "the cell's value" if name == "_" else f"the variable {name} at the cell's end"
            if issubclass(type(value), Module):
                self._check_noted([*value.parameters()], where, set(Cause) - {Cause.UNSET})
            elif has_computed:
                self._check_noted(value, where)

    def _is_watching(self) -> bool:
        """On the cell's thread, and on those that run its backward passes."""
        is_cells = threading.get_ident() == self._thread
        return (
            (is_cells or (bool(self._sites.passes) and torch_private.in_backward_pass()))
            and os.getpid() == self._process
            and not torch.jit.is_tracing()
            and not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
        )

    def _check_loss(self, value: Any) -> None:
        losses = list(tensors_in(value))
        are_scalars = all(each.numel() == 1 for each in losses)  # a stage may give its mask too

        def is_error(taint: Taint) -> bool:
            origin = taint.origin  # a scaled loss may overflow, and so may a penalty on gradients
            if origin.is_scaled and origin.cause is Cause.COMPUTED and not origin.mask:
                return False
            return are_scalars or not taint.is_mask

        self._check(losses, "the loss", is_error)

    def _check_noted(
        self, value: Any, where: str, causes: Container[Cause] = (Cause.COMPUTED,)
    ) -> None:
        """By default only what this cell has computed: data may mark missing values with NaN."""
        with torch_private.unobserved():
            noted = ((each, self._origins.noted(each)) for each in arrays(value))
            suspects = [each for each, origin in noted if origin and origin.cause in causes]
        self._check(suspects, where, lambda taint: not (taint.origin.is_scaled or taint.is_mask))

    def _check(
        self,
        value: Any,
        where: str,
        is_error: Callable[[Taint], bool] = bool,
        parameter: Tensor | None = None,
        then: str = "",
    ) -> None:
        if self._finding:  # a cell that has caught it must not go on to the next collective
            raise self._finding
        with torch_private.unobserved():
            taints = filter(None, map(self._origins.taint_of, arrays(value)))
            errors = list(filter(is_error, taints))
            if not errors or any(
                torch_private.is_rehearsal(e.f_code) for e in call_stack.positions()
            ):
                return
            kinds, origin = min(errors, key=lambda each: each.origin.number)
            site = self._sites.of_stack()
            where = where.replace("{module}", findings.name_module(site.live_modules()))
            if parameter is not None and (name := findings.name_parameter(parameter, origin.site)):
                where = f"the gradient of {name}"
            self._finding = NaNOrInfinity(
                f"{findings.describe(origin, self._origins, site)}\n--check-nan caught "
                f"{findings.name_kinds(kinds)} in {where}{findings.name_lines(site)}.{then}"
            )
        raise self._finding


def _leaves(roots: Iterable[Any]) -> list[Any]:
    """The nodes of a graph that add to a tensor's gradient."""
    waiting = [each.grad_fn if isinstance(each, Tensor) else each.node for each in roots]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += (each for each, _ in node.next_functions)
    return [each for each in seen if type(each).__name__ == "AccumulateGrad"]
