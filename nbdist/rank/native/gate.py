"""Decides whether nbdist may read and write torch's C++ memory, and call its C++ functions.

A wrong guess there crashes a rank or corrupts its data. So it may only on a build of torch that
it was tested with, or on one that has passed the self-test in a child that is free to crash.
"""

import faulthandler
import os
import re
import resource
import select
import signal
import sys
import time
from typing import NoReturn

import torch

from nbdist.errors import OptionError
from nbdist.rank.native import memory
from nbdist.system import processes
from nbdist.system.environment import NATIVE, native_mode

TESTED = ("2.9.1", "2.13.0", "2.14.1", "2.16.0")

_DEADLINE_S = 30.0
_PASSED = "passed"

_refusal: OptionError | None = None


def settle(decided: str | None = None) -> None:
    """In the fork server, while it has one thread. A spawned rank is told what was `decided`."""
    global _refusal
    try:
        mode = native_mode(os.environ)
    except OptionError as error:
        _refusal, mode = error, "off"
    memory.closed = why_closed(mode) if decided is None else decided


def why_closed(mode: str) -> str:
    """Empty if the gate is open."""
    if mode == "off":
        return f"{NATIVE} is off"
    if sys.platform != "linux":
        return f"that needs Linux, and this is {sys.platform}"
    if mode == "auto" and is_tested(str(torch.__version__), os.uname().machine):
        return ""
    failure = self_test()
    return failure and f"on torch {torch.__version__} its self-test {failure}"


def is_tested(version: str, machine: str) -> bool:
    """Only pytorch.org's own wheels end so. A nightly or a vendor's build may differ anywhere."""
    wheel = re.fullmatch(r"([\d.]+)\+(?:cpu|cu\d+)", version)
    return machine == "x86_64" and wheel is not None and wheel[1] in TESTED


def warnings() -> list[str]:
    """Raises OptionError for a bad switch, now that there is a user to hear it."""
    if _refusal:
        raise _refusal
    if not memory.closed:
        return []
    return [
        f"nbdist leaves torch's C++ memory alone: {memory.closed}.\n"
        "On gloo, a hang inside torch's C++ code, as in DDP's backward, then gets no verdict, so "
        "interrupt it yourself. A few waits, such as a recv from any rank, end only with a second "
        "interrupt, which replaces the rank. A message that is too long for its tensor kills the "
        "receiver. On NCCL, ranks that wait for each other in a call such as .item() get no "
        "verdict. On any backend, each heal leaves the old groups' threads behind."
    ]


def self_test() -> str:
    """How it failed. Empty if it passed."""
    reading, writing = os.pipe()
    try:
        child = os.fork()
        if not child:
            _be_tested(writing)
    except OSError as error:
        os.close(reading)
        return f"could not start ({error})"
    finally:
        os.close(writing)
    deadline, said, ended = time.monotonic() + _DEADLINE_S, b"", False
    while not ended and select.select([reading], [], [], max(0, deadline - time.monotonic()))[0]:
        more = os.read(reading, 4096)
        said, ended = said + more, not more
    os.close(reading)
    os.kill(child, signal.SIGKILL)  # one that is already dying keeps its status
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    step, _, problem = (said.decode().splitlines() or ["starting"])[-1].partition("\t")
    if step == _PASSED:
        return ""
    if problem:
        return f"failed at {step} ({problem})"
    return f"{processes.describe_exit(status) if ended else 'hung'} at {step}"


def _be_tested(pipe: int) -> NoReturn:
    """Write a line before each step, so that the last one says where it ended."""
    step = "starting"
    try:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the fork server's would remove its folder
        processes.signal_on_parent_death(signal.SIGKILL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler.disable()
        for output in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), output)
        memory.closed = ""
        from nbdist.rank.native.self_test import STEPS

        for step, run in STEPS.items():
            os.write(pipe, f"{step}\n".encode())
            run()
        os.write(pipe, f"{_PASSED}\n".encode())
    except BaseException as error:
        summary = (str(error.__cause__ or error).splitlines() or [""])[0] or type(error).__name__
        os.write(pipe, f"{step}\t{summary}\n".encode(errors="replace"))
    finally:
        os._exit(0)
