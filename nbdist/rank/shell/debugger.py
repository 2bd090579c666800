"""pdb on a rank, with its prompt in the notebook."""

import io
import pdb
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType, TracebackType
from typing import Any

from nbdist.errors import ClusterError
from nbdist.protocol.events import DEBUGGING
from nbdist.rank import sources
from nbdist.rank.shell import interpreter, prompts


class _Console(io.StringIO):
    """Gathers what pdb says, to show it with the next prompt."""

    def readline(self, size: int | None = -1) -> str:  # type: ignore[override]
        preface, line_end, prompt = self.getvalue().rpartition("\n")
        self.seek(0)
        self.truncate()
        try:
            return prompts.ask(DEBUGGING, prompt, preface + line_end) + "\n"
        except EOFError as error:
            print(f"Cannot debug. {error}", file=sys.stderr)
            return ""


class _Debugger(pdb.Pdb):
    def __init__(self) -> None:
        console: Any = _Console()
        super().__init__(stdin=console, stdout=console, nosigint=True)

    def stop_here(self, frame: FrameType) -> bool:
        """Never step out of the cell, or into what runs it."""
        files = [each.f_code.co_filename for each, _ in traceback.walk_stack(frame)]
        inside = any(map(sources.is_cell, files)) and not sources.is_machinery(files[0])
        return inside and super().stop_here(frame)

    def get_stack(self, f: FrameType | None, t: TracebackType | None) -> Any:
        stack, index = super().get_stack(f, t)
        files = [frame.f_code.co_filename for frame, _ in stack]
        first = next((at for at, file in enumerate(files) if sources.is_cell(file)), 0)
        return stack[first:], max(0, index - first)

    def _cmdloop(self) -> None:
        """An interrupt ends the cell. pdb would only print a new prompt."""
        self.cmdloop()


def install() -> None:
    pdb.set_trace = _set_trace  # breakpoint() looks this name up on every call


def _set_trace(*, header: str | None = None, **_: Any) -> None:
    debugger = _Debugger()
    if header:
        debugger.message(header)
    debugger.set_trace(sys._getframe(1))


def post_mortem() -> None:
    shell = interpreter.current()
    frames = shell.failed_frames
    if frames is None:
        raise ClusterError(
            "There is no error to debug.\n"
            "An error's frames are freed by the next distributed cell, and at once if it was out "
            "of memory."
        )
    debugger = _Debugger()
    debugger.reset()
    with _seeing(shell.user_ns, shell.failed_variables):
        debugger.interaction(None, frames)


@contextmanager
def _seeing(namespace: dict[str, Any], failed: dict[str, Any] | None) -> Iterator[None]:
    """The frames' globals are the namespace itself, which a rollback has changed."""
    if failed is None:
        yield
        return
    current = dict(namespace)
    try:
        namespace.update(failed)
        yield
    finally:
        for name in namespace.keys() - current.keys():
            del namespace[name]
        namespace.update(current)
