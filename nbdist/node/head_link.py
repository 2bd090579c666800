"""An agent's link to the head: finding it, being let in, and noticing when it is gone."""

import asyncio
import os
import pickle
import secrets
import socket
import subprocess
from typing import Any

import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from nbdist.errors import ClusterError, StartError
from nbdist.protocol import transport
from nbdist.protocol.agent_config import AgentConfig
from nbdist.protocol.handshake import SILENCE_SECONDS, Handshake, LauncherTask, heartbeat_identity
from nbdist.system import network
from nbdist.system.environment import SOCKET_NAMES
from nbdist.system.tasks import BackgroundTasks, reporting
from nbdist.version import __version__

_HEAD_SILENCE_SECONDS = 15
_WELCOME_SECONDS = 60.0
_HEAD_START_SECONDS = 0.2  # of each address over the next
_REFUSALS = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL


class Dismissed(Exception):
    """The head has ended the cluster in good order."""


class HeadUnreachable(StartError):
    """None of the head's addresses has answered."""


class HeadLink:
    def __init__(self, config: AgentConfig) -> None:
        self._config = config
        self._identity = secrets.token_hex(8).encode()
        self._context = zmq.asyncio.Context.instance()
        self._socket = self._context.socket(zmq.DEALER)
        self._socket.sndhwm = 16
        self._socket.routing_id = self._identity
        self._socket.tcp_keepalive, self._socket.tcp_keepalive_idle = 1, 60  # firewalls drop idlers
        self._host = socket.gethostname()
        self._head: tuple[str, int] | None = None
        self._events: zmq.asyncio.Socket | None = None
        self._tasks = BackgroundTasks()

    async def join(self, task: LauncherTask | None) -> None:
        """Raises StartError if the head cannot be reached, or refuses."""
        config = self._config
        self._head, own_ip = config.addresses[0], "127.0.0.1"
        if config.remote:
            self._head, own_ip = await self._find_head()
            await self._start_heartbeats(self._head)
        transport.connect(self._socket, *self._head, config.keys)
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
        await self.send(handshake.to_message())

    async def send(self, message: Any) -> None:
        await self._socket.send(pickle.dumps(message, protocol=5), copy=False)

    async def receive(self) -> Any:
        """The next message. Raises Dismissed, or ClusterError, if that tells the agent to go."""
        while True:
            frame = await self._socket.recv(copy=False)
            with reporting("A message from the head could not be read"):
                message = pickle.loads(frame.buffer)
                break
        match message:
            case {"leave": str(reason), "failed": failed}:
                raise (ClusterError if failed else Dismissed)(reason)
        return message

    @property
    def full(self) -> bool:
        return not int(self._socket.get(zmq.EVENTS)) & zmq.POLLOUT

    async def watch(self) -> None:
        """Raises ClusterError once the head is gone. A local agent learns that from its input."""
        if self._events is None:
            await asyncio.Event().wait()
        assert self._head
        await self._next_event()
        await asyncio.sleep(0.2)  # a dismissal, which says more, may be just behind
        raise ClusterError(
            f"{self._host} has lost its link to the head at {network.spell(*self._head)}.\n"
            "The cluster has ended, or has gone on without this node."
        )

    async def cancel_abandoned_job(self) -> None:
        """The last resort, for when all that would cancel the job has died with the head."""
        if self._config.cancel_job == "never" or self._events is None or self._head is None:
            return
        answer = await network.probe_connect(*self._head, seconds=3)
        if answer.refused or (answer.failure and self._config.cancel_job == "unreachable"):
            try:
                subprocess.run(["scancel", os.environ["SLURM_JOB_ID"]], timeout=5)
            except (OSError, subprocess.TimeoutExpired) as error:
                print(f"Could not cancel the job: {error}", flush=True)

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

    async def _start_heartbeats(self, head: tuple[str, int]) -> None:
        # ZeroMQ's own thread sends and answers these, on a connection that no data can clog. So
        # neither a busy head nor a busy agent looks dead.
        heartbeat = self._context.socket(zmq.DEALER)
        heartbeat.routing_id = heartbeat_identity(self._identity)
        heartbeat.heartbeat_ivl = 1000
        heartbeat.heartbeat_ttl = SILENCE_SECONDS * 1000
        heartbeat.heartbeat_timeout = _HEAD_SILENCE_SECONDS * 1000
        heartbeat.rcvhwm = 0
        heartbeat.reconnect_ivl = self._socket.reconnect_ivl = -1  # a dropped node stays out
        self._events = heartbeat.get_monitor_socket(
            zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | _REFUSALS
        )
        try:
            transport.connect(heartbeat, *head, self._config.keys)
            event = await asyncio.wait_for(self._next_event(), _WELCOME_SECONDS)
        except (asyncio.TimeoutError, zmq.ZMQError):
            event = 0
        if event != zmq.EVENT_HANDSHAKE_SUCCEEDED:
            raise StartError(
                f"The head at {network.spell(*head)} refused {self._host}: its secret is wrong.\n"
                "The join file is damaged, or stale and from an earlier cluster. Copy it again."
            )

        async def drain() -> None:  # the head sends here only to see whether we are connected
            while True:
                await heartbeat.recv()

        self._tasks.start(drain())

    async def _next_event(self) -> int:
        assert self._events is not None
        return int(parse_monitor_message(await self._events.recv_multipart())["event"])
