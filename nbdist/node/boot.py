"""Where an agent starts. It imports little, so that the import of torch can begin at once."""

from __future__ import annotations

import json
import os
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from typing import TYPE_CHECKING, NoReturn

from nbdist import processes
from nbdist.environment import inheritable
from nbdist.ticket import Recipe, Ticket

if TYPE_CHECKING:
    from nbdist.hello import Task


@dataclass(frozen=True)
class StartedTemplate:
    recipe: Recipe
    process: subprocess.Popen[bytes]
    connection: socket.socket
    scratch: str

    @property
    def log(self) -> str:
        return os.path.join(self.scratch, "template.log")


def start_template(recipe: Recipe, scratch_parent: str) -> StartedTemplate:
    parent = scratch_parent if os.access(scratch_parent, os.W_OK) else None
    scratch = tempfile.mkdtemp(prefix="nbdist-node-", dir=parent)
    ours, theirs = socket.socketpair()
    imports = json.dumps([recipe.preload, recipe.import_path])
    environ = {
        **inheritable(os.environ),
        "MPLBACKEND": "module://matplotlib_inline.backend_inline",
        **recipe.env,
    }
    with theirs, open(os.path.join(scratch, "template.log"), "ab") as log:
        process = subprocess.Popen(
            processes.python_command(
                sys.executable, "nbdist.node.template", str(theirs.fileno()), scratch, imports
            ),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[theirs.fileno()],
            cwd=recipe.folder if os.path.isdir(recipe.folder) else None,
            env=environ,
            start_new_session=True,
        )
    return StartedTemplate(recipe, process, ours, scratch)


def main() -> None:
    """Its input has the ticket. An early agent gets the recipe on a line before that."""
    fields = json.loads(sys.stdin.buffer.readline())
    template = _begin(Recipe(**fields["recipe"]), fields["scratch"])

    from nbdist.node import agent

    if "keys" not in fields:
        fields = json.loads(sys.stdin.buffer.readline())
    agent.run(Ticket.from_fields(fields), template, None)


def run(ticket: Ticket, task: Task | None = None) -> NoReturn:
    template = _begin(ticket.recipe, ticket.scratch)

    from nbdist.node import agent

    agent.run(ticket, template, task)


def _begin(recipe: Recipe, scratch: str) -> StartedTemplate:
    processes.adopt_orphans()
    processes.allow_many_descriptors()
    return start_template(recipe, scratch)
