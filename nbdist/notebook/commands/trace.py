"""Give the trace of the latest cell that ran with --trace, or save it for Perfetto."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nbdist.cluster import session
from nbdist.errors import ClusterError
from nbdist.options.parser import Option, read_arguments
from nbdist.timings.command import file_to_write

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from nbdist.timings.trace import Trace

OPTIONS = (Option("save", file_to_write, "Write JSON for Perfetto, or .csv or .svg.", "FILE"),)


def run(shell: InteractiveShell, argv: list[str]) -> Trace | None:
    given, _ = read_arguments(argv, OPTIONS)
    trace = session.require().trace
    if trace is None:
        raise ClusterError("No cell has been traced.\nRun one with %%distributed --trace.")
    if "save" not in given:
        return trace
    trace.save(given["save"])
    print(f"Saved the trace to {given['save']}.")
    return None
