"""--dry-run: what a start would run."""

import secrets
from collections.abc import Callable
from pathlib import Path

from nbdist.cluster.origin import origin
from nbdist.options.cluster import ClusterOptions


def describe_start(options: ClusterOptions, say: Callable[[str], None] = print) -> None:
    from nbdist.launch.choice import choose

    here = origin()
    launcher = choose(options, here)(options, here, secrets.token_hex(4), Path())
    say(f"Dry run: nothing was launched.\n{launcher.describe()}")
