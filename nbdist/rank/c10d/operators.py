"""c10d's collective operators, through which every collective passes, from Python or from C++."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

# For each operator, the argument whose shapes must be the same on every rank.
COMPARED = {
    "allreduce_": "tensors",
    "allreduce_coalesced_": "tensors",
    "broadcast_": "tensors",
    "reduce_": "tensors",
    "allgather_": "output_tensors",
    "_allgather_base_": "input_tensor",
    "allgather_coalesced_": "input_list",
    "allgather_into_tensor_coalesced_": "inputs",
    "reduce_scatter_": "input_tensors",
    "_reduce_scatter_base_": "input_tensor",
    "reduce_scatter_tensor_coalesced_": "inputs",
    "gather_": "input_tensors",
    "gather_into_tensor_": "input_tensor",
    "scatter_": "output_tensors",
    "alltoall_base_": "input",
    "alltoall_": "input_tensors",
    "barrier": "",
}


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    else:
        for each in value or ():
            yield from tensors_in(each)
