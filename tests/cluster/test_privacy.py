import contextlib
import select
import socket
import stat
import time
from pathlib import Path

import psutil
import pytest
import zmq
from live_kernel import wait_until

import nbdist
from nbdist import ipyparallel_adapter
from nbdist.head.api import on_head
from nbdist.protocol import transport
from nbdist.protocol.agent_config import Keys
from nbdist.protocol.rpc import bind_request, encode


def processes_of(cluster):
    head = psutil.Process(cluster.connection.process.pid)
    return [head, *head.children(recursive=True)]


def addresses_of(processes):
    connections = (each for process in processes for each in process.net_connections())
    return [each.laddr for each in connections if each.status == psutil.CONN_LISTEN]


def ports_of(processes):
    return {each.port for each in addresses_of(processes)}


def test_a_local_cluster_listens_on_loopback_only_and_shows_no_secret(cluster):
    cluster.client[:].execute("dist.barrier(dist.new_group())", block=True)
    processes = processes_of(cluster)
    listening = [each.ip for each in addresses_of(processes)]
    assert len(listening) > 5
    assert set(listening) == {"127.0.0.1"}

    folder = Path(cluster.status().logs)
    [controller] = folder.glob("controller-*")
    secrets = [
        cluster.connection.process.keys.secret,
        ipyparallel_adapter.read_connections(controller)[0]["curve_serverkey"],
    ]
    cluster.run("import os; environ = dict(os.environ)")
    visible = [*cluster.pull("environ", rank=0).values()]
    visible += [text for each in processes for text in (*each.cmdline(), *each.environ().values())]
    assert not [text for text in visible for secret in secrets if secret in text]
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert {stat.S_IMODE(file.stat().st_mode) for file in controller.glob("security/*")} == {0o600}


def test_a_client_without_the_keys_is_turned_away(cluster):
    port, keys = cluster.connection.process.port, cluster.connection.process.keys
    public, secret = (key.decode() for key in zmq.curve_keypair())

    def answered(keys):
        with zmq.Context() as context, context.socket(zmq.DEALER) as client:
            client.linger = 0
            refusals = (
                zmq.EVENT_HANDSHAKE_FAILED_AUTH
                | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
                | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
            )
            with client.get_monitor_socket(refusals) as monitor:
                if keys:
                    transport.connect(client, "127.0.0.1", port, keys)
                else:
                    client.connect(f"tcp://127.0.0.1:{port}")
                request = [b"", encode(0, bind_request(on_head.requests.describe))]
                with contextlib.suppress(zmq.Again):  # it may have been refused already
                    client.send_multipart(request, zmq.NOBLOCK)
                ready = zmq.select([client, monitor], [], [], 60)[0]
                client.disable_monitor()
                assert ready
                return client in ready

    assert answered(keys)
    assert not answered(None)
    assert not answered(Keys(keys.server_public, public, secret))


def test_a_stranger_at_the_nodes_port_of_a_local_cluster_is_only_logged(cluster, capsys):
    head = cluster.connection.process
    [port] = ports_of([psutil.Process(head.pid)]) - {head.port}
    with zmq.Context() as context, context.socket(zmq.DEALER) as client:
        transport.connect(client, "127.0.0.1", port, head.keys)
        wait_until(lambda: "its secret is wrong" in cluster.logs("head"))
    capsys.readouterr()
    cluster.run("pass")
    assert "".join(capsys.readouterr()) == ""


def is_dialled(ports):
    """ZeroMQ dials a lost peer every 0.1 to 0.2 s, and closes a socket in a thread of its own."""
    time.sleep(0.2)
    with contextlib.ExitStack() as stack:
        listeners = []
        for port in ports:
            with contextlib.suppress(OSError):  # another process has it by now
                listeners.append(stack.enter_context(socket.create_server(("127.0.0.1", port))))
        assert listeners
        return bool(select.select(listeners, [], [], 0.5)[0])


def test_nothing_dials_the_ports_of_an_ended_controller_or_a_dead_head():
    with nbdist.start(nproc=1, device="cpu") as cluster:
        before = ports_of(processes_of(cluster))
        assert cluster.client.ids == [0]
        controller = ports_of(processes_of(cluster)) - before
        assert controller
        cluster.restart()
        assert not is_dialled(controller)

        head = cluster.connection.process
        psutil.Process(head.pid).kill()
        wait_until(lambda: not head.alive)
        with pytest.raises(nbdist.ClusterError, match="head"):
            cluster.status()
        assert not is_dialled([head.port])
