"""Looking at the ranks and their machines."""

import json
import time

from nbdist.commands.registry import Invocation, Where, command
from nbdist.commands.variables import read_rank
from nbdist.errors import ClusterError, OptionError, RankError
from nbdist.options import values
from nbdist.options.cell import CellOptions, check_ranks
from nbdist.options.parser import Option
from nbdist.options.placement import DOCTOR_OPTIONS, TOPOLOGY_OPTIONS
from nbdist.text.ranges import label, name_ranks

_LOGS_OPTIONS = (
    Option("ranks", values.number_list, "Whose output.", "RANKS", aliases=("rank",)),
    Option("head", values.switch, "Show the head's own log instead, as for a bug report."),
)

_MOST_UNASKED = 400_000  # characters, over all ranks
_MOST = 20_000_000  # more would hang a browser tab
_PER_SECOND = 800_000  # the server drops output that comes faster


@command("status", export_ignores=True)
def status(call: Invocation) -> None:
    """Show the ranks, where they run, and the cluster's options."""
    from nbdist.display.status import describe

    cluster = call.current
    print(describe(cluster.status(detailed=True)) if cluster else "No cluster is running.")


@command("stacks")
def stacks(call: Invocation) -> None:
    """Show where every rank is now, with equal stacks folded."""
    print(call.cluster.stacks())


@command("logs", _LOGS_OPTIONS, words=1)
def logs(call: Invocation) -> None:
    """Show all that some ranks have printed, or the end of every rank's output: logs [RANKS]"""
    given, words = call.given, call.words
    if given.pop("head", False) or words == ["head"]:
        if given or words not in ([], ["head"]):
            raise OptionError(
                "logs shows either the head's log or the ranks' output.\n"
                "Leave out --head or the ranks."
            )
        # Nothing here may ask the head, since its log is wanted most when it is dead or stuck.
        title = f"[head] {call.cluster.connection.process.folder}/head.log"
        _print_log(title, call.cluster.logs("head"), _MOST, "The file has them")
        return
    if given and words:
        raise OptionError("logs was given its ranks twice.\nKeep one of them.")
    cluster = call.cluster
    status = cluster.status()
    chosen = values.number_list(words[0], "logs") if words else given.get("ranks")
    check_ranks(chosen or (), len(status.ranks), "logs")
    ranks = chosen or range(len(status.ranks))
    room = (_MOST if chosen else _MOST_UNASKED) // max(1, len(ranks))
    for rank in ranks:
        title = f"{label([rank])} {status.logs}/rank-{rank}.log"
        rest = "The file has them" if chosen else f"To see them: %nbdist logs {rank}"
        _print_log(title, cluster.logs(rank), room, rest)


def _print_log(title: str, text: str, room: int, where_the_rest_is: str) -> None:
    print(title)
    if len(text) > room:
        print(f"… {len(text) - room:,} earlier characters. {where_the_rest_is}")
    text = text[-room:].removesuffix("\n") + "\n" if text else ""
    for start in range(0, len(text), _PER_SECOND):
        time.sleep(1 if start else 0)
        print(text[start : start + _PER_SECOND], end="", flush=True)


@command("debug", words=1)
def debug(call: Invocation) -> None:
    """Open pdb where the last cell failed, on the first rank that raised or another: debug [RANK]"""  # noqa: E501
    from nbdist.cluster.operations import call_ranks
    from nbdist.protocol.rpc import bind
    from nbdist.rank.api import on_rank

    cluster = call.cluster
    failed = cluster.failed_ranks
    rank = read_rank(call.words[0], "debug") if call.words else (*failed, 0)[0]
    check_ranks((rank,), cluster.world_size, "debug")
    try:
        post_mortem = bind(on_rank.shell.debugger.post_mortem)
        call_ranks(cluster.connection, post_mortem, options=CellOptions(ranks=(rank,)))
    except RankError as error:
        if not error.failures:
            raise
        others = f"\nThe last cell failed on {name_ranks(failed)}." if set(failed) - {rank} else ""
        raise ClusterError(f"Rank {rank}: {error.failures[0].message}{others}") from None


@command("doctor", DOCTOR_OPTIONS)
@command(
    "doctor",
    DOCTOR_OPTIONS,
    where=Where.TERMINAL,
    help="Check this machine for what would stop or slow its ranks, and say how to fix it.\n\n"
    "The exit status is 1 if there is a problem, and 0 if there are only warnings.",
)
def doctor(call: Invocation) -> int | None:
    """Check the cluster's nodes, and say how to fix what is wrong.

    Before a start, or with options, check the notebook's own machine.
    """
    from nbdist.commands.doctor_report import diagnose_cluster, diagnose_this_machine

    as_json = call.given.pop("json", False)
    cluster = None if call.given else call.current
    diagnosis = diagnose_cluster(cluster) if cluster else diagnose_this_machine(call.given)
    print(json.dumps(diagnosis.to_json()) if as_json else diagnosis)
    return int(diagnosis.has_problems) if call.in_terminal else None


@command("topology", TOPOLOGY_OPTIONS)
@command(
    "topology",
    TOPOLOGY_OPTIONS,
    where=Where.TERMINAL,
    help="Show this machine's NUMA nodes, cores and GPUs, and where each rank would sit.",
)
def topology(call: Invocation) -> None:
    """Show where each rank sits on its machine. Before a start, or with options, show a plan."""
    from nbdist.commands.topology_report import of_cluster, planned

    as_json = call.given.pop("json", False)
    cluster = call.current
    found = of_cluster(cluster, call.given) if cluster else planned(call.given)
    if as_json:
        print(json.dumps(found.to_json()))
    else:
        call.show(found)
