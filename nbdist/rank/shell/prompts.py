"""`input()` and `getpass()` on a rank: the kernel fetches the question and brings the answer."""

from __future__ import annotations

import builtins
import getpass
import itertools
import os
import queue
import threading
from typing import Any

from nbdist.protocol.events import READING_INPUT, RUNNING, Question, State
from nbdist.rank.shell import output

_numbers = itertools.count()
_waiting: tuple[Question, queue.SimpleQueue[str | None]] | None = None
_rank_pid = 0


def install() -> None:
    global _rank_pid
    _rank_pid = os.getpid()

    def read(prompt: Any = "") -> str:
        return ask(READING_INPUT, str(prompt))

    def read_secret(prompt: str = "Password: ", stream: Any = None, **_: Any) -> str:
        return ask(READING_INPUT, str(prompt), secret=True)

    builtins.input = read
    getpass.getpass = read_secret


def ask(state: str, prompt: str, preface: str = "", secret: bool = False) -> str:
    global _waiting
    if os.getpid() != _rank_pid or threading.current_thread() is not threading.main_thread():
        raise EOFError("Only the thread that runs a rank's cells can ask for input.")
    answers: queue.SimpleQueue[str | None] = queue.SimpleQueue()
    try:
        _waiting = (Question(next(_numbers), prompt, preface, secret), answers)
        output.send(State(state))
        text = answers.get()
    finally:
        _waiting = None
        output.send(State(RUNNING))
    if text is None:
        raise EOFError("Nobody can be asked: the cell runs in the background or without a user.")
    return text


def pending() -> Question | None:
    waiting = _waiting
    return waiting and waiting[0]


def answer(number: int, text: str | None) -> None:
    global _waiting
    if (waiting := _waiting) and waiting[0].number == number:
        _waiting = None
        waiting[1].put(text)
