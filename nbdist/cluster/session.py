"""The notebook's cluster."""

import math
import sys
import threading
from collections.abc import Mapping
from typing import Any, Literal, overload

from nbdist.cluster import interrupts
from nbdist.cluster.cluster import Cluster
from nbdist.cluster.connection import HeadConnection
from nbdist.cluster.dry_run import describe_start
from nbdist.cluster.origin import order_prestart
from nbdist.display.current_view import open_view
from nbdist.display.views import View
from nbdist.errors import ClusterError, OptionError
from nbdist.head.api import on_head
from nbdist.options import presets
from nbdist.options.cell import CellOptions
from nbdist.options.cluster import CLUSTER_OPTIONS, ClusterOptions, spell_options
from nbdist.options.parser import flag_of, read_keywords

_started: list[Cluster] = []
_under_way: set[Cluster] = set()
_starting = threading.RLock()  # the panel starts clusters from a thread


@overload
def start(*, dry_run: Literal[True], **options: Any) -> None: ...
@overload
def start(**options: Any) -> Cluster: ...
def start(**options: Any) -> Cluster | None:
    """Start ranks. The options are those of `%nbdist start`, with underscores: `start(nproc=4)`.

    A notebook has one cluster. There, this gives the running one if it has these options, and a
    `with` block leaves that one running. In a script, each call starts a cluster of its own.
    """
    given = read_keywords(options, CLUSTER_OPTIONS)
    if showed_dry_run(given):
        return None
    ipython = sys.modules.get("IPython")
    if not (ipython and ipython.get_ipython()):
        return _start_new(given, None, None)
    with _starting:
        running = current()
        cluster = ensure(given)
    cluster.shared = cluster is running
    return cluster


def attach(cluster_id: str | None = None) -> Cluster:
    """Take over a cluster that was started with `keep`: the one with this id, or the only one."""
    from nbdist.cluster import kept
    from nbdist.display.status import headline

    with _starting:
        running = current()
        if running and not (running.options.keep and running.id.startswith(cluster_id or "")):
            raise ClusterError(
                f"This notebook has a cluster already, {running.id}.\n"
                "End it with %nbdist stop before you attach to another."
            )
        connection, loser, unseen = kept.attach(running.id if running else cluster_id)
        if running:
            running.hang_up()
        _started.append(cluster := Cluster(connection, ClusterOptions(keep=math.inf)))
    status = cluster.status()
    cluster.options = status.options
    print(f"Attached to cluster {cluster.id}: {headline(status)}.")
    if status.released:
        print(status.released)
    if loser:
        print(f"The kernel that drove it (process {loser}) no longer can.", file=sys.stderr)
    for operation in unseen:
        progress = connection.request(on_head.requests.watch, operation, seen=0, seconds=0)
        if progress.done:
            print("This ended while no kernel was attached:")
            with open_view() as view:
                view.update(progress, status.logs)
            if progress.error:
                print(getattr(progress.error, "report", progress.error), file=sys.stderr)
        else:
            print("A cell is still running. See %nbdist wait and %nbdist interrupt.")
            cluster.follow_in_background(progress)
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


def showed_dry_run(given: Mapping[str, Any]) -> bool:
    """If these options ask for a dry run, show it. Then nothing else is to be done."""
    if current() and not given.get("dry_run"):
        return False
    if (options := presets.resolve(given)).dry_run:
        describe_start(options)
    return options.dry_run


def ensure(
    given: Mapping[str, Any], first_cell: CellOptions | None = None, view: View | None = None
) -> Cluster:
    """The current cluster if it has these options, or a new one if there is none."""
    if view and _under_way:
        view.say("Waiting for the start that the panel began")
        view.show_live()
    with _starting:
        if running := current():
            _refuse_differences(running, given)
            return running
        return _start_new(given, first_cell, view)


def _start_new(
    given: Mapping[str, Any], first_cell: CellOptions | None, view: View | None
) -> Cluster:
    options, cluster = presets.resolve(given), None
    prestart = order_prestart(options)
    try:
        with interrupts.postponed():
            _under_way.add(cluster := Cluster(HeadConnection(prestart=prestart), ClusterOptions()))
        cluster.start_ranks(options, first_cell or CellOptions(), view)
        _started.append(cluster)
    except BaseException:
        if cluster:
            cluster.stop()
        raise
    finally:
        _under_way.difference_update([cluster])
    return cluster


def give_up_starts() -> bool:
    """End the starts that other threads have under way, and their jobs. False if there are none."""
    clusters = list(_under_way)
    for cluster in clusters:
        cluster.stop()
    return bool(clusters)


def _refuse_differences(cluster: Cluster, given: Mapping[str, Any]) -> None:
    given = presets.asked_of(cluster.options, given)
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
        "Nothing was run, and its variables are kept. %nbdist save DIR and %nbdist load DIR can "
        "take them along to other ranks. Leave the option out, or get new, empty ranks with:\n"
        f"%nbdist restart {spell_options(asked)}"
    )
