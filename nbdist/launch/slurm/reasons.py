"""Slurm's reasons, in plain words. Pure."""

import enum
import re
from collections.abc import Sequence

from nbdist.launch.slurm.queries import JobInfo

_WAITS = {
    "Resources": "its nodes are busy",
    "Priority": "other jobs come first",
    "PartitionDown": "its partition is down",
    "PartitionInactive": "its partition is inactive",
    "ReqNodeNotAvail": "nodes are down or reserved, perhaps for maintenance",
    "Reservation": "its reservation has not begun",
    "BeginTime": "its start time has not come",
    "Dependency": "it waits for another job",
    "JobHeld": "it is held",
}

_TOO_BIG = "Ask for less with --nnodes, --gpus-per-node, --cpus-per-rank or --mem."
_NEVER = (
    ("PartitionTimeLimit", "its time is over the partition's limit", "Ask for less with --time."),
    (".*MaxWall.*", "its time is over your QOS's or account's limit", "Ask for less with --time."),
    ("PartitionNodeLimit", "the partition does not allow that many nodes", "Change --nnodes."),
    ("PartitionConfig", "the partition does not have that many nodes, CPUs or GPUs", _TOO_BIG),
    ("MaxMemPerLimit", "its memory is over the partition's limit", "Ask for less with --mem."),
    ("(QOS|Assoc)Max.*Per(Job|Node).*", "it is over your QOS's or account's limit", _TOO_BIG),
    ("QOSMin.*", "it is below the least that its QOS allows", "Choose another --qos or size."),
    ("BadConstraints", "no nodes fit it", "Check --constraint and --slurm-arg."),
    ("InvalidAccount|AccountNotAllowed", "its account cannot be used here", "Check --account."),
    ("InvalidQOS|QOSNotAllowed", "its QOS cannot be used here", "Check --qos."),
    ("DependencyNeverSatisfied", "a job that it depends on has failed", "Check --slurm-arg."),
)

_REJECTIONS = (
    ("invalid partition|No partition specified", "Choose a --partition{partitions}."),
    ("invalid account|account/partition", "Check --account, and that it may use this partition."),
    ("invalid qos", "Check --qos."),
    ("reservation", "Check --reservation against `scontrol show reservation`."),
    ("invalid feature", "Check --constraint against `sinfo -o %f`."),
    ("generic resource|gres", "Check --gpus-per-node against `sinfo -o %G`."),
    ("time limit|--time", "Check --time against `sinfo -o %l`."),
    ("memory", "Check --mem against `sinfo -o %m`."),
    ("node configuration|node count|CPU count|More processors", f"No nodes fit it. {_TOO_BIG}"),
    ("unrecognized option|invalid option|requires an argument", "Check --slurm-arg."),
    ("Unable to contact", "Slurm's controller is down, or cannot be reached from this machine."),
    ("", "Add --dry-run to see the command."),
)


class JobEnd(enum.Enum):
    """What became of a job, by Slurm's names for its states."""

    TIMEOUT = "reached its time limit"
    CANCELLED = "was cancelled"
    PREEMPTED = "was preempted"
    NODE_FAIL = "was ended by a node failure"
    BOOT_FAIL = "was ended because a node failed to boot"
    OUT_OF_MEMORY = "ran out of memory"
    DEADLINE = "reached its deadline"
    REQUEUED = "was requeued"
    COMPLETED = "has ended"
    FAILED = "has failed"


_SIGNS = {
    "DUE TO TIME LIMIT|TimeLimit": JobEnd.TIMEOUT,
    "DUE TO PREEMPTION": JobEnd.PREEMPTED,
    "DUE TO NODE FAILURE|NodeDown": JobEnd.NODE_FAIL,
    "DUE TO JOB REQUEUE": JobEnd.REQUEUED,
}
LIVE = ("RUNNING", "CONFIGURING", "SUSPENDED", "RESIZING", "SIGNALING", "STOPPED")


def waiting(job: JobInfo) -> str:
    plain = next((words for code, words in _WAITS.items() if job.reason.startswith(code)), "")
    why = f": {plain} ({job.reason})" if plain else f" ({job.reason})" if job.reason else ""
    start = job.expected_start or "not known yet"
    return f"Job {job.id} is {job.state} in {job.partition}{why}. Expected start: {start}"


def never_starts(job: JobInfo) -> str:
    """Why a queued job would wait for ever, or nothing."""
    if job.state == "PENDING" and "," not in job.partition:  # or another partition may serve it
        for pattern, cause, fix in _NEVER:
            if re.fullmatch(pattern, job.reason):
                return (
                    f"Job {job.id} can never start in {job.partition}: {cause} ({job.reason}). "
                    f"It has been cancelled.\n{fix}"
                )
    return ""


def rejection(log: str, partitions: Sequence[str]) -> str:
    said = [re.sub(r"^salloc: (error: )?", "", line) for line in log.splitlines()]
    said = [line for line in said if line and not line.startswith('Try "')]
    fix = next(fix for pattern, fix in _REJECTIONS if re.search(pattern, log, re.IGNORECASE))
    among = f" among {', '.join(partitions)}" if partitions else ""
    return f"Slurm rejected the job: {'; '.join(said)}\n{fix.replace('{partitions}', among)}"


def ending(job: JobInfo | None, log: str) -> JobEnd | None:
    """None while it runs, or if unclear."""
    if job and job.state in LIVE:
        return None
    if job and job.state in JobEnd.__members__:
        return JobEnd[job.state]
    evidence = f"{job.reason if job else ''}\n{log}"
    return next((end for sign, end in _SIGNS.items() if re.search(sign, evidence)), None)


def is_node_failure(end: JobEnd | None, log: str) -> bool:
    """salloc and srun may say so before the controller has noticed."""
    return end is JobEnd.NODE_FAIL or "node failure" in log.lower()
