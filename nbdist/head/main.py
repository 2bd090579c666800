"""The head process: it serves the kernel, and ends the cluster when the kernel is gone.

The head is the only coordinator. An interrupt or a crash in the kernel can therefore never leave
a start, a cell or a repair half done.
"""

import asyncio
import contextlib
import json
import logging
import os
import shutil
import signal
import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import NoReturn

from nbdist.head import mending, requests
from nbdist.head.automatic import autosave
from nbdist.head.head import Head
from nbdist.head.ownership import Ownership
from nbdist.head.server import Server
from nbdist.head.state import HeadState, log
from nbdist.launch.prestart import PrestartedAgent
from nbdist.protocol.rpc import Dispatcher
from nbdist.system import processes
from nbdist.system.tasks import first_of, on_failure
from nbdist.version import __version__

_PLEASE_REPORT = "It goes on. Please report this, with the output of %nbdist logs --head."


def run(
    cluster_id: str, folder: str, kernel: int, token: str, agent: PrestartedAgent | None
) -> None:
    # Standard error is head.log, which `%nbdist logs --head` shows.
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    log.setLevel(logging.INFO)
    log.info("nbdist %s on Python %s, process %d", __version__, sys.version.split()[0], os.getpid())
    try:
        asyncio.new_event_loop().run_until_complete(
            _live(cluster_id, Path(folder), Ownership(token, kernel), agent)
        )
    except BaseException:
        log.exception("The head has failed")  # the folder stays, so that the kernel can show this
        _exit(1)


async def _live(
    cluster_id: str, folder: Path, ownership: Ownership, agent: PrestartedAgent | None
) -> NoReturn:
    head = Head(cluster_id, folder, ownership, mending.mend_unasked)
    head.nodes.prestarted = agent
    server = Server()
    try:
        await _serve(head, server)
    finally:
        server.close()  # the kernel learns from our exit how we ended, and can start anew
        ownership.release()
        head.enter(HeadState.STOPPED, "The cluster was stopped.")
        head.drop_ranks()
        await head.nodes.release()
    # After a signal, the kernel has yet to read there where the save is. It removes the folder.
    _exit(0, None if head.vigil.ends_head and ownership.is_driven else folder)


def _exit(status: int, remove: Path | None = None) -> NoReturn:
    """At once, because collecting a ZeroMQ context with open sockets would hang."""
    try:
        processes.kill_descendants()
        processes.reap_children()
        if remove:
            shutil.rmtree(remove, ignore_errors=True)
    finally:
        os._exit(status)


async def _serve(head: Head, server: Server) -> None:
    """Until a signal comes, or the cluster is no longer wanted."""
    leaving = asyncio.Event()
    for number in (signal.SIGHUP, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, leaving.set)
    for warning in processes.WARNINGS:
        asyncio.get_running_loop().add_signal_handler(warning, _warned, head, warning, leaving)
    on_failure(lambda fact: head.announce(f"In the head: {fact}. {_PLEASE_REPORT}", warning=True))
    address = {"port": server.listen("127.0.0.1"), "keys": asdict(server.keys)}
    with contextlib.suppress(BrokenPipeError):  # the kernel has died already
        print(json.dumps(address), flush=True)
    os.dup2(2, 1)
    await first_of(_until_over(head, leaving), _receive(head, server))


async def _until_over(head: Head, leaving: asyncio.Event) -> None:
    await first_of(leaving.wait(), head.ownership.until_unwanted(head.is_busy))
    await autosave.before_the_end(head)


def _warned(head: Head, number: int, leaving: asyncio.Event) -> None:
    if head.options.autosave:
        head.signalled("The cluster's head", number)
        head.vigil.ends_head |= number == signal.SIGTERM
    elif number != signal.SIGTERM:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
    if number == signal.SIGTERM:
        leaving.set()


async def _receive(head: Head, server: Server) -> None:
    while True:
        sender, frames = await server.receive()
        token = bytes(frames[0]).decode(errors="replace")
        dispatcher = Dispatcher(partial(requests.serve, head, token))
        head.tasks.start(dispatcher.answer_async(frames[-1], partial(server.send_bytes, sender)))
