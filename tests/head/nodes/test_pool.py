"""Whom the head lets in, and what it does when a launcher fails."""

import asyncio
import json
import pickle
from pathlib import Path

import zmq
import zmq.asyncio
from joining import running_pool, until

import nbdist
from nbdist.launch import join_file
from nbdist.protocol import transport
from nbdist.protocol.handshake import WELCOME, Handshake
from nbdist.system.tasks import on_failure

RELEASED_JOIN_FILE = Path(__file__).parents[2] / "released" / "0.1.0" / "join.json"
GOOD = Handshake("node", 1, nbdist.__version__, nbdist.__version__, "test").to_message()
REFUSED = [
    ({}, "lacks the key 'host'"),
    ({**GOOD, "pid": "one"}, "pid cannot be"),
    ({**GOOD, "place": -1}, "place cannot be"),
    ({**GOOD, "task": {"launcher": "srun"}}, "lacks the key 'launch'"),
    ({**GOOD, "addresses": [{"interface": "a", "ip": "b", "network": "c"}]}, "malformed"),
    ({**GOOD, "socket_names": {"GLOO_SOCKET_IFNAME": b"eth0"}}, "socket_names cannot be"),
    ({"version": "0.1.0", "host": "old", "pid": 2}, "old (pid 2): it runs nbdist 0.1.0"),
]


async def shake_hands(path, message):
    """The head's answer. No heartbeats follow."""
    config = join_file.read(await until(lambda: path.exists() and path))
    with zmq.asyncio.Context() as context, context.socket(zmq.DEALER) as agent:
        transport.connect(agent, *config.addresses[0], config.keys)
        await agent.send(pickle.dumps(message))
        return pickle.loads(await agent.recv())


def external(tmp_path):
    options = {"launcher": "external", "standalone": True, "join_file": str(tmp_path / "join")}
    return running_pool(tmp_path, **options)


def test_a_malformed_handshake_is_refused_on_both_sides_and_takes_no_place(tmp_path):
    async def scenario():
        async with external(tmp_path) as (pool, user):
            for message, cause in REFUSED:
                answer = await shake_hands(tmp_path / "join", message)
                assert answer["failed"] and cause in answer["leave"]
                assert user.told[-1] == answer["leave"]
                assert not (pool.agents.linked or pool.membership.present or user.faults)
            assert await shake_hands(tmp_path / "join", GOOD) == WELCOME

    asyncio.run(scenario())


def test_a_silent_node_is_lost_even_if_its_launcher_fails_to_say_why(tmp_path):
    async def scenario():
        async with external(tmp_path) as (pool, user):
            on_failure(user.announce)
            (await until(lambda: pool.launcher)).lost = lambda *_: 1 / 0
            await shake_hands(tmp_path / "join", GOOD)
            await until(lambda: "Lost the node" in "".join(user.told + user.faults))
            assert "ZeroDivisionError" in "".join(user.told)
            assert not pool.membership.present

    asyncio.run(scenario())


def test_a_join_file_is_written_as_the_released_version_wrote_it(tmp_path):
    join_file.write(tmp_path / "join", join_file.read(RELEASED_JOIN_FILE))
    assert json.loads((tmp_path / "join").read_text()) == json.loads(RELEASED_JOIN_FILE.read_text())
