"""What `nbdist p2p` and `nbdist collectives` both do."""

from __future__ import annotations

import contextlib
import json
import sys

from nbdist.cluster import session
from nbdist.cluster.timing import measure
from nbdist.options.parser import JSON
from nbdist.timings.command import Command
from nbdist.timings.stored import Timings


def main(command: Command, argv: list[str]) -> int:
    request = command.read(argv, JSON)
    # Whatever the ranks print must not get into the JSON.
    with contextlib.redirect_stdout(sys.stderr), session.ensure(request.cluster) as cluster:
        result: Timings = measure(cluster, command.name, request.sweep)
    if request.save:
        result.save(request.save)
    if request.json:
        data = result.to_json()
        try:
            if request.earlier:
                data["changes"] = [vars(row) for row in result.compare(request.earlier).rows]
        finally:  # the result must not be lost with the comparison
            print(json.dumps(data))
    else:
        print(result)
        if request.earlier:
            print(f"\n{result.compare(request.earlier)}")
    return 0
