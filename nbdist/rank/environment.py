"""The environment that the rank started with. `os.environ` is the user's to change.

nbdist reads its settings here, and torch, gloo and NCCL are shown them while it connects.
"""

import ctypes
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from nbdist.system.environment import TORCHRUN_VARIABLES

# What the backends, their network plug-ins and the GPU's libraries read.
_PREFIXES = (
    *("TORCH_", "TORCHELASTIC_", "GLOO_", "NCCL_", "RCCL_", "UCX_", "UCC_", "FI_", "OFI_"),
    *("CUDA_", "HIP_", "ROCR_", "HSA_"),
)

started: dict[str, str] = {}

_getenv = ctypes.PyDLL(None).getenv
_getenv.restype = ctypes.c_char_p


def remember() -> None:
    """Once the rank is set up, and before any code of the user's."""
    started.update(os.environ)


def assign(values: Mapping[str, str]) -> None:
    """Change settings. Where the user has set or removed one, `os.environ` keeps that."""
    for name, value in values.items():
        if os.environ.get(name) == started.get(name):
            os.environ[name] = value
        started[name] = value


def set_default(name: str, value: str) -> None:
    """Unless the rank was started with a value."""
    assign({name: started.get(name, value)})


def store_address() -> tuple[str, int]:
    return started["MASTER_ADDR"], int(started["MASTER_PORT"])


def temporary_folder() -> str | None:
    folders = (*(started.get(name, "") for name in ("TMPDIR", "TEMP", "TMP")), "/tmp")
    return next((each for each in folders if os.access(each, os.W_OK)), None)


@contextmanager
def as_started(names: Iterable[str] | None = None) -> Iterator[None]:
    """By default, all that bears on connecting. The user's threads go on seeing the rest."""
    if names is None:
        real = _real_names()
        theirs = (name for name in {*started, *os.environ, *real} if name.startswith(_PREFIXES))
        names = {*theirs, *TORCHRUN_VARIABLES, *(started.keys() - real)}
    with holding({name: started.get(name) for name in names}):
        yield


@contextmanager
def holding(values: Mapping[str, str | None]) -> Iterator[None]:
    """None removes a variable. After `os.putenv`, Python and C see different values."""
    seen = {name: (os.environ.get(name), _real_value(name)) for name in values}
    # Only what must: another thread's getenv is not safe beside a change.
    changed = {name: both for name, both in seen.items() if set(both) != {values[name]}}
    try:
        for name in changed:
            _set(name, values[name], values[name])
        yield
    finally:
        for name, both in changed.items():
            _set(name, *both)


def _set(name: str, in_python: str | None, in_c: str | None) -> None:
    if in_python is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = in_python
    if in_c is None:
        os.unsetenv(name)
    else:
        os.putenv(name, in_c)


def _real_value(name: str) -> str | None:
    value = _getenv(os.fsencode(name))
    return None if value is None else os.fsdecode(value)


def _real_names() -> set[str]:
    try:
        entries = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.PyDLL(None), "environ")
    except ValueError:
        return set(os.environ)
    found: list[bytes] = []
    while entries and (entry := entries[len(found)]) is not None:
        found.append(entry.partition(b"=")[0])
    return set(map(os.fsdecode, found))
