"""Whose code a file holds: the user's, a library's or ours. And how to name a place in it."""

import importlib.metadata
import os
import re
import site
import sys
import sysconfig
from functools import cache, lru_cache
from pathlib import Path

import IPython

_OURS = f"{Path(__file__).parents[1]}{os.sep}"
_MACHINERY = (_OURS, os.path.dirname(IPython.__file__) + os.sep, "<frozen importlib")
_COMPILED = re.compile(r"/\w\w/c[a-z2-7]{51}\.py$")  # what torch.compile writes, named by its hash
# An editable install or a bare copy looks like the user's own project, and only its name can tell.
_WELL_KNOWN = frozenset(
    {"accelerate", "aim", "clearml", "comet_ml", "datasets", "deepspeed", "diffusers", "fsspec"}
    | {"huggingface_hub", "lightning", "lightning_fabric", "loguru", "mlflow", "neptune", "peft"}
    | {"pytorch_lightning", "rich", "sentry_sdk", "tensorboard", "tensorboardX", "torch", "tqdm"}
    | {"torchmetrics", "torchvision", "transformers", "trl", "wandb"}
)


def cell_name(number: int, nested: int = 0) -> str:
    """The file name of a cell's code, or of code that a magic in that cell runs."""
    return f"<cell {number}.{nested}>" if nested else f"<cell {number}>"


def is_cell(file: str) -> bool:
    return re.fullmatch(r"<cell [\d.]+>", file) is not None


def is_machinery(file: str) -> bool:
    """Whether a frame belongs to what runs the user's code."""
    return file.startswith(_MACHINERY)


@lru_cache(maxsize=4096)
def is_users(file: str) -> bool:
    return is_cell(file) or not (file.startswith("<") or is_machinery(file) or _library_root(file))


def short(file: str) -> str:
    """Without the folders that differ between machines, or that the user knows."""
    return file.removeprefix(_library_root(file) or _working_folder())


def name_line(file: str, line: int | None, function: str, cell: str) -> str:
    """As seen from `cell`: "line 3", or "line 7 of cell 1, in step"."""
    if file == cell:
        return f"line {line}"
    inside = "" if function == "<module>" else f", in {function}"
    return f"line {line} of {short(file).strip('<>')}{inside}"


def _working_folder() -> str:
    try:
        return os.path.join(os.getcwd(), "")
    except OSError:  # it has been deleted
        return ""


@lru_cache(maxsize=4096)
def _library_root(file: str) -> str:
    """The folder or zip file that a library's file was imported from. Empty for any other file."""
    if found := re.match(r".*/(site|dist)-packages/", file):
        return found[0]
    if found := _COMPILED.search(file):
        return file[: found.start() + 1]
    if folder := next((each for each in _pythons_folders() if file.startswith(each)), ""):
        return folder
    for name in _WELL_KNOWN:
        names = getattr(sys.modules.get(name), "__dict__", {})
        # Many a project has a `datasets` of its own, but gives it no version.
        for folder in names.get("__path__", ()) if "__version__" in names else ():
            if file.startswith(os.path.join(folder, "")):
                return os.path.join(os.path.dirname(folder), "")
    entries = (each for each in list(sys.path) if isinstance(each, str))
    here = _working_folder() or os.sep  # `relpath` raises for a relative path in a deleted folder
    path = os.path.normpath(os.path.join(here, file))
    for entry in (os.path.join(here, each, "") for each in entries):
        top = os.path.relpath(path, entry).partition(os.sep)[0]
        if top != os.pardir and _is_installed(entry, top):
            return file[: file.rfind(os.path.relpath(path, entry))] or entry
    return ""


@cache
def _pythons_folders() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    folders = {paths["stdlib"], paths["purelib"], paths["platlib"], site.getusersitepackages()}
    return tuple(sorted((os.path.join(each, "") for each in folders), key=len, reverse=True))


@cache
def _is_installed(folder: str, top: str) -> bool:
    """Whether an installer has put this package or module there, as `pip install --target` does."""
    listed = re.compile(rf"^{re.escape(top)}[/,]", re.MULTILINE)
    found = importlib.metadata.distributions(path=[folder.rstrip(os.sep)])
    try:
        return any(listed.search(each.read_text("RECORD") or "") for each in found)
    except (OSError, ValueError):
        return False
