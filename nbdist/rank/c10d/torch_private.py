"""Every private Python name of torch that nbdist uses. `native.symbols` has the C++ ones.

A function here raises TorchIncompatible on a torch that has changed the name, and its caller gives
up that one feature.
"""

from __future__ import annotations

import inspect
import json
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from functools import wraps
from types import CodeType, FunctionType
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup, distributed_c10d

from nbdist.errors import Error
from nbdist.protocol.recovery import GroupPlan
from nbdist.rank.incompatible import TorchIncompatible, adapter
from nbdist.rank.native import memory, symbols

_c10d: Any = distributed_c10d
_dist: Any = dist
_C: Any = torch._C
_BUILTIN_HOOK = "nbdist_builtin_hook"
_TABLES_BY_GROUP = ("pg_map", "pg_names", "pg_group_ranks", "pg_backend_config", "pg_to_tag")
_KEPT_BY_SCHEDULES = (  # by those that run a list of actions, and not by every torch
    *("fwd_recv_ops", "bwd_recv_ops", "unshard_ops", "unsharded_stages", "backward_counter"),
    *("_deferred_stages", "_finalized_stages"),
)
_UNSET = -(2**31)  # NCCL_CONFIG_UNDEF_INT

# Whether a model is in a pass, and what must be equal on all ranks for its next step to match.
StepPhase = tuple[bool, tuple[object, ...]]

COMPILED = "torch._dynamo.OptimizedModule"  # for `live.classes`

# Functions for `hooks.wrap`.
GROUP_MAKER = _c10d, "_new_process_group_helper"  # (size, rank, ranks, backend, store, name, ...)
START_BATCH = ProcessGroup, "_start_coalescing"  # (group, device)
END_BATCH = ProcessGroup, "_end_coalescing"  # likewise. It gives one Work for the whole batch.
SET_STREAM = torch.cuda, "_set_stream_by_id"  # (stream_id, ...)
DDP_SET_UP = torch.nn.parallel.DistributedDataParallel, "_ddp_init_helper"
RUN_BACKWARD = torch.autograd.graph, "_engine_run_backward", torch.autograd  # and its alias
FUTURE_WAIT = _C.Future, "wait"

# While the gate is closed: each healed handle's latest group, and the next free BackendType.
_successors: weakref.WeakKeyDictionary[Any, tuple[Any, int]] = weakref.WeakKeyDictionary()
_FREE_KINDS = range(16, 256)


@contextmanager
def needed_for(feature: str) -> Iterator[None]:
    """Tell the user that this feature is lost, if torch turns out to have changed."""
    try:
        yield
    except TorchIncompatible as error:
        raise Error(f"{feature} cannot work here: {error}.") from None


# Groups and their backends


def groups() -> list[ProcessGroup]:
    """Every finished group that this rank is a member of."""
    return [each for each in list(_c10d._world.pg_group_ranks) if isinstance(each, ProcessGroup)]


def members(group: Any) -> tuple[int, ...]:
    return tuple(_c10d._world.pg_group_ranks[group])


def backends(group: Any) -> dict[str, Any]:
    """By device type. One backend may serve several."""
    return {device.type: group._get_backend(device) for device in group._device_types}


def backend_name(backend: Any) -> str:
    return str(backend._get_backend_name())


def operations_begun(backend: Any) -> int:
    """On gloo: collectives, sends and receives."""
    return int(backend._get_sequence_number_for_group())


def sender_of(work: Any) -> int:
    """Of a finished receive from anyone, in its group. The public way prints a warning."""
    return int(work._source_rank())


def group_count() -> int:
    return int(_c10d._world.group_count)


def set_group_count(count: int) -> None:
    _c10d._world.group_count = count


def group_store(group: Any) -> Any:
    return _c10d._world.pg_map[group][1]


def plan_of(group: Any) -> GroupPlan:
    world = _c10d._world
    options = [getattr(backend, "options", None) for backend in backends(group).values()]
    timeouts = [each._timeout for each in options if each is not None]
    tag = world.pg_to_tag.get(group, "")
    return GroupPlan(
        name=world.pg_names[group],
        members=members(group),
        backend=str(world.pg_map[group][0]),
        description=group.group_desc,
        timeout_s=max(timeouts, default=dist.default_pg_timeout).total_seconds(),
        default=group is world.default_pg,
        bound=group.bound_device_id is not None,
        tag=tag.removeprefix("user:") if tag.startswith("user:") else "",
        high_priority=any(getattr(each, "is_high_priority_stream", False) for each in options),
        nccl_config=tuple(pair for each in options for pair in _nccl_config(each)),
    )


