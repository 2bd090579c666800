"""ipyparallel counts an engine from its first heartbeat, and drops requests until it connects."""

import nbdist

CONNECT_LATE = """
import asyncio, zmq
def late(socket, address, connect=zmq.Socket.connect):
    if socket.type != zmq.ROUTER:
        return connect(socket, address)
    zmq.Socket.connect = connect
    asyncio.get_event_loop().call_later(3, connect, socket, address)
if rank == 1:
    zmq.Socket.connect = late
"""


def test_the_first_request_reaches_an_engine_that_connects_late():
    with nbdist.start(nproc=2, device="cpu") as cluster:
        cluster.run(CONNECT_LATE)
        assert cluster.client.history == []
        assert cluster.client[:].pull("rank", block=False).get(timeout=20) == [0, 1]
