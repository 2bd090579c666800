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


async def lose_the_agents(head, is_known):
    """A job's end is told several times, and any of that may come during the restart."""
    nodes, provide = head.nodes, head.nodes.provide
    [node] = nodes.all

    async def provide_after_late_news(*arguments):
        del nodes.provide
        nodes.report_fault("The job was cancelled.")
        head.nodes_changed(f"Lost the node {node.host}.")
        head.process_ended(node, "store", "The store was killed.")
        await provide(*arguments)

    if is_known:
        nodes.report_fault("The job was cancelled.")
    nodes.provide = provide_after_late_news
