"""The head process: it serves the kernel, and ends the cluster when the kernel is gone.

The head is the only coordinator. An interrupt or a crash in the kernel can therefore never leave
a start, a cell or a repair half done.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import shutil
import signal
import traceback
from dataclasses import asdict
from pathlib import Path
from typing import NoReturn

from nbdist.errors import Error
from nbdist.head import ownership
from nbdist.head.requests import internal_error
from nbdist.head.server import Server
from nbdist.head.state import Head
from nbdist.protocol.rpc import Call, Reply, resolve
from nbdist.system import processes


def run(cluster_id: str, folder: str, kernel: int, token: str) -> None:
    ownership.take_driver(token, kernel)
    asyncio.run(_live(cluster_id, Path(folder)))


async def _live(cluster_id: str, folder: Path) -> NoReturn:
    """Exits from in here, because collecting a ZeroMQ context with open sockets would hang."""
    head = Head(cluster_id, folder)
    gate = Server()
    status = 1
    try:
        try:
            await _serve(head, gate)
        finally:
            await ownership.release(head)
            head.fault = "The cluster was stopped."
            head.drop_ranks()
            await head.nodes.release()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        processes.kill_descendants()
        processes.reap_children()
        if not status:  # otherwise the kernel shows our log first
            shutil.rmtree(folder, ignore_errors=True)
        os._exit(status)


async def _serve(head: Head, gate: Server) -> None:
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, head.leaving.set)
    with contextlib.suppress(BrokenPipeError):  # the kernel has died already
        print(json.dumps({"port": gate.listen("127.0.0.1"), "keys": asdict(gate.keys)}), flush=True)
    os.dup2(2, 1)
    jobs = [head.leaving.wait(), ownership.until_unwanted(head), _answer_requests(head, gate)]
    tasks = [head.nodes.receiving, *map(asyncio.ensure_future, jobs)]
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    done.pop().result()


async def _answer_requests(head: Head, gate: Server) -> None:
    async def answer(sender: bytes, request: tuple[str, Call]) -> None:
        token, call = request
        try:
            ownership.admit(head, token, call.function)
            gate.send(sender, Reply(call.id, await resolve(call.function)(head, **call.kwargs)))
        except Error as error:
            gate.send(sender, Reply(call.id, error=error))
        except Exception as error:
            gate.send(sender, Reply(call.id, error=internal_error(error)))

    answering = set()
    while True:
        task = asyncio.create_task(answer(*await gate.receive()))
        answering.add(task)
        task.add_done_callback(answering.discard)