def _nccl_config(options: Any) -> Iterator[tuple[str, int | str]]:
    config = getattr(options, "config", None)
    for name in dir(config) if config else ():
        value = getattr(config, name)
        is_set = type(value) in (int, str) and value != _UNSET and (name, value) != ("blocking", 1)
        if is_set and name[0] != "_" and name != "comm_name":
            yield name, value


def backend_options(plan: GroupPlan) -> Any:
    if not (plan.high_priority or plan.nccl_config):
        return None
    options = _c10d.ProcessGroupNCCL.Options(plan.high_priority)
    options._timeout = timedelta(seconds=plan.timeout_s)
    for name, value in plan.nccl_config:
        setattr(options.config, name, value)
    return options


def is_old_nccl(backend: str) -> bool:
    """Whether a backend's name stands for ProcessGroupNCCL as it was before nccl2."""
    if backend != "nccl":
        return False
    with suppress(AttributeError, TypeError):  # before 2.14 the built-in backends are no plug-ins
        _c10d.Backend._ensure_backend_registered(backend)
        return "nccl2" not in _c10d.Backend._plugins["NCCL"].creator_fn.__name__
    return True


def name_members(group: Any, ranks: tuple[int, ...]) -> None:
    """torch 2.13 splits a group by this list, which it leaves empty for all but the first."""
    for backend in backends(group).values():
        if not backend.options.global_ranks_in_group:
            backend.options.global_ranks_in_group = list(ranks)


def make_subgroup(plan: GroupPlan, store: dist.Store, device: torch.device | None) -> None:
    """`new_group` under a given name. Those who are not members must call it too."""
    rank = dist.get_rank()
    group, _ = _c10d._new_process_group_helper(
        len(plan.members),
        plan.members.index(rank) if rank in plan.members else None,
        list(plan.members),
        dist.Backend(plan.backend),
        store,
        plan.name,
        backend_options=backend_options(plan),
        timeout=timedelta(seconds=plan.timeout_s),
        pg_tag=plan.tag,
        device_id=device,
        group_desc=plan.description,
    )
    if rank in plan.members:
        _c10d._world.pg_group_ranks[group] = {rank: i for i, rank in enumerate(plan.members)}


def loose_nccl(
    store: dist.Store, rank: int, size: int, timeout: timedelta, device: torch.device
) -> Any:
    """An NCCL backend outside torch's tables. nccl2 would guess its device from LOCAL_RANK."""
    kind: Any = dist.ProcessGroupNCCL
    options = kind.Options()
    options._timeout = timeout
    takes_device = kind is getattr(dist, "ProcessGroupNCCL2", None)
    return kind(store, rank, size, options, *[device] * takes_device)


def loose_group(store: dist.Store, backend: Any, device_type: str) -> ProcessGroup:
    """A group around one backend. It is in none of torch's tables, and uses up no name."""
    group: Any = ProcessGroup(store, backend.rank(), backend.size())
    kind = _kind_of(backend)
    group._set_default_backend(kind)
    group._register_backend(torch.device(device_type), kind, backend)
    return group  # type: ignore[no-any-return]


def set_default_group(group: ProcessGroup | None) -> None:
    _c10d._update_default_pg(group)


def forget_groups() -> None:
    """Empty torch's tables without waiting for any peer or abort. The handles stay as they are."""
    for group in groups():
        for backend in backends(group).values():
            if not backend_name(backend).startswith(("gloo", "nccl")):
                backend.abort()
    hooks = getattr(_c10d._world, "pg_flight_recorder_hooks", {})
    while hooks:
        hooks.popitem()[1].remove()
    set_default_group(None)
    for table in (*_TABLES_BY_GROUP, "tags_to_pg", "pg_coalesce_state"):
        getattr(_c10d._world, table).clear()
    _C._distributed_c10d._unregister_all_process_groups()
    set_group_count(0)


