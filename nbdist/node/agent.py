"""The agent: one per node. It starts and ends the node's processes and relays their messages."""

import asyncio
import contextlib
import functools
import os
import signal
import socket
import sys
import traceback
from collections import deque
from collections.abc import Mapping
from typing import Any, NoReturn

from nbdist.errors import Error
from nbdist.hardware.discovery import read_machine
from nbdist.node import forkserver
from nbdist.node.forkserver_link import ForkserverLink
from nbdist.node.forkserver_process import ForkserverProcess
from nbdist.node.head_link import Dismissed, HeadLink, HeadUnreachable
from nbdist.node.rank_link import RankLink
from nbdist.placement.machine import Gpu, Machine
from nbdist.protocol.agent_config import AgentConfig, ForkserverConfig
from nbdist.protocol.events import (
    AgentError,
    Began,
    FromRanks,
    NodeFault,
    RankEvent,
    Runtime,
    Signalled,
    ToRanks,
)
from nbdist.protocol.handshake import HEAD_UNREACHABLE, WELCOME, LauncherTask
from nbdist.protocol.rpc import Dispatcher
from nbdist.protocol.status import Usage
from nbdist.system import network, processes
from nbdist.system.tasks import BackgroundTasks, first_of, on_failure, reporting
from nbdist.transfer.shared_memory import BufferAddress, SharedBuffer

_FAREWELL_SECONDS = 1.5  # for the ranks' exit handlers
_OWN_END_SECONDS = 0.3
_ANSWER_SECONDS = 0.1  # for a last answer to go out


