"""An agent's link to the head: finding it, being let in, and finding it again."""

import asyncio
import contextlib
import os
import pickle
import secrets
import socket
import time
from collections.abc import Callable, Coroutine
from typing import Any

import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from nbdist.errors import ClusterError, StartError
from nbdist.node import abandoned_job
from nbdist.protocol import transport
from nbdist.protocol.agent_config import AgentConfig
from nbdist.protocol.handshake import (
    RESUME,
    SILENCE_SECONDS,
    Handshake,
    LauncherTask,
    heartbeat_identity,
)
from nbdist.protocol.sequence import MessageSequence
from nbdist.system import network
from nbdist.system.environment import SOCKET_NAMES
from nbdist.system.tasks import first_of, reporting
from nbdist.version import __version__

_WELCOME_SECONDS = 60.0
_PROBE_SECONDS, _REDIAL_SECONDS, _PAUSE_SECONDS = 1.2, 5.0, 0.2
_HEAD_START_SECONDS = 0.2  # of each address over the next
_REFUSALS = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL

Job = Callable[[], Coroutine[Any, Any, None]]


class Dismissed(Exception):
    """The head has ended the cluster in good order."""


class HeadUnreachable(StartError):
    """None of the head's addresses has answered."""


class HeadLink:
    def __init__(self, config: AgentConfig) -> None:
        self.grace = 0.0  # for a head that has fallen silent. The head tells it.
        self._config = config
        self._identity = secrets.token_hex(8).encode()
        self._context = zmq.asyncio.Context.instance()
        self._socket = self._new_socket(self._identity)
        self._heartbeat: zmq.asyncio.Socket | None = None
        self._monitors: dict[zmq.asyncio.Socket, zmq.asyncio.Socket] = {}
        self._sequence = MessageSequence()
        self._host = socket.gethostname()
        self._head = config.addresses[0]
        self._connected = False
        self._waited_in_vain = False

    async def join(self, task: LauncherTask | None) -> None:
        """Raises StartError if the head cannot be reached, or refuses."""
        config = self._config
        own_ip = "127.0.0.1"
        if config.remote:
            self._head, own_ip = await self._find_head()
            if not await self._start_heartbeats(_WELCOME_SECONDS):
                raise StartError(
                    f"The head at {network.spell(*self._head)} refused {self._host}: its secret is "
                    "wrong.\nThe join file is damaged, or stale and from an earlier cluster. Copy "
                    "it again."
                )
        self._connect()
        place = config.place
        if config.place_variable:
            place = (place or 0) + int(os.environ[config.place_variable])
        handshake = Handshake(
            host=self._host,
            pid=os.getpid(),
            version=__version__,
            ticket_version=config.version,
            cluster=config.cluster,
            place=place,
            task=task,
            addresses=tuple(network.own_addresses()),
            own_ip=own_ip,
            head_ip=self._head[0],
            socket_names={name: os.environ[name] for name in SOCKET_NAMES if name in os.environ},
            has_folder=os.path.isdir(config.recipe.folder),
        )
        await self._socket.send(pickle.dumps(handshake.to_message()))

    async def converse(self, sending: Job, receiving: Job) -> None:
        """Run the jobs that send and receive, anew after each break. Raises as `receive` does, or
        ClusterError once the head is gone. A local agent learns that from its input."""

        async def talk() -> None:
            for frames in self._sequence.again():
                await self._socket.send_multipart(frames, copy=False)
            await sending()

        while True:
            await first_of(talk(), receiving(), self._until_broken())
            await self._reconnect()

    async def send(self, message: Any) -> None:
        frames = self._sequence.number(pickle.dumps(message, protocol=5))
        await self._socket.send_multipart(frames, copy=False)

    async def receive(self) -> Any:
        """The next message. Raises Dismissed, or ClusterError, if that tells the agent to go."""
        while True:
            *header, frame = await self._socket.recv_multipart(copy=False)
            with reporting("A message from the head could not be read"):
                if header and not self._sequence.take(header[0].buffer, len(frame)):
                    continue
                if self._sequence.owes_receipt and not self.full:
                    self._socket.send_multipart(self._sequence.receipt())
                message = pickle.loads(frame.buffer)
                break
        match message:
            case {"leave": str(reason), "failed": failed}:
                raise (ClusterError if failed else Dismissed)(reason)
        return message

    @property
    def full(self) -> bool:
        return not (self._connected and int(self._socket.get(zmq.EVENTS)) & zmq.POLLOUT)

    async def cancel_abandoned_job(self) -> None:
        """The last resort, for when all that would cancel the job has died with the head."""
        if self._config.cancel_job == "never" or self._heartbeat is None:
            return
        if (await network.probe_connect(*self._head, seconds=3)).refused:
            await abandoned_job.cancel()
        elif self._waited_in_vain:
            await abandoned_job.cancel_once_alone()

    def _new_socket(self, identity: bytes) -> zmq.asyncio.Socket:
        new = self._context.socket(zmq.DEALER)
        new.routing_id, new.sndhwm = identity, 16
        new.tcp_keepalive, new.tcp_keepalive_idle = 1, 60  # firewalls drop idlers
        new.reconnect_ivl = -1  # ZeroMQ would lose what was under way, and not say so
        return new

    def _connect(self) -> None:
        if self._config.remote:
            ends = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED
            self._monitors[self._socket] = self._socket.get_monitor_socket(ends)
        transport.connect(self._socket, *self._head, self._config.keys)
        self._connected = True

    def _close(self, old: zmq.asyncio.Socket) -> None:
        old.disable_monitor()
        self._monitors.pop(old).close(linger=0)
        old.close(linger=0)

    async def _until_broken(self) -> None:
        if self._heartbeat is None:
            await asyncio.Future()

        async def drain(heartbeat: zmq.asyncio.Socket) -> None:
            while True:  # the head sends here only to see whether we are connected
                await heartbeat.recv()

        assert self._heartbeat
        await first_of(drain(self._heartbeat), *map(self._next_event, self._monitors))
        self._connected = False
        await asyncio.sleep(_PAUSE_SECONDS)  # a dismissal, which says more, may be just behind

    async def _reconnect(self) -> None:
        """The old connection stays open until there is a new one, or the head would think that the
        agent had ended."""
        # The head's own wait may begin later than ours.
        deadline = time.monotonic() + self.grace + SILENCE_SECONDS
        while not self._waited_in_vain:
            last_try = time.monotonic() > deadline
            answer = await network.probe_connect(*self._head, seconds=_PROBE_SECONDS)
            if answer.refused:  # its machine is there, so the head has ended
                break
            if not answer.failure and await self._start_heartbeats(_REDIAL_SECONDS):
                self._close(self._socket)
                self._socket = self._new_socket(self._identity)
                self._connect()
                self._socket.send(pickle.dumps(RESUME))
                return
            self._waited_in_vain = last_try
            await asyncio.sleep(_PAUSE_SECONDS)
        raise ClusterError(
            f"{self._host} has lost its link to the head at {network.spell(*self._head)}.\n"
            "The cluster has ended, or has gone on without this node."
        )

    async def _find_head(self) -> tuple[tuple[str, int], str]:
        launched_from = {
            os.environ.get("SLURM_LAUNCH_NODE_IPADDR"),
            os.environ.get("SSH_CONNECTION", "").partition(" ")[0],
        }
        candidates = sorted(self._config.addresses, key=lambda each: each[0] not in launched_from)
        probes: dict[asyncio.Task[network.ConnectResult], tuple[str, int]] = {}
        while candidates or not all(each.done() for each in probes):
            if candidates:
                address = candidates.pop(0)
                probes[asyncio.create_task(network.probe_connect(*address))] = address
            pending = [each for each in probes if not each.done()]
            await asyncio.wait(pending, timeout=_HEAD_START_SECONDS, return_when="FIRST_COMPLETED")
            for each, address in probes.items():
                if each.done() and not each.result().failure:
                    for other in probes:
                        other.cancel()
                    return address, each.result().source
        raise self._unreachable({address: each.result() for each, address in probes.items()})

    def _unreachable(self, answers: dict[tuple[str, int], network.ConnectResult]) -> StartError:
        tried = " or ".join(f"{network.spell(*at)} ({a.failure})" for at, a in answers.items())
        fix = (
            "A firewall may be in the way. --interface chooses the network, and "
            "--rdzv-backend c10d --rdzv-endpoint HOST:PORT a port that is open."
        )
        if self._config.started_by_user and any(each.refused for each in answers.values()):
            fix = "The join file is stale: its cluster has ended. Use the file of a running one."
        return HeadUnreachable(f"{self._host} could not reach the head at {tried}.\n{fix}")

    async def _start_heartbeats(self, seconds: float) -> bool:
        """Whether the head has taken their connection in that time."""
        if self._heartbeat:
            self._close(self._heartbeat)
        # ZeroMQ's own thread sends and answers these, on a connection that no data can clog. So
        # neither a busy head nor a busy agent looks dead.
        heartbeat = self._heartbeat = self._new_socket(heartbeat_identity(self._identity))
        heartbeat.heartbeat_ivl = 1000
        heartbeat.heartbeat_ttl = SILENCE_SECONDS * 1000
        heartbeat.heartbeat_timeout = SILENCE_SECONDS * 1000
        heartbeat.rcvhwm = 0
        self._monitors[heartbeat] = heartbeat.get_monitor_socket(
            zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | _REFUSALS
        )
        with contextlib.suppress(asyncio.TimeoutError, zmq.ZMQError):
            transport.connect(heartbeat, *self._head, self._config.keys)
            event = await asyncio.wait_for(self._next_event(heartbeat), seconds)
            return event == zmq.EVENT_HANDSHAKE_SUCCEEDED
        return False

    async def _next_event(self, of: zmq.asyncio.Socket) -> int:
        return int(parse_monitor_message(await self._monitors[of].recv_multipart())["event"])
