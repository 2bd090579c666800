"""Show the clusters that were started with --keep."""

from __future__ import annotations

import json
import sys

from nbdist.cluster import kept
from nbdist.options.parser import JSON, read_arguments

OPTIONS = (JSON,)


def main(argv: list[str]) -> int:
    given, _ = read_arguments(argv, OPTIONS)
    clusters, complaints = kept.survey()
    for complaint in complaints:
        print(complaint, file=sys.stderr)
    print(json.dumps({"format": 1, "clusters": clusters}) if given else kept.describe(clusters))
    return 0
