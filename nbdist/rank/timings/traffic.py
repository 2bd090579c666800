"""How many bytes a collective is about, and how many of them each peer needs from this rank."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

# For each of torch's c10d operators: its public name, and the argument with this rank's data.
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
}


def bytes_of(tensor: torch.Tensor) -> int:
    if tensor.is_sparse:
        sparse = tensor.detach().coalesce()  # as the backends send it
        return sparse.values().nbytes + sparse.indices().nbytes
    return tensor.numel() * tensor.element_size()


def for_each_member(
    operator: str, arguments: Mapping[str, Any], size: int, me: int, members: int
) -> list[int]:
    """By rank in the group, as if each piece went straight to where it is needed.

    A backend may pass pieces round a ring or a tree. all_reduce counts as a reduce_scatter and an
    all_gather, so a rank's sum is what nccl-tests' busbw assumes.
    """
    op, argument = OPERATORS[operator]
    root = arguments.get("root_rank")
    if op in ("reduce", "gather"):
        return [size * (member == root) for member in range(members)]
    if op in ("broadcast", "scatter"):
        return [size * (me == root)] * members
    if operator == "alltoall_":
        return [bytes_of(tensor) for tensor in arguments[argument]]
    if splits := arguments.get("input_split_sizes"):
        return [size * split // (sum(splits) or 1) for split in splits]
    return [
        {"all_gather": size, "all_reduce": 2 * size // members}.get(op, size // members)
    ] * members
