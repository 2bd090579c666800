"""A real agent, under the head's real pool of nodes, outlives what goes wrong in it."""

import asyncio
import pickle

import pytest
from joining import running_pool, until

from nbdist.errors import ClusterError
from nbdist.node.api import on_agent
from nbdist.protocol.events import ToRanks
from nbdist.protocol.rpc import RemoteName

FAULTS = """
import asyncio

async def in_a_callback(agent):
    asyncio.get_running_loop().call_soon(divmod, 1, 0)

async def in_a_message(agent):
    agent._post(lambda: "this cannot be pickled")

async def in_a_call(agent):
    raise SystemExit("leaving")
"""
MALFORMED = [
    b"not a pickle",
    *map(pickle.dumps, [None, {"leave": "no more keys"}, {"leave": 3, "failed": True}]),
    *map(pickle.dumps, [ToRanks(7, b""), ToRanks((0,), "text")]),
]


async def answers(pool, node):
    return await pool.call(node, on_agent.own_address, "127.0.0.1", "") == "127.0.0.1"


def test_a_malformed_message_from_the_head_is_reported_and_the_agent_goes_on(tmp_path):
    async def scenario():
        async with running_pool(tmp_path) as (pool, user):
            [node] = await until(lambda: pool.all)
            for message in MALFORMED:
                pool.agents.server.send_bytes(node.identity, message)
                assert await answers(pool, node)
                assert f"In the agent on {node.host}: A message from the head" in user.told.pop()
            assert user.faults == []

    asyncio.run(scenario())


def test_an_exception_in_the_agent_is_reported_and_the_agent_goes_on(tmp_path, monkeypatch):
    (tmp_path / "faults.py").write_text(FAULTS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    fail = RemoteName("faults")

    async def scenario():
        async with running_pool(tmp_path) as (pool, user):
            [node] = await until(lambda: pool.all)
            await pool.call(node, fail.in_a_callback)
            assert "A callback failed (ZeroDivisionError)" in (await until(lambda: user.told)).pop()
            await pool.call(node, fail.in_a_message)
            assert "A message for the head was dropped" in (await until(lambda: user.told)).pop()
            with pytest.raises(ClusterError, match="SystemExit: leaving"):
                await pool.call(node, fail.in_a_call)
            assert await answers(pool, node)
            assert user.faults == []

    asyncio.run(scenario())
