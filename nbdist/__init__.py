"""Run Jupyter cells on live PyTorch ranks, one per GPU.

In a notebook, `%load_ext nbdist` adds `%%distributed` and `%nbdist`. In Python, see `start`.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from nbdist.version import __version__

if TYPE_CHECKING:
    from nbdist.cluster.cells import Job, Result
    from nbdist.cluster.cluster import Cluster
    from nbdist.cluster.session import attach, current, start
    from nbdist.errors import (
        ClusterError,
        Error,
        Interrupted,
        OptionError,
        RankError,
        StartError,
        TransferError,
    )
    from nbdist.identity import Context, context
    from nbdist.metrics.logger import log
    from nbdist.notebook.magics import load_ipython_extension, unload_ipython_extension
    from nbdist.rank.compare.compare import compare
    from nbdist.timings.sweeps.results import load_timings

__all__ = [
    "Cluster",
    "ClusterError",
    "Context",
    "Error",
    "Interrupted",
    "Job",
    "OptionError",
    "RankError",
    "Result",
    "StartError",
    "TransferError",
    "__version__",
    "attach",
    "compare",
    "context",
    "current",
    "load_ipython_extension",
    "load_timings",
    "log",
    "start",
    "unload_ipython_extension",
]

# Every process of a cluster imports this file, so each name is imported on first use.
_HOMES = {
    "Cluster": "cluster.cluster",
    "Context": "identity",
    "Job": "cluster.cells",
    "Result": "cluster.cells",
    "attach": "cluster.session",
    "compare": "rank.compare.compare",
    "context": "identity",
    "current": "cluster.session",
    "load_ipython_extension": "notebook.magics",
    "load_timings": "timings.sweeps.results",
    "log": "metrics.logger",
    "start": "cluster.session",
    "unload_ipython_extension": "notebook.magics",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'nbdist' has no attribute {name!r}")
    home = importlib.import_module(f"nbdist.{_HOMES.get(name, 'errors')}")
    return globals().setdefault(name, getattr(home, name))  # `log` is looked up at every step


def __dir__() -> list[str]:
    return __all__
