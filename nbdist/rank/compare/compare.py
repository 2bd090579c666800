"""The function that users call. Naming it imports no torch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from nbdist.rank.compare.report import ModelComparison

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.nn import Module


def compare(
    parallel: Module,
    reference: Module,
    /,
    *inputs: Any,
    rtol: float | None = None,
    atol: float = 0.0,
    backward: bool = True,
    group: ProcessGroup | None = None,
    **keywords: Any,
) -> ModelComparison:
    """Run both models on the inputs, forward and backward, and find where they first part.

    Call it on every rank of `group`, by default all, and each gets the same answer. `reference`
    is a plain copy with the same weights, on any device. Other keywords go to both models.

    Two tensors agree if the root mean square of their difference is at most `atol` plus `rtol`
    times that of the reference's. By default `rtol` follows the coarsest dtype that was used.
    """
    from nbdist.rank.compare import gaps, passes

    tolerance = gaps.Allowance(rtol, atol)
    return passes.compare(parallel, reference, (inputs, keywords), tolerance, backward, group)
