"""The rule of `%nbdist auto on`, which the notebook and export both follow."""

from __future__ import annotations

import re

_OURS = re.compile(r"(%%?distributed|%%local|([\w\s,]+=\s*)?%nbdist|%(re|un)?load_ext\s+nbdist)\b")


def auto_sends(source: str) -> bool:
    """Whether `auto on` sends this cell to the ranks. Our own magics must stay in the kernel."""
    lines = (line.strip() for line in source.splitlines())
    first = next((line for line in lines if line and not line.startswith("#")), "")
    return bool(first) and not _OURS.match(first)
