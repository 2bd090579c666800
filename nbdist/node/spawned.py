"""A rank or store started afresh, where the template cannot be forked."""

from __future__ import annotations

import gc
import json
import sys

from nbdist.node import template


def main() -> None:
    scratch, imports, role, *descriptors = sys.argv[1:]
    if role.encode() == template.RANK:
        template.warm_up(scratch, *json.loads(imports))
        gc.enable()
    template.become(role.encode(), [int(descriptor) for descriptor in descriptors])