class Agent:
    """The head calls the public methods other than `serve`, through `api.on_agent`."""

    def __init__(self, config: AgentConfig, started: ForkserverProcess) -> None:
        self._config = config
        self._loop = asyncio.get_running_loop()
        self._forkserver = self._link(started)
        self._ranks: dict[int, RankLink] = {}
        self._store: int | None = None
        self._buffers: dict[str, SharedBuffer] = {}
        self._unclaimed_exits: dict[int, int] = {}
        self._forking = 0
        self._outbox: deque[Any] = deque()
        self._posted = asyncio.Event()
        self._tasks = BackgroundTasks()
        self._dispatcher = Dispatcher(lambda call: call.run(self))
        self._head = HeadLink(config)
        self._welcomed = False
        self._leaving = asyncio.Event()
        self._terminated = False  # SIGTERM has come, and waits for the head's save
        self._probe: socket.socket | None = None

    async def prepare(self, wanted: ForkserverConfig, autosave: bool) -> tuple[Machine, Runtime]:
        """Have a fork server with this config, and describe the node."""
        if wanted != self._forkserver.started.config or not await self._forkserver.is_current():
            await self.clear()
            self._forkserver.close()
            self._forkserver = self._link(ForkserverProcess(wanted, self._config.scratch))
        own = dict(os.environ)
        os.environ.update(wanted.env)  # it may hide GPUs
        try:
            machine = read_machine()
        finally:
            os.environ.clear()
            os.environ.update(own)
        runtime = await self._forkserver.runtime()
        await self._forkserver.outlast_warnings(autosave)
        self._outlast_warnings(autosave)
        return machine, runtime

    async def leave_if_terminated(self) -> bool:
        """The save that SIGTERM has waited for is made."""
        if self._terminated:
            self._loop.call_later(_ANSWER_SECONDS, self._leaving.set)
        return self._terminated

    async def ping(self) -> None:
        pass

    async def hold_for(self, grace: float) -> None:
        """Keep the ranks this long when the head falls silent."""
        self._head.grace = grace

    async def open_store(self, address: str, port: int, flag: str) -> int:
        """Start a store, on a free port if given 0, and give its port."""
        with _listen("The ranks' store", address, port, flag) as listener:
            self._store = await self._forkserver.fork(forkserver.STORE, [listener.fileno()])
            return int(listener.getsockname()[1])

    async def close_store(self) -> None:
        store, self._store = self._store, None
        if store:
            with contextlib.suppress(ProcessLookupError):
                os.kill(store, signal.SIGKILL)
                while True:  # until its port is free
                    os.kill(store, 0)
                    await asyncio.sleep(0.002)

    async def open_probe(self, address: str) -> int:
        """Listen for a moment, so that other nodes can try this address."""
        self._probe = _listen("A test of the network", address, 0, "--interface")
        return int(self._probe.getsockname()[1])

    async def close_probe(self) -> None:
        if self._probe:
            self._probe.close()

    async def probe_connect(self, host: str, port: int, seconds: float) -> str:
        """Why this node cannot connect there, or nothing."""
        return (await network.probe_connect(host, port, seconds)).failure

    async def own_address(self, name: str, flag: str) -> str:
        return await network.resolve_own(name, flag)

    async def open_ports(self) -> tuple[int | None, list[network.OpenPort]]:
        """The store's process id, and where this node's processes listen."""
        return self._store, await asyncio.to_thread(network.open_ports)

    async def read_usage(self, gpus: Mapping[int, Gpu | None]) -> list[Usage]:
        """What the processes with these ids use. In a thread, since it may wait for a driver."""
        from nbdist.node import usage

        return await asyncio.to_thread(usage.read, gpus)

    async def hold_buffer(self, name: str) -> BufferAddress | None:
        """Memory for a rank's snapshot, which outlives the rank. None where there is none such."""
        if name not in self._buffers and (buffer := SharedBuffer.create(name)):
            self._buffers[name] = buffer
        return self._buffers[name].address if name in self._buffers else None

    async def keep_buffers(self, names: list[str]) -> None:
        """Free all others, each in a thread, since a large one takes long."""
        others = [self._buffers.pop(name) for name in self._buffers.keys() - set(names)]
        await asyncio.gather(*(asyncio.to_thread(buffer.close) for buffer in others))

    async def fork_ranks(self, slots: list[int]) -> list[int]:
        """Start a rank in each slot, and give their process ids."""
        self._forking += 1
        try:
            return [await self._fork_rank(slot) for slot in slots]
        finally:
            self._forking -= 1
            if not self._forking:
                self._unclaimed_exits.clear()

    async def interrupt(self, runs: dict[int, int]) -> None:
        """Interrupt, in each slot, the RunRequest with this count."""
        for slot, run in runs.items():
            if slot in self._ranks:
                self._ranks[slot].interrupt(run)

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
        self._forkserver.kill_children()
        self._drop_ranks()

    async def serve(self, task: LauncherTask | None) -> None:
        """Serve until the head or the launcher tells us to leave, or is gone."""
        on_failure(lambda fact: self._post(AgentError(fact)))
        leaving = self._leaving
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                self._loop.add_signal_handler(number, leaving.set)

        def read_input() -> None:
            if not os.read(0, 4096):
                self._loop.remove_reader(0)
                if not (self._config.remote and self._welcomed):  # ssh may end in a mere cut
                    leaving.set()

        if not self._config.started_by_user:  # a launcher holds our input open
            self._loop.add_reader(0, read_input)
        try:
            await first_of(leaving.wait(), self._take_part(task))
        finally:
            await self.clear()
            self._forkserver.close()
            await self._head.cancel_abandoned_job()

    def _outlast_warnings(self, wanted: bool) -> None:
        def tell_head(number: int) -> None:
            self._terminated |= number == signal.SIGTERM
            self._post(Signalled(int(number)))

        if wanted:
            for number in processes.WARNINGS:
                self._loop.add_signal_handler(number, tell_head, number)
        else:
            self._loop.add_signal_handler(signal.SIGTERM, self._leaving.set)
            self._loop.remove_signal_handler(signal.SIGUSR1)

    async def _take_part(self, task: LauncherTask | None) -> None:
        await self._head.join(task)
        await self._head.converse(self._send, self._receive)

    async def _receive(self) -> None:
        while True:
            message = await self._head.receive()
            with reporting("A message from the head was dropped"):
                await self._handle(message)

    async def _handle(self, message: object) -> None:
        match message:
            case ToRanks(slots, bytes(request)):
                for slot in slots:
                    if slot in self._ranks:
                        self._ranks[slot].send(request)
            case bytes():
                self._tasks.start(self._dispatcher.answer_async(message, self._post))
                await asyncio.sleep(0)  # it begins before the next message, which keeps their order
            case _ if message != WELCOME:
                raise TypeError(f"Not a message for an agent: {type(message).__name__}")
            case _:
                self._welcomed = True
                if self._config.started_by_user:
                    print(f"{socket.gethostname()} joined {self._config.cluster}.", flush=True)

    async def _send(self) -> None:
        while True:
            self._posted.clear()
            while self._outbox:
                with reporting("A message for the head was dropped"):
                    await self._head.send(self._outbox.popleft())
            await self._posted.wait()

    def _post(self, message: Any) -> None:
        self._outbox.append(message)
        self._posted.set()

    def _emit(self, slot: int, events: list[RankEvent]) -> None:
        if not (self._outbox and isinstance(self._outbox[-1], FromRanks)):
            self._outbox.append(FromRanks([]))
        self._outbox[-1].events.extend((slot, event) for event in events)
        if events != [Began()]:  # the head needs that only with what follows it
            self._posted.set()

    def _congested(self) -> bool:
        return bool(self._outbox) and self._head.full

    async def _fork_rank(self, slot: int) -> int:
        ours, theirs = socket.socketpair()
        reading, writing = os.pipe()
        try:
            pid = await self._forkserver.fork(forkserver.RANK, [theirs.fileno(), writing])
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

    def _link(self, started: ForkserverProcess) -> ForkserverLink:
        # When a job ends, all its processes are signalled in turn. If ours is about to come, the
        # user should hear of the job's end, and not of the ranks that happened to go first.
        pause = _OWN_END_SECONDS if self._config.remote else 0.0

        def child_exited(pid: int, status: int) -> None:
            if pause and status in (-signal.SIGTERM, -signal.SIGKILL):
                self._loop.call_later(pause, self._child_exited, pid, status)
            else:
                self._child_exited(pid, status)

        def died(status: int) -> None:
            self._loop.call_later(pause, self._forkserver_died, started, status)

        return ForkserverLink(started, child_exited, died)

    def _child_exited(self, pid: int, status: int) -> None:
        slot = next((slot for slot, rank in self._ranks.items() if rank.pid == pid), None)
        if slot is not None:
            self._ranks.pop(slot).exited(status)
        elif pid == self._store:
            self._post(NodeFault("store", status, processes.log_tail(self._forkserver.started.log)))
        elif self._forking:
            self._unclaimed_exits[pid] = status

    def _forkserver_died(self, started: ForkserverProcess, status: int) -> None:
        if started is not self._forkserver.started:
            return
        self._post(NodeFault("fork server", status, processes.log_tail(started.log)))
        processes.kill_descendants()
        processes.reap_children()
        for slot in list(self._ranks):
            self._ranks.pop(slot).exited(-signal.SIGKILL)
        self._store = None

    def _drop_ranks(self) -> None:
        for rank in self._ranks.values():
            rank.close()
        self._ranks.clear()


def _listen(what: str, address: str, port: int, flag: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        return socket.create_server((address, port), family=family, backlog=4096)
    except OSError as error:
        raise network.cannot_listen(what, address, port, error.errno, flag) from None


def run(config: AgentConfig, started: ForkserverProcess, task: LauncherTask | None) -> NoReturn:
    async def serve() -> None:
        await Agent(config, started).serve(task)

    status, last_words = 0, ""
    try:
        asyncio.run(serve())
    except Dismissed as reason:
        last_words = str(reason) if config.started_by_user else ""
    except Error as error:
        tells_launcher = isinstance(error, HeadUnreachable) and not config.started_by_user
        status, last_words = HEAD_UNREACHABLE if tells_launcher else 1, str(error)
    except Exception:
        status, last_words = 1, traceback.format_exc()
    with contextlib.suppress(Exception):
        processes.kill_descendants()
        processes.reap_children()
    with contextlib.suppress(OSError):
        print(last_words, end="\n" if last_words else "", file=sys.stderr, flush=True)
    os._exit(status)
