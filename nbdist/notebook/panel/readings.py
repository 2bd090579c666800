"""What the panel shows of one cluster. It asks the head and the agents, never a busy rank."""

import base64
import contextlib
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from nbdist.cluster.cluster import Cluster
from nbdist.display.status import describe_backups, headline
from nbdist.display.topology import as_reported
from nbdist.errors import Error, fault_error
from nbdist.head.api import on_head
from nbdist.metrics.table import ChartDisplay
from nbdist.output.events import Text
from nbdist.output.folding import LiveFold
from nbdist.output.transcript import Output, Transcript
from nbdist.protocol.status import ClusterStatus, RankStatus, Usage
from nbdist.text.ranges import format_ranges

_READ_BYTES, _LEAST_BYTES = 512_000, 4000  # at one look over all ranks, and for each
_MOST_LINES = 2000  # over all ranks
_CHART_BYTES_PER_SECOND = 50_000


class Readings:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.timings = ""
        self.forget()

    def forget(self) -> None:
        """Drop what goes stale while nobody looks."""
        self.state: dict[str, Any] = {
            "cluster": {"headline": "", "fault": ""},
            "ranks": [],
            "placements": [],
            "figures": None,
            "topology": None,
            "metrics": "",
        }
        self.logs = LogTails()
        self.stacks: dict[str, str] | None = None
        self._used: dict[int, Usage] = {}
        self._drawn: object = None
        self._charted, self._next_chart = -1, 0.0

    def look(self) -> None:
        try:
            status = self.cluster.status()
        except Error as error:
            about = {**self.state["cluster"], "fault": str(error)}
            ranks = [{**rank, "state": "dead"} for rank in self.state["ranks"]]
            self.state = {**self.state, "cluster": about, "ranks": ranks, "figures": None}
            return
        self.logs.look(status.logs, [rank.rank for rank in status.ranks])
        self.state = {
            **self.state,
            "cluster": _about(status),
            "ranks": [{"rank": r.rank, "host": r.host, "state": r.state} for r in status.ranks],
            "placements": [_placement(rank, status) for rank in status.ranks],
        }
        self._draw_topology(status)
        try:
            self._draw_metrics()
            used = self.cluster.connection.request(on_head.status.usage)
        except Error:
            return
        figures = {rank: _figures(now, self._used.get(rank)) for rank, now in used.items()}
        self._used = used
        self.state = {**self.state, "figures": {"at": time.monotonic(), "ranks": figures}}

    def look_at_stacks(self) -> None:
        try:
            text = self.cluster.stacks()
        except Error as error:
            text = str(error)
        self.stacks = {"text": text, "at": time.strftime("%H:%M:%S")}

    def _draw_metrics(self) -> None:
        if (began := time.monotonic()) < self._next_chart:
            return
        self._charted, chart = self.cluster.connection.request(on_head.metrics.chart, self._charted)
        if chart:
            markup = ChartDisplay(chart).html()
            self.state = {**self.state, "metrics": markup}
            pause = max(10 * (time.monotonic() - began), len(markup) / _CHART_BYTES_PER_SECOND)
            self._next_chart = began + pause

    def _draw_topology(self, status: ClusterStatus) -> None:
        reports = [rank.observed for rank in status.ranks]
        placements = [(r.rank, r.node_rank, r.placement, r.observed) for r in status.ranks]
        if placements == self._drawn or not (reports and all(reports)):
            return
        topology = as_reported(status, reports, "As the ranks reported it when they started.")
        image = base64.b64encode(topology._repr_svg_().encode()).decode()
        self.state = {**self.state, "topology": {"svg": image, "text": repr(topology)}}
        self._drawn = placements


def _about(status: ClusterStatus) -> dict[str, Any]:
    left = [job.seconds_left for job in status.jobs if job.seconds_left is not None]
    backups = [status.released, *describe_backups(status), *status.automatic]
    return {
        "headline": headline(status),
        "fault": status.fault and str(fault_error(status.fault, status.way_back)),
        "backups": "\n".join(filter(None, backups)),
        "outage": status.outage,
        "secondsLeft": int(min(left)) if left else None,
        "waitingNodes": status.waiting,
    }


def _placement(rank: RankStatus, status: ClusterStatus) -> dict[str, Any]:
    name = None
    if rank.placement.gpu is not None and rank.node_rank < len(status.nodes):
        name = status.nodes[rank.node_rank].machine.visible_gpus[rank.placement.gpu].name
    cpus = (rank.observed or rank.placement).cpus
    device = rank.device + rank.placement.sharing
    return {"pid": rank.pid, "device": device, "gpu": name, "cpus": format_ranges(cpus)}


def _figures(now: Usage, before: Usage | None) -> list[int | None]:
    """CPU in percent of one core, memory, GPU use in percent, its memory, and its capacity."""
    cpu = None
    if before and before.pid == now.pid and now.clock > before.clock:
        cpu = round(100 * (now.cpu_seconds - before.cpu_seconds) / (now.clock - before.clock))
    return [cpu, now.memory, now.gpu.percent, now.gpu.memory, now.gpu.capacity]


class _Tail:
    def __init__(self) -> None:
        self.output = Output()
        self._read = 0
        self._transcript = Transcript()

    def look(self, path: str, most_bytes: int, most_lines: int) -> None:
        with contextlib.suppress(OSError), open(path, "rb") as log:
            size = os.fstat(log.fileno()).st_size
            if size == self._read:
                return
            if 0 < size - self._read <= most_bytes:
                log.seek(self._read)
                data = log.read(size - self._read)
            else:  # a flood, or a new file: begin again at a whole line near the end
                start = log.seek(max(0, size - most_bytes))
                data = log.read(size - start)
                data = data[data.find(b"\n", 0, -1) + 1 :] if start else data
                self._transcript = Transcript()
            self._read = size
            self._transcript.add(Text("stdout", data.decode(errors="replace")))
            whole = self._transcript.output()
            lines = whole.tail if whole.left_out else (*whole.head, *whole.tail)
            self.output = replace(whole, head=lines[-most_lines:], left_out=0, tail=())


class LogTails:
    """The end of each rank's log, folded."""

    def __init__(self) -> None:
        self.fold = LiveFold()
        self._tails: dict[int, _Tail] = {}

    def look(self, folder: str, ranks: Sequence[int]) -> None:
        self._tails = {rank: self._tails.get(rank) or _Tail() for rank in ranks}
        for rank, tail in self._tails.items():
            most_bytes = max(_LEAST_BYTES, _READ_BYTES // len(ranks))
            most_lines = min(200, max(10, _MOST_LINES // len(ranks)))
            tail.look(os.path.join(folder, f"rank-{rank}.log"), most_bytes, most_lines)
        outputs = {rank: tail.output for rank, tail in self._tails.items()}
        self.fold.update(outputs, time.monotonic())
