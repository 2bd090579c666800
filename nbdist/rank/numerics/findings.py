"""Words what --check-nan has found, with the names that the user knows."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from nbdist.rank import sources
from nbdist.rank.c10d import torch_private
from nbdist.rank.hangs import stacks
from nbdist.rank.incompatible import TorchIncompatible
from nbdist.rank.numerics.origins import (
    FROM_PYTHON,
    INF,
    MINUS_INF,
    NAN,
    Cause,
    Kinds,
    Origin,
    Origins,
    arrays,
)
from nbdist.rank.numerics.sites import OperatorSite
from nbdist.rank.shell import interpreter
from nbdist.rank.summaries import entries

_MASKED_ROW = "A row that is masked completely has no softmax."


class NaNOrInfinity(BaseException):
    """Not an Exception: a loop that skips bad batches must not skip this, on one rank only."""


def describe(origin: Origin, origins: Origins, site: OperatorSite) -> str:
    """Where it comes from. `site` is where it was caught."""
    what, is_weight = name_kinds(origin.kinds), _holds(origin, origins)
    models = _models([*origin.site.live_modules(), *site.live_modules()])
    holder = name_tensor(is_weight, models)
    made_in, caught_in = origin.site.live_modules(), site.live_modules()
    by = f"{'as a constant' if origin.operator == FROM_PYTHON else f'by {origin.operator}'}"
    by += _at(origin.site)
    if origin.cause is Cause.UNSET:
        return (
            f"It comes from memory that was allocated {by}{f', for {holder}' * bool(holder)}. "
            "That was left unset, or filled by a collective or a custom kernel."
        )
    if origin.cause is Cause.FOUND:
        how = "was there before this cell, or does not come from one of torch's operators."
    elif origin.cause is Cause.WRITTEN and not (made_in or origin.site.node):
        how = f"was written {by}."
    else:
        text = f"{what} was made {by}{_why(origin, origins, models)}"
        return f"{text} It is now in {holder}." if holder else text
    if holder:
        return f"{what} is in {holder}. It {how}"
    if caught_in:
        return f"{what} came in with the input data of {name_module(caught_in[:1])}. It {how}"
    return f"{what} {how}"


def _why(origin: Origin, origins: Origins, models: Sequence[tuple[str, Module]]) -> str:
    if mask := origin.mask:
        source = f", made{_at(mask.site)}" * (mask.cause is Cause.WRITTEN)
        holder = name_tensor(_holds(mask, origins), models)
        hint = f" {_MASKED_ROW}" * bool(re.search("softmax|attention|transformer", origin.operator))
        return f". Its input already held -inf{f', from {holder}' if holder else source}.{hint}"
    if origin.dtype is torch.float16 and NAN not in origin.kinds:
        return ". The result is float16, which overflows beyond ±65504."
    return "."


def name_kinds(kinds: Kinds) -> str:
    signs = ", ".join(each for each in (INF, MINUS_INF) if each in kinds)
    return " and ".join([NAN] * (NAN in kinds) + [f"infinity ({signs})"] * bool(signs))


def name_lines(site: OperatorSite) -> str:
    return f" ({stacks.place(site.lines)})" if site.lines else ""


def _at(site: OperatorSite) -> str:
    module = name_module(site.live_modules())
    if not site.node:
        inside = f" in the forward pass of {module}" if module else ", outside any module"
        return inside + name_lines(site)
    made = f"from {stacks.place(site.lines)}" if site.lines else "not from this cell's forward pass"
    text = f" in the backward pass{f' of {module}' * bool(module)} ({site.node}, {made})"
    if site.node == "AccumulateGrad":  # which no forward pass makes
        text = " in the backward pass, as a gradient reached its parameter"
    if site.called:
        (code, line), cell = site.called, stacks.running_cell()
        text += f", at {sources.name_line(code.co_filename, line, code.co_name, cell)}"
    return text


def name_module(calls: Sequence[Module]) -> str:
    """The innermost of these nested calls, by its path without wrappers."""
    for name, model in _models(calls) if calls else ():
        for prefix, layer in entries.layers(model):
            if layer is calls[-1]:
                return f"{name}.{prefix}".rstrip(".")
    return ""


def name_tensor(is_wanted: Callable[[Tensor], bool], models: Sequence[tuple[str, Module]]) -> str:
    """The first parameter or buffer with such values."""
    named = (
        (f"{name}.{key}", each)
        for name, model in models
        for key, each in _tensors(model)
        if not torch_private.is_fsdp1_flat(each)
    )
    return next((name for name, each in named if any(map(is_wanted, arrays(each)))), "")


def name_parameter(parameter: Tensor, site: OperatorSite) -> str:
    storages = [each.untyped_storage() for each in arrays(parameter)]
    if torch_private.is_fsdp1_flat(parameter):
        return ""
    return name_tensor(lambda e: e.untyped_storage() in storages, _models(site.live_modules()))


def variables() -> dict[str, Any]:
    shell = interpreter.current()
    named = list(shell.user_ns.items())
    return {name: each for name, each in named if name not in shell.user_ns_hidden}


def _models(calls: Sequence[Module]) -> list[tuple[str, Module]]:
    """The user's variables, the largest first, and then these under the names of their classes."""
    named = [(n, e) for n, e in variables().items() if issubclass(type(e), Module) and n[0] != "_"]
    named.sort(key=lambda each: -sum(1 for _ in each[1].modules()))
    for call in calls:
        *_, inner = (layer for prefix, layer in entries.layers(call) if not prefix)
        named.append((type(inner).__name__.removeprefix("FSDP"), call))
    return named


def _tensors(model: Module) -> Iterator[tuple[str, Any]]:
    """FSDP's shards, and then what each layer computes with."""
    with suppress(entries.TooManyEntries, TorchIncompatible):
        yield from ((e.path[1:], e.value) for e in entries.walk(model, "") if e.role == "parameter")
    for prefix, layer in entries.layers(model):
        own = [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]
        own += [(name, each) for name, each in vars(layer).items() if isinstance(each, Tensor)]
        yield from ((prefix + name, each) for name, each in own)


def _holds(origin: Origin, origins: Origins) -> Callable[[Tensor], bool]:
    return lambda array: origins.noted(array) is origin and bool(origins.taint_of(array))
