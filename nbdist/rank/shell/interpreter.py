"""The IPython shell that holds a rank's variables.

It is also the shell of the rank's ipyparallel engine. While it serves one of that engine's
requests it behaves as ipykernel's does; otherwise its output goes down the rank's pipe.
"""

import asyncio
import atexit
import bdb
import contextlib
import gc
import re
import sys
from collections.abc import Callable, Coroutine, Mapping
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any, ClassVar

from ipykernel.displayhook import ZMQShellDisplayHook
from ipykernel.zmqshell import ZMQDisplayPublisher, ZMQInteractiveShell
from IPython.core.compilerop import CachingCompiler
from IPython.core.error import UsageError
from IPython.core.formatters import DisplayFormatter
from IPython.core.profiledir import ProfileDir
from traitlets import Type
from traitlets.config import Config

from nbdist.identity import context
from nbdist.output import fingerprint
from nbdist.output.events import Clear, Display
from nbdist.rank.shell import output
from nbdist.rank.shell.tracebacks import format_exception
from nbdist.rank.sources import cell_name
from nbdist.system import files

_OUT_OF_MEMORY = re.compile("MemoryError|out of memory|can't allocate memory")


class _Compiler(CachingCompiler):
    """Names code by its cell's number, which is the same on every rank."""

    cell = 0
    pieces = 0

    def get_code_name(self, raw_code: str, transformed_code: str, number: int) -> str:
        self.pieces += 1
        return cell_name(self.cell, self.pieces - 1)


class _Publisher(ZMQDisplayPublisher):
    def publish(self, data: Any, metadata: Any = None, *args: Any, **kwargs: Any) -> None:
        if current().serving_engine:
            super().publish(data, metadata, *args, **kwargs)
        elif data:
            display_id = (kwargs.get("transient") or {}).get("display_id")
            _send_display(data, metadata, display_id, kwargs.get("update", False))

    def clear_output(self, wait: bool = False) -> None:
        if current().serving_engine:
            super().clear_output(wait)
        else:
            output.send(Clear(bool(wait)))


class _Formatter(DisplayFormatter):
    """Adds a fingerprint of the value, since its text may hide how the ranks' differ."""

    def format(self, obj: Any, include: Any = None, exclude: Any = None) -> Any:
        data, metadata = super().format(obj, include, exclude)
        shell = current()
        if data and not shell.serving_engine and (found := shell.fingerprint(obj)):
            metadata[fingerprint.KEY] = found
        return data, metadata


class _ValueHook(ZMQShellDisplayHook):
    """Shows a cell's last value. It keeps only the latest, since values can pin GPU memory."""

    def __call__(self, result: Any = None) -> None:
        shell = current()
        if shell.serving_engine:
            super().__call__(result)
        elif result is not None and not shell.silences_value():
            data, metadata = self.compute_format_data(result)
            self.fill_exec_result(result)
            shell.user_ns["_"] = result
            if data:
                _send_display(data, metadata)


def _send_display(data: Any, metadata: Any, display_id: Any = None, update: Any = False) -> None:
    if "text/plain" not in data:
        data = {**data, "text/plain": f"<{', '.join(map(str, data))}>"}
    named = None if display_id is None else str(display_id)
    output.send(Display(dict(data), dict(metadata or {}), named, bool(update)))


