"""Words the ranks' errors: the root ones first, and briefly those that only follow. Pure."""

import dataclasses
import re
from collections.abc import Mapping

from nbdist.errors import CommAborted, Failure, RankError
from nbdist.head.hangs.messages import aside, bounded, fold, subject
from nbdist.text.ranges import label

_MOST_TRACEBACKS = 16
# As gloo and NCCL word it. Our own error has its class's name also where torch has wrapped it.
_LOST_CONNECTION = re.compile(
    r"gloo/transport|Gloo connectFullMesh|NCCL (communicator was aborted|error)"
    rf"|\b{CommAborted.__name__}:"
)


def is_lost_connection(failure: Failure) -> bool:
    return bool(_LOST_CONNECTION.search(f"{failure.name}: {failure.message}"))


def only_follows(failure: Failure) -> bool:
    """Whether a lost connection is all there is to it, and no earlier error on the same rank."""
    return is_lost_connection(failure.cause or failure) and is_lost_connection(failure)


def began_on(failures: Mapping[int, Failure]) -> set[int]:
    """The ranks with an error of their own, and not one from being stopped."""
    stopped = ("KeyboardInterrupt", "SystemExit")
    return {r for r, each in failures.items() if not (only_follows(each) or each.name in stopped)}


def rank_error(by_rank: Mapping[int, Failure], verdict: str = "") -> RankError:
    """The error to raise. A verdict, which says what became of the cell, follows the tracebacks."""
    alike = fold(sorted(by_rank.items()))
    failures = [dataclasses.replace(each, ranks=tuple(ranks)) for each, ranks in alike.items()]
    failures.sort(key=lambda each: (only_follows(each), not _has_timed_out(each)))
    # A wait that times out closes its connections, and so it is the root if there is no other.
    roots = (
        [each for each in failures if not only_follows(each)]
        or list(filter(_has_timed_out, failures))
        or failures
    )
    cut = fold((rank, each.where) for each in failures[len(roots) :] for rank in each.ranks)
    rest = [
        f"{subject(ranks)} failed on a lost connection{aside(at)}." for at, ranks in cut.items()
    ]
    summaries = [f"{label(each.ranks)} {_summary(each)}" for each in roots]
    tracebacks = [f"{label(each.ranks)} {each.traceback}" for each in roots[:_MOST_TRACEBACKS]]
    report = [*tracebacks, "\n".join(summaries[_MOST_TRACEBACKS:]), bounded(rest), verdict]
    message = "\n".join(filter(None, [*summaries, bounded(rest), verdict]))
    return RankError(message, failures, "\n\n".join(filter(None, report)))


def _has_timed_out(failure: Failure) -> bool:
    return only_follows(failure) and "timed out" in failure.message.lower()


def _summary(failure: Failure) -> str:
    text = f"{failure.name}: {failure.message}" if failure.message else failure.name
    if cause := failure.cause:
        text += f"\n  after {_summary(cause)}{aside(cause.where)}"
    return text
