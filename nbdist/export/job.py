"""The text of the job script for sbatch: one task on each node, which runs torchrun."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from nbdist.errors import OptionError
from nbdist.launch.slurm import commands
from nbdist.launch.slurm.commands import Shape
from nbdist.options.cluster import ClusterOptions
from nbdist.options.launching import NEW_JOB_OPTIONS, STEP_OPTIONS
from nbdist.placement.plan import RANKS_WITHOUT_GPU
from nbdist.system.nccl_settings import only_interface

CARRIED = (*NEW_JOB_OPTIONS, *STEP_OPTIONS, "launcher", "nnodes", "python", "setup", "master_port")


def job_text(
    options: ClusterOptions, shapes: Sequence[Shape], python: str, script: Path, folder: Path
) -> str:
    """`shapes` are the partition's kinds of node, and `folder` is where the ranks work."""
    each = commands.resources(options, shapes)
    ranks = _ranks_per_node(options, each)
    variables = {"PYTHONUNBUFFERED": "1", **options.env}
    if len(options.interface) == 1:
        variables.setdefault("GLOO_SOCKET_IFNAME", options.interface[0])
        variables.setdefault("NCCL_SOCKET_IFNAME", only_interface(options.interface[0]))
    exports = [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
    if "OMP_NUM_THREADS" not in variables:  # torchrun would make it 1
        per_core = min((shape.threads_per_core for shape in shapes), default=1)
        share = f"SLURM_CPUS_ON_NODE / {ranks}" + (f" / {per_core}" if per_core > 1 else "")
        threads = options.threads or f"$(({share} > 1 ? {share} : 1))"
        exports.append(f"export OMP_NUM_THREADS={threads}")
    port = options.master_port or "$((20000 + SLURM_JOB_ID % 10000))  # a node may run other jobs"
    node = [
        *([f"eval {shlex.quote(options.setup)} || exit"] if options.setup else []),
        *exports,
        f"exec {shlex.quote(options.python or python)} -m torch.distributed.run \\",
        f'    --nnodes="$SLURM_JOB_NUM_NODES" --node-rank="$SLURM_NODEID" '
        f"--nproc-per-node={ranks} \\",
        '    --master-addr="$MASTER_ADDR" --master-port="$MASTER_PORT" \\',
        f"    {shlex.quote(str(script))}",
    ]
    lines = [
        *(f"#SBATCH {_quoted(argument)}" for argument in _arguments(options, each, script.stem)),
        "",
        f"cd {shlex.quote(str(folder))} || exit",
        'MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)',
        f"MASTER_PORT={port}",
        "",
        "run_node() {",
        *(f"    {line}" for line in node),
        "}",
        "export MASTER_ADDR MASTER_PORT",
        "export -f run_node",
        "",
        "# A step does not inherit the job's --cpus-per-task.",
        'srun ${SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"} \\',
        "    --cpu-bind=none --export=ALL --kill-on-bad-exit=1 bash -c run_node",
    ]
    return "\n".join(lines) + "\n"


def _ranks_per_node(options: ClusterOptions, each: commands.Resources) -> str:
    if ranks := options.nproc or len(options.gpus or ()):
        return str(ranks)
    by_argument = any(re.match(r"-G|--gpus|--gres=.*gpu", one) for one in options.slurm_arg)
    if options.device == "cpu" or not (each.gpus or by_argument):
        return str(RANKS_WITHOUT_GPU)
    return each.gpus.rpartition(":")[2] if each.gpus else "$SLURM_GPUS_ON_NODE"


def _arguments(options: ClusterOptions, each: commands.Resources, name: str) -> list[str]:
    least, most = (options.nnodes.least, options.nnodes.most) if options.nnodes else (1, 1)
    nodes = least if options.nnodes else len(options.hosts) or 1
    _, *arguments = commands.allocation_command(options, each, name, nodes)
    if most > least:
        arguments[arguments.index(f"--nodes={least}")] += f"-{most}"
    return [argument for argument in arguments if argument not in ("--no-shell", "--no-kill")]


def _quoted(argument: str) -> str:
    """As sbatch reads its lines, which is not quite as a shell does."""
    if not argument.isprintable():
        raise OptionError(f"A job script cannot hold {argument!r}.\nKeep it to one line of text.")
    if re.fullmatch(r"[\w@%+=:,./-]+", argument):
        return argument
    return '"' + re.sub(r'(["\\])', r"\\\1", argument) + '"'
