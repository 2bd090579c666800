"""Open pdb where the last cell failed, on the first rank that raised or another: debug [RANK]"""

from __future__ import annotations

from typing import TYPE_CHECKING

from nbdist.cluster import session, transfer
from nbdist.errors import ClusterError, RankError
from nbdist.options.cell import check_ranks
from nbdist.options.parser import read_arguments
from nbdist.text.ranges import name_ranks

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell


def run(shell: InteractiveShell, argv: list[str]) -> None:
    _, words = read_arguments(argv, (), words=1)
    cluster = session.require()
    failed = cluster.failed_ranks
    rank = transfer.read_rank(words[0], "debug") if words else (*failed, 0)[0]
    check_ranks((rank,), cluster.world_size, "debug")
    try:
        cluster.call("nbdist.rank.shell.debugger:post_mortem", ranks=rank)
    except RankError as error:
        if not error.failures:
            raise
        others = f"\nThe last cell failed on {name_ranks(failed)}." if set(failed) - {rank} else ""
        raise ClusterError(f"Rank {rank}: {error.failures[0].message}{others}") from None
