"""Folded output as labelled text."""

from __future__ import annotations

import os

from nbdist.display.folding import Folded, Gap
from nbdist.messages import Display
from nbdist.ranges import label


def labelled(folded: Folded, logs: str) -> str:
    """Each line with its ranks in front, and a line end. `logs` is the folder of the whole logs."""
    item = folded.item
    if isinstance(item, Gap):
        rank = folded.ranks[0] if len(folded.ranks) == 1 else "*"
        where = os.path.join(logs, f"rank-{rank}.log")
        text = f"… {item.lines:,} lines left out. The whole output is in {where}"
    else:
        text = str(item.data["text/plain"]) if isinstance(item, Display) else item.text
    ranks = label(folded.ranks)
    return "".join(f"{ranks} {line}\n" if line else f"{ranks}\n" for line in text.split("\n"))
