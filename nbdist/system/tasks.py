"""Work that nobody awaits. Its failure goes to the event loop's exception handler."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import Any


class BackgroundTasks:
    """Keeps tasks alive while they run, and reports one that fails."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, job: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(job, name=getattr(job, "__qualname__", None))
        self._tasks.add(task)
        task.add_done_callback(self._on_done)
        return task

    def cancel(self) -> Awaitable[object]:
        """Cancel them all. Await this for their end."""
        for task in self._tasks:
            task.cancel()
        return asyncio.gather(*self._tasks, return_exceptions=True)

    def _on_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            _report(f"The background task {task.get_name()} failed", error)


async def first_of(*jobs: Coroutine[Any, Any, Any]) -> None:
    """Run these until one ends or fails, and cancel the others."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        for task in tasks:
            task.cancel()


@contextlib.contextmanager
def reporting(fact: str) -> Iterator[None]:
    """An error inside the block ends only the block, and is reported with this fact."""
    try:
        yield
    except (Exception, KeyboardInterrupt, SystemExit) as error:
        _report(fact, error)


def on_failure(tell_user: Callable[[str], None]) -> None:
    """Log what fails in this loop's background, and pass on a line about it."""

    def handle(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        loop.default_exception_handler(context)
        # An answer that nobody has waited for is no news, and a callback's repr is no sentence.
        if (error := context.get("exception")) and "future" not in context:
            fact = "A callback failed" if "handle" in context else context["message"]
            tell_user(f"{fact} ({type(error).__name__})")

    asyncio.get_running_loop().set_exception_handler(handle)


def _report(fact: str, error: BaseException) -> None:
    asyncio.get_running_loop().call_exception_handler({"message": fact, "exception": error})
