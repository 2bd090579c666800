"""Turn a saved notebook's distributed cells into a script for torchrun: export NOTEBOOK.

Cluster options given here win over the notebook's. What cannot be carried over is listed.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from nbdist.commands import export

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

OPTIONS = export.OPTIONS


def run(shell: InteractiveShell, argv: list[str]) -> None:
    export.main(argv)
