"""Starting, healing and ending clusters, and their background cells."""

import json
import sys

from nbdist.commands.registry import MANY, Invocation, Where, command
from nbdist.errors import OptionError, fault_error
from nbdist.options.cluster import CLUSTER_OPTIONS
from nbdist.options.parser import JSON


@command("start", CLUSTER_OPTIONS)
def start(call: Invocation) -> None:
    """Start the cluster. Takes the cluster options."""
    from nbdist.cluster import session
    from nbdist.display.status import headline

    if session.showed_dry_run(call.given):
        return
    verb = "Already running:" if call.current else "Started"
    status = session.ensure(call.given).status()
    if status.fault:
        raise fault_error(status.fault, status.way_back)
    print(f"{verb} {headline(status)}.\n{status.released}".rstrip())


@command("restart", CLUSTER_OPTIONS)
def restart(call: Invocation) -> None:
    """Replace the ranks with empty ones. Cluster options that are not given stay as they were."""
    from nbdist.display.status import describe_restart

    if cluster := call.current:
        cluster.restart_with(call.given)
        if not call.given.get("dry_run"):
            print(describe_restart(cluster.status()))
    else:
        start(call)


@command("heal")
def heal(call: Invocation) -> None:
    """Rebuild the process groups in place, and replace any dead rank. Variables are kept."""
    print(call.cluster.heal())


@command("resize")
def resize(call: Invocation) -> None:
    """Take in the nodes that wait, and go on without silent or lost ones. Others keep variables."""
    print(call.cluster.resize())


@command("stop", words=1, export_ignores=True)
@command(
    "stop",
    [JSON],
    words=MANY,
    where=Where.TERMINAL,
    help="End clusters that were started with --keep: stop ID...",
)
def stop(call: Invocation) -> None:
    """End the ranks and all that they started, or a kept cluster: stop [ID]"""
    from nbdist.cluster import kept, session

    cluster, ids = call.current, call.words
    if ids and not (cluster and ids == [cluster.id]):
        stopped = [kept.stop(each) for each in ids]
        text = "\n".join(f"Stopped cluster {each}." for each in stopped)
        print(json.dumps({"format": 1, "stopped": stopped}) if call.given else text)
    elif call.in_terminal:
        raise OptionError("stop needs the id of a cluster.\n`nbdist list` shows them.")
    elif not cluster:
        print("The start was given up." if session.give_up_starts() else "No cluster is running.")
    elif cluster.is_driven_elsewhere():
        cluster.stop()
        print(f"Another kernel drives cluster {cluster.id}, so it was left running.")
    else:
        by_itself = cluster.options.autosave or cluster.options.release_idle
        way_back = cluster.connection.process.way_back() if by_itself else ""
        cluster.stop()
        print(f"Stopped.\n{way_back}".rstrip())


@command("list", [JSON], where=Where.BOTH)
def list_kept(call: Invocation) -> None:
    """Show the clusters that were started with --keep."""
    from nbdist.cluster import kept

    found, complaints = kept.survey()
    for complaint in complaints:
        print(complaint, file=sys.stderr)
    print(json.dumps({"format": 1, "clusters": found}) if call.given else kept.describe(found))


@command("attach", words=1)
def attach(call: Invocation) -> None:
    """Take over a cluster that was started with --keep, and its variables: attach [ID]"""
    from nbdist.cluster import session

    session.attach(*call.words)


@command("wait", export_ignores=True)
def wait(call: Invocation) -> None:
    """Wait for the background cells, and fail if one did. Interrupting the wait spares them."""
    call.cluster.wait()


@command("interrupt")
def interrupt(call: Invocation) -> None:
    """Interrupt the background cells. Doing it again replaces a rank that ignores it."""
    print("Interrupting." if call.cluster.interrupt() else "No cell is running.")
