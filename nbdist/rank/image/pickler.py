"""Pickles what lives on a rank: models, optimizers, groups, meshes, and the code of cells.

Whatever stands for this rank becomes what stands for the one that reads the pickle.
"""

from __future__ import annotations

import enum
import functools
import sys
import types
from collections import OrderedDict
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import DataLoader, DistributedSampler

from nbdist.identity import context
from nbdist.rank.c10d import counters, torch_private
from nbdist.rank.image import python_objects, revive, transformers_private
from nbdist.rank.image.python_objects import Reduced, Unkeepable, by_attributes, with_state
from nbdist.transfer import storages
from nbdist.transfer.cell_objects import CellPickler, Deferred


class LivePickler(CellPickler):
    """Its methods without an underscore are for subclasses to change."""

    def __init__(self, file: Any, table: storages.StorageTable | None = None) -> None:
        super().__init__(file, protocol=5)
        self.table = table or storages.StorageTable()
        self.spans: list[int] = []  # the table's numbers, by those in the pickle
        self.process_groups: dict[str, dist.ProcessGroup] = {}
        self.is_tied = False
        self.last_calls: list[Deferred] = []  # for when all objects of a value are whole
        self._variables_of = functools.cache(python_objects.module_variables)

    def add(self, value: Any) -> None:
        """Writes the value, then lists of the calls that complete it, and an empty list."""
        self.dump(value)
        self.last_calls += self.calls_after_dump()
        while calls := self.last_calls:
            self.last_calls = []
            self.dump(calls)
        self.dump(())

    def calls_after_dump(self) -> list[Deferred]:
        return []

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Deferred or type(value) is OrderedDict:  # a module has a dozen of these
            return NotImplemented
        try:
            return self.reduce(value)
        except Unkeepable as what:
            return self.reduce_unkeepable(value, str(what))

    def reduce_unkeepable(self, value: Any, what: str) -> Reduced:
        raise Unkeepable(what)

    def gradient_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        return None

    def buckets_of(self, model: DistributedDataParallel) -> list[list[int]]:
        return []

    def reduce(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.FunctionType:
            if parts := torch_private.compiled_parts(value):
                return revive.compiled, parts
            reduced = python_objects.reduce_function(value)
            return super().reducer_override(value) if reduced is None else reduced
        if issubclass(kind, type):
            return python_objects.with_class_names(value, super().reducer_override(value))
        if issubclass(kind, torch.Tensor):
            return self._reduce_tensor(value, kind)
        if reduced := self._reduce_torch(value, kind) or python_objects.reduce_other(value):
            return reduced
        if reducer := self.dispatch_table.get(kind):
            return _refusing(value, reducer, value)
        name = self._variables_of(kind.__module__).get(id(value))
        if name and kind.__module__ != "builtins" and not issubclass(kind, enum.Enum):
            return python_objects.reduce_module_variable(value, name)
        return python_objects.mended(value, _refusing(value, kind.__reduce_ex__, value, 5))

    def _reduce_tensor(self, tensor: Any, kind: Any) -> Any:
        """Its graph stays behind. So it then needs no gradient, and a backward pass raises."""
        is_leaf = _is_leaf(tensor)
        requires_grad = tensor.requires_grad and is_leaf
        dtensors = sys.modules.get("torch.distributed.tensor")
        make: Any
        data: tuple[Any, ...]
        if dtensors and issubclass(kind, dtensors.DTensor):
            make, data = revive.dtensor, torch_private.dtensor_parts(tensor)
        elif hasattr(kind, "trigger_wait"):  # the result of a functional collective
            return revive.tensor, (torch.Tensor, tensor.trigger_wait().detach(), False)
        elif not is_leaf and (base := _parameter_viewed(tensor)) is not None:
            return revive.view, (base, tensor.shape, tensor.stride(), tensor.storage_offset())
        elif _is_plain(tensor, kind):
            self.spans.append(self.table.add(tensor))
            make, data = revive.tensor, (Deferred(storages.tensor_at, len(self.spans) - 1),)
        else:
            return _refusing(tensor, (tensor if is_leaf else tensor.detach()).__reduce_ex__, 5)
        slots: dict[str, Any] = {}
        if requires_grad and getattr(tensor, "grad_dtype", tensor.dtype) != tensor.dtype:
            slots["grad_dtype"] = tensor.grad_dtype
        if is_leaf and (gradient := self.gradient_of(tensor)) is not None:
            slots["grad"] = gradient
        hooks = torch_private.gradient_hooks(tensor) if requires_grad else (None, None)
        if members := counters.replicated.get(tensor):  # its DDP wrapper may be gone
            self.last_calls.append(Deferred(revive.note_replicated, tensor, members))
        has_state = vars(tensor) or slots or hooks != (None, None)
        state = (vars(tensor), slots, hooks) if has_state else None
        return with_state(make, (kind, *data, requires_grad), revive.set_tensor, state)

    def _reduce_torch(self, value: Any, kind: type) -> Reduced | None:
        if issubclass(kind, torch.nn.Module):
            return self._reduce_module(value, kind)
        # torch's way would lose the hooks, a subclass's attributes and a scheduler's wrapper.
        if issubclass(kind, Optimizer) and kind.__getstate__ is Optimizer.__getstate__:
            is_whole = "defaults" in vars(value)
            setter = revive.set_optimizer if is_whole else revive.set_attributes
            return by_attributes(value, vars(value), setter)
        if kind is torch.UntypedStorage:
            return torch.Tensor.untyped_storage, (storages.as_tensor(value),)
        if kind is torch.device and value == context().device:
            return revive.own_device, ()
        if issubclass(kind, torch.Stream):
            is_default = value.stream_id == torch.cuda.default_stream(value.device).stream_id
            return revive.stream, (None if is_default else getattr(value, "priority", 0),)
        if issubclass(kind, torch.Event):
            return revive.event, ()
        if issubclass(kind, dist.Work):
            if not value.is_completed():
                raise Unkeepable("a call that has not finished")
            return revive.finished_work, ()
        if kind.__module__ == type(torch.ops).__module__ and callable(value):
            return revive.named, (f"torch:ops.{value}",)
        if issubclass(kind, DataLoader) and vars(value).get("persistent_workers"):
            return by_attributes(value, torch_private.without_workers(value))
        if kind.__module__.endswith("powerSGD_hook") and hasattr(kind, "__slots__"):
            slots = {name: getattr(value, name) for name in kind.__slots__}
            return by_attributes(value, slots, revive.set_slots)  # torch's way drops its group
        if torch_private.is_dtensor_spec(kind):
            return by_attributes(value, torch_private.without_hash(value))
        if reduced := self._reduce_tied(value, kind):
            self.is_tied = True
        return reduced

    def _reduce_tied(self, value: Any, kind: type) -> Reduced | None:
        if kind is dist.ProcessGroup:
            if value not in torch_private.groups():
                raise Unkeepable("a process group that is no more")
            self.process_groups[value.group_name] = value
            return revive.group, revive.key_of(value)
        if issubclass(kind, DeviceMesh):
            try:
                return by_attributes(value, torch_private.mesh_state(value), revive.set_mesh)
            except KeyError:
                raise Unkeepable("a device mesh whose process groups are no more") from None
        if issubclass(kind, DistributedSampler):
            is_own = value.rank == context().rank
            setter = revive.set_own_sampler if is_own else revive.set_attributes
            return by_attributes(value, vars(value), setter)
        return None

    def _reduce_module(self, module: Any, kind: Any) -> Reduced | None:
        if issubclass(kind, DistributedDataParallel):
            if module.process_group not in torch_private.groups():
                raise Unkeepable("a DDP model whose process group is no more")
            if module.mixed_precision is not None:  # it has hooks on nodes of the graph
                raise Unkeepable("a DDP model with mixed_precision")
            with_gradients = (each for each in module.parameters() if each.grad is not None)
            apart = [each for each in with_gradients if torch_private.base_of(each.grad) is None]
            self.last_calls.append(
                Deferred(revive.start_ddp, module, self.buckets_of(module), apart)
            )
            return by_attributes(module, torch_private.ddp_state(module))
        if issubclass(kind, torch.jit.ScriptModule):
            raise Unkeepable("a TorchScript module")
        if transformers_private.is_model(kind):
            self.last_calls.append(Deferred(revive.register_model, module))
        attributes = dict(vars(module))
        keys = torch_private.composable_keys()
        if keys and keys[0] in attributes:  # and `fully_shard` has changed its class's `__new__`
            composable = [attributes.pop(key, {}) for key in keys]
            state = attributes, composable, torch_private.composable_state(module)
            return by_attributes(module, state, revive.set_composed)
        # torch's way refuses a parametrized module, and forgets that one was compiled.
        if torch.nn.utils.parametrize.is_parametrized(module) or torch_private.is_compiled(module):
            return by_attributes(module, attributes)
        return None


def _is_leaf(tensor: torch.Tensor) -> bool:
    try:
        return tensor.is_leaf
    except RuntimeError:  # a view whose base has been written since, as FSDP1's are
        return False


def _parameter_viewed(tensor: torch.Tensor) -> torch.Tensor | None:
    """A view of a parameter must go on training it. FSDP1 makes its own anew for each pass."""
    base = torch_private.base_of(tensor)
    if type(base) is not torch.nn.Parameter or vars(base) or base.dtype != tensor.dtype:
        return None
    return base if base.untyped_storage() is tensor.untyped_storage() else None


def _is_plain(tensor: Any, kind: Any) -> bool:
    """Whether its data are in a storage of its own."""
    wraps = kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return not (wraps or torch.nn.parameter.is_lazy(tensor)) and storages.is_dense(tensor)


def _refusing(value: Any, reducer: Any, *arguments: Any) -> Any:
    try:
        return reducer(*arguments)
    except MemoryError:
        raise
    except Exception:
        raise Unkeepable(python_objects.describe(value)) from None
