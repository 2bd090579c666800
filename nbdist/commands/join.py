"""The one command that turns its process into an agent. Only the terminal imports it."""

import dataclasses
import os
from pathlib import Path

from nbdist.commands.registry import Invocation, Where, command
from nbdist.errors import OptionError
from nbdist.options import nodes, values
from nbdist.options.parser import Option

_JOIN_OPTIONS = (
    Option(
        "node_rank",
        values.whole_number(0, nodes.MOST_NODES - 1),
        "This node's rank. With it, the command stands for a whole node under any launcher.",
        "K",
    ),
    Option("rdzv_id", nodes.plain_word, "Join only a cluster that has this --rdzv-id.", "ID"),
)


@command("join", _JOIN_OPTIONS, words=1, where=Where.TERMINAL)
def join(call: Invocation) -> None:
    """Make this machine a node of a cluster that was started with --launcher external.

    nbdist join FILE runs once on each node, or once for each rank under torchrun (with --no-python),
    srun or mpirun. It stays until the cluster ends.
    """  # noqa: E501
    from nbdist.launch import join_file
    from nbdist.node import boot
    from nbdist.node.launcher_env import read_task

    given, files = call.given, call.words
    if not files:
        raise OptionError(
            "nbdist join needs a join file.\n`%nbdist start --launcher external` writes one."
        )
    config = join_file.read(Path(files[0]))
    place, cluster = given.get("node_rank"), given.get("rdzv_id", config.cluster)
    task = read_task(os.environ) if place is None else None
    boot.run(dataclasses.replace(config, place=place, cluster=cluster), task)
