"""Starts a cluster with the external launcher, and runs `nbdist join` for it.

`running_pool` is only the part of a head that has the nodes, in the test's own process.
"""

import asyncio
import contextlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
from live_kernel import PATIENCE, wait_until

import nbdist
from nbdist.cluster.origin import origin
from nbdist.head.nodes.pool import NodePool
from nbdist.options.cluster import ClusterOptions
from nbdist.protocol.agent_config import ForkserverConfig

JOIN = (sys.executable, "-m", "nbdist", "join")


class Joining:
    """The start runs on another thread, since it returns only when the nodes have come."""

    def __init__(self, folder, **options):
        self.file = folder / "join.json"
        self.command = (*JOIN, str(self.file))
        self._processes = []
        self._thread = ThreadPoolExecutor(1)
        options = {"start_timeout": PATIENCE, **options}
        self._start = self._thread.submit(nbdist.start, join_file=self.file, **options)
        wait_until(lambda: self.file.exists() or self._start.done(), "the join file")

    @property
    def cluster(self):
        return self._start.result(PATIENCE)

    def run(self, *command, **more):
        said = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        self._processes.append(subprocess.Popen(command, stdin=subprocess.DEVNULL, **said, **more))
        return self._processes[-1]

    def join(self, *arguments, **more):
        """Join by hand on this machine, and wait until the head has let it in."""
        process = self.run(*self.command, *arguments, **more)
        line = process.stdout.readline()
        assert "joined" in line, line
        return process

    def refused(self, *command, **more):
        """What a join says that must fail."""
        process = self.run(*command, **more)
        said = process.communicate(timeout=PATIENCE)[0]
        assert process.returncode == 1, said
        return said

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._start.done() and not self._start.exception():
            self.cluster.stop()
        for process in self._processes:
            with contextlib.suppress(psutil.Error):
                psutil.Process(process.pid).resume()
            process.terminate()
            process.wait()
        with contextlib.suppress(nbdist.Error):
            self._start.result().stop()
        self._thread.shutdown()


class User:
    """What a head would pass on from its pool."""

    has_ranks = False

    def __init__(self):
        self.told, self.faults = [], []

    def announce(self, text, warning=False, now_or_never=False):
        self.told.append(text)

    def report_fault(self, reason, root_cause=False):
        self.faults.append(reason)

    def process_ended(self, node, process, fact):
        self.faults.append(fact)


async def until(condition):
    while not (found := condition()):
        await asyncio.sleep(0.01)
    return found


@contextlib.asynccontextmanager
async def running_pool(folder, **options):
    """A pool that has begun to gather its nodes, and its user. The block has a time limit."""
    limit = asyncio.get_running_loop().call_later(PATIENCE, asyncio.current_task().cancel)
    pool = NodePool("test", folder, print, user := User())
    forkserver = ForkserverConfig(str(folder), {}, [], [])
    start = asyncio.create_task(
        pool.provide(ClusterOptions(**options), origin(), forkserver, lambda text: None)
    )
    try:
        yield pool, user
    finally:
        limit.cancel()
        start.cancel()
        await pool.release()
        pool.agents.server.close()
