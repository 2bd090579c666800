"""A cluster's status as text."""

import time
from datetime import timedelta

from nbdist.errors import fault_error
from nbdist.options.cluster import spell_options
from nbdist.protocol.status import ClusterStatus, JobStatus
from nbdist.system.network import spell
from nbdist.text.ranges import format_ranges
from nbdist.text.table import table
from nbdist.text.units import age, count, size


def headline(status: ClusterStatus) -> str:
    ranks, nodes = len(status.ranks), len(status.nodes)
    group = "no process group" if status.backend == "none" else f"backend {status.backend}"
    where = f" on {nodes} nodes" if nodes > 1 else ""
    placements = [rank.placement for rank in status.ranks]
    if any(each.gpu_ranks > 1 for each in placements):
        gpus = sum(1 / each.gpu_ranks for each in placements if each.gpu is not None)
        where = f" sharing {count(round(gpus), 'GPU')}{where}"
    group += ", released" * bool(status.released)
    return f"{ranks} rank{'s' * (ranks != 1)}{where}, {group}"


def describe(status: ClusterStatus) -> str:
    lines = [f"Cluster {status.id}: {headline(status)}."]
    if status.fault:
        lines.append(str(fault_error(status.fault, status.way_back)))
    news = dict.fromkeys([status.released, status.outage, *status.news, *status.automatic])
    lines += filter(None, [*news, *map(describe_job, status.jobs), *describe_backups(status)])
    if status.waiting:
        lines.append(f"Waiting to join: {', '.join(status.waiting)}. Run %nbdist resize.")
    rows = [
        [
            rank.rank,
            rank.host,
            rank.pid or "-",
            rank.device + rank.placement.sharing,
            format_ranges((rank.observed or rank.placement).cpus),
            (rank.observed or rank.placement).threads,
            rank.state,
        ]
        for rank in status.ranks
    ]
    lines += ["", *table(["rank", "host", "pid", "device", "cpus", "threads", "state"], *rows), ""]
    if status.listening:
        ports = [
            [at.host, spell(at.address, at.port), at.process, at.pid, at.purpose, at.source]
            for at in status.listening
        ]
        lines += [*table(["host", "listens on", "process", "pid", "for", "set by"], *ports), ""]
    for name, value in status.options.given().items():
        lines.append(f"{spell_options({name: value})}  ({status.options.sources[name]})")
    return "\n".join([*lines, f"Logs: {status.logs}"])


def describe_backups(status: ClusterStatus) -> list[str]:
    lines = []
    if snapshot := status.snapshot:
        lost = " It was lost with a node." * snapshot.is_lost
        lines.append(f"Snapshot: {size(snapshot.size)}, taken {age(snapshot.age)} ago.{lost}")
    if save := status.save:
        ago = age(max(0.0, time.time() - save.saved_at))
        lines.append(f"Last save: {save.folder}, {size(save.size)}, written {ago} ago.")
    return lines


def describe_restart(status: ClusterStatus) -> str:
    """With --autosave, the start has said what there is to load."""
    has_save = status.save and status.save.folder != status.options.autosave
    has_backup = has_save or (status.snapshot and not status.snapshot.is_lost)
    return f"Restarted {headline(status)}." + f"\n{status.way_back}" * bool(has_backup)


def describe_job(job: JobStatus) -> str:
    text = f"Slurm job {job.id}: {job.state}"
    text += f" in {job.partition}" if job.partition else ""
    text += f" on {job.nodes}" if job.nodes else ""
    if job.seconds_left is not None:
        text += f", {timedelta(seconds=round(job.seconds_left))} left"
    text += f" ({job.reason})" if job.reason else ""
    return f"{text}." if job.ours else f"{text}. It stays when the cluster stops."
