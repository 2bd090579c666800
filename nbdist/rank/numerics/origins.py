"""Follows each NaN and infinity from the operator that made it, and judges none of them.

Correct code makes them too, and drops them again: `torch.where(x > 0, x.log(), 0)`. So each is only
noted here, by its storage. `check_nan` asks for the origin of one that has got out.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nbdist.rank.c10d import torch_private
from nbdist.rank.c10d.operators import tensors_in
from nbdist.rank.numerics.sites import OperatorSite, Sites
from nbdist.rank.summaries import summary

NAN, INF, MINUS_INF = "NaN", "inf", "-inf"
Kinds = frozenset[str]

_ALLOCATE = {"empty", "empty_like", "empty_strided", "empty_permuted"}
_ALLOCATE |= {"new_empty", "new_empty_strided"}
_WRITE_NOTHING = {"record_stream", "resize_", "resize_as_", "set_"}
_OVERWRITE = {"copy_", "foreach_copy_", "fill_", "zero_", "foreach_zero_", "normal_", "uniform_"}
_ARITHMETIC = {"add", "sub", "mul", "div"}
_QUICK_TO_SUM = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
FROM_PYTHON = "lift_fresh"  # torch.tensor, or a number that is assigned. It counts as a view.


class Cause(Enum):
    COMPUTED = auto()  # of finite numbers, or of a mask
    WRITTEN = auto()  # on purpose, as a mask is
    FOUND = auto()  # by no operator of this cell
    UNSET = auto()  # in memory from torch.empty


@dataclass(frozen=True, eq=False)
class Origin:
    number: int  # in the order of time
    cause: Cause
    kinds: Kinds
    site: OperatorSite
    operator: str = ""
    dtype: torch.dtype | None = None
    is_scaled: bool = False  # a GradScaler's overflow
    mask: Origin | None = None  # the -inf among the operator's inputs


class Taint(NamedTuple):
    """What one tensor holds, and where that comes from."""

    kinds: Kinds
    origin: Origin

    @property
    def is_mask(self) -> bool:
        return self.kinds == {MINUS_INF} and self.origin.cause is not Cause.COMPUTED


class Origins:
    def __init__(self, sites: Sites) -> None:
        self.is_scaled = False  # from a GradScaler's `scale` to its `update`
        self.in_scaler = self.has_scaler = False
        self._sites, self._numbers = sites, itertools.count()
        self._known: weakref.WeakKeyDictionary[Any, Origin] = weakref.WeakKeyDictionary()

    def any_noted(self, cause: Cause) -> bool:
        return any(each.cause is cause for each in list(self._known.values()))

    def noted(self, tensor: Tensor) -> Origin | None:
        """Without a look at the values, which may have changed since."""
        return self._known.get(tensor.untyped_storage())

    def taint_of(self, tensor: Tensor) -> Taint | None:
        if not (kinds := kinds_in(tensor)):
            return None
        origin = self.noted(tensor)
        if not origin or (self.has_scaler and origin.cause is Cause.UNSET):
            origin = self._known[tensor.untyped_storage()] = self._new(Cause.FOUND, kinds)
        return Taint(kinds, origin)

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, is_view, written = _traits(operator)
        if name in _WRITE_NOTHING:
            return operator(*args, **kwargs)
        given: dict[int | str, Any] = dict([*enumerate(args), *kwargs.items()])
        targets = {key: given.pop(key) for key in written if key in given}
        taints = []
        if targets and name not in _OVERWRITE:
            with torch_private.unobserved():  # afterwards nothing tells what these held
                read = [each for key, each in targets.items() if key not in kwargs]  # not `out=`
                taints = [self.taint_of(each) for each in arrays(read)]
        result = operator(*args, **kwargs)
        if is_view and not torch.is_inference_mode_enabled():  # there, `to` counts as one
            return result
        with torch_private.unobserved():
            if name == FROM_PYTHON:
                given.clear()
            outputs = list(
                {id(each): each for each in arrays([result, *targets.values()])}.values()
            )
            if name in _ALLOCATE:
                for each in outputs:
                    self._known[each.untyped_storage()] = self._new(Cause.UNSET, frozenset(), name)
            else:
                self._note(name, list(given.values()), taints, outputs)
        return result

    def _note(
        self, name: str, given: list[Any], taints: list[Taint | None], outputs: list[Tensor]
    ) -> None:
        inputs: list[Taint] | None = None
        for output in outputs:
            storage = output.untyped_storage()
            is_whole = output.nbytes == storage.nbytes()
            if kinds := kinds_in(output):
                if inputs is None:
                    inputs = list(filter(None, [*taints, *map(self.taint_of, arrays(given))]))
                origin = self._origin(name, given, inputs, output, kinds)
                if is_whole or storage not in self._known or not Taint(kinds, origin).is_mask:
                    self._known[storage] = origin
            elif is_whole:
                self._known.pop(storage, None)

    def _origin(
        self, name: str, given: list[Any], inputs: list[Taint], output: Tensor, kinds: Kinds
    ) -> Origin:
        if earlier := [each.origin for each in inputs if not each.is_mask]:
            return min(earlier, key=lambda e: (e.cause is Cause.UNSET, e.is_scaled, e.number))
        mask = inputs[0].origin if inputs else None
        if mask and kinds == {MINUS_INF}:
            return mask
        numbers = [each for each in given if isinstance(each, float)]
        is_written = (
            name == FROM_PYTHON
            or (any(map(math.isinf, numbers)) and NAN not in kinds)
            or (any(map(math.isnan, numbers)) and name.rstrip("_") not in _ARITHMETIC)
            or (kinds == {MINUS_INF} and _is_made_as_mask(output, given))
        )
        cause = Cause.WRITTEN if is_written else Cause.COMPUTED
        return self._new(cause, kinds, name, output.dtype, mask)

    def _new(
        self,
        cause: Cause,
        kinds: Kinds,
        operator: str = "",
        dtype: torch.dtype | None = None,
        mask: Origin | None = None,
    ) -> Origin:
        site = self._sites.of_operator()
        is_scaled = (
            (self.is_scaled and (bool(self._sites.passes) or self.in_scaler))
            # A collective may have brought another rank's overflow, even as -inf, which is no mask.
            or (self.has_scaler and cause is Cause.FOUND)
            or bool(mask and mask.is_scaled and not site.modules)
        )
        return Origin(next(self._numbers), cause, kinds, site, operator, dtype, is_scaled, mask)


def arrays(value: Any) -> Iterator[Tensor]:
    """This rank's floating-point numbers in the tensors of a value."""
    for array in map(torch_private.plain_values, tensors_in(value)):
        if array is not None and (array.is_floating_point() or array.is_complex()):
            yield array


