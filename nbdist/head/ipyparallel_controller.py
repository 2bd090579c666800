"""The process of the ipyparallel controller behind `cluster.client`."""

import asyncio
import contextlib
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

import psutil

from nbdist import ipyparallel_adapter
from nbdist.errors import ClusterError
from nbdist.system import files, processes

_LOG = "controller.log"


class Controller:
    """An engine cannot change its id, so a controller serves one set of ranks."""

    def __init__(self, parent: Path, address: str, slots: list[int]) -> None:
        self.slots = slots
        self.client: dict[str, Any] | None = None  # how to connect, once all engines have
        try:
            files.restore_folder(parent)
            self.folder = Path(tempfile.mkdtemp(prefix="controller-", dir=parent))
        except OSError as error:
            raise ClusterError(
                f"Cannot start the ipyparallel controller: {error}.\n"
                f"It needs to write a few small files in {parent}."
            ) from None
        command = processes.python_command(sys.executable, __name__, str(self.folder), address)
        self.process = processes.start_logged(command, self.folder / _LOG, "/", os.environ)

    async def connections(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """For an engine and for a client, once it listens."""
        while not (found := ipyparallel_adapter.read_connections(self.folder)):
            if (status := self.process.poll()) is not None:
                fact = f"The ipyparallel controller {processes.describe_exit(status)}."
                raise ClusterError(processes.with_log(fact, processes.log_tail(self.folder / _LOG)))
            await asyncio.sleep(0.02)
        return found

    def stop(self) -> None:
        if self.process.poll() is None:
            # Its children would stay with us as zombies.
            children = [child.pid for child in psutil.Process(self.process.pid).children()]
            processes.kill_descendants(self.process.pid)
            with self.process:
                self.process.kill()
            for child in children:
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(child, 0)
        shutil.rmtree(self.folder, ignore_errors=True)


def main() -> None:
    processes.signal_on_parent_death(signal.SIGTERM)
    os.umask(0o077)  # its connection files hold the keys
    ipyparallel_adapter.run_controller(*sys.argv[1:])
