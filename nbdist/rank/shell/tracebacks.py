"""Tracebacks with the user's frames and none of ours."""

import os
import re
import traceback
from pathlib import Path

import IPython

from nbdist.errors import Error, Failure

_OURS = f"{Path(__file__).parents[2]}{os.sep}"
_MACHINERY = (_OURS, os.path.dirname(IPython.__file__) + os.sep, "<frozen importlib")
_LONGEST_MESSAGE = 20_000
# From CUDA and HIP, torch.cuda, torch.load, and Lightning.
_NO_SUCH_GPU = re.compile(
    r"invalid device ordinal|Invalid device id|but torch\.cuda\.device_count\(\) is"
    r"|But your machine only has"
)
_SHARED_GPU_ADVICE = (
    "Ranks share GPUs here, so there is not a GPU for each local rank. Use `device`. For code that "
    'reads LOCAL_RANK, first run: import os; os.environ["LOCAL_RANK"] = str(device.index)\n'
    "Lightning then takes devices=GPUS, num_nodes=world_size // GPUS."
)

shares_gpus = False  # on this rank's node


def cell_name(number: int, nested: int = 0) -> str:
    """The file name of a cell's code, or of code that a magic in that cell runs."""
    return f"<cell {number}.{nested}>" if nested else f"<cell {number}>"


def is_cell(filename: str) -> bool:
    return re.fullmatch(r"<cell [\d.]+>", filename) is not None


def is_machinery(filename: str) -> bool:
    """Whether a frame belongs to what runs the user's code."""
    return filename.startswith(_MACHINERY)


def format_exception(error: BaseException) -> str:
    summary = traceback.TracebackException.from_exception(error)
    waiting = [summary]  # a tree, even where the exceptions form a cycle
    while waiting:
        each = waiting.pop()
        frames = list(each.stack)
        first = next((i for i, frame in enumerate(frames) if is_cell(frame.filename)), 0)
        if isinstance(error, SyntaxError) and not (frames and is_cell(frames[first].filename)):
            frames = [frame for frame in frames if frame.name == "<module>"]
        each.stack[:] = [frame for frame in frames[first:] if not is_machinery(frame.filename)]
        linked = (each.__cause__, each.__context__, *(getattr(each, "exceptions", None) or ()))
        waiting += filter(None, linked)
    return "".join(_shorten(part) for part in summary.format()).strip()


def describe(error: BaseException, cell: str) -> Failure:
    """An exception as it is reported. The head fills in the ranks."""
    lines = [n for f, n in traceback.walk_tb(error.__traceback__) if f.f_code.co_filename == cell]
    if isinstance(error, SyntaxError) and error.filename == cell and error.lineno:
        lines.append(error.lineno)
    try:
        message = _shorten(str(error))
    except Exception:
        message = "<its message cannot be printed>"
    explains_itself = isinstance(error, Error) and not lines
    text = message if explains_itself else format_exception(error)
    if shares_gpus and _NO_SUCH_GPU.search(message):
        message, text = f"{message.rstrip()}\n{_SHARED_GPU_ADVICE}", f"{text}\n{_SHARED_GPU_ADVICE}"
    return Failure((), type(error).__name__, message, text, lines[-1] if lines else None)


def _shorten(text: str) -> str:
    # Lone surrogates, as in an undecodable file name, cannot go into a notebook.
    text = text.encode(errors="backslashreplace").decode()
    if len(text) <= _LONGEST_MESSAGE:
        return text
    half = _LONGEST_MESSAGE // 2
    return f"{text[:half]} … {len(text) - 2 * half:,} characters left out … {text[-half:]}"
