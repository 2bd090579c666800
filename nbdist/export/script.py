"""The text of the script for torchrun."""

from __future__ import annotations

import ast
import re
import shlex
import sys
import textwrap
from collections.abc import Sequence

from nbdist.export import plain
from nbdist.export.program import Step
from nbdist.options.cluster import ClusterOptions
from nbdist.system.nccl_settings import HOST_ID, POSING, SOCKETS_ONLY

CARRIED = (
    "nproc",
    "backend",
    "device",
    "gpus",
    "share_gpus",
    "threads",
    "env",
    "preload",
    "preset",
)

_FUTURE = re.compile(r"\A(from __future__ import .*\n*)+")
# From Python 3.14 on, workers are started by forkserver unless the code says otherwise.
_SPAWNS = r"\b(spawn|forkserver)\b" + ("|num_workers" if sys.version_info >= (3, 14) else "")


def script_text(
    steps: Sequence[Step], options: ClusterOptions, name: str, imports_from_folder: bool
) -> str:
    """Adds to the steps' notes what their code loses."""
    has_group = options.backend != "none"
    codes = [_plain_code(step, has_group) for step in steps]
    everything = "\n".join(codes)
    body = _body(steps, [_FUTURE.sub("", code) for code in codes], has_group)
    futures = (line for code in codes for m in _FUTURE.finditer(code) for line in m[0].split("\n"))
    ranks = options.nproc or len(options.gpus or ()) or (2 if options.device == "cpu" else "auto")
    sections = [
        plain.commented(f"torchrun --standalone --nproc-per-node {ranks} {shlex.quote(name)}"),
        "\n".join(dict.fromkeys(filter(None, futures))),
        *_imports(options, everything, imports_from_folder),
        _identity(options),
        _group(options),
        *_stand_ins(everything),
        *body,
        # Not `dist`, which a cell may have taken for a distance.
        "\nif torch.distributed.is_initialized():\n    torch.distributed.destroy_process_group()",
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def _plain_code(step: Step, has_group: bool) -> str:
    try:
        code = plain.translate(step.code, has_group, step.notes.append)
        if step.ranks and ast.parse(bare := _FUTURE.sub("", code)).body:
            plain.check(f"if rank:\n{plain.indented(bare)}")  # not all code can move into a block
    except (SyntaxError, RecursionError, MemoryError, ValueError) as error:
        cause = error.msg if isinstance(error, SyntaxError) else "too large or too deeply nested"
        step.notes.append(f"The cell is not valid in a script ({cause}), and is left out.")
        return plain.commented(step.code)
    if re.search(r"\.end_training\(", code) and has_group:
        step.notes.append("In a script, end_training() ends the process group for good.")
    if re.search(r"(?<![\w.])(sys\.)?exit\(", code):
        step.notes.append("On the ranks exit() ends only the cell, and here it ends the script.")
    return code


def _body(steps: Sequence[Step], codes: Sequence[str], has_group: bool) -> list[str]:
    trees = [ast.parse(code) for code in codes]
    rebinds_rank = any("rank" in step.pushed for step in steps) or any(
        isinstance(node, ast.Name) and node.id == "rank" and not isinstance(node.ctx, ast.Load)
        for tree in trees
        for node in ast.walk(tree)
    )
    rank = 'int(os.environ["RANK"])' if rebinds_rank else "rank"
    barrier = "torch.distributed.barrier()"
    if not has_group or any(".end_training(" in code for code in codes):
        barrier = f"if torch.distributed.is_initialized():\n    {barrier}"
    sections, heading, follows_code = [], "", False
    for step, code, tree in zip(steps, codes, trees, strict=True):
        heading = step.heading or heading
        if not (code or step.pushed or step.notes):
            continue
        lines = [plain.commented(f"%% Cell {step.cell}{f': {heading}' if heading else ''}")]
        for note in step.notes:
            lines.append(plain.commented(textwrap.fill(f"Not carried over: {note}", 96)))
        lines += [f"{name} = {value}" for name, value in step.pushed.items()]
        if tree.body and follows_code:  # no rank begins a cell before all have ended the last
            lines.append(barrier)
        if tree.body and step.ranks:
            chosen = f"== {step.ranks[0]}" if len(step.ranks) == 1 else f"in {step.ranks}"
            code = f"if {rank} {chosen}:\n{plain.indented(code)}"
        sections.append("\n" + "\n".join(filter(None, [*lines, code])))
        heading, follows_code = "", follows_code or bool(tree.body)
    return sections


def _imports(options: ClusterOptions, code: str, from_folder: bool) -> list[str]:
    needs_sys = from_folder or "sys.displayhook(" in code
    standard = ["os", *["subprocess"] * ("subprocess.run(" in code), *["sys"] * needs_sys]
    early = [f"os.environ[{name!r}] = {value!r}" for name, value in options.env.items()]
    if from_folder:
        early.append("sys.path.insert(0, os.getcwd())  # as in the notebook")
    modules = ["torch", "torch.distributed as dist", *options.preload]
    return [
        "\n".join(f"import {name}" for name in standard),
        "\n".join(early),
        "\n".join(f"import {name}" for name in modules),
    ]


def _identity(options: ClusterOptions) -> str:
    lines = [f'{n} = int(os.environ["{n.upper()}"])' for n in ("rank", "local_rank", "world_size")]
    gpus = len(options.gpus) if options.gpus else "torch.cuda.device_count()"
    place = f"local_rank % {gpus}" if options.share_gpus else "local_rank"
    index = f"{list(options.gpus)}[{place}]" if options.gpus else place
    gpu, cpu = f'torch.device("cuda", {index})', 'torch.device("cpu")'
    if options.device == "cpu":
        lines.append(f"device = {cpu}")
    elif options.device == "cuda" or options.gpus:
        lines += [f"device = {gpu}", "torch.cuda.set_device(device)"]
    else:
        lines.append(f"device = {gpu} if torch.cuda.is_available() else {cpu}")
        lines.append('if device.type == "cuda":\n    torch.cuda.set_device(device)')
    if options.share_gpus and options.device != "cpu":
        lines += [
            f'if device.type == "cuda" and int(os.environ["LOCAL_WORLD_SIZE"]) > {gpus}:',
            "    # NCCL refuses two ranks on one GPU, unless each poses as a host of its own.",
            f'    os.environ["{HOST_ID}"] = f"rank-{{rank}}"',
            *(f'    os.environ["{k}"] = "{v}"' for k, v in (POSING | SOCKETS_ONLY).items()),
        ]
    if options.threads:
        lines.append(f"torch.set_num_threads({options.threads})")
    return "\n".join(lines)


def _group(options: ClusterOptions) -> str:
    backend = "gloo" if (options.backend, options.device) == ("auto", "cpu") else options.backend
    if backend == "none":
        return ""
    if backend != "auto":
        return f'dist.init_process_group("{backend}"{", device_id=device" * ("nccl" in backend)})'
    return (
        'if device.type == "cuda":\n'
        '    dist.init_process_group("cpu:gloo,cuda:nccl", device_id=device)\n'
        'else:\n    dist.init_process_group("gloo")'
    )


def _stand_ins(code: str) -> list[str]:
    """For what a cell has without asking."""
    found = []
    if re.search(r"(?<![\w.])display\(", code):
        found.append("display = print")
    if re.search(_SPAWNS, code):
        found.append(
            "# Or each spawned worker would run this whole script again.\n"
            "from nbdist.rank.children import spare_the_script\n\nspare_the_script()"
        )
    return found
