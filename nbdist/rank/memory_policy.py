"""Linux's NUMA memory policy, by system call: libc has no wrapper and libnuma may be absent."""

from __future__ import annotations

import ctypes
import os
import sys

_PREFERRED = 1  # MPOL_PREFERRED: other nodes serve when this one is full
_NODES = 1024
_BITS = 8 * ctypes.sizeof(ctypes.c_ulong)
_Mask = ctypes.c_ulong * (_NODES // _BITS)
# set_mempolicy and get_mempolicy
_NUMBERS = {"x86_64": (238, 239), "aarch64": (237, 236), "ppc64le": (261, 260)}
_CALLS = _NUMBERS.get(os.uname().machine) if sys.platform == "linux" else None


def prefer_node(node: int) -> None:
    """Prefer a node in this thread and all that it starts. A container may forbid it."""
    if _CALLS and node < _NODES and _policy()[0] == 0:  # the user's own numactl wins
        mask = _Mask()
        mask[node // _BITS] = 1 << node % _BITS
        _system_call(_CALLS[0], _PREFERRED, ctypes.addressof(mask), _NODES + 1)


def preferred_node() -> int | None:
    mode, nodes = _policy()
    return nodes.bit_length() - 1 if mode == _PREFERRED and nodes else None


def _policy() -> tuple[int, int]:
    mode, mask = ctypes.c_int(), _Mask()
    if _CALLS:
        _system_call(_CALLS[1], ctypes.addressof(mode), ctypes.addressof(mask), _NODES + 1, 0, 0)
    return mode.value, sum(word << place * _BITS for place, word in enumerate(mask))


def _system_call(*arguments: int) -> None:
    ctypes.CDLL(None).syscall(*map(ctypes.c_long, arguments))
