"""How Slurm's commands are built: the resources to ask for, then salloc and srun. Pure."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from nbdist.errors import OptionError
from nbdist.launch.agent_command import after_setup
from nbdist.options.cluster import ClusterOptions
from nbdist.options.launching import NEW_JOB_OPTIONS
from nbdist.options.nodes import slurm_flag
from nbdist.placement.plan import RANKS_WITHOUT_GPU, WITH_FEWER_GPUS
from nbdist.protocol.agent_config import STEP_NAME
from nbdist.text.units import count

_CPU_FLAGS = {"--cpus-per-task", "-c", "--cpus-per-gpu"}
_GPU_FLAGS = {"--gpus", "-G", "--gpus-per-node", "--gpus-per-socket"}


@dataclass(frozen=True)
class Shape:
    """One kind of node in a partition."""

    cpus: int  # that jobs can have
    threads_per_core: int = 1
    gpus: Mapping[str, int] = field(default_factory=dict)  # by type, which may be empty
    features: frozenset[str] = frozenset()

    def gpus_of(self, kind: str) -> int:
        return self.gpus.get(kind, 0) if kind else sum(self.gpus.values())


@dataclass(frozen=True)
class Resources:
    """For each node. None leaves it to Slurm and to --slurm-arg."""

    gpus: str | None = None
    cpus: int | None = None


def resources(options: ClusterOptions, shapes: Sequence[Shape]) -> Resources:
    """A GPU for each rank, and those GPUs' share of the node's CPUs."""
    if options.constraint and re.fullmatch(r"[\w.&,-]+", options.constraint):
        wanted = set(re.split("[&,]", options.constraint))
        shapes = [shape for shape in shapes if wanted <= shape.features]
    by_argument = _gpus_by_argument(options)
    kind, _, number = (options.gpus_per_node or by_argument or "").rpartition(":")
    gpus = int(number) if number else _default_gpus(options, shapes)
    _check_ranks_fit(options, gpus)
    on_gpus = gpus and options.device != "cpu"
    ranks = options.nproc or len(options.gpus or ()) or (gpus if on_gpus else RANKS_WITHOUT_GPU)

    cpus = None
    if options.cpus_per_rank:
        cpus = options.cpus_per_rank * ranks
    elif not _CPU_FLAGS.intersection(map(slurm_flag, options.slurm_arg)):
        cpus = _default_cpus(shapes, kind, gpus, ranks, options.threads or 1)
        if "--exclusive" in options.slurm_arg:  # the whole node is paid for
            cpus = max(cpus, min((s.cpus for s in shapes if s.gpus_of(kind) >= gpus), default=0))
    asked = f"{kind}:{gpus}".lstrip(":") if gpus and by_argument is None else None
    return Resources(asked, cpus)


def _gpus_by_argument(options: ClusterOptions) -> str | None:
    """None if --slurm-arg asks for no GPUs, else as much as it tells of each node's."""
    for argument in options.slurm_arg:
        match = re.match(r"--(?:gres=(?:.*,)?gpu:|gpus-per-node=)((?:[^:,]+:)?\d+)(,|$)", argument)
        if match or slurm_flag(argument) in _GPU_FLAGS or re.match("--gres=.*gpu", argument):
            if options.gpus_per_node:
                raise OptionError(
                    f"--gpus-per-node and --slurm-arg={argument} both ask for GPUs.\nKeep one."
                )
            return match[1] if match else ""
    return None


def _default_gpus(options: ClusterOptions, shapes: Sequence[Shape]) -> int:
    sizes = sorted({shape.gpus_of("") for shape in shapes} - {0})
    insists = options.device == "cuda" or options.gpus
    if options.device == "cpu" or (shapes and not sizes and not insists):
        return 0
    wanted = max(options.gpus) + 1 if options.gpus else options.nproc or min(sizes, default=1)
    if options.share_gpus and sizes and not options.gpus:
        wanted = min(wanted, max(sizes))
    if shapes and wanted > max(sizes, default=0):
        most, where = max(sizes, default=0), options.partition or "the default partition"
        fix = "Choose a --partition with GPUs."
        if most:
            nodes = wanted * (options.nnodes.least if options.nnodes else 1) // most
            fix = "--nproc counts ranks per node, one for each GPU. " + (
                f"Use --nproc {most}."
                if wanted % most
                else f"For {nodes * most} ranks in all, use --nnodes {nodes} --nproc {most}."
            )
        other = "With --device cpu, any number of ranks run without GPUs."
        raise OptionError(
            f"Cannot have {count(wanted, 'GPU')} on a node: those of {where} have {most}.\n{fix}\n"
            + (WITH_FEWER_GPUS if most and not options.gpus else other)
        )
    return wanted


