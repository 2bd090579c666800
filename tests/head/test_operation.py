import asyncio
import pickle

import pytest

from nbdist.display.views import View
from nbdist.errors import Interrupted
from nbdist.head.operation import Operation
from nbdist.output.events import Clear, Display, Text

PICTURE = Display({"text/plain": "figure", "image/png": "A" * 100_000})


class Watcher(View):
    seen = 0

    def look(self, operation):
        """Gives the size of what the head sent."""
        progress = asyncio.run(operation.watch(self.seen, 0))
        self.seen = progress.version
        self.update(progress, "")
        return len(pickle.dumps(progress))

    def show_live(self):
        pass

    show_record = show_live


@pytest.fixture
def operation():
    operation = Operation(1)
    operation.record([0, 1])
    return operation


def test_only_ranks_that_spoke_are_sent_until_the_end(operation):
    operation.add_output(0, Text("stdout", "a\n"))
    first = asyncio.run(operation.watch(0, 0))
    operation.add_output(1, Text("stdout", "b\n"))
    operation.add_output(2, Text("stdout", "not shown\n"))
    second = asyncio.run(operation.watch(first.version, 0))
    operation.finish()
    last = asyncio.run(operation.watch(second.version, 0))
    assert [set(each.outputs) for each in (first, second, last)] == [{0}, {1}, {0, 1}]


def test_each_watcher_is_sent_a_picture_once(operation):
    early, late = Watcher(), Watcher()
    operation.add_output(0, PICTURE)
    assert early.look(operation) > 100_000
    operation.add_output(0, Text("stdout", "more\n"))
    assert early.look(operation) < 1000
    assert late.look(operation) > 100_000
    assert early.outputs[0].head[0].data == late.outputs[0].head[0].data == PICTURE.data


def test_a_picture_that_comes_back_after_a_clear_is_sent_again(operation):
    watcher = Watcher()
    for event in (PICTURE, Clear(wait=False), PICTURE):
        operation.add_output(0, event)
        watcher.look(operation)
    assert watcher.outputs[0].head[0].data == PICTURE.data


def test_an_interrupt_cancels_the_job_that_is_waited_for(operation):
    async def interrupt_a_job():
        job = asyncio.ensure_future(asyncio.Event().wait())
        asyncio.get_running_loop().call_soon(operation.interrupt)
        with pytest.raises(Interrupted, match="gave up"):
            await operation.unless_interrupted(job, "gave up")
        return job.cancelled()

    assert asyncio.run(interrupt_a_job())
