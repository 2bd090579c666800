"""Asking Slurm about partitions and jobs."""

import re
import subprocess
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime

from nbdist.errors import StartError
from nbdist.launch.slurm.commands import Shape

NEEDS_SLURM = "Start the notebook on a login node, with Slurm on PATH, or use --hosts."

_ANSWER_SECONDS = 30
_KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
_DROPPED = ("SLURM_", "SLURMD_", "SRUN_", "SQUEUE_", "SINFO_", "SCANCEL_", "SCONTROL_")
_LOCAL_GPUS = re.compile(r"(CUDA|ROCR|HIP)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK")


class Unanswered(StartError):
    """One of Slurm's commands failed."""


@dataclass(frozen=True)
class JobInfo:
    id: str
    state: str
    reason: str
    expected_start: str  # or empty
    seconds_left: float | None  # when it was asked
    nodes: int
    nodelist: str
    partition: str
    asked_at: float = field(default_factory=time.monotonic)

    @property
    def left(self) -> float | None:
        if self.seconds_left is None or self.state != "RUNNING":
            return None
        return max(0.0, self.seconds_left - (time.monotonic() - self.asked_at))


def clean_environment(environ: Mapping[str, str]) -> dict[str, str]:
    """Without what would bend Slurm's commands, and what is true only of this machine."""
    return {
        name: value
        for name, value in environ.items()
        if name in _KEPT or not (name.startswith(_DROPPED) or _LOCAL_GPUS.fullmatch(name))
    }


class Slurm:
    """Each method blocks until Slurm has answered."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self.environ = clean_environment(environ)

    def run(self, *command: str, **variables: str) -> str:
        try:
            done = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                env=self.environ | variables,
                errors="replace",
                timeout=_ANSWER_SECONDS,
            )
        except OSError as error:
            raise StartError(f"Cannot run {command[0]}: {error.strerror}.\n{NEEDS_SLURM}") from None
        except subprocess.TimeoutExpired:
            raise Unanswered(
                f"Slurm's {command[0]} gave no answer in {_ANSWER_SECONDS} s."
            ) from None
        if done.returncode:
            raise Unanswered(f"Slurm's {command[0]} failed: {done.stderr.strip()}")
        return done.stdout

    def job(self, job: str) -> JobInfo | None:
        """None for a job that Slurm does not know, or has forgotten."""
        layout = "--format=%A|%T|%S|%e|%L|%D|%N|%P|%r"
        try:
            command = ("squeue", "-h", "--all", "--states=all", f"--jobs={job}", layout)
            lines = self.run(*command, SLURM_TIME_FORMAT="%s")
        except Unanswered as error:
            if "Invalid job id" in str(error):
                return None
            raise
        rows = [line.split("|", 8) for line in lines.splitlines()]
        if not rows:
            return None
        # The id of an array also lists its other tasks.
        row = next((row for row in rows if row[0] == job), rows[0])
        number, state, start, end, left, nodes, nodelist, partition, reason = row
        seconds_left = parse_duration(left)
        # A preemption moves only the end, and the time left counts from the limit's whole minutes.
        if state == "RUNNING" and end.isdigit() and seconds_left is not None:
            seconds_left = max(0.0, min(seconds_left, int(end) - time.time()))
        return JobInfo(
            id=number,
            state=state,
            reason="" if reason == "None" else reason,
            expected_start=str(datetime.fromtimestamp(int(start))) if start.isdigit() else "",
            seconds_left=seconds_left,
            nodes=int(re.sub(r"\D.*", "", nodes) or 1),
            nodelist=nodelist,
            partition=partition,
        )

    def hosts(self, nodelist: str) -> list[str]:
        if "[" not in nodelist:
            return list(filter(None, nodelist.split(",")))
        return self.run("scontrol", "show", "hostnames", nodelist).split()

    def partitions(self) -> list[str]:
        return list(dict.fromkeys(self.run("sinfo", "-h", "--all", "--format=%R").split()))

    def time_limit(self, partition: str) -> float | None:
        return parse_duration(self.run("sinfo", "-h", "-p", partition, "--format=%l").strip())

    def shapes(self, partition: str | None) -> list[Shape]:
        """The kinds of node in some partitions, or in the default one."""
        partition = partition or self.environ.get("SALLOC_PARTITION")
        shapes = []
        listed = self.run("sinfo", "-h", "--all", "--exact", "--format=%P|%c|%Z|%B|%G|%N|%f")
        usable: dict[tuple[str, str], int] = {}
        for line in listed.splitlines():
            name, cpus, threads, limit, gres, nodelist, features = line.split("|", 6)
            if not (name.rstrip("*") in partition.split(",") if partition else name.endswith("*")):
                continue
            if (cpus, gres) not in usable:
                usable[cpus, gres] = self._usable_cpus(nodelist) or int(cpus)
            most = min(usable[cpus, gres], int(limit) if limit.isdigit() else int(cpus))
            per_core = int(threads) if threads.isdigit() else 1
            shapes.append(Shape(most, per_core, parse_gpus(gres), frozenset(features.split(","))))
        return shapes

    def _usable_cpus(self, nodelist: str) -> int | None:
        """Some sites keep cores for the system, and sinfo counts those too."""
        first = re.sub(r"\[(\d+)[^]]*\]", r"\1", nodelist).partition(",")[0]
        if not first:
            return None
        found = re.search(r"CPUEfctv=(\d+)", self.run("scontrol", "show", "node", first))
        return int(found[1]) if found else None


def parse_gpus(gres: str) -> dict[str, int]:
    """From `gpu:a100:4(S:0-1),nic:2`."""
    gpus: dict[str, int] = {}
    for entry in re.sub(r"\([^)]*\)", "", gres).split(","):
        if found := re.fullmatch(r"gpu(?::([^:]+))??(?::no_consume)?:(\d+)", entry):
            gpus[found[1] or ""] = gpus.get(found[1] or "", 0) + int(found[2])
    return gpus


def parse_duration(text: str) -> float | None:
    """From squeue's `[D-][H:]M:S`. None for UNLIMITED and the like."""
    found = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", text)
    if not found:
        return 0.0 if text == "INVALID" else None  # squeue's word for overdue
    days, hours, minutes, seconds = (int(each or 0) for each in found.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60.0 + seconds
