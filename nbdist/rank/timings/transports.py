"""Moves one message between two ranks, by the calls that a user would make."""

from __future__ import annotations

import inspect
import time
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from nbdist.rank.timings.benchmark_group import BenchmarkGroup
from nbdist.text import units
from nbdist.timings.step_spec import WrongData

_SCRAMBLE = 0x1E3779B97F4A7C15  # odd, so that no two words of a payload are equal


class Direct:
    """For data that the backend takes as it is. On a GPU, a call only queues its work."""

    def __init__(self, bench: BenchmarkGroup, size: int) -> None:
        self.size = size
        self.copies: list[float] = []
        self.finish = bench.finish_gpu_work
        self._bench = bench
        self._peer = 1 - bench.rank
        self._sent = torch.arange(1, size // 8 + 2, device=bench.device).mul_(_SCRAMBLE)
        self._arrived = torch.zeros_like(self._sent)
        self.outbox = self._sent.view(torch.uint8)[:size]
        self.inbox = self._arrived.view(torch.uint8)[:size]
        self._sent.view(torch.uint8)[size:] = 0
        self._wire = "cpu" if bench.backend == "gloo" else bench.device
        self._receipt = torch.zeros(1, dtype=torch.uint8, device=self._wire)

        # Beneath nbdist's own wrappers, which are not part of the link.
        bare = {name: inspect.unwrap(getattr(dist.ProcessGroup, name)) for name in ("send", "recv")}
        group: Any = SimpleNamespace(**{n: partial(f, bench.group) for n, f in bare.items()})
        self._isend = partial(dist.isend, group=group, group_dst=self._peer)
        self._irecv = partial(dist.irecv, group=group, group_src=self._peer)
        self._wait = inspect.unwrap(dist.Work.wait)

    def send(self) -> None:
        self._wait(self._isend(self.outbox))

    def receive(self) -> None:
        self._wait(self._irecv(self.inbox))

    def stream(self, sends: int, receives: int) -> None:
        """A window of messages in flight at once."""
        if sends and receives and self._bench.backend == "nccl":
            # NCCL runs a pair's calls in order, unless a send and a receive are made as one.
            splits = [self.size * (rank == self._peer) for rank in (0, 1)]
            for _ in range(sends):
                dist.all_to_all_single(self.inbox, self.outbox, splits, splits, self._bench.group)
            return
        works = [self._irecv(self.inbox) for _ in range(receives)]
        works += [self._isend(self.outbox) for _ in range(sends)]
        for work in works:
            self._wait(work)

    def acknowledge(self, sending: bool) -> None:
        if self._wire == "cpu":
            self.finish()  # the receipt does not queue behind the GPU's work
        self._wait((self._isend if sending else self._irecv)(self._receipt))

    def check(self) -> None:
        """Compare what has arrived with the payload, and wipe it."""
        if not torch.equal(self._arrived, self._sent):
            raise WrongData(f"a message of {units.size(self.size)} arrived with other bytes in it")
        self._arrived.zero_()
        self.finish()


class Staged(Direct):
    """For GPU data over gloo, which sends only from the CPU's memory."""

    def __init__(self, bench: BenchmarkGroup, size: int) -> None:
        super().__init__(bench, size)
        self._down = torch.zeros(size, dtype=torch.uint8, device="cpu")
        self._up = torch.zeros(size, dtype=torch.uint8, device="cpu")

    def send(self) -> None:
        self._copy(self._down, self.outbox)
        self._wait(self._isend(self._down))

    def receive(self) -> None:
        self._wait(self._irecv(self._up))
        self._copy(self.inbox, self._up)

    def stream(self, sends: int, receives: int) -> None:
        incoming = [self._irecv(self._up) for _ in range(receives)]
        outgoing = []
        for _ in range(sends):
            self._down.copy_(self.outbox)  # the same bytes, so a send under way is not disturbed
            outgoing.append(self._isend(self._down))
        for work in incoming:
            self._wait(work)
            self.inbox.copy_(self._up)
        for work in outgoing:
            self._wait(work)

    def check(self) -> None:
        super().check()
        self._up.zero_()

    def _copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        began = time.perf_counter()
        target.copy_(source)
        self.finish()
        self.copies.append(time.perf_counter() - began)


def needs_staging(bench: BenchmarkGroup) -> bool:
    return bench.backend == "gloo" and bench.device.type != "cpu"
