"""--dry-run."""

from __future__ import annotations

import secrets
from pathlib import Path

from nbdist.errors import StartError
from nbdist.launch import launcher_for
from nbdist.options.cluster import ClusterOptions
from nbdist.reports import Origin


class _Printer:
    def announce(self, text: str, warning: bool = False, now_or_never: bool = False) -> None:
        print(text)

    def report_fault(self, reason: str) -> None:
        raise StartError(reason)


def show(options: ClusterOptions, origin: Origin) -> None:
    """Print what a start would run."""
    commands = launcher_for(options, origin, secrets.token_hex(4), Path(), _Printer()).describe()
    print(f"Dry run: nothing was launched.\n{commands}")
