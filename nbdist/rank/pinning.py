"""Pins a rank to its CPUs, memory and GPU, and sets its thread counts.

It can be imported before torch.
"""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any

from nbdist.placement.bind import openmp_binding
from nbdist.placement.layout import Observed

if TYPE_CHECKING:
    import torch

    from nbdist.placement.plan import RankPlacement

_OPENMP = "OMP_NUM_THREADS"
_BLAS = {"mkl": "MKL_NUM_THREADS", "openblas": "OPENBLAS_NUM_THREADS", "blis": "BLIS_NUM_THREADS"}
_THREAD_VARIABLES = (_OPENMP, *_BLAS.values(), "NUMEXPR_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
# An OpenMP runtime picks its places as it loads, from the whole node. If it bound threads to them,
# every forked rank would sit on the same cores.
_NO_OPENMP_BINDING = {"OMP_PROC_BIND": "false", "KMP_AFFINITY": "disabled"}

# Linux's NUMA memory policy, by system call: libc has no wrapper and libnuma may be absent.
_PREFERRED = 1  # MPOL_PREFERRED: other nodes serve when this one is full
_NODES = 1024
_BITS = 8 * ctypes.sizeof(ctypes.c_ulong)
_Mask = ctypes.c_ulong * (_NODES // _BITS)
# set_mempolicy and get_mempolicy
_NUMBERS = {"x86_64": (238, 239), "aarch64": (237, 236), "ppc64le": (261, 260)}
_CALLS = _NUMBERS.get(os.uname().machine) if sys.platform == "linux" else None

_placement: RankPlacement | None = None


def import_environment(environ: Mapping[str, str]) -> dict[str, str]:
    """Variables to hold while torch and numpy load, so that neither starts or binds a thread."""
    held = dict.fromkeys((_OPENMP, *_BLAS.values()), "1")
    if openmp_binding(environ):
        held |= _NO_OPENMP_BINDING
    return held


def prepare() -> None:
    """Do once, after the imports and before the fork, what would be slow in each rank."""
    _thread_pools()


def apply(placement: RankPlacement, threads_flag: int | None) -> torch.device:
    """Call first in a new rank: threads and memory that come later inherit all this."""
    import torch

    global _placement
    _placement = placement
    if placement.pinned and hasattr(os, "sched_setaffinity"):
        for thread in _thread_ids():
            with suppress(OSError):  # a sandbox may refuse; `observe` then shows the truth
                os.sched_setaffinity(thread, placement.cpus)
    if placement.memory_node is not None:
        _prefer_node(placement.memory_node)
    _set_thread_counts(placement.threads, threads_flag)
    if placement.gpu is None:
        return torch.device("cpu")
    select_device()
    return torch.device("cuda", placement.gpu)


def select_device() -> None:
    """Make the rank's GPU current in this thread. CUDA starts every new thread on GPU 0."""
    import torch

    if _placement is not None and _placement.gpu is not None:
        torch.cuda.set_device(_placement.gpu)


def observe() -> Observed:
    """Call on the thread that runs cells: the device and the memory policy are per thread."""
    import torch

    cpus: set[int] = set()
    if hasattr(os, "sched_getaffinity"):
        for thread in _thread_ids():
            with suppress(ProcessLookupError):
                cpus |= os.sched_getaffinity(thread)
    gpu = pci = None
    if torch.cuda.is_initialized():
        gpu = torch.cuda.current_device()
        card: Any = torch.cuda.get_device_properties(gpu)  # the stubs lack its PCI fields
        pci = f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0"
    threads = torch.get_num_threads()
    return Observed(tuple(sorted(cpus)), threads, gpu, pci, _preferred_node())


def _set_thread_counts(planned: int, flag: int | None) -> None:
    import torch

    # As torch does, take MKL's variable for its own threads if OpenMP's is not there.
    default = flag or _users_count(_OPENMP) or _users_count(_BLAS["mkl"]) or planned
    counts = {name: flag or _users_count(name) or default for name in _THREAD_VARIABLES}
    for name, number in counts.items():
        if flag or not _users_count(name):
            os.environ[name] = str(number)
    torch.set_num_threads(default)
    for library in _thread_pools():
        number = counts.get(_BLAS.get(library.internal_api, ""), default)
        if library.num_threads != number:
            library.set_num_threads(number)


def _users_count(name: str) -> int:
    outermost = os.environ.get(name, "").partition(",")[0].strip()
    return int(outermost) if outermost.isdecimal() else 0


@cache
def _thread_pools() -> list[Any]:
    """The loaded BLAS and OpenMP libraries. A preloaded package may bring its own."""
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().lib_controllers)


def _thread_ids() -> Iterable[int]:
    try:
        return [int(name) for name in os.listdir("/proc/self/task")]
    except OSError:
        return [0]


def _prefer_node(node: int) -> None:
    """Prefer a node in this thread and all that it starts. A container may forbid it."""
    if _CALLS and node < _NODES and _policy()[0] == 0:  # the user's own numactl wins
        mask = _Mask()
        mask[node // _BITS] = 1 << node % _BITS
        _system_call(_CALLS[0], _PREFERRED, ctypes.addressof(mask), _NODES + 1)


def _preferred_node() -> int | None:
    mode, nodes = _policy()
    return nodes.bit_length() - 1 if mode == _PREFERRED and nodes else None


def _policy() -> tuple[int, int]:
    mode, mask = ctypes.c_int(), _Mask()
    if _CALLS:
        _system_call(_CALLS[1], ctypes.addressof(mode), ctypes.addressof(mask), _NODES + 1, 0, 0)
    return mode.value, sum(word << place * _BITS for place, word in enumerate(mask))


def _system_call(*arguments: int) -> None:
    ctypes.CDLL(None).syscall(*map(ctypes.c_long, arguments))
