"""The notebook's cluster."""

from __future__ import annotations

import sys
import threading
from collections.abc import Mapping
from typing import Any

from nbdist.cluster.cluster import Cluster
from nbdist.display.views import View
from nbdist.errors import ClusterError, OptionError
from nbdist.options.cell import CellOptions
from nbdist.options.cluster import CLUSTER_OPTIONS, ClusterOptions, spell_options
from nbdist.options.parser import flag_of, read_keywords

_started: list[Cluster] = []
_starting = threading.RLock()  # the panel starts clusters from a thread


def start(**options: Any) -> Cluster:
    """Start ranks. The options are those of `%nbdist start`, with underscores: `start(nproc=4)`.

    A notebook has one cluster. There, this gives the running one if it has these options, and a
    `with` block leaves that one running. In a script, each call starts a cluster of its own.
    """
    given = read_keywords(options, CLUSTER_OPTIONS)
    ipython = sys.modules.get("IPython")
    if not (ipython and ipython.get_ipython()):
        return _start_new(given, None, None)
    with _starting:
        running = current()
        cluster = ensure(given)
    cluster.shared = cluster is running
    return cluster


def current() -> Cluster | None:
    """The cluster that `%%distributed` uses, or None."""
    _started[:] = [cluster for cluster in _started if not cluster.stopped]
    return _started[-1] if _started else None


def require() -> Cluster:
    """The current cluster, for a command that cannot do without one."""
    if running := current():
        return running
    raise ClusterError("No cluster is running.\nStart one with %nbdist start or %%distributed.")


def ensure(
    given: Mapping[str, Any], first_cell: CellOptions | None = None, view: View | None = None
) -> Cluster:
    """The current cluster if it has these options, or a new one if there is none."""
    with _starting:
        if running := current():
            _refuse_differences(running, given)
            return running
        return _start_new(given, first_cell, view)


def _start_new(
    given: Mapping[str, Any], first_cell: CellOptions | None, view: View | None
) -> Cluster:
    _started.append(Cluster(ClusterOptions().updated(given), first_cell, view))
    return _started[-1]


def _refuse_differences(cluster: Cluster, given: Mapping[str, Any]) -> None:
    asked = {name: v for name, v in given.items() if v != getattr(cluster.options, name)}
    if not asked:
        return
    resolved = cluster.status().resolved
    asked = {name: value for name, value in asked.items() if value != resolved.get(name)}
    if not asked:
        return
    has = []
    for name in asked:
        value = getattr(cluster.options, name)
        if value in (None, "auto") and name != "gpus":
            value = resolved.get(name, value)
        has.append(spell_options({name: value}) if value else f"no {flag_of(name)}")
    raise OptionError(
        f"The running cluster has {' and '.join(has)}, but this asks for {spell_options(asked)}.\n"
        "Nothing was run, and its variables are kept. Leave the option out, or get new, empty "
        f"ranks with:\n%nbdist restart {spell_options(asked)}"
    )
