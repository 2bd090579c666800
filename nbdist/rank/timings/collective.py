"""Times one collective over sizes, on a fresh group, and checks its results."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from nbdist.rank.timings.benchmark_group import BenchmarkGroup, repeat, run_step
from nbdist.text import units
from nbdist.timings.step_spec import StepSpec, WrongData

_LACKING = re.compile(r"not support|unsupported|not implemented|no backend type", re.IGNORECASE)
_PERIOD = 251  # a prime, so that a piece in the wrong place shows; and sums stay exact in float32
_QUEUED_CALLS = 20  # as in nccl-tests, NCCL's calls are queued and the GPU is awaited once
_QUEUED_BYTES = 2**30


@dataclass
class _CheckedCall:
    call: Callable[[], object]
    reset: Callable[[], object]
    is_right: Callable[[], bool]


def measure(
    spec: StepSpec, op: str, sizes: Sequence[int], seconds: float
) -> list[dict[str, Any]] | str:
    """For each size, this rank's first call and its later ones. Or why the backend cannot."""

    def sweep(bench: BenchmarkGroup) -> list[dict[str, Any]] | str:
        bench.connect(bench.device.type)
        rows = []
        for size in sizes:
            try:
                rows.append(_one_size(bench, op, size, seconds / len(sizes)))
            except RuntimeError as error:
                if rows or not (
                    isinstance(error, NotImplementedError) or _LACKING.search(str(error))
                ):
                    raise
                return str(error).partition("\n")[0] or "not implemented"
        return rows

    return run_step(spec, sweep)


def _one_size(bench: BenchmarkGroup, op: str, size: int, seconds: float) -> dict[str, Any]:
    collective = _prepare(bench, op, size // 4)
    queued = max(1, min(_QUEUED_CALLS, _QUEUED_BYTES // size)) if bench.backend == "nccl" else 1

    def run(calls: int) -> None:
        for _ in range(calls):
            collective.call()
        bench.finish_gpu_work()

    def checked_call() -> float:
        collective.reset()
        bench.finish_gpu_work()
        bench.share()
        began = time.perf_counter()
        run(1)
        took = time.perf_counter() - began
        bench.share()  # a rank that checks would take a core from one that is still timed
        if not collective.is_right():
            raise WrongData(f"{op} of {units.size(size)} gave a wrong result")
        return took

    first = checked_call()
    samples = repeat(bench, partial(run, queued), seconds, least=3)
    checked_call()
    return {"first": first, "samples": [sample / queued for sample in samples]}


def _prepare(bench: BenchmarkGroup, op: str, length: int) -> _CheckedCall:
    """Rank r's element i is i % 251 + r. `length` is that of the larger buffer."""
    me, ranks, group = bench.rank, bench.size, bench.group
    period = torch.arange(_PERIOD, dtype=torch.float32, device=bench.device)
    base = period.repeat(length // _PERIOD + 1)[:length]
    each_rank = torch.arange(ranks, dtype=torch.float32, device=bench.device)[:, None]
    rank_sum = ranks * (ranks - 1) // 2

    if op in ("all_reduce", "broadcast"):
        data = torch.empty_like(base)
        if op == "all_reduce":
            call = partial(dist.all_reduce, data, group=group)
        else:
            call = partial(dist.broadcast, data, group=group, group_src=0)
        return _CheckedCall(
            call,
            lambda: torch.add(base, me, out=data),
            lambda: torch.equal(
                data, (base * ranks).add_(rank_sum) if op == "all_reduce" else base
            ),
        )

    pieces = base.view(ranks, -1)
    expected: Callable[[], torch.Tensor]
    if op == "all_gather":
        function = _newest("all_gather_single", "all_gather_into_tensor")
        given, expected = pieces[0] + me, lambda: (pieces[0] + each_rank).flatten()
    elif op == "reduce_scatter":
        function = _newest("reduce_scatter_single", "reduce_scatter_tensor")
        given, expected = base + me, lambda: pieces[me] * ranks + rank_sum
    else:
        function = dist.all_to_all_single
        given, expected = base + me, lambda: (pieces[me] + each_rank).flatten()
    result = torch.empty_like(pieces[0] if op == "reduce_scatter" else base)
    return _CheckedCall(
        partial(function, result, given, group=group),
        lambda: result.fill_(-1),
        lambda: torch.equal(result, expected()),
    )


def _newest(name: str, older_name: str) -> Any:
    return getattr(dist, name, None) or getattr(dist, older_name)
