"""Folded output as labelled text."""

from __future__ import annotations

import os
import re

from nbdist.output.folding import Folded, Gap
from nbdist.text.ranges import label
from nbdist.text.units import count


def text_of(folded: Folded, logs: str) -> str:
    """`logs` is the folder of the whole logs."""
    if not isinstance(folded.item, Gap):
        return folded.item.text
    rank = folded.ranks[0] if len(folded.ranks) == 1 else "*"
    where = os.path.join(logs, f"rank-{rank}.log")
    return f"… {count(folded.item.lines, 'line')} left out. The whole output is in {where}"


def labelled(folded: Folded, logs: str) -> str:
    """Each line with its ranks in front, and a line end."""
    ranks = label(folded.ranks)
    lines = text_of(folded, logs).split("\n")
    return "".join(f"{ranks} {line}\n" if line else f"{ranks}\n" for line in lines)


def without_colours(text: str) -> str:
    return re.sub(r"\x1b\[[0-9;?]*m", "", text)