class RankShell(ZMQInteractiveShell):
    displayhook_class = Type(_ValueHook)
    display_pub_class = Type(_Publisher)

    serving_engine = False
    fingerprint: Callable[[Any], object] = staticmethod(lambda value: None)  # until torch is there
    _source = ""  # of the running cell
    failed_frames: TracebackType | None = None  # of the last cell, for a post-mortem
    failed_variables: dict[str, Any] | None = None  # as it left them, if they were rolled back
    origins: ClassVar[dict[str, str]] = {}  # the cell that last bound each variable
    _depth = 0

    def forget_failure(self) -> None:
        was_rolled_back = self.failed_variables is not None
        self.failed_frames = self.failed_variables = None
        if was_rolled_back:
            gc.collect()  # the models from before it hold gradients and buffers, in cycles

    def run_numbered_cell(self, code: str, number: int) -> BaseException | None:
        """Run a cell, and give the exception that ended it."""
        compiler: Any = self.compile
        compiler.cell, compiler.pieces = number, 0
        self._source = code
        self.forget_failure()
        before = {name: id(value) for name, value in list(self.user_ns.items())}
        try:
            result = self.run_cell(code)
        finally:
            bound = (n for n, value in list(self.user_ns.items()) if before.get(n) != id(value))
            self.origins.update(dict.fromkeys(bound, cell_name(number)))
            if isinstance(getattr(sys.gettrace(), "__self__", None), bdb.Bdb):
                sys.settrace(None)  # the user stepped to the cell's end
        self.last_execution_result = None  # it would keep the traceback's frames alive
        error: BaseException | None = result.error_before_exec or result.error_in_exec
        if result.error_in_exec and error and not _is_out_of_memory(error):
            self.failed_frames = error.__traceback__
        return error

    def silences_value(self) -> bool:
        """Whether the running cell ends in a semicolon."""
        ends_in_semicolon = self.displayhook.semicolon_at_end_of_expression
        return ";" in self._source and ends_in_semicolon(self.transform_cell(self._source))

    def run_cell(self, *args: Any, **kwargs: Any) -> Any:
        self._depth += 1
        try:
            result = super().run_cell(*args, **kwargs)
        finally:
            self._depth -= 1
        if self._depth and not self.serving_engine:
            result.raise_error()  # as under %%capture: the failure is the whole cell's
        return result

    def use_loop(self, loop: asyncio.AbstractEventLoop) -> None:
        """Run cells with a top-level await on this loop."""

        def run_on_loop(cell: Coroutine[Any, Any, Any]) -> Any:
            asyncio.set_event_loop(loop)
            task = loop.create_task(cell)
            try:
                return loop.run_until_complete(task)
            except BaseException:  # an interrupt, or the error of a signal's handler
                task.cancel()  # or the cell would go on once the loop runs again
                with contextlib.suppress(BaseException):
                    loop.run_until_complete(task)
                raise

        self.loop_runner = run_on_loop

    def showtraceback(self, exc_tuple: Any = None, *args: Any, **kwargs: Any) -> None:
        if self.serving_engine:
            super().showtraceback(exc_tuple, *args, **kwargs)
        elif sys._getframe(1).f_code.co_name == "time" and (failed := sys.exc_info()[1]):
            raise failed  # an older IPython's %time would only print it
        elif not _ends_the_cell(sys._getframe(1)) and (error := (exc_tuple or sys.exc_info())[1]):
            print(format_exception(error), file=sys.stderr)  # such as a failing __repr__

    def showsyntaxerror(self, *args: Any, **kwargs: Any) -> None:
        if self.serving_engine:
            super().showsyntaxerror(*args, **kwargs)

    def enable_gui(self, gui: Any = None) -> None:
        if gui not in (None, "inline"):
            raise UsageError(f"Ranks have no screen for {gui}. Use %matplotlib inline.")

    def ask_exit(self) -> None:
        raise SystemExit

    def init_display_formatter(self) -> None:
        self.display_formatter = _Formatter(parent=self)
        self.configurables.append(self.display_formatter)  # type: ignore[arg-type]

    def init_hooks(self) -> None:
        super().init_hooks()
        self.set_hook("show_in_pager", _print_page, priority=0)

    def _tee(self, channel: Any) -> Any:
        return contextlib.nullcontext()  # IPython 9 would keep every printed line for good


def _is_out_of_memory(error: BaseException) -> bool:
    chain = (error, error.__cause__, error.__context__)
    said = (text for each in chain if each for text in (type(each).__name__, *each.args))
    return any(isinstance(text, str) and _OUT_OF_MEMORY.search(text) for text in said)


def _notebook_only(line: str) -> None:
    raise UsageError("%nbdist controls the ranks from the notebook. Give it a cell of its own.")


def _print_page(shell: Any, data: Any, *args: Any, **kwargs: Any) -> None:
    print(data["text/plain"] if isinstance(data, dict) else data)


def _ends_the_cell(caller: Any) -> bool:
    """Whether IPython is reporting the error that `run_numbered_cell` returns."""
    return caller.f_code.co_name in ("run_code", "run_ast_nodes", "run_cell_async", "_run_cell")


def create(scratch: str) -> None:
    config = Config()
    config.HistoryManager.enabled = False
    config.InteractiveShell.cache_size = 0
    shell = RankShell.instance(
        config=config,
        ipython_dir=scratch,
        profile_dir=ProfileDir.create_profile_dir(f"{scratch}/profile"),
        compiler_class=_Compiler,
    )
    atexit.unregister(shell.atexit_operations)
    shell.register_magic_function(_notebook_only, "line", "nbdist")
    shell.run_numbered_cell("pass", 0)  # so that the first real cell imports nothing


def current() -> RankShell:
    shell: RankShell = RankShell.instance()
    return shell


def register_engine(connection: Mapping[str, Any]) -> None:
    """Make this rank an engine of an ipyparallel controller."""
    from nbdist import ipyparallel_adapter

    shell = current()
    files.restore_folder(Path(shell.ipython_dir))  # the engine would look for it
    on_request = partial(setattr, shell, "serving_engine")
    ipyparallel_adapter.register_engine(connection, context().rank, shell, on_request)