def kinds_in(array: Tensor) -> Kinds:
    # Every operator pays for this. A sum in its own dtype is the quickest proof that all is well.
    if array.dtype in _QUICK_TO_SUM and math.isfinite(array.sum().item()):
        return frozenset()
    nans, infinities = summary.count_nonfinite([array])
    negative = 0
    if infinities and not array.is_complex():
        negative = int((array == -math.inf).sum())
    counts = {NAN: nans, INF: infinities - negative, MINUS_INF: negative}
    return frozenset(kind for kind, count in counts.items() if count)


def _is_made_as_mask(output: Tensor, given: list[Any]) -> bool:
    """As by the log of zeros and ones, or by adding to a mask of the lowest finite number."""
    is_zero = output == 0
    if output.dim() > 1 and is_zero.any() and (is_zero | output.isinf()).all():
        return True
    real = (each for each in arrays(given) if not each.is_complex())
    return any((each == torch.finfo(each.dtype).min).any() for each in real)


class _Traits(NamedTuple):
    name: str
    is_view: bool
    written: tuple[int | str, ...]  # each such parameter by its position, and by its name


@cache
def _traits(operator: Any) -> _Traits:
    name = operator.__name__.partition(".")[0].lstrip("_")
    if operator.namespace == "higher_order":  # as flex_attention
        return _Traits(name, False, ())
    writes = enumerate(torch_private.written_arguments(operator).items())
    written = tuple(key for i, (called, is_written) in writes if is_written for key in (i, called))
    is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
    return _Traits(name, is_view and name != FROM_PYTHON, written)
