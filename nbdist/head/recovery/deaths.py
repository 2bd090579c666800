"""Says how ranks died."""

import re
import textwrap
from collections.abc import Sequence

from nbdist.errors import Failure
from nbdist.head.hangs.messages import fold, subject
from nbdist.head.ranks import Rank
from nbdist.system import processes

_LAST_LINES = 10
_MOST_DESCRIBED = 4
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')


def describe(dead: Sequence[Rank], when: str = "") -> str:
    accounts = fold((rank.number, (_cause(rank), _evidence(rank))) for rank in dead)
    paragraphs = []
    for index, ((cause, evidence), ranks) in enumerate(accounts.items()):
        if len(ranks) > 1:
            cause = re.sub("^was ", "were ", cause)
        shown = evidence if index < _MOST_DESCRIBED else ""
        paragraphs.append(f"{subject(ranks)} {cause}{when}.{shown}")
    return "\n".join(paragraphs)


def failures(dead: Sequence[Rank]) -> list[Failure]:
    causes = fold((rank.number, _cause(rank)) for rank in dead)
    return [Failure(tuple(ranks), "RankDied", cause, "") for cause, ranks in causes.items()]


def _cause(rank: Rank) -> str:
    if rank.out_of_memory:
        return f"was killed by the out-of-memory killer (SIGKILL) on {rank.node.host}"
    return processes.describe_exit(rank.exit_status)


def _evidence(rank: Rank) -> str:
    """The last lines printed, and the stack that faulthandler wrote after them."""
    printed, dump = rank.last_output, rank.crash_dump
    text = ""
    if lines := [
        line.rpartition("\r")[2] for line in printed.strip().split("\n")[-_LAST_LINES:] if line
    ]:
        text += "\nLast output:\n" + textwrap.indent("\n".join(lines), "  ")
    frames = _FRAME.findall(dump)[::-1]
    first = next((i for i, (file, _, _) in enumerate(frames) if file.startswith("<cell")), 0)
    if frames:
        text += "\nPython stack (most recent call last):"
        text += "".join('\n  File "{}", line {}, in {}'.format(*frame) for frame in frames[first:])
    return text
