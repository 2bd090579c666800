"""Reads the notebook, asks Slurm what its nodes are like, and writes the scripts."""

import os
import sys
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from nbdist.errors import Error, OptionError, StartError
from nbdist.export import job, script
from nbdist.export.cells import read_cells
from nbdist.export.program import Program
from nbdist.launch.slurm.queries import Slurm
from nbdist.options import presets
from nbdist.options.cluster import ClusterOptions, spell_options
from nbdist.options.json_file import showable
from nbdist.text.ranges import format_ranges

_MARK = "Made by nbdist export"


def export(
    notebook: Path,
    target: Path,
    job_file: Path | None,
    given: Mapping[str, Any],
    ignored_commands: Collection[str],
) -> list[str]:
    """Gives notes on what is not carried over. The options `given` win over the notebook's.

    The `ignored_commands` of `%nbdist` are left out without a note.
    """
    program = Program(read_cells(notebook), ignored_commands)
    if not any(step.code for step in program.steps):
        raise Error(
            f"{notebook} has no cell that runs on the ranks.\n"
            "Save the notebook, with %%distributed cells or %nbdist auto on."
        )
    _check_targets(notebook, [target, *([job_file] if job_file else [])])
    folder = notebook.absolute().parent
    options = None
    for flags in (*program.starts, given):
        options = presets.resolve(flags, options, folder)
    assert options
    elsewhere = os.path.dirname(os.path.realpath(target)) != os.path.realpath(folder)
    origin = script.commented(f"{_MARK} from {notebook.name}.")
    texts = {
        target: f"{origin}\n{script.script_text(program.steps, options, target.name, elsewhere)}"
    }
    notes = [f"Cell {step.cell}: {note}" for step in program.steps for note in step.notes]
    notes += _options_left_out(program, options, given, for_job=job_file is not None)
    if job_file:
        try:
            shapes = Slurm(os.environ).shapes(options.partition)
        except StartError:
            shapes = []
        if not shapes and not options.cpus_per_rank:
            notes.append(
                "Slurm did not describe the partition here, so the job asks for one CPU for each "
                "thread of a rank. Give --cpus-per-rank, or export on the login node."
            )
        text = job.job_text(options, shapes, sys.executable, target.absolute(), folder)
        texts[job_file] = f"#!/bin/bash\n{origin}\n{text}"
    if cells := program.kernel_cells:
        which = f"Cell{'s' * (len(cells) > 1)} {format_ranges(cells)}"
        notes.append(f"{which}: Code that runs in the notebook's own kernel is left out.")
    for path, text in texts.items():
        try:
            path.write_text(text, encoding="utf-8", errors="surrogateescape")
        except OSError as error:
            raise Error(f"Cannot write {path}: {error.strerror}.\nName another file.") from None
    return [showable(note) for note in notes]


def _options_left_out(
    program: Program, options: ClusterOptions, given: Mapping[str, Any], for_job: bool
) -> Iterator[str]:
    carried = {*script.CARRIED, "standalone", *(job.CARRIED if for_job else ())}
    carried |= {"interface"} if for_job and len(options.interface) == 1 else set()
    for name, value in options.given().items():
        where = options.sources[name]
        if where == "flag":
            where = "Command line" if name in given else f"Cell {program.flag_cells[name]}"
        spelled = spell_options({name: value})
        if name == "nnodes" and options.elastic and for_job:
            yield f"{where}: With {spelled}, the job keeps the nodes that it starts with."
        elif name in ("autosave", "release_idle") and value is None:
            continue
        elif name not in carried and spelled and (name, value) != ("launcher", "local"):
            why = (
                "goes only into a job script, by --sbatch" if name in job.CARRIED else "is left out"
            )
            cost = " The script saves nothing at the job's end." * (name == "autosave")
            yield f"{where}: {spelled} {why}.{cost}"


def _check_targets(notebook: Path, targets: list[Path]) -> None:
    if len({os.path.realpath(path) for path in (notebook, *targets)}) <= len(targets):
        raise OptionError("The notebook, -o and --sbatch must be different files.\nRename one.")
    for path in filter(os.path.isfile, targets):
        try:
            with path.open(errors="replace") as file:
                start = file.read(200)
        except OSError as error:
            raise Error(f"Cannot replace {path}: {error.strerror}.\nName another file.") from None
        if start and _MARK not in start:
            raise Error(
                f"{path} exists, and no export made it.\nRemove it first, or name another file."
            )
