"""c10d's operators, through which every collective passes, from Python or from C++."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch
import torch.distributed as dist

# For each operator: its public name, and the argument with this rank's data.
OPERATORS = {
    "allreduce_": ("all_reduce", "tensors"),
    "allreduce_coalesced_": ("all_reduce", "tensors"),
    "broadcast_": ("broadcast", "tensors"),
    "reduce_": ("reduce", "tensors"),
    "allgather_": ("all_gather", "input_tensors"),
    "_allgather_base_": ("all_gather", "input_tensor"),
    "allgather_coalesced_": ("all_gather", "input_list"),
    "allgather_into_tensor_coalesced_": ("all_gather", "inputs"),
    "reduce_scatter_": ("reduce_scatter", "input_tensors"),
    "_reduce_scatter_base_": ("reduce_scatter", "input_tensor"),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", "inputs"),
    "gather_": ("gather", "input_tensors"),
    "gather_into_tensor_": ("gather", "input_tensor"),
    "scatter_": ("scatter", "output_tensors"),
    "alltoall_base_": ("all_to_all", "input"),
    "alltoall_": ("all_to_all", "input_tensors"),
    "barrier": ("barrier", "tensor"),
    "monitored_barrier_": ("barrier", "tensor"),
    "send": ("send", "tensors"),
    "recv_": ("recv", "tensors"),
}
if not hasattr(torch.ops.c10d, "gather_into_tensor_"):  # new in torch 2.14
    del OPERATORS["gather_into_tensor_"]

PEER_ARGUMENTS = {"send": "dst", "recv_": "src"}
MONITORED_BARRIER = "monitored_barrier_"  # only gloo has it, and makes it of sends and receives
COLLECTIVES = [each for each in OPERATORS if each not in (*PEER_ARGUMENTS, MONITORED_BARRIER)]
_DEEPEST = 8  # of containers, which may hold themselves
_REDUCTIONS = ("SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR", "PREMUL_SUM")


def reduction_of(arguments: Mapping[str, Any]) -> str:
    """Empty if an operator has none, and on torch 2.9, which cannot say which it is."""
    reduce_op: Any = arguments.get("reduce_op")
    return _REDUCTIONS[reduce_op.op()] if hasattr(reduce_op, "op") else ""


def tensors_in(value: Any, depth: int = _DEEPEST) -> Iterator[torch.Tensor]:
    members: Iterable[Any] = ()
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        members = value
    elif isinstance(value, dict):
        members = value.values()
    elif is_dataclass(type(value)):
        members = [getattr(value, each.name, None) for each in fields(value)]
    for each in members if depth else ():
        yield from tensors_in(each, depth - 1)


def work_of(result: Any) -> dist.Work | None:
    """The Work in what an operator has returned."""
    boxed = result[-1] if isinstance(result, tuple) else result
    return None if boxed is None else dist.Work.unbox(boxed)
