"""The ipyparallel controller behind `cluster.client`."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from nbdist import ipyparallel_adapter
from nbdist.errors import ClusterError
from nbdist.head.operation import Operation
from nbdist.head.state import Head
from nbdist.system import processes


@dataclass
class _Controller:
    process: subprocess.Popen[bytes]
    folder: Path
    slots: list[int]  # of the ranks that it serves
    client: dict[str, Any] | None = None  # how to connect, once all engines have


_running: list[_Controller] = []


async def connect(head: Head, operation: Operation) -> tuple[dict[str, Any], int]:
    """How a client connects, and how many engines it will find."""
    head.require_sound()
    slots = [rank.slot for rank in head.ranks.all]
    for controller in _running:
        if controller.client and controller.slots == slots and controller.process.poll() is None:
            return controller.client, len(slots)
    # An engine cannot change its id, so replaced or renumbered ranks need a new controller.
    _stop()
    operation.say("Starting the ipyparallel controller")
    client = await operation.unless_interrupted(_start(head, slots), "Interrupted.")
    return client, len(slots)


async def _start(head: Head, slots: list[int]) -> dict[str, Any]:
    folder = Path(tempfile.mkdtemp(prefix="controller-", dir=head.folder))
    arguments = (str(folder), head.nodes.head_address)
    with open(folder / "controller.log", "wb") as log:
        process = subprocess.Popen(
            processes.python_command(
                sys.executable, "nbdist.head.ipyparallel_controller", *arguments
            ),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    _running.append(controller := _Controller(process, folder, slots))
    head.before_restart.append(_stop)
    while not (connections := ipyparallel_adapter.read_connections(folder)):
        if process.poll() is not None:
            fact = f"The ipyparallel controller {processes.describe_exit(process.returncode)}."
            raise ClusterError(
                processes.with_log(fact, processes.log_tail(folder / "controller.log"))
            )
        await asyncio.sleep(0.02)
    engine, client = connections
    await head.ranks.gather(
        head.ranks.all, "nbdist.rank.shell.ipyparallel_engine:register", {"connection": engine}
    )
    controller.client = client
    return client


def _stop() -> None:
    while _running:
        controller = _running.pop()
        if controller.process.poll() is None:
            # Its children would stay with us as zombies.
            children = [child.pid for child in psutil.Process(controller.process.pid).children()]
            processes.kill_descendants(controller.process.pid)
            controller.process.kill()
            controller.process.wait()
            for child in children:
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(child, 0)
        shutil.rmtree(controller.folder, ignore_errors=True)
