"""Something that takes a while, such as a start or a cell. The kernel watches and interrupts it."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import Awaitable, Iterable, Iterator
from typing import Any, TypeVar

from nbdist.errors import Interrupted
from nbdist.head.state import log
from nbdist.metrics.plots import chart_of
from nbdist.metrics.store import MetricStore
from nbdist.output.events import Clear, Display, Text
from nbdist.output.transcript import Entry, Output, Shown, Transcript
from nbdist.protocol.metrics import Chart
from nbdist.protocol.status import Note, Progress

T = TypeVar("T")

_CHART_SECONDS = 0.5


class Operation:
    def __init__(self, number: int, unattended: bool = False) -> None:
        self.number = number
        self.cell = number  # the operation whose cell it sees to, which an outage may have ended
        self.unattended = unattended  # the head began it by itself, and no kernel shows it
        self.hosts: dict[int, str] = {}
        self.interrupts = 0
        self.needs_all_ranks = True  # so that an outage ends it
        self.earlier: dict[int, Output] = {}
        self.status = ""
        self._notes: list[Note] = []
        self._aftermath: list[str] | None = None
        self._states: dict[int, str] = {}
        self._transcripts: dict[int, Transcript] = {}
        self._changed_at: dict[int, int] = {}  # the version in which each rank last spoke
        self._sent_at: dict[int, dict[str, int]] = {}  # by rank, each picture's first version
        self._logged: dict[str, None] = {}  # the names, in their order
        self._store: MetricStore | None = None
        self._chart_is_stale = False
        self._chart: Chart | None = None
        self._charted_at, self._next_chart = 0, 0.0  # a version, and a time
        self._version = 1
        self._delivered = 0  # the last version that a kernel has been given
        self._answered = 0  # the last version that the user had been shown at an interrupt
        self._interrupted: asyncio.Future[None] | None = None
        self._finished = asyncio.Event()
        self._value: Any = None
        self._error: BaseException | None = None

    @property
    def done(self) -> bool:
        return self._finished.is_set()

    @property
    def notes(self) -> tuple[Note, ...]:
        return tuple(self._notes)

    @contextlib.contextmanager
    def without_all_ranks(self) -> Iterator[None]:
        before, self.needs_all_ranks = self.needs_all_ranks, False
        try:
            yield
        finally:
            self.needs_all_ranks = before

    @contextlib.contextmanager
    def seeing_to(self, cell: int) -> Iterator[None]:
        before, self.cell = self.cell, cell
        try:
            yield
        finally:
            self.cell = before

    @contextlib.contextmanager
    def undoing(self) -> Iterator[list[str]]:
        """The variables will be restored. Gives what `aftermath` has held back meanwhile."""
        before, self._aftermath = self._aftermath, []
        try:
            yield self._aftermath
        finally:
            self._aftermath = before

    def aftermath(self, *lines: str) -> str:
        """What a failure has left of the variables, unless that is about to be undone."""
        text = "\n".join(filter(None, lines))
        if self._aftermath is None:
            return text
        self._aftermath += filter(None, [text])
        return ""

    @contextlib.contextmanager
    def past_interrupts(self) -> Iterator[None]:
        """Those so far were meant for the cell, and not for what must follow it."""
        before, self.interrupts = self.interrupts, 0
        try:
            yield
        finally:
            self.interrupts += before

    def say(self, status: str) -> None:
        """Set the line that tells the user what is being waited for. It is not saved."""
        if status != self.status:
            self.status = status
            self._version += 1

    def note(self, text: str, warning: bool = False) -> None:
        """Add a line that stays in the cell's output."""
        if Note(text, warning) not in self._notes:
            self._notes.append(Note(text, warning))
            self._version += 1

    def set_state(self, rank: int, state: str) -> None:
        if self._states.get(rank) != state:
            self._states[rank] = state
            self._version += 1

    def state(self, rank: int) -> str | None:
        return self._states.get(rank)

    def record(self, ranks: Iterable[int]) -> None:
        """Keep these ranks' output."""
        ranks = list(ranks)
        self._transcripts = {rank: Transcript(len(ranks)) for rank in ranks}

    def add_output(self, rank: int, event: Text | Display | Clear) -> None:
        if rank in self._transcripts:
            self._transcripts[rank].add(event)
            self._version += 1
            self._changed_at[rank] = self._version

    def add_to_chart(self, store: MetricStore, names: Iterable[str]) -> None:
        self._logged.update({name: None for name in names if name in store.metrics})
        self._store, self._chart_is_stale = store, True

    def _renew_chart(self) -> None:
        if store := self._store:
            began = time.monotonic()
            self._chart = chart_of(store, self._logged, live=not self.done)
            self._chart_is_stale = False
            self._charted_at = self._version = self._version + 1
            # The head spends a tenth of its time on this at most.
            self._next_chart = began + max(_CHART_SECONDS, 10 * (time.monotonic() - began))

    def warn_of_interrupt(self, text: str, status: str) -> int:
        """Say what the next interrupt will cost. Gives a ticket for `is_confirmed`."""
        log.info("Warning of the next interrupt: %s", status)
        self.note(text, warning=True)
        self.say(status)
        self._version += 1
        return self._version

    def is_confirmed(self, ticket: int) -> bool:
        """Whether the user has interrupted with that warning before their eyes."""
        return self._answered >= ticket

    def interrupt(self, shown: int | None = None) -> None:
        """`shown` is the version that the user had then, if the kernel knows it."""
        self.interrupts += 1
        self._answered = max(self._answered, self._delivered if shown is None else shown)
        interrupted, self._interrupted = self._interrupted, None
        if interrupted:
            interrupted.set_result(None)

    def next_interrupt(self) -> asyncio.Future[None]:
        """For `asyncio.wait`. All waiters share it, so none may cancel it."""
        self._interrupted = self._interrupted or asyncio.Future()
        return self._interrupted

    async def unless_interrupted(self, job: Awaitable[T], message: str) -> T:
        """Wait for a job. Any interrupt cancels it, and raises Interrupted with the message."""
        working = asyncio.ensure_future(job)
        try:
            either: list[asyncio.Future[Any]] = [working, self.next_interrupt()]
            timeout = 0 if self.interrupts else None
            await asyncio.wait(either, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
            if working.done():
                return working.result()
            working.cancel()
            await asyncio.wait([working])
            raise Interrupted(message)
        finally:
            working.cancel()

    def finish(self, value: Any = None, error: BaseException | None = None) -> None:
        self._value, self._error = value, error
        self.status = ""
        self._version += 1
        self._finished.set()
        self._renew_chart()

    async def watch(self, seen: int, seconds: float) -> Progress:
        """What has changed since version `seen`, once it is done or some time has passed."""
        if not self.done:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._finished.wait(), seconds)
        outputs = {
            rank: transcript.output(whole=self.done)
            for rank, transcript in self._transcripts.items()
            if self._changed_at.get(rank, 0) > (0 if self.done else seen)
        }
        if not self.done:
            outputs = {
                rank: self._with_new_pictures(rank, seen, each) for rank, each in outputs.items()
            }
        if self._chart_is_stale and time.monotonic() >= self._next_chart:
            self._renew_chart()
        self._delivered = self._version
        return Progress(
            operation=self.number,
            version=self._version,
            status=self.status,
            notes=self.notes,
            states=dict(self._states),
            outputs=outputs,
            earlier=self.earlier if self.done else {},
            done=self.done,
            value=self._value,
            error=self._error,
            hosts=self.hosts,
            chart=self._chart if self._charted_at > seen else None,
        )

    def _with_new_pictures(self, rank: int, seen: int, output: Output) -> Output:
        """Empties the displays that the watcher has, so that each is sent only once."""
        before = self._sent_at.get(rank, {})
        sent_at = self._sent_at[rank] = {}

        def once(entry: Entry) -> Entry:
            if not isinstance(entry, Shown):
                return entry
            sent_at[entry.digest] = before.get(entry.digest, self._version)
            return Shown(entry.digest, {}) if sent_at[entry.digest] <= seen else entry

        head, tail = tuple(map(once, output.head)), tuple(map(once, output.tail))
        return dataclasses.replace(output, head=head, tail=tail)
