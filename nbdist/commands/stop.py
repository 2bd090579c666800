"""End clusters that were started with --keep: stop ID..."""

from __future__ import annotations

import json

from nbdist.cluster import kept
from nbdist.errors import OptionError
from nbdist.options.parser import JSON, read_arguments

OPTIONS = (JSON,)


def main(argv: list[str]) -> int:
    given, ids = read_arguments(argv, OPTIONS, words=len(argv))
    if not ids:
        raise OptionError("stop needs the id of a cluster.\n`nbdist list` shows them.")
    stopped = [kept.stop(each) for each in ids]
    text = "\n".join(f"Stopped cluster {each}." for each in stopped)
    print(json.dumps({"format": 1, "stopped": stopped}) if given else text)
    return 0
