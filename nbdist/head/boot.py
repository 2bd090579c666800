"""Where a head starts. It imports little, so that an early agent can begin at once."""

from __future__ import annotations

import signal
import sys

from nbdist.launch import prestart
from nbdist.system import processes


def main() -> None:
    cluster_id, folder, kernel, token = sys.argv[1:]
    processes.adopt_orphans()
    processes.use_all_cpus_of(int(kernel))
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if order := sys.stdin.buffer.read():
        prestart.start(order, folder)

    from nbdist.head import main as head

    head.run(cluster_id, folder, int(kernel), token)
