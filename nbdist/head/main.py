"""The head process: it serves the kernel, and ends the cluster when the kernel is gone.

The head is the only coordinator. An interrupt or a crash in the kernel can therefore never leave
a start, a cell or a repair half done.
"""

from __future__ import annotations

import asyncio
import json
import os
import shutil
import signal
import sys
import traceback
from dataclasses import asdict
from pathlib import Path

from nbdist import processes
from nbdist.errors import Error
from nbdist.head.gate import Gate
from nbdist.head.requests import internal_error
from nbdist.head.state import Head
from nbdist.messages import Call, Reply, resolve

_KERNEL_CHECK_SECONDS = 0.5


def main() -> None:
    cluster_id, folder, kernel = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
    processes.adopt_orphans()
    processes.use_all_cpus_of(kernel)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        asyncio.new_event_loop().run_until_complete(_serve(cluster_id, folder, kernel))
    except BaseException:
        traceback.print_exc()
        processes.kill_descendants()
        os._exit(1)  # the folder stays, for the kernel to show our log
    processes.kill_descendants()
    processes.reap_children()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


async def _serve(cluster_id: str, folder: Path, kernel: int) -> None:
    head = Head(cluster_id, folder)
    gate = Gate()
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, head.leaving.set)
    print(json.dumps({"port": gate.listen("127.0.0.1"), "keys": asdict(gate.keys)}), flush=True)
    os.dup2(2, 1)
    jobs = [head.leaving.wait(), _outlive(kernel), _answer_requests(head, gate)]
    tasks = [head.nodes.receiving, *map(asyncio.ensure_future, jobs)]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        head.fault = "The cluster was stopped."
        head.drop_ranks()
        await head.nodes.release()


async def _outlive(kernel: int) -> None:
    # Not the end of a pipe: the kernel's own forked children would hold that open.
    while os.getppid() == kernel:
        await asyncio.sleep(_KERNEL_CHECK_SECONDS)


async def _answer_requests(head: Head, gate: Gate) -> None:
    async def answer(sender: bytes, call: Call) -> None:
        try:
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
