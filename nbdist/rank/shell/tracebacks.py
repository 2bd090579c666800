"""Tracebacks with the user's frames, none of ours, and those of libraries folded."""

import re
import traceback
from collections.abc import Iterator

from nbdist.errors import Error, Failure
from nbdist.rank import sources
from nbdist.rank.sources import is_cell, is_machinery
from nbdist.text.frames import fold_libraries

# As Python prints a frame. Errors from other processes, as a DataLoader's, have them only as text.
_FRAME = re.compile(r'^([ |]*)  File "(.+)", line (\d+), in (.+)\n(?:\1    .*\n)*', re.MULTILINE)
_FRAMES = re.compile(f"(?:{_FRAME.pattern})+", re.MULTILINE)
_LIBRARY_FRAMES = 2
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


def format_exception(error: BaseException, unfinished: bool = False) -> str:
    """An `unfinished` error is still being handled, and so its traceback lacks the outer frames."""
    summary = traceback.TracebackException.from_exception(error)
    if unfinished and error.__traceback__ and (caller := error.__traceback__.tb_frame.f_back):
        summary.stack[:0] = traceback.extract_stack(caller)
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
    return _fold("".join(_shorten(part) for part in summary.format())).strip()


def describe(error: BaseException, cell: str, unfinished: bool = False) -> Failure:
    """An exception as it is reported. The head fills in the ranks."""
    lines = [n for f, n in traceback.walk_tb(error.__traceback__) if f.f_code.co_filename == cell]
    if isinstance(error, SyntaxError) and error.filename == cell and error.lineno:
        lines.append(error.lineno)
    line, message = lines[-1] if lines else None, _message(error)
    explains_itself = isinstance(error, Error) and not lines
    text = message if explains_itself else format_exception(error, unfinished)
    if shares_gpus and _NO_SUCH_GPU.search(message):
        message, text = f"{message.rstrip()}\n{_SHARED_GPU_ADVICE}", f"{text}\n{_SHARED_GPU_ADVICE}"
    where = raised_at(error, cell, message) or (f"line {line}" if line else "")
    cause = None
    if root := cause_of(error):
        said = _message(root)
        cause = Failure((), type(root).__name__, said, "", where=raised_at(root, cell, said))
    return Failure((), type(error).__name__, _fold(message), text, line, where, cause)


def raised_at(error: BaseException, cell: str, message: str = "") -> str:
    """The user's innermost line, which for a worker process is in a message. Empty if none is."""
    frames = traceback.walk_tb(error.__traceback__)
    places = [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in frames]
    for text in (message, *(error.__cause__.args if error.__cause__ else ())):
        found = _FRAME.finditer(text) if isinstance(text, str) else ()
        places += [(each[2], int(each[3]), each[4]) for each in found]
    users = [each for each in places if sources.is_users(each[0])]
    return sources.name_line(*users[-1], cell) if users else ""


def cause_of(error: BaseException) -> BaseException | None:
    """The earliest error behind this one that has passed through the user's code."""
    earlier = (each for each in _chain(error) if isinstance(each, Exception))
    return next((each for each in reversed(list(earlier)) if raised_at(each, "")), None)


def _chain(error: BaseException) -> Iterator[BaseException]:
    """As a traceback shows it. Of a group of errors, the first."""
    seen = {id(error)}
    while True:
        is_group = any(each.__name__ == "BaseExceptionGroup" for each in type(error).__mro__)
        members = getattr(error, "exceptions", [None]) if is_group else [None]
        context = None if error.__suppress_context__ else error.__context__
        earlier = next((e for e in (members[0], error.__cause__, context) if e is not None), None)
        if earlier is None or id(earlier) in seen:
            return
        seen.add(id(error := earlier))
        yield error


def _fold(text: str) -> str:
    def is_users(frame: re.Match[str]) -> bool:
        return sources.is_users(frame[2]) or frame[2].startswith("<timed ")  # under %%time

    def fold_one(stack: re.Match[str]) -> str:
        frames = list(_FRAME.finditer(stack[0]))
        return "".join(
            f"{frames[0][1]}{each}\n" if isinstance(each, str) else each[0]
            for each in fold_libraries(frames, is_users, _LIBRARY_FRAMES)
        )

    # With no frame of the user's, as when an import fails at the start, the rest is all there is.
    return _FRAMES.sub(fold_one, text) if any(map(is_users, _FRAME.finditer(text))) else text


def _message(error: BaseException) -> str:
    try:
        return _shorten(str(error))
    except Exception:
        return "<its message cannot be printed>"


def _shorten(text: str) -> str:
    # Lone surrogates, as in an undecodable file name, cannot go into a notebook.
    text = text.encode(errors="backslashreplace").decode()
    if len(text) <= _LONGEST_MESSAGE:
        return text
    half = _LONGEST_MESSAGE // 2
    return f"{text[:half]} … {len(text) - 2 * half:,} characters left out … {text[-half:]}"
