"""One error for the cell, out of the errors of its ranks."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Mapping

from nbdist.errors import Failure, RankError
from nbdist.text.ranges import label

_MOST_TRACEBACKS = 16


def distinct(by_rank: Mapping[int, Failure]) -> list[Failure]:
    """Equal failures folded, in rank order."""
    ranks_of = defaultdict(list)
    for rank in sorted(by_rank):
        ranks_of[by_rank[rank]].append(rank)
    return [dataclasses.replace(failure, ranks=tuple(ranks)) for failure, ranks in ranks_of.items()]


def rank_error(by_rank: Mapping[int, Failure], verdict: str = "") -> RankError:
    """The error to raise. A verdict, which says what became of the cell, follows the tracebacks."""
    failures = distinct(by_rank)
    summaries = [f"{label(each.ranks)} {_summary(each)}" for each in failures]
    tracebacks = [f"{label(each.ranks)} {each.traceback}" for each in failures[:_MOST_TRACEBACKS]]
    report = [*tracebacks, "\n".join(summaries[_MOST_TRACEBACKS:]), verdict]
    message = "\n".join(filter(None, [*summaries, verdict]))
    return RankError(message, failures, "\n\n".join(filter(None, report)))


def _summary(failure: Failure) -> str:
    return f"{failure.name}: {failure.message}" if failure.message else failure.name