def transplant(new: Any, old: Any) -> None:
    """Give the handle `old` the connections of `new`, and its place in torch's tables."""
    if type(old) is not ProcessGroup or type(new) is not ProcessGroup:
        raise TypeError("only torch's own ProcessGroup has backends to exchange")
    # Every name is looked up first: a missing one must leave `new` whole, to be used instead.
    world, registry, make_default = _c10d._world, _C._distributed_c10d, _c10d._update_default_pg
    register, unregister = registry._register_process_group, registry._unregister_process_group
    tables, tags = [getattr(world, name) for name in _TABLES_BY_GROUP], world.tags_to_pg
    is_default = world.default_pg is new
    # Newer torch feeds the flight recorder from a hook on the handle, not from the backend.
    hooks = getattr(world, "pg_flight_recorder_hooks", {})
    attach = _c10d._maybe_attach_flight_recorder if new in hooks else None
    config, ranks = dist.BackendConfig(dist.Backend(world.pg_map[new][0])), list(members(new))

    kinds: Any = ProcessGroup.BackendType
    add_backend = old._register_backend
    moving = [
        (torch.device(device), _kind_of(backend), backend)
        for device, backend in backends(new).items()
    ]
    if memory.closed:
        # The old backends stay, and a kind that is in use cannot be registered again.
        first = _successors.get(old, (None, _FREE_KINDS.start))[1]
        distinct = list(dict.fromkeys(kind for _, kind, _ in moving))
        if first + len(distinct) > _FREE_KINDS.stop:
            raise memory.Closed(f"a group has room for no more backends, as {memory.closed}")
        moving = [(on, kinds(first + distinct.index(kind)), each) for on, kind, each in moving]
        _successors[old] = new, first + len(distinct)
    else:
        symbols.empty_group(old, store_from=new)
    for device, kind, backend in moving:
        add_backend(device, kind, backend)
    if attach:
        hooks.pop(new).remove()
        attach(old, config, ranks)
    for table in tables:
        table[old] = table.pop(new)
    for tagged in tags.values():
        tagged[:] = [old if group is new else group for group in tagged]
    unregister(old.group_name)
    register(old.group_name, old)
    if is_default:
        make_default(old)


def forward_to_successors() -> None:
    """A handle that was not emptied keeps its first store, and has kinds that no split knows."""

    def forwarding(original: Any) -> Any:
        @wraps(original)
        def forward(group: Any, *args: Any, **kwargs: Any) -> Any:
            return original(_successors.get(group, (group,))[0], *args, **kwargs)

        return forward

    for name in ("get_group_store", "split_group"):
        if hasattr(ProcessGroup, name):
            setattr(ProcessGroup, name, forwarding(getattr(ProcessGroup, name)))


def _kind_of(backend: Any) -> Any:
    kinds: Any = ProcessGroup.BackendType
    return getattr(kinds, backend_name(backend).removesuffix("2").upper(), kinds.CUSTOM)


def end_batch(group: Any, device: torch.device) -> None:
    _c10d._world.pg_coalesce_state.pop(group, None)
    group._end_coalescing(device)


# The flight recorder


def recorder_status() -> dict[str, Any]:
    """The last operation enqueued and completed, by the number of each gloo backend ever used."""
    status: dict[str, Any] = _recorder(False).get("pg_status", {})
    return status


def recorder_entries() -> list[dict[str, Any]]:
    entries: list[dict[str, Any]] = _recorder(True).get("entries", [])
    return entries


def _recorder(entries: bool) -> Any:
    return json.loads(_C._distributed_c10d._dump_fr_trace_json(entries, False))


# Hooks


def hide_from_compiler(code: CodeType) -> None:
    """Keep torch.compile from tracing a function of ours that compiled code calls."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function of ours that torch.compile would inline. It imports nothing until called."""
    with suppress(AttributeError, TypeError):
        return cast(Any, torch)._disable_dynamo(function)  # type: ignore[no-any-return]
    return function


def below_backend_select(name: str) -> tuple[list[str], Any, Any]:
    """A c10d operator's parameters, its `redispatch`, and the dispatch keys to go on with."""
    operator = getattr(torch.ops.c10d, name).default
    keys = _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)
    return [argument.name for argument in operator._schema.arguments], operator.redispatch, keys


def destroy_library(library: Any) -> None:
    library._destroy()


# Models


def ddp_progress(model: Any) -> tuple[object, ...]:
    """What must be equal on all ranks for a DDP model's next step to match."""
    return (
        model._has_rebuilt_buckets,
        model.require_forward_param_sync,
        getattr(model, "_static_graph_delay_allreduce_enqueued", None),
    )


def ddp_is_mid_step(model: Any) -> bool:
    try:
        model.reducer._check_reducer_finalized()
    except RuntimeError:
        return True
    return False


