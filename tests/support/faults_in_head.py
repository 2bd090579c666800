"""Functions that tests have a real head run, with `cluster.request`."""

import asyncio


async def fail_in_background(head):
    async def tidy_up():
        raise KeyError("mislaid")

    await asyncio.wait([head.tasks.start(tidy_up())])


async def crash(head):
    """Break the one loop without which the head cannot go on."""
    head.ownership.idle_limit = "never"
    head.ownership.hand_to(head.ownership.token, 2**30)


async def leave(head, operation):
    raise SystemExit
