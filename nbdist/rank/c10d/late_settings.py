"""Warns of NCCL settings that a cell makes when NCCL has already read its own."""

from __future__ import annotations

import os
import shlex
import sys

import torch.distributed as dist

from nbdist.rank.shell import interpreter

_PREFIXES = ("NCCL_", "TORCH_NCCL_")

_before: dict[str, str] | None = None  # None if the cell began with no NCCL group
_told: set[str] = set()


def install() -> None:
    interpreter.current().events.register("pre_execute", _remember)
    interpreter.current().events.register("post_execute", _warn)


def _remember() -> None:
    global _before
    _before = _settings() if dist.is_initialized() and "nccl" in dist.get_backend_config() else None


def _warn() -> None:
    if _before is None:
        return
    late = {k: v for k, v in _settings().items() if _before.get(k) != v and k not in _told}
    if late:
        _told.update(late)
        flags = " ".join(f"--env {shlex.quote(f'{name}={value}')}" for name, value in late.items())
        print(
            f"Warning: this cell set {', '.join(late)}, which may have no effect: the NCCL group "
            "was made before, and NCCL reads most settings only once.\n"
            f"To be sure, start new ranks, which loses their variables: %nbdist restart {flags}",
            file=sys.stderr,
        )


def _settings() -> dict[str, str]:
    return {name: os.environ[name] for name in sorted(os.environ) if name.startswith(_PREFIXES)}
