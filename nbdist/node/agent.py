"""The agent: one per node. It starts and ends the node's processes and relays their messages."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import pickle
import signal
import socket
import sys
import traceback
from collections import deque
from typing import Any

import zmq
import zmq.asyncio

from nbdist import curve, processes
from nbdist.errors import ClusterError, Error, StartError
from nbdist.messages import Call, FromRanks, Hello, NodeFault, RankEvent, Reply, Runtime, ToRanks
from nbdist.node import boot, template
from nbdist.node.hardware import read_machine
from nbdist.node.rank_link import RankLink
from nbdist.node.template_link import TemplateLink
from nbdist.placement.machine import Machine
from nbdist.ticket import Recipe, Ticket

_FAREWELL_SECONDS = 1.5  # for the ranks' exit handlers


class Agent:
    """The head calls the public methods by name."""

    def __init__(self, ticket: Ticket, started: boot.StartedTemplate) -> None:
        self._ticket = ticket
        self._loop = asyncio.get_running_loop()
        self._template = self._link(started)
        self._ranks: dict[int, RankLink] = {}
        self._store: int | None = None
        self._unclaimed_exits: dict[int, int] = {}
        self._forking = 0
        self._outbox: deque[Any] = deque()
        self._posted = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._head = zmq.asyncio.Context.instance().socket(zmq.DEALER)
        self._head.sndhwm = 16
        curve.connect(self._head, ticket.address, ticket.port, ticket.keys)

    async def prepare(self, recipe: Recipe) -> tuple[Machine, Runtime]:
        """Have a template that follows the recipe, and describe the node."""
        if recipe != self._template.started.recipe or not await self._template.is_current():
            await self.clear()
            self._template.close()
            self._template = self._link(boot.start_template(recipe, self._ticket.scratch))
        own = dict(os.environ)
        os.environ.update(recipe.env)  # it may hide GPUs
        try:
            machine = read_machine()
        finally:
            os.environ.clear()
            os.environ.update(own)
        return machine, await self._template.runtime()

    async def open_store(self, address: str, port: int) -> int:
        """Start a store, on a free port if given 0, and give its port."""
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        try:
            listener = socket.create_server((address, port), family=family, backlog=4096)
        except OSError as error:
            raise StartError(f"The store cannot listen on {address}:{port}: {error}.") from None
        with listener:
            self._store = await self._template.fork(template.STORE, [listener.fileno()])
            return int(listener.getsockname()[1])

    async def fork_ranks(self, slots: list[int]) -> list[int]:
        """Start a rank in each slot, and give their process ids."""
        self._forking += 1
        try:
            return [await self._fork_rank(slot) for slot in slots]
        finally:
            self._forking -= 1
            if not self._forking:
                self._unclaimed_exits.clear()

    async def interrupt(self, works: dict[int, int]) -> None:
        """Interrupt, in each slot, the Work with this count."""
        for slot, work in works.items():
            if slot in self._ranks:
                self._ranks[slot].interrupt(work)

    async def kill(self, slot: int) -> None:
        if slot in self._ranks:
            self._ranks[slot].kill()

    async def clear(self) -> None:
        """End the ranks, the store and all that they started."""
        self._store = None
        for rank in self._ranks.values():
            rank.hang_up()
        deadline = self._loop.time() + _FAREWELL_SECONDS
        while self._ranks and self._loop.time() < deadline:
            await asyncio.sleep(0.002)
        self._template.kill_children()
        self._drop_ranks()

    async def _serve(self) -> None:
        """Work until the launcher closes our input or asks us to leave."""
        leaving = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            self._loop.add_signal_handler(number, leaving.set)

        def read_input() -> None:
            if not os.read(0, 4096):
                self._loop.remove_reader(0)
                leaving.set()

        self._loop.add_reader(0, read_input)
        self._post(Hello(socket.gethostname(), os.getpid()))
        jobs = [asyncio.create_task(job) for job in (leaving.wait(), self._send(), self._receive())]
        try:
            done, _ = await asyncio.wait(jobs, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            await self.clear()
            self._template.close()

    async def _receive(self) -> None:
        while True:
            message = pickle.loads((await self._head.recv(copy=False)).buffer)
            if isinstance(message, ToRanks):
                for slot in message.slots:
                    if slot in self._ranks:
                        self._ranks[slot].send(message.call)
            else:
                task = asyncio.create_task(self._answer(message))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)
                await asyncio.sleep(0)  # it begins before the next message, which keeps their order

    async def _answer(self, call: Call) -> None:
        try:
            self._post(Reply(call.id, await getattr(self, call.function)(**call.kwargs)))
        except Error as error:
            self._post(Reply(call.id, error=error))
        except Exception as error:
            traceback.print_exc()
            failure = ClusterError(f"The agent on {socket.gethostname()} failed: {error}")
            self._post(Reply(call.id, error=failure))

    async def _send(self) -> None:
        while True:
            await self._posted.wait()
            self._posted.clear()
            while self._outbox:
                await self._head.send(pickle.dumps(self._outbox.popleft(), protocol=5), copy=False)

    def _post(self, message: Any) -> None:
        self._outbox.append(message)
        self._posted.set()

    def _emit(self, slot: int, events: list[RankEvent]) -> None:
        if not (self._outbox and isinstance(self._outbox[-1], FromRanks)):
            self._post(FromRanks([]))
        self._outbox[-1].events.extend((slot, event) for event in events)

    def _congested(self) -> bool:
        return bool(self._outbox) and not int(self._head.get(zmq.EVENTS)) & zmq.POLLOUT

    async def _fork_rank(self, slot: int) -> int:
        ours, theirs = socket.socketpair()
        reading, writing = os.pipe()
        try:
            pid = await self._template.fork(template.RANK, [theirs.fileno(), writing])
        except BaseException:
            ours.close()
            os.close(reading)
            raise
        finally:
            theirs.close()
            os.close(writing)
        emit = functools.partial(self._emit, slot)
        self._ranks[slot] = RankLink(pid, ours, reading, emit, self._congested)
        if pid in self._unclaimed_exits:
            self._child_exited(pid, self._unclaimed_exits.pop(pid))
        return pid

    def _link(self, started: boot.StartedTemplate) -> TemplateLink:
        return TemplateLink(started, self._child_exited, self._template_died)

    def _child_exited(self, pid: int, status: int) -> None:
        slot = next((slot for slot, rank in self._ranks.items() if rank.pid == pid), None)
        if slot is not None:
            self._ranks.pop(slot).exited(status)
        elif pid == self._store:
            self._post(NodeFault("store", status, processes.log_tail(self._template.started.log)))
        elif self._forking:
            self._unclaimed_exits[pid] = status

    def _template_died(self, status: int) -> None:
        log = processes.log_tail(self._template.started.log)
        self._post(NodeFault("agent's template", status, log))
        processes.kill_descendants()
        processes.reap_children()
        self._drop_ranks()

    def _drop_ranks(self) -> None:
        for rank in self._ranks.values():
            rank.close()
        self._ranks.clear()


def run(ticket: Ticket, started: boot.StartedTemplate) -> None:
    async def serve() -> None:
        await Agent(ticket, started)._serve()

    status = 0
    try:
        asyncio.run(serve())
    except Exception:
        traceback.print_exc()
        status = 1
    with contextlib.suppress(Exception):
        processes.kill_descendants()
        processes.reap_children()
    sys.stderr.flush()
    os._exit(status)
