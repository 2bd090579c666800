"""Makes the ranks ipyparallel engines, when `cluster.client` is first used."""

from typing import Any

from nbdist.head.head import Head
from nbdist.head.ipyparallel_controller import Controller
from nbdist.head.operation import Operation
from nbdist.head.waiting import gather_ranks
from nbdist.rank.api import on_rank


async def connect(head: Head, operation: Operation) -> tuple[dict[str, Any], int]:
    """How a client connects, and how many engines it will find."""
    head.require_healthy()
    slots, running = [rank.slot for rank in head.ranks.all], head.controller
    if running and running.client and running.slots == slots and running.process.poll() is None:
        return running.client, len(slots)
    head.stop_controller()
    operation.say("Starting the ipyparallel controller")
    return await operation.unless_interrupted(_start(head, slots), "Interrupted."), len(slots)


async def _start(head: Head, slots: list[int]) -> dict[str, Any]:
    controller = head.controller = Controller(head.folder, head.nodes.head_address, slots)
    engine, client = await controller.connections()
    answers = head.ranks.call(head.ranks.all, on_rank.shell.interpreter.register_engine, engine)
    await gather_ranks(answers, head.options.start_timeout, None)
    controller.client = client
    return client
