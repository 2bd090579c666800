"""Puts the ranks' prompts, from `input()` and pdb, to the user."""

import contextlib
import getpass
import signal
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping

from nbdist.cluster import interrupts
from nbdist.cluster.connection import HeadConnection
from nbdist.display.views import View
from nbdist.errors import ClusterError
from nbdist.head.api import on_head
from nbdist.protocol.events import DEBUGGING, READING_INPUT, Question
from nbdist.protocol.rpc import bind
from nbdist.rank.api import on_rank
from nbdist.text.ranges import label

# A rank that is being stepped through keeps its turn this long. Its step may be a collective that
# needs the ranks that wait for their turn.
_TURN_SECONDS = 1.5
_ANSWER_SECONDS = 5
_LOOK_SECONDS = 0.25


class PromptRelay:
    def __init__(
        self, connection: HeadConnection, operation: int, view: View, asked: interrupts.Interrupts
    ) -> None:
        self._connection = connection
        self._operation = operation
        self._view = view
        self._interrupts = asked
        self._inputs: Counter[int] = Counter()  # how many each rank has read
        self._answers: dict[tuple[int, str], str | None] = {}
        self._turn: tuple[int, float] = (-1, 0.0)  # whose, and until when

    def serve(self, states: Mapping[int, str]) -> None:
        waiting: dict[str, list[int]] = {READING_INPUT: [], DEBUGGING: []}
        for rank in sorted(states):
            waiting.get(states[rank], []).append(rank)
        with contextlib.suppress(ClusterError):  # a rank has died, which the cell will report
            for rank in waiting[READING_INPUT]:
                self._read_input(rank)
            holder, until = self._turn
            if holder in waiting[DEBUGGING]:
                self._debug(holder)
            elif waiting[DEBUGGING] and time.monotonic() > until:
                self._debug(waiting[DEBUGGING][0])

    def _read_input(self, rank: int) -> None:
        """Ranks that reach the same prompt share one answer."""
        if self._interrupts.count or not (question := self._pending(rank)):
            return
        key = (self._inputs[rank], question.prompt)
        if key not in self._answers:
            self._answers[key] = self._ask(question, question.prompt)
        if not self._interrupts.count:
            self._inputs[rank] += 1
            self._answer(rank, question, self._answers[key])

    def _debug(self, rank: int) -> None:
        if not (question := self._pending(rank)):
            return
        command = self._ask(question, f"{label([rank])} {question.prompt}")
        if not self._interrupts.count:
            self._answer(rank, question, command)
            leaves = command is None or command.strip() in ("c", "cont", "continue", "q", "quit")
            self._turn = (rank, 0.0 if leaves else time.monotonic() + _TURN_SECONDS)

    def _ask(self, question: Question, prompt: str) -> str | None:
        """The user's answer, or None where nobody can be asked."""
        if threading.current_thread() is not threading.main_thread():
            return None
        self._view.make_way_for_prompt()
        prompt = prompt.encode(errors="backslashreplace").decode()  # of a lone surrogate
        print(question.preface, end="", flush=True)
        try:
            with interrupts.raised(), self._until_the_cell_ends():
                return (getpass.getpass if question.secret else input)(prompt)
        except KeyboardInterrupt:
            self._interrupts.count += 1
        except (EOFError, NotImplementedError, OSError):
            pass
        return None

    @contextlib.contextmanager
    def _until_the_cell_ends(self) -> Iterator[None]:
        """Take the prompt down when a timeout or a death has ended the cell behind it."""
        answered = threading.Event()

        def watch() -> None:
            with contextlib.suppress(ClusterError):
                while not self._connection.request(on_head.requests.has_ended, self._operation):
                    if answered.wait(_LOOK_SECONDS):
                        return
            if not answered.is_set():
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

        watcher = threading.Thread(target=watch, name="nbdist-prompt", daemon=True)
        watcher.start()
        try:
            yield
        finally:
            answered.set()
            watcher.join()

    def _pending(self, rank: int) -> Question | None:
        pending = bind(on_rank.shell.prompts.pending)
        return self._connection.ask_ranks(pending, [rank], _ANSWER_SECONDS)[0]

    def _answer(self, rank: int, question: Question, text: str | None) -> None:
        answer = bind(on_rank.shell.prompts.answer, question.number, text)
        self._connection.ask_ranks(answer, [rank], _ANSWER_SECONDS)
