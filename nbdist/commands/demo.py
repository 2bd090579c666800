"""`nbdist demo`."""

import re
import sys
import textwrap
from pathlib import Path
from typing import Any

from nbdist.commands.registry import Invocation, Where, command
from nbdist.errors import Error


@command("demo", where=Where.TERMINAL)
def demo(call: Invocation) -> None:
    """Run the quickstart notebook in a real kernel on eight ranks, and print what they say."""
    import tempfile

    import nbformat
    from jupyter_client.kernelspec import KernelSpecManager
    from jupyter_client.manager import AsyncKernelManager
    from nbclient import NotebookClient
    from nbclient.exceptions import CellExecutionError

    notebook = nbformat.read(quickstart(), as_version=4)
    with tempfile.TemporaryDirectory(prefix="nbdist-demo-") as folder:
        # With no kernel folders, "python3" is this Python, whichever kernels the user has.
        kernel = AsyncKernelManager(
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),
            transport="ipc",
            connection_file=f"{folder}/kernel.json",
        )
        client = NotebookClient(notebook, km=kernel, on_cell_executed=_print_cell, timeout=600)
        try:
            client.execute(cwd=folder, cleanup_kc=True)
        except CellExecutionError:
            raise Error("The demo failed, as shown above. `nbdist doctor` may tell why.") from None


def quickstart() -> Path:
    """The notebook: inside an installed package, or beside the package in a checkout."""
    package = Path(__file__).parents[1]
    installed = package / "01-quickstart.ipynb"
    return installed if installed.exists() else package.parent / "notebooks" / installed.name


def _print_cell(cell: Any, **_: Any) -> None:
    print(textwrap.indent(cell.source, "    "), end="\n\n")
    said = "".join(map(_text_of, cell.outputs))
    if said.strip():
        print(said if sys.stdout.isatty() else re.sub(r"\x1b\[[0-9;]*m", "", said), flush=True)


def _text_of(output: Any) -> str:
    if output.output_type == "stream":
        return str(output.text)
    if output.output_type == "error":
        return "\n".join([*output.traceback, ""])
    return f"{output.data['text/plain']}\n" if "text/plain" in output.data else ""
