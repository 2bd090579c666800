"""A rank or store started afresh, where the template cannot be forked."""

from __future__ import annotations

import gc
import json
import sys

from nbdist.node import forkserver


def main() -> None:
    scratch, imports, gate, role, *descriptors = sys.argv[1:]
    if role.encode() == forkserver.RANK:
        preload, import_path = json.loads(imports)
        forkserver.warm_up(scratch, preload, import_path, gate)
        gc.enable()
    forkserver.become(role.encode(), [int(descriptor) for descriptor in descriptors])
