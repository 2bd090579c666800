"""Show all that some ranks have printed, or the end of every rank's output: logs [RANKS]"""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from nbdist.cluster import session
from nbdist.errors import OptionError
from nbdist.options import values
from nbdist.options.cell import check_ranks
from nbdist.options.parser import Option, read_arguments
from nbdist.text.ranges import label

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

OPTIONS = (Option("ranks", values.number_list, "Whose output.", "RANKS", aliases=("rank",)),)

_MOST_UNASKED = 400_000  # characters, over all ranks
_MOST = 20_000_000  # more would hang a browser tab
_PER_SECOND = 800_000  # the server drops output that comes faster


def run(shell: InteractiveShell, argv: list[str]) -> None:
    given, words = read_arguments(argv, OPTIONS, words=1)
    if given and words:
        raise OptionError("logs was given its ranks twice.\nKeep one of them.")
    cluster = session.require()
    status = cluster.status()
    chosen = values.number_list(words[0], "logs") if words else given.get("ranks")
    check_ranks(chosen or (), len(status.ranks), "logs")
    ranks = chosen or range(len(status.ranks))
    room = (_MOST if chosen else _MOST_UNASKED) // max(1, len(ranks))
    for rank in ranks:
        text = cluster.logs(rank)
        print(f"{label([rank])} {status.logs}/rank-{rank}.log")
        if len(text) > room:
            rest = "The file has them" if chosen else f"To see them: %nbdist logs {rank}"
            print(f"… {len(text) - room:,} earlier characters. {rest}")
        text = text[-room:].removesuffix("\n") + "\n" if text else ""
        for start in range(0, len(text), _PER_SECOND):
            time.sleep(1 if start else 0)
            print(text[start : start + _PER_SECOND], end="", flush=True)
