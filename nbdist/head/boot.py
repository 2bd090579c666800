"""Where a head starts. It imports little, so that a prestarted agent can begin at once."""

import signal
import sys

from nbdist.launch.prestart import PrestartedAgent
from nbdist.system import processes


def main() -> None:
    cluster_id, folder, kernel, token = sys.argv[1:]
    processes.adopt_orphans()
    processes.use_all_cpus_of(int(kernel))
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    order = sys.stdin.buffer.read()
    agent = PrestartedAgent(order, folder) if order else None

    from nbdist.head import main as head

    head.run(cluster_id, folder, int(kernel), token, agent)
