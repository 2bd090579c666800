"""The command that turns a notebook into a script."""

import json
import os
import sys
from pathlib import Path

from nbdist.commands.registry import COMMANDS, Invocation, Where, command
from nbdist.errors import OptionError
from nbdist.options import values
from nbdist.options.cluster import CLUSTER_OPTIONS
from nbdist.options.parser import JSON, Option

_OPTIONS = (
    Option(
        "o", values.text, "The script. Default: the notebook's name with .py.", "FILE", ("output",)
    ),
    Option("sbatch", values.text, "Also write a job script that runs it under Slurm.", "FILE"),
    JSON,
    *(each for each in CLUSTER_OPTIONS if each.name != "dry_run"),
)


@command("export", _OPTIONS, words=1, where=Where.BOTH, export_ignores=True)
def export(call: Invocation) -> None:
    """Turn a saved notebook's distributed cells into a script for torchrun: export NOTEBOOK.

    Cluster options given here win over the notebook's. What cannot be carried over is listed.
    """
    from nbdist.export import files

    given, words = call.given, call.words
    if not words:
        raise OptionError("Nothing to export.\nName a notebook: export NOTEBOOK.ipynb -o train.py.")
    script, job, as_json = (given.pop(name, None) for name in ("o", "sbatch", "json"))
    script = script or f"{os.path.splitext(words[0])[0]}.py"
    ignored = {each.name for each in COMMANDS if each.export_ignores}
    notes = files.export(
        _path(words[0]), _path(script), _path(job) if job else None, given, ignored
    )
    if as_json:
        print(json.dumps({"format": 1, "script": script, "sbatch": job, "notes": notes}))
        return
    print(f"Wrote {script} and {job}." if job else f"Wrote {script}.", flush=True)
    if notes:
        print("Not carried over:", *notes, sep="\n  ", file=sys.stderr)


def _path(name: str) -> Path:
    return Path(os.path.expanduser(name))