def ddp_buckets(model: Any) -> list[list[int]]:
    """Which parameters are reduced together, in order."""
    index = {id(parameter): i for i, parameter in enumerate(model.parameters())}

    class WithoutZeros(cast(Any, torch.utils)._python_dispatch.TorchDispatchMode):  # type: ignore[misc]
        """They would take as much of the GPU as all gradients do."""

        def __torch_dispatch__(self, op: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
            is_zeros = op is torch.ops.aten.zeros_like.default
            return args[0].detach() if is_zeros else op(*args, **(kwargs or {}))

    with WithoutZeros():
        buckets = model.reducer._get_zeros_like_grad_buckets()
    return [[index[id(parameter)] for parameter in bucket.parameters()] for bucket in buckets]


def ddp_may_rebuild(model: Any) -> bool:
    return not model._has_rebuilt_buckets


def ddp_rebuild(model: Any) -> None:
    """Sort the buckets by the first step's order, if there was one, as the next step would.

    That is a collective.
    """
    model._has_rebuilt_buckets |= model.reducer._rebuild_buckets()


def ddp_abandon_step(model: Any) -> None:
    """Keeps the buckets, so that sums are still taken in the same order."""
    model._update_process_group(model.process_group)
    model.require_forward_param_sync = True


def ddp_start_over(model: Any, buckets: Sequence[Sequence[int]] = ()) -> None:
    """Give the model the reducer that a newly built one has, or one with these `ddp_buckets`."""
    builtin_hook = vars(model).pop(_BUILTIN_HOOK, None)
    if builtin_hook is None:
        builtin_hook = _builtin_hook(model)
        model._remove_autograd_hooks()
    parameters, sparse = model._build_params_for_reducer()
    names = model._build_debug_param_to_name_mapping(parameters)
    assign = _dist._compute_bucket_assignment_by_size
    try:
        if buckets:
            index, every = {id(each): i for i, each in enumerate(parameters)}, [*model.parameters()]
            given = [[index[id(every[i])] for i in bucket] for bucket in reversed(buckets)]
            limits = [model.bucket_bytes_cap] * len(given)
            _dist._compute_bucket_assignment_by_size = lambda *_: (given, limits)
        model._ddp_init_helper(parameters, sparse, names, model.static_graph)
    finally:
        _dist._compute_bucket_assignment_by_size = assign
    if model.static_graph:
        model.static_graph = False
        model._set_static_graph()
    model._has_rebuilt_buckets = False
    model.require_forward_param_sync = True
    hooks, model._comm_hooks = model._comm_hooks, []
    for hook, state in hooks:
        model.register_comm_hook(state, hook)
    if builtin_hook in dist.BuiltinCommHookType.__members__:
        model._register_builtin_comm_hook(getattr(dist.BuiltinCommHookType, builtin_hook))


def ddp_state(model: Any) -> dict[str, Any]:
    """The attributes for a copy, which `ddp_start_over` completes. Unlike torch's, any group's."""
    kept = {name: each for name, each in vars(model).items() if name not in ("reducer", "logger")}
    return {**kept, _BUILTIN_HOOK: _builtin_hook(model)}


def _builtin_hook(model: Any) -> str:
    return str(model._get_ddp_logging_data().get("comm_hook", "").rpartition(".")[2])


def fsdp_is_root(module: Any) -> bool:
    """Whether it is the outermost FSDP2 module of a model that has run."""
    return bool(module._get_fsdp_state()._is_root)


def fsdp_shards(module: Any) -> list[torch.Tensor]:
    """Its parameters as an optimizer has them, even while it has gathered them."""
    groups = (e._get_fsdp_state() for e in module.modules() if hasattr(e, "_get_fsdp_state"))
    return [p.sharded_param for e in groups for group in _groups_of(e) for p in group.fsdp_params]


def fsdp_phase(root: Any) -> StepPhase:
    context, groups = root._get_fsdp_state()._state_ctx, _fsdp_groups(root)
    busy = any(each._training_state.name != "IDLE" for each in (*context.all_states, *groups))
    return busy, tuple((each.is_unsharded, each._all_gather_result is None) for each in groups)


def fsdp_holds_back(root: Any) -> bool:
    """Whether it has been set to accumulate."""
    return not root._get_fsdp_state()._state_ctx.is_last_backward or not all(
        each.reduce_grads and each.all_reduce_grads for each in _fsdp_groups(root)
    )


def fsdp_is_accumulating(root: Any) -> bool:
    """Whether it holds gradients that have not been reduced, which `zero_grad` does not reach."""
    return any(
        group._partial_reduce_output is not None
        or getattr(each, "unsharded_accumulated_grad", None) is not None
        or getattr(getattr(each, "_unsharded_param", None), "grad", None) is not None
        for group in _fsdp_groups(root)
        for each in group.fsdp_params
    )


def fsdp_abandon_step(root: Any) -> None:
    """Drops those gradients, which torch leaves before 2.16. Keeps the others, which 2.16 drops."""
    parameters = [each for group in _fsdp_groups(root) for each in group.fsdp_params]
    reduced = [each.sharded_param.grad for each in parameters]
    for group in _fsdp_groups(root):
        # torch would wait for this all-gather, which has failed or never will finish.
        if (result := group._all_gather_result) is not None:
            group._all_gather_result = result._replace(all_gather_work=None)
    getattr(type(root), "reset_iter_state", _reset_older_fsdp)(root)
    for each, gradient in zip(parameters, reduced, strict=True):
        if hasattr(each, "_unsharded_param"):
            each._unsharded_param.grad = None
        if "unsharded_accumulated_grad" in vars(each):  # from 2.16 on, it is that gradient
            each.unsharded_accumulated_grad = None
        each.sharded_param.grad = gradient
        each.to_sharded()  # torch overlooks a group that it had half gathered


def _reset_older_fsdp(root: Any) -> None:
    """As `reset_iter_state`, which torch 2.9 lacks."""
    state = root._get_fsdp_state()
    state._device_handle.synchronize()
    state._comm_ctx.all_gather_state = state._comm_ctx.reduce_scatter_state = None
    state._comm_ctx.post_forward_order.clear()
    state._state_ctx.iter_forward_root = None
    state._state_ctx.post_backward_final_callback_queued = False
    for each in (*state._state_ctx.all_states, *_fsdp_groups(root)):
        each._training_state = type(each._training_state).IDLE
    for each in state._state_ctx.all_states:
        each._modules_to_run_forward.clear()
    for group in _fsdp_groups(root):
        group._all_gather_result = group._partial_reduce_output = group._all_reduce_state = None
        group._post_reduce_event = group._reshard_after_forward_event = None
        group._post_forward_indices.clear()
        group._to_sharded()


def _fsdp_groups(root: Any) -> list[Any]:
    states = root._get_fsdp_state()._state_ctx.all_states
    return [group for state in states for group in _groups_of(state)]


def _groups_of(state: Any) -> list[Any]:
    """Older torch has at most one."""
    if "_fsdp_param_group" in vars(state):
        return list(filter(None, [vars(state)["_fsdp_param_group"]]))
    return list(state._fsdp_param_groups)


def fsdp1_is_root(module: Any) -> bool:
    """Whether it is the outermost of a model that has run."""
    return bool(module._is_root)


def fsdp1_flat_parameters(module: Any) -> list[torch.Tensor]:
    return [module._handle.flat_param] if module._handle else []


def fsdp1_phase(root: Any) -> StepPhase:
    """Whether it is in its first step, where ranks compare their order, and what is under way."""
    states = [each.training_state for each in root._all_fsdp_states]
    states += [each._training_state for each in root._all_handles]
    busy = _fsdp1_in_backward(root) or any(each.name != "IDLE" for each in states)
    flats = [each.flat_param for each in root._all_handles]
    gathered = (each.data_ptr() != each._local_shard.data_ptr() for each in flats)
    return busy, (root._exec_order_data._iter == 0, busy, *gathered)


def _fsdp1_in_backward(root: Any) -> bool:
    return bool(vars(root).get("_post_backward_callback_queued"))  # set by the first forward pass


def fsdp1_start_over(root: Any) -> None:
    """Leaves it as it was before its first step. torch has nothing for this."""
    in_backward = _fsdp1_in_backward(root)
    for state in root._all_fsdp_states:
        state.training_state = type(state.training_state).IDLE
        state._post_backward_callback_queued = False
    for handle in root._all_handles:
        flat = handle.flat_param
        handle._training_state = type(handle._training_state).IDLE
        handle._prefetched = handle._ran_pre_backward_hook = False
        handle._needs_pre_forward_unshard = handle._needs_pre_backward_unshard = False
        handle._pre_forward_order_index = handle._post_forward_index = None
        if hook := vars(flat).pop("_post_backward_hook_state", None):
            hook[-1].remove()
        vars(flat).pop("_saved_grad_shard", None)
        flat._post_backward_called = False
        if in_backward:
            flat.grad = None
        handle.reshard(handle.uses_sharded_strategy)
        if (low_precision := getattr(flat, "_mp_shard", None)) is not None:
            low_precision.untyped_storage().resize_(0)
    order = root._exec_order_data
    order._iter = order.current_order_index = 0
    order.handles_pre_forward_order.clear()
    order.handles_post_forward_order.clear()


def fsdp1_replica_group(module: Any) -> ProcessGroup:
    """Under a hybrid strategy, the ranks that hold the same shard."""
    return module._inter_node_pg  # type: ignore[no-any-return]


def stages_of(schedule: Any) -> list[Any]:
    return [schedule._stage] if hasattr(schedule, "_stage") else list(schedule._stages)


def schedule_phase(schedule: Any) -> StepPhase:
    """Whether its stages have told each other their shapes, as they do in the first step."""
    busy = schedule._internal_losses or getattr(schedule, "fwd_recv_ops", None)
    return bool(busy), tuple(vars(schedule)[name] for name in _initialized(schedule))


def is_switching_mode(schedule: Any) -> bool:
    """Whether it was cut as it learnt its shapes again, between `step` and `eval`."""
    learnt = {name.split("_")[2]: vars(schedule)[name] for name in _initialized(schedule)}
    training = stages_of(schedule)[0].has_backward
    return bool(learnt.get("forward")) and learnt["backward"] != training


def schedule_abandon_step(schedule: Any, start_over: bool) -> None:
    """Forget the microbatches of a step. With `start_over`, the stages' shapes too."""
    schedule._internal_losses.clear()
    for name in _KEPT_BY_SCHEDULES:
        getattr(schedule, name, []).clear()
    for stage in stages_of(schedule):
        if getattr(stage, "_gradient_reduction_handle", None):
            stage._gradient_reduction_handle = None
        stage.clear_runtime_states()
        for kept in (stage.bwd_cache, stage.backward_state, stage.dw_runner):
            kept.clear()
        receives = [*stage.args_recv_info.values(), *stage.grad_recv_info.values()]
        for receive in (each for of_microbatch in receives for each in of_microbatch):
            if hasattr(receive, "take_buffer"):  # from 2.16 on, one that is left over is an error
                receive.buffer = None
        if hasattr(stage.submod, "set_manual_backward_finalization"):
            stage.submod._get_fsdp_state()._state_ctx.manual_backward_finalization = False
    if start_over:
        vars(schedule).update(dict.fromkeys(_initialized(schedule), False))


def _initialized(schedule: Any) -> list[str]:
    if names := sorted(name for name in vars(schedule) if name.endswith("initialized")):
        return names
    raise AttributeError("_stage_initialized")


def zero_steps_together(optimizer: Any) -> bool:
    """Whether its step is a collective that no `Join` stands in for."""
    return not (optimizer._overlap_with_ddp or optimizer._join_config.enable)


def blank_state_maker() -> tuple[Any, str]:
    """For `hooks.wrap`: (optimizer)."""
    from torch.distributed.checkpoint import state_dict

    return state_dict, "_init_optim_state"


def scaler_abandon_step(scaler: Any) -> None:
    """Or the next `unscale_` would be refused as the second of its step."""
    if scaler.is_enabled():
        scaler._per_optimizer_states.clear()


def is_fsdp1s(parameter: torch.Tensor) -> bool:
    return bool(getattr(parameter, "_fsdp_flattened", False))


def is_part_of_a_buffer(tensor: torch.Tensor) -> bool:
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided:
        return False
    is_view = getattr(tensor, "_base", None) is not None
    return is_view or tensor.untyped_storage().nbytes() > tensor.nbytes


def times_written(tensor: torch.Tensor) -> int:
    return tensor._version


def local(tensor: Any) -> torch.Tensor:
    """A DTensor's shard itself, where `to_local` gives a view."""
    return tensor._local_tensor if hasattr(tensor, "to_local") else tensor  # type: ignore[no-any-return]


# Operators and autograd

ITEM = "_local_scalar_dense"  # the operator of `Tensor.item`


def around_operators(
    around: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any],
) -> AbstractContextManager[Any]:
    """For the operators of this thread and its backward passes. A DTensor's run on its shard."""

    class AroundOperators(cast(Any, torch.utils)._python_dispatch.TorchDispatchMode):  # type: ignore[misc]
        supports_higher_order_operators = True

        def __torch_dispatch__(
            self, op: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if any(hasattr(each, "__tensor_flatten__") for each in types):
                return NotImplemented
            return around(op, args, kwargs or {})

    return AroundOperators()


@contextmanager
def unobserved() -> Iterator[None]:
    """No mode sees the operators inside, and autograd makes no node."""
    with _C._DisableTorchDispatch(), _C.DisableTorchFunction(), torch.no_grad():
        yield


@contextmanager
def dispatching_to(mode: Any) -> Iterator[None]:
    """On this thread alone. A TorchDispatchMode also sets flags that torch.compile reads on all."""
    _C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        _C._pop_torch_dispatch_stack(None)


def default_device() -> torch.device | None:
    """What this thread gave `set_default_device`, whatever `with torch.device` has covered it."""
    mode = getattr(getattr(torch, "_GLOBAL_DEVICE_CONTEXT", None), "device_context", None)
    return mode.device if mode else None


def written_arguments(operator: Any) -> dict[str, bool]:
    """An operator's parameters in order, and whether it writes to each."""
    parameters = operator._schema.arguments
    return {each.name: bool(each.alias_info and each.alias_info.is_write) for each in parameters}


def plain_values(tensor: Any) -> torch.Tensor | None:
    """This rank's, if they can be read without waiting for a collective."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        if hasattr(tensor, "trigger_wait"):  # an AsyncCollectiveTensor
            return plain_values(tensor.elem) if tensor.completed else None
        if hasattr(tensor, "to_local"):
            return plain_values(tensor._local_tensor)
        if _C._dispatch_keys(tensor).has(_C.DispatchKey.Python):
            return None
    if tensor.is_sparse:
        return plain_values(tensor._values())
    if not _C._has_storage(tensor) or _C._functorch.is_functorch_wrapped_tensor(tensor):
        return None
    if tensor.is_meta or tensor.is_nested or tensor._is_zerotensor():  # which has no memory
        return None
    return tensor if tensor.untyped_storage().nbytes() else None  # FSDP frees what it has gathered


def has_forward_hooks(module: Any) -> bool:
    return bool(module._forward_hooks)


def newest_node_number() -> int:
    """Of the nodes that autograd has made on this thread."""
    return int(_C._autograd._get_sequence_nr()) - 1


def running_node() -> tuple[str, int] | None:
    """Its name and its number."""
    node = _C._current_autograd_node()
    return None if node is None else (node.name().rpartition("::")[2], node._sequence_nr())


def in_backward_pass() -> bool:
    return bool(_C._current_graph_task_id() != -1)


def is_rehearsal(code: CodeType) -> bool:
    """Whether this function runs a pipeline's stage on made-up values, to learn its shapes."""
    return code.co_name.endswith("_inference") and "/distributed/pipelining/" in code.co_filename


def is_fsdp1_flat(parameter: torch.Tensor) -> bool:
    return bool(getattr(parameter, "_is_flat_param", False))


# Live objects, taken apart and put together


def make_subclass(kind: type, data: torch.Tensor, requires_grad: bool) -> Any:
    return torch.Tensor._make_subclass(cast(Any, kind), data, requires_grad)


def hook_ids() -> int:
    return torch.utils.hooks.RemovableHandle.next_id


def use_hook_ids(count: int) -> None:
    """Or a later hook would take the place of one that came from another process."""
    torch.utils.hooks.RemovableHandle.next_id = max(hook_ids(), count)


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return getattr(tensor, "_base", None)


def steps_in_backward(parameter: torch.Tensor) -> bool:
    """Through hooks on its node in the graph, which no copy would have."""
    return "_in_backward_optimizers" in vars(parameter)


def gradient_hooks(tensor: Any) -> tuple[Any, Any]:
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


def set_gradient_hooks(tensor: Any, hooks: tuple[Any, Any]) -> None:
    """The very tables, which the hooks' handles refer to."""
    before, after = hooks
    if before is not None:
        tensor._backward_hooks = before
    if after is not None:
        tensor._post_accumulate_grad_hooks = after


def dtensor_parts(tensor: Any) -> tuple[Any, Any]:
    return tensor._local_tensor, tensor._spec


def is_dtensor_spec(kind: type) -> bool:
    module = sys.modules.get("torch.distributed.tensor._dtensor_spec")
    return module is not None and issubclass(kind, module.DTensorSpec)


def without_hash(value: Any) -> dict[str, Any]:
    """The attributes of a mesh or a spec. Another process hashes their strings differently."""
    return {**vars(value), "_hash": None}


def mesh_state(mesh: Any) -> tuple[dict[str, Any], list[ProcessGroup]]:
    """Its attributes, and its groups, which may come back under other names."""
    state, by_name = without_hash(mesh), {each.group_name: each for each in groups()}
    state.pop("_pg_registry", None)
    return state, [by_name[name] for name in state.pop("_dim_group_names", ())]


def set_mesh_state(mesh: Any, state: dict[str, Any], its_groups: list[ProcessGroup]) -> None:
    vars(mesh).update(state)
    mesh._dim_group_names = [each.group_name for each in its_groups]
    mesh._pg_registry = {each.group_name: each for each in its_groups}


def composable_keys() -> tuple[str, ...]:
    """Where in a module `fully_shard` and its like keep their state. Each process has its own."""
    contract = sys.modules.get("torch.distributed._composable.contract")
    return (contract.STATE_KEY, contract.REGISTRY_KEY) if contract else ()


def composable_state(module: Any) -> Any:
    known = sys.modules["torch.distributed._composable_state"]._module_state_mapping.get(module)
    return known and known()


def set_composable_state(module: Any, attributes: Sequence[Any], state: Any) -> None:
    __import__("torch.distributed._composable.contract")
    vars(module).update(zip(composable_keys(), attributes, strict=True))
    if state is not None:
        sys.modules["torch.distributed._composable_state"]._insert_module_state(module, state)


def finished_work() -> Any:
    future = torch.futures.Future[None]()
    future.set_result(None)
    return _C._distributed_c10d._create_work_from_future(future)


def without_workers(loader: Any) -> dict[str, Any]:
    """A DataLoader's attributes. Its persistent workers would go on with the old sampler."""
    return {**vars(loader), "_iterator": None}


def compiled_parts(function: Any) -> tuple[Any, Any] | None:
    """If torch.compile or its `disable` has made this function: what did so, and of what."""
    inner = vars(function).get("_torchdynamo_orig_callable")
    if inner is None or not function.__code__.co_filename.endswith("_dynamo/eval_frame.py"):
        return None
    return inspect.getclosurevars(function).nonlocals["self"], inner


def is_compiled(module: Any) -> bool:
    """By `Module.compile`."""
    return vars(module).get("_compiled_call_impl") is not None


# Saves


def checkpoint_place(file: str, offset: int, length: int) -> Any:
    """An entry of `Metadata.storage_data`."""
    from torch.distributed.checkpoint import filesystem

    return filesystem._StorageInfo(file, offset, length)


def own_state(module: Any) -> dict[str, Any]:
    """What `state_dict` has of this very module. No hook runs, and so no collective."""
    state: dict[str, Any] = {}
    module._save_to_state_dict(state, "", True)
    return state


def fsdp_shard_places(module: Any) -> list[tuple[Any, str, torch.Tensor]]:
    """The layer and the name of each shard of one FSDP2 module, even while it has gathered them."""
    found = []
    for each in (p for group in _groups_of(module._get_fsdp_state()) for p in group.fsdp_params):
        info = each._module_info
        shared = zip(info.shared_modules, info.shared_param_names, strict=True)
        found += [(*at, each.sharded_param) for at in ((info.module, info.param_name), *shared)]
    return found


def fsdp1_contents(flat: Any) -> list[tuple[list[tuple[Any, str]], Any, Any, int, int, int]]:
    """For each parameter in a flat one: its layers and names, its shape, what an optimizer has
    under `use_orig_params`, and of this rank's part the start in the shard, the start in the
    parameter and the length."""
    found = []
    for i, (info, part) in enumerate(zip(flat._param_infos, flat._shard_param_infos, strict=True)):
        own = info.module, info.param_name
        tied = (e for e in flat._shared_param_infos if (e.prim_module, e.prim_param_name) == own)
        places = [own, *((each.module, each.param_name) for each in tied)]
        span = part.offset_in_shard, part.intra_param_start_idx, part.numel_in_shard
        start, first, length = span if part.in_shard else (0, 0, 0)
        original = flat._params[i] if flat._params else None
        found.append((places, flat._shapes[i], original, start, first, length))
    return found


def fsdp1_shard(flat: Any) -> torch.Tensor:
    """Even while it is gathered."""
    return getattr(flat, "_local_shard", flat).detach()  # type: ignore[no-any-return]


def fsdp1_reshard(module: Any) -> None:
    """Frees what a forward pass has gathered, which the next one would use again."""
    handle = module._handle
    if handle and handle.flat_param.data_ptr() != fsdp1_shard(handle.flat_param).data_ptr():
        handle.reshard(handle.uses_sharded_strategy)
        handle._prefetched = False


# The profiler

# Functions for `hooks.wrap`, one of which comes first in every start of a profiler.
PROFILER_STARTS = [
    (torch.autograd.profiler, "_prepare_profiler"),
    (torch.autograd.profiler, "_enable_profiler"),
]


def on_all_threads() -> Any:
    """The profiler's `experimental_config`. With it, any thread can pause the profiler."""
    return _C._profiler._ExperimentalConfig(profile_all_threads=True)


def is_profiling() -> bool:
    return bool(torch.autograd.profiler._is_profiler_enabled)


def is_profiler_full() -> bool:
    """Whether its buffers for the GPU have run out. An older torch does not tell."""
    return bool(getattr(_C._autograd, "_is_kineto_stopped", bool)())


def show_to_profiler(shown: bool) -> None:
    """The operators of this thread."""
    _C._autograd._enable_record_function(shown)


# All at once, so that none can be forgotten.
for _name, _each in list(globals().items()):
    if isinstance(_each, FunctionType) and _each.__module__ == __name__ and _name[0] != "_":
        globals()[_name] = adapter(_each)
