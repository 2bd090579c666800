"""What the tests here share. Each folder beside this file holds what one release has made.

The tests use only the public interface, so they hold however the package is arranged inside.
make_files.py adds the folder of a new release.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from live_kernel import PATIENCE

import nbdist

FOLDERS = sorted(each.parent for each in Path(__file__).parent.glob("*/interface.json"))
assert FOLDERS, "the released files are missing"
every_release = pytest.mark.parametrize("release", FOLDERS, ids=lambda folder: folder.name)


def read_json(path):
    return json.loads(path.read_text())


def environment(**more):
    """For a process that must import the same nbdist as the tests, from any folder."""
    return {**os.environ, "PYTHONPATH": str(Path(nbdist.__file__).parents[1]), **more}


def terminal(*arguments, status=0, cwd=None, **variables):
    done = subprocess.run(
        [sys.executable, "-m", "nbdist", *map(str, arguments)],
        cwd=cwd,
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def losses(old, new, where=""):
    """What `new` lacks or has changed of the JSON data `old`. It may have more keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        gone = [f"{where}/{key} is gone" for key in old if key not in new]
        pairs = [(key, old[key], new[key]) for key in old if key in new]
    elif isinstance(old, list) and isinstance(new, list | tuple) and len(old) == len(new):
        gone, pairs = [], zip(range(len(old)), old, new, strict=True)
    else:
        return [] if old == new else [f"{where} was {old!r} and is {new!r}"]
    return gone + [each for key, *both in pairs for each in losses(*both, f"{where}/{key}")]
