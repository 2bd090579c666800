"""After a NameError, says so if the name exists on the other side."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

from nbdist.cluster import session
from nbdist.errors import Error, RankError
from nbdist.identity import RANK_NAMES
from nbdist.protocol.rpc import bind
from nbdist.rank.api import on_rank
from nbdist.text.ranges import name_ranks

_MISSING = re.compile(r"name '(\w+)' is not defined")


@contextlib.contextmanager
def suggesting_push(namespace: Mapping[str, Any]) -> Iterator[None]:
    try:
        yield
    except RankError as error:
        found = (
            _MISSING.match(each.message) for each in error.failures if each.name == "NameError"
        )
        for name in dict.fromkeys(match[1] for match in found if match and match[1] in namespace):
            fix = f"To copy it: %nbdist push {name}"
            if isinstance(namespace[name], ModuleType):
                fix = f"Import it in a distributed cell too, or: %nbdist push {name}"
            error.report += f"\n\n{name} exists in the notebook, but not on the ranks. {fix}"
        raise


def suggest_pull(result: Any) -> None:
    """For IPython's post_run_cell event."""
    error, cluster = getattr(result, "error_in_exec", None), session.current()
    if not (cluster and isinstance(error, NameError) and (match := _MISSING.match(str(error)))):
        return
    name = match[1]
    with contextlib.suppress(Error):
        answers = cluster.connection.ask_ranks(bind(on_rank.shell.introspection.has, name))
        if having := [rank for rank, has in enumerate(answers) if has]:
            which = f" --rank {having[0]}" if len(having) < len(answers) else ""
            fix = f"To copy it: %nbdist pull {name}{which}"
            if name in RANK_NAMES:
                fix = "To run a cell there, start it with %%distributed."
            print(f"{name} exists on {name_ranks(having)}, but not here. {fix}", file=sys.stderr)
