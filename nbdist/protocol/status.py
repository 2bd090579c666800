"""What passes between the kernel and the head."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from nbdist.options.nodes import NodeCount

if TYPE_CHECKING:
    from nbdist.options.cluster import ClusterOptions
    from nbdist.output.transcript import Output
    from nbdist.placement.layout import Observed
    from nbdist.placement.machine import Machine
    from nbdist.placement.plan import Plan, RankPlacement
    from nbdist.protocol.events import Runtime
    from nbdist.protocol.metrics import Chart

WAY_BACK_FILE = "way-back.txt"  # in the head's folder


@dataclass(frozen=True)
class KernelOrigin:
    """What the ranks take over from the kernel when they start."""

    python: str
    folder: str
    environ: Mapping[str, str]


@dataclass(frozen=True)
class Note:
    text: str
    warning: bool = False


@dataclass(frozen=True)
class Progress:
    """An operation as it stands. Only outputs that changed since the last look are in it."""

    operation: int
    version: int
    status: str = ""  # what it is waiting for
    notes: tuple[Note, ...] = ()
    states: Mapping[int, str] = field(default_factory=dict)  # by rank
    outputs: Mapping[int, Output] = field(default_factory=dict)
    earlier: Mapping[int, Output] = field(default_factory=dict)  # said between cells
    done: bool = False
    value: Any = None
    error: BaseException | None = None
    hosts: Mapping[int, str] = field(default_factory=dict)  # by rank
    chart: Chart | None = None  # of the names that it has logged, if that has changed


@dataclass(frozen=True)
class NodeStatus:
    host: str
    machine: Machine
    plan: Plan
    runtime: Runtime
    address: str = "127.0.0.1"  # where other nodes reach it


@dataclass(frozen=True)
class JobStatus:
    id: str
    state: str  # as Slurm names it
    partition: str
    nodes: str
    seconds_left: float | None  # None without a limit, or while it does not run
    ours: bool  # whether it ends with the cluster
    reason: str = ""  # why it waits, or what became of it


@dataclass(frozen=True)
class Listening:
    host: str
    address: str
    port: int
    process: str
    pid: int
    purpose: str
    source: str  # of the address and port: an option with its origin, or "automatic"


@dataclass(frozen=True)
class RankStatus:
    rank: int
    node_rank: int
    host: str
    pid: int
    device: str
    seat: RankPlacement  # the released name of `placement`
    observed: Observed | None  # as it was after the start
    state: str

    @property
    def placement(self) -> RankPlacement:
        """As planned."""
        return self.seat


@dataclass(frozen=True)
class SnapshotStatus:
    age: float  # in seconds
    size: int
    is_lost: bool = False  # with a node


@dataclass(frozen=True)
class SaveStatus:
    folder: str
    saved_at: float  # as time.time() counts
    size: int
    world_size: int
    names: tuple[str, ...]


@dataclass(frozen=True)
class ClusterStatus:
    id: str
    options: ClusterOptions
    backend: str  # as torch was given it, or "none"
    nodes: tuple[NodeStatus, ...]
    ranks: tuple[RankStatus, ...]
    logs: str  # the folder with each rank's whole output
    fault: str  # why it cannot run cells, or empty
    launcher: str = "local"
    jobs: tuple[JobStatus, ...] = ()
    waiting: tuple[str, ...] = ()  # the hosts that a resize would take in
    outage: str = ""  # why the ranks cannot work together for now, though they keep variables
    news: tuple[str, ...] = ()  # what the next cell will be told
    listening: tuple[Listening, ...] = ()  # only in a detailed status
    holds_nodes: bool = False  # whether its launcher has queued for them
    snapshot: SnapshotStatus | None = None
    save: SaveStatus | None = None  # the last that was written, loaded or found
    way_back: str = ""  # the commands that give empty ranks their variables back
    released: str = ""  # while --release-idle has the variables in a save: how things stand
    automatic: tuple[str, ...] = ()  # what --autosave and --release-idle have done, or will

    @property
    def resolved(self) -> dict[str, Any]:
        """What the automatic options came to, in the form in which a user would give them."""
        if not self.ranks:
            return {}
        placements = self.nodes[0].plan.placements
        return {
            "nproc": len(placements),
            "launcher": self.launcher,
            "nnodes": NodeCount(len(self.nodes), len(self.nodes)),
            "backend": self.backend,
            "device": self.ranks[0].device.partition(":")[0],
            "gpus": tuple(dict.fromkeys(placement.gpu for placement in placements)),
            # It only allows: ranks that share no GPU are what one gets with it and without.
            "share_gpus": not self.options.share_gpus
            or any(rank.placement.gpu_ranks > 1 for rank in self.ranks),
        }


@dataclass(frozen=True)
class GpuUsage:
    """Of the whole GPU, whoever uses it."""

    percent: int | None = None
    memory: int | None = None
    capacity: int | None = None


@dataclass(frozen=True)
class Usage:
    pid: int
    clock: float  # the node's, in seconds
    cpu_seconds: float  # since the process began
    memory: int  # resident
    gpu: GpuUsage
