"""Sets the environment that NCCL needs here, and warns of settings that a cell makes too late."""

import os
import shlex
import sys
from contextlib import AbstractContextManager

import torch.distributed as dist

from nbdist.rank import environment
from nbdist.rank.c10d import torch_private
from nbdist.rank.shell import interpreter

# By default torch's watchdog ends the process, and its variables with it.
_DEFAULTS = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",  # or it sleeps for a minute with a lock held
    "TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING": "0",  # `pair_backend` sees to that
}
_PREFIXES = ("NCCL_", "TORCH_NCCL_")

_before: dict[str, str] | None = None  # None if the cell began with no NCCL group
_told: set[str] = set()


def set_defaults() -> None:
    """Before the first group is made. What the user has set stands."""
    prefix = "NCCL" if torch_private.is_old_nccl("nccl") else "FR"
    for name, value in {**_DEFAULTS, f"TORCH_{prefix}_DUMP_ON_TIMEOUT": "0"}.items():
        environment.set_default(name, value)


def harmless_watchdog() -> AbstractContextManager[None]:
    """Around the making of a user's group, which reads these anew."""
    return environment.as_started([*_DEFAULTS, "NCCL_ASYNC_ERROR_HANDLING"])


def warn_of_late_settings() -> None:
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
