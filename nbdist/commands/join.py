"""Make this machine a node of a cluster that was started with --launcher external.

nbdist join FILE runs once on each node, or once for each rank under torchrun (with --no-python),
srun or mpirun. It stays until the cluster ends.
"""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path

from nbdist.errors import OptionError
from nbdist.launch import join_file
from nbdist.node import boot
from nbdist.node.launcher_env import read_task
from nbdist.options import nodes, values
from nbdist.options.parser import Option, read_arguments

OPTIONS = (
    Option(
        "node_rank",
        values.whole_number(0, nodes.MOST_NODES - 1),
        "This node's rank. With it, the command stands for a whole node under any launcher.",
        "K",
    ),
    Option("rdzv_id", nodes.plain_word, "Join only a cluster that has this --rdzv-id.", "ID"),
)


def main(argv: list[str]) -> int:
    given, files = read_arguments(argv, OPTIONS, words=1)
    if not files:
        raise OptionError(
            "nbdist join needs a join file.\n`%nbdist start --launcher external` writes one."
        )
    ticket = join_file.read(Path(files[0]))
    place, cluster = given.get("node_rank"), given.get("rdzv_id", ticket.cluster)
    task = read_task(os.environ) if place is None else None
    boot.run(dataclasses.replace(ticket, place=place, cluster=cluster), task)