def _check_ranks_fit(options: ClusterOptions, gpus: int) -> None:
    if gpus and options.device != "cpu" and (options.nproc or 0) > gpus and not options.share_gpus:
        raise OptionError(
            f"Cannot start {options.nproc} ranks on a node with {count(gpus, 'GPU')}: each needs "
            f"its own.\nUse --nproc {gpus} or --gpus-per-node {options.nproc}, --share-gpus, or "
            "--device cpu."
        )


def _default_cpus(shapes: Sequence[Shape], kind: str, gpus: int, ranks: int, threads: int) -> int:
    # The least of each, so that the request fits every node that could serve it.
    fitting = [shape for shape in shapes if shape.gpus_of(kind) >= gpus]
    if not fitting:
        return ranks * threads
    cores = ranks * threads * min(shape.threads_per_core for shape in fitting)
    shares = [
        shape.cpus * gpus // shape.gpus_of("") // shape.threads_per_core * shape.threads_per_core
        for shape in fitting
        if gpus
    ]
    return min(max(cores, min(shares, default=0)), max(shape.cpus for shape in fitting))


def step_resources(options: ClusterOptions) -> Resources:
    """In a job that is not ours, a step has all of each node's share unless the user says less."""
    gpus = int((options.gpus_per_node or "0").rpartition(":")[2])
    _check_ranks_fit(options, gpus)
    if not options.cpus_per_rank:
        return Resources(options.gpus_per_node)
    if not (ranks := options.nproc or len(options.gpus or ()) or gpus):
        raise OptionError(
            "In a job that already runs, --cpus-per-rank needs to know how many ranks a node has."
            "\nAdd --nproc, or leave it out to use all the CPUs that the job has."
        )
    return Resources(options.gpus_per_node, options.cpus_per_rank * ranks)


def allocation_command(
    options: ClusterOptions, per_node: Resources, name: str, nodes: int, exclude: Sequence[str] = ()
) -> list[str]:
    """salloc, because sbatch waits seconds for the scheduler's next round even on an idle site."""
    arguments = list(options.slurm_arg)
    if exclude:  # the last one counts, so it takes in the user's
        own = [re.sub("^(--exclude=|-x)", "", a) for a in arguments if re.match("--exclude=|-x", a)]
        arguments.append(f"--exclude={','.join([*own, *exclude])}")
    return [
        *("salloc", "--no-shell", f"--job-name={name}"),
        *_layout(options, per_node, nodes),
        *_flags({name: getattr(options, name) for name in NEW_JOB_OPTIONS}),
        *_flags({"mem": options.mem}),
        *arguments,
    ]


def has_step_per_node(options: ClusterOptions, ours: bool) -> bool:
    """A node that reboots aborts its whole step, even under --no-kill. But the user's own
    arguments for srun may choose among the nodes."""
    return ours or options.elastic or not options.slurm_arg


def as_one_step(agent: list[str], place: int, nodes: int) -> list[str]:
    """Give --setup and the ranks the numbers that one step on all the nodes would."""
    values = {"NODEID": place, "PROCID": place, "NNODES": nodes, "NTASKS": nodes, "NPROCS": nodes}
    exported = " ".join(f"SLURM_{name}={value}" for name, value in values.items())
    return after_setup(f"export {exported}", agent)


def step_command(
    options: ClusterOptions,
    per_node: Resources,
    job: str,
    hosts: Sequence[str],
    ours: bool,
    agent: list[str],
) -> list[str]:
    nodes = len(hosts)
    return [
        *("srun", f"--jobid={job}", f"--job-name={STEP_NAME}", f"--ntasks={nodes}"),
        *_layout(options, per_node, nodes),
        *([f"--nodelist={','.join(hosts)}"] if has_step_per_node(options, ours) else []),
        # The notebook may itself be a step of this job, and the agent does the pinning.
        *("--overlap", "--cpu-bind=none", "--distribution=block", "--mpi=none"),
        *("--export=ALL", "--input=all", "--wait=0", "--kill-on-bad-exit=0"),
        *([] if ours else [*_flags({"mem": options.mem}), *options.slurm_arg]),
        "--",
        *agent,
    ]


def _layout(options: ClusterOptions, per_node: Resources, nodes: int) -> list[str]:
    return [
        *("--no-kill", f"--nodes={nodes}", "--ntasks-per-node=1"),
        *_flags({"cpus-per-task": per_node.cpus, "gpus-per-node": per_node.gpus}),
    ]


def _flags(values: Mapping[str, object]) -> list[str]:
    return [f"--{name}={value}" for name, value in values.items() if value is not None]
