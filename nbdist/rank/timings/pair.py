"""Times the link from one rank to another, by the methods of OSU's benchmarks."""

import inspect
import statistics
import time
from collections.abc import Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from nbdist.rank.timings.benchmark_group import BenchmarkGroup, repeat, run_step
from nbdist.text import units
from nbdist.timings.step_spec import StepSpec, WrongData
from nbdist.timings.sweeps.measurements import latency_fields

Fields = dict[str, Any]  # of a PairRow

_SHARES = {"median_s": 0.6, "gb_per_s": 0.25, "both_ways_gb_per_s": 0.15}  # of a size's time
_SCRAMBLE = 0x1E3779B97F4A7C15  # odd, so that no two words of a payload are equal


class Direct:
    """Moves a message by the calls that a user would make. On a GPU, they only queue its work."""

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


def measure(
    spec: StepSpec, windows: Mapping[int, int], seconds: float, only: str = ""
) -> list[Fields]:
    """The first member is the source, and its figures count. `windows` is by size."""
    measures = [only] if only else list(_SHARES)

    def sweep(bench: BenchmarkGroup) -> list[Fields]:
        staged = needs_staging(bench)
        connect_s = bench.connect("cpu" if staged else bench.device.type)
        rows: list[Fields] = []
        for size, window in windows.items():
            transport = (Staged if staged else Direct)(bench, size)
            fields = _one_size(bench, transport, window, seconds / len(windows), measures)
            rows.append({"bytes": size, "fresh": not rows, "connect_s": connect_s, **fields})
            del transport
        return rows

    return run_step(spec, sweep)


def _one_size(
    bench: BenchmarkGroup, transport: Direct, window: int, seconds: float, measures: Sequence[str]
) -> Fields:
    total = sum(_SHARES[name] for name in measures)
    fields: Fields = {}
    for name in measures:
        allowed = seconds * _SHARES[name] / total
        if name == "median_s":
            fields |= _latency(bench, transport, allowed)
        else:
            both = name == "both_ways_gb_per_s"
            rates = _bandwidth(bench, transport, window, both, allowed)
            fields |= {name: statistics.median(rates), "window": window}
            if not both:
                fields["peak_gb_per_s"] = max(rates)
    return fields


def _latency(bench: BenchmarkGroup, transport: Direct, seconds: float) -> Fields:
    """osu_latency: half of a round trip."""
    send, receive, finish = transport.send, transport.receive, transport.finish
    first, second = (send, receive) if bench.rank == 0 else (receive, send)

    def ping_pong() -> None:
        first()
        second()
        finish()

    finish()
    bench.share()
    began = time.perf_counter()
    ping_pong()
    first_trip = time.perf_counter() - began
    transport.check()

    transport.copies.clear()
    trips = repeat(bench, ping_pong, seconds, least=3)
    transport.check()
    fields = latency_fields([trip / 2 for trip in trips])
    # Halving the first trip would hide half of what it costs to connect.
    fields["warmup_s"] = max(first_trip - fields["median_s"], first_trip / 2)
    if copies := transport.copies:
        fields["copy_s"] = statistics.median(copies[::2]) + statistics.median(copies[1::2])
    return fields


def _bandwidth(
    bench: BenchmarkGroup, transport: Direct, window: int, both: bool, seconds: float
) -> list[float]:
    """osu_bw: a window of messages, then one reply. osu_bibw: a window each way at once."""
    sends = window if both or bench.rank == 0 else 0
    receives = window if both or bench.rank == 1 else 0
    acknowledge = partial(transport.acknowledge, sending=bench.rank == 1)

    def one_window() -> None:
        transport.stream(sends, receives)
        acknowledge()
        transport.finish()

    samples = repeat(bench, one_window, seconds, least=1)
    if receives:
        transport.check()
    return [transport.size * window * (1 + both) / sample / 1e9 for sample in samples]
