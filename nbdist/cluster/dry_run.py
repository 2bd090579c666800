"""--dry-run: what a start would run."""

from __future__ import annotations

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from nbdist.cluster.origin import origin
from nbdist.errors import StartError
from nbdist.options.cluster import ClusterOptions


@dataclass
class _Printer:
    say: Callable[[str], None]

    def announce(self, text: str, warning: bool = False, now_or_never: bool = False) -> None:
        self.say(text)

    def report_fault(self, reason: str) -> None:
        raise StartError(reason)


def rehearse(options: ClusterOptions, say: Callable[[str], None] = print) -> None:
    from nbdist.launch.choice import choose, launcher_class

    here = origin()
    kind = launcher_class(choose(options, here), here)
    launcher = kind(options, here, secrets.token_hex(4), Path(), _Printer(say))
    say(f"Dry run: nothing was launched.\n{launcher.describe()}")
