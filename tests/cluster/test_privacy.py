import stat
from pathlib import Path

import psutil
import zmq

from nbdist import ipyparallel_adapter
from nbdist.head.api import on_head
from nbdist.protocol import transport
from nbdist.protocol.agent_config import Keys
from nbdist.protocol.rpc import bind_request, encode


def processes_of(cluster):
    head = psutil.Process(cluster.connection.process.pid)
    return [head, *head.children(recursive=True)]


def test_a_local_cluster_listens_on_loopback_only_and_shows_no_secret(cluster):
    cluster.client[:].execute("dist.barrier(dist.new_group())", block=True)
    processes = processes_of(cluster)
    listening = [
        each.laddr.ip
        for process in processes
        for each in process.net_connections()
        if each.status == psutil.CONN_LISTEN
    ]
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
        with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
            socket.linger = 0
            refusals = (
                zmq.EVENT_HANDSHAKE_FAILED_AUTH
                | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
                | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
            )
            with socket.get_monitor_socket(refusals) as monitor:
                if keys:
                    transport.connect(socket, "127.0.0.1", port, keys)
                else:
                    socket.connect(f"tcp://127.0.0.1:{port}")
                socket.send_multipart([b"", encode(0, bind_request(on_head.requests.describe))])
                ready = zmq.select([socket, monitor], [], [], 60)[0]
                socket.disable_monitor()
                assert ready
                return socket in ready

    assert answered(keys)
    assert not answered(None)
    assert not answered(Keys(keys.server_public, public, secret))
