"""Times the link from one rank to another, by the methods of OSU's benchmarks."""

import statistics
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from nbdist.rank.timings import transports
from nbdist.rank.timings.benchmark_group import BenchmarkGroup, repeat, run_step
from nbdist.rank.timings.transports import Direct, Staged
from nbdist.timings.step_spec import StepSpec
from nbdist.timings.sweeps.measurements import latency_fields

Fields = dict[str, Any]  # of a PairRow

_SHARES = {"median_s": 0.6, "gb_per_s": 0.25, "both_ways_gb_per_s": 0.15}  # of a size's time


def measure(
    spec: StepSpec, windows: Mapping[int, int], seconds: float, only: str = ""
) -> list[Fields]:
    """The first member is the source, and its figures count. `windows` is by size."""
    measures = [only] if only else list(_SHARES)

    def sweep(bench: BenchmarkGroup) -> list[Fields]:
        staged = transports.needs_staging(bench)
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
