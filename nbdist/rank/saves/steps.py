"""What a rank's steps in a save and in a load have in common."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import ParamSpec, TypeVar

import torch

from nbdist.identity import context
from nbdist.protocol.saves import Refusal
from nbdist.rank.saves import progress
from nbdist.saves.files import SaveError
from nbdist.saves.manifest import Platform

P = ParamSpec("P")
T = TypeVar("T")

_PATIENCE_S = 3.0  # for a shared file system to show what another node has written
_NO_ROOM = (
    "There is no room on the GPU for the saved variables beside those that the ranks have.\n"
    "Delete those, or get empty ranks with %nbdist restart, and load again."
)


def step(function: Callable[P, T]) -> Callable[P, T | Refusal]:
    @wraps(function)
    def refusing(*args: P.args, **kwargs: P.kwargs) -> T | Refusal:
        try:
            return function(*args, **kwargs)
        except SaveError as error:
            return Refusal(str(error))
        except torch.OutOfMemoryError:
            return Refusal(_NO_ROOM)
        finally:
            progress.begin(0)

    return refusing


def platform() -> Platform:
    python = ".".join(map(str, sys.version_info[:2]))
    return Platform(str(torch.__version__).partition("+")[0], python, context().device.type)


def sees(file: Path) -> bool:
    """Whether this node has a file that the head has."""
    deadline = time.monotonic() + _PATIENCE_S
    while not os.path.exists(file) and time.monotonic() < deadline:
        for folder in reversed(file.parents[:3]):  # NFS remembers that a name was not there
            with suppress(OSError):
                os.listdir(folder)
        time.sleep(0.1)
    return os.path.exists(file)
