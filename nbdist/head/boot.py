"""Where a head starts. It imports little, so that an early agent can begin at once."""

from __future__ import annotations

import signal
import sys

from nbdist import early_agent, processes


def main() -> None:
    cluster_id, folder, kernel, token = sys.argv[1:]
    processes.adopt_orphans()
    processes.use_all_cpus_of(int(kernel))
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if order := sys.stdin.buffer.read():
        early_agent.start(order, folder)

    from nbdist.head import main as head

    head.run(cluster_id, folder, int(kernel), token)
