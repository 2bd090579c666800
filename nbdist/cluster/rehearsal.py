"""--dry-run: what a start would run."""

from __future__ import annotations

import secrets
from pathlib import Path

from nbdist.cluster.origin import origin
from nbdist.errors import StartError
from nbdist.options.cluster import ClusterOptions


class _Printer:
    def announce(self, text: str, warning: bool = False, now_or_never: bool = False) -> None:
        print(text)

    def report_fault(self, reason: str) -> None:
        raise StartError(reason)


def rehearse(options: ClusterOptions) -> None:
    from nbdist.launch import launcher_for

    launcher = launcher_for(options, origin(), secrets.token_hex(4), Path(), _Printer())
    print(f"Dry run: nothing was launched.\n{launcher.describe()}")
